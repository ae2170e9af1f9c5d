"""The ten models of the GPU's benchmark with random weights, so that nothing is downloaded.

``python -m bench.random_models OUT [NAME...]`` writes each ``OUT/NAME.onnx`` that is missing.
"""

import sys
from dataclasses import replace

from torch import nn

from bench import zoo


class RandomLogits(zoo.Logits):
    """A Transformers model that is built from its configuration."""

    def __init__(self, task: str, kind: str, *names: str, **settings: object) -> None:
        nn.Module.__init__(self)
        import transformers

        config = transformers.AutoConfig.for_model(kind, **settings)
        self.model = getattr(transformers, f"AutoModel{task}").from_config(config)
        self.names = names


def transformer(name: str, task: str, kind: str, **settings: object) -> zoo.Workload:
    """The zoo's workload ``name``, given the settings in which it differs from its kind's."""
    published = zoo.MODELS[name]

    def factory() -> nn.Module:
        return zoo.perturbed(RandomLogits(task, kind, *published.inputs, **settings))

    return replace(published, factory=factory)


CLASSIFIER = "ForSequenceClassification"
MODELS: dict[str, zoo.Workload] = {
    "mlp": zoo.ZOO["mlp"],
    "cnn": zoo.ZOO["cnn"],
    "resnet18": replace(
        zoo.ZOO["resnet18"], factory=lambda: zoo.perturbed(zoo.untrained("resnet18"))
    ),
    "mobilenet_v2": zoo.ZOO["mobilenet_v2"],
    "minilm": transformer(
        "minilm", CLASSIFIER, "bert", hidden_size=384, num_hidden_layers=6, intermediate_size=1536
    ),
    "distilbert": transformer("distilbert", CLASSIFIER, "distilbert"),
    "distilgpt2": transformer("distilgpt2", "ForCausalLM", "gpt2", n_layer=6, use_cache=False),
    "vit": transformer("vit", "ForImageClassification", "vit", num_labels=1000),
    "lstm": zoo.ZOO["lstm"],
    "smollm2": transformer(
        "smollm2",
        "ForCausalLM",
        "llama",
        vocab_size=49_152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    ),
}

if __name__ == "__main__":
    sys.exit(zoo.main(MODELS))
