"""Writes small versions of the benchmark's ten workloads, with random weights.

It writes those that are named on the command line, or else all.
"""

import sys
from pathlib import Path

import onnx
import torch
import transformers
from torch import nn
from torchvision.models import MobileNetV2
from torchvision.models.resnet import BasicBlock

HERE = Path(__file__).parent
VOCABULARY, CLASSES = 61, 5


class Logits(nn.Module):
    def __init__(self, task, kind, **settings):
        super().__init__()
        config = transformers.AutoConfig.for_model(kind, num_labels=CLASSES, **settings)
        self.model = getattr(transformers, f"AutoModel{task}").from_config(config)

    def forward(self, x, attention_mask=None):
        return self.model(x, attention_mask=attention_mask)[0]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(12, CLASSES)
        self.rnn = nn.LSTM(8, 12, num_layers=2, batch_first=True)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0])


def normed(*convolution, **options):
    return [nn.Conv2d(*convolution, **options), nn.BatchNorm2d(convolution[1])]


def mlp():
    hidden = [nn.Linear(40, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(48, CLASSES))


def cnn():
    blocks = [[*normed(*own, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)] for own in [(1, 4), (4, 8)]]
    head = [nn.Flatten(), nn.Linear(72, 16), nn.ReLU(), nn.Linear(16, CLASSES)]
    return nn.Sequential(*blocks[0], *blocks[1], *head)


def resnet():
    stem = [*normed(3, 8, 7, 2, 3, bias=False), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    blocks = [BasicBlock(8, 8), BasicBlock(8, 16, 2, nn.Sequential(*normed(8, 16, 1, 2)))]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES)]
    return nn.Sequential(*stem, *blocks, *head)


def mobilenet():
    model = MobileNetV2(CLASSES, 0.25, [[1, 32, 1, 1], [3, 32, 2, 2]])
    model.features[-1] = nn.Sequential(*normed(8, 24, 1), nn.ReLU6())
    model.classifier = nn.Linear(24, CLASSES)
    return model


def transformer(task, kind, **settings):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return lambda: Logits(task, kind, initializer_range=0.2, **sizes, **settings)


def llama():
    """Two heads that share their keys, and are just wide enough for a GPU's tensor cores."""
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    options = {"tie_word_embeddings": True, "use_cache": False, "initializer_range": 0.1}
    return Logits("ForCausalLM", "llama", **sizes, **heads, **options, **TEXT)


TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": 32}
TOKENS = torch.ones(2, 9, dtype=torch.int64)
MASKED = (TOKENS, TOKENS.clone())
PICTURES = (torch.zeros(2, 3, 24, 24),)
CLASSIFY = "ForSequenceClassification"
MODELS = {
    "mlp": (mlp, (torch.zeros(2, 40),)),
    "cnn": (cnn, (torch.zeros(2, 1, 12, 12),)),
    "resnet18": (resnet, PICTURES),
    "mobilenet_v2": (mobilenet, PICTURES),
    "vit": (
        transformer(
            "ForImageClassification", "vit", intermediate_size=32, image_size=24, patch_size=6
        ),
        PICTURES,
    ),
    "minilm": (transformer(CLASSIFY, "bert", intermediate_size=32, **TEXT), MASKED),
    "distilbert": (transformer(CLASSIFY, "distilbert", hidden_dim=32, **TEXT), MASKED),
    "distilgpt2": (transformer("ForCausalLM", "gpt2", use_cache=False, **TEXT), MASKED),
    "lstm": (Tagger, (TOKENS,)),
    "smollm2": (llama, MASKED),
}


def write(name, factory, inputs):
    torch.manual_seed(0)
    module, path = factory().eval(), HERE / f"{name}.onnx"
    # The exporter merges equal parameters, and deletes zero biases.
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) / 20
    is_text = inputs[0].dtype == torch.int64
    axes = {0: "batch", 1: "sequence"} if is_text else {0: "batch"}
    torch.onnx.export(
        module,
        inputs,
        path,
        input_names=["x", "attention_mask"][: len(inputs)],
        output_names=["logits"],
        dynamic_shapes=[axes] * len(inputs),
        external_data=False,
    )
    model = onnx.load(path)
    for part in [model.graph, *model.graph.node, *model.graph.input, *model.graph.output]:
        part.ClearField("metadata_props")
    model.graph.ClearField("value_info")
    onnx.save(model, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        write(name, *MODELS[name])
