"""Writes two small decoders with a KV cache, and what ONNX Runtime computes from them."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from torch import nn

HERE = Path(__file__).parent
VOCABULARY = 13
CACHES = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
KEY_HEADS = 2
HEAD_WIDTH = 4
# The tokens of each run. The second sequence starts with a token of padding.
RUN_LENGTHS = [3, 1, 1, 2, 1]
MASK = np.array([[1] * 8, [0] + [1] * 7])


class Decoder(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        config = transformers.AutoConfig.for_model(
            kind,
            vocab_size=VOCABULARY,
            num_hidden_layers=2,
            max_position_embeddings=200,
            initializer_range=0.3,
            **settings,
        )
        self.model = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, tokens, mask, key0, value0, key1, value1, positions=None):
        cache = transformers.DynamicCache()
        cache.update(key0, value0, 0)
        cache.update(key1, value1, 1)
        logits = self.model(
            input_ids=tokens, attention_mask=mask, position_ids=positions, past_key_values=cache
        ).logits
        return logits, *[part for layer in cache.layers for part in (layer.keys, layer.values)]


def export(model, path, takes_positions, dynamo):
    examples = {"input_ids": torch.ones(2, 3).long(), "attention_mask": torch.ones(2, 8).long()}
    axes = [{0: "batch", 1: "tokens"}, {0: "batch", 1: "total"}]
    for name in CACHES:
        examples[f"past_key_values.{name}"] = torch.randn(2, KEY_HEADS, 5, HEAD_WIDTH)
        axes.append({0: "batch", 2: "past"})
    if takes_positions:
        examples["position_ids"] = torch.arange(5, 8).repeat(2, 1)
        axes.append({0: "batch", 1: "tokens"})

    options = {"dynamic_axes": dict(zip(examples, axes, strict=True)), "opset_version": 18}
    if dynamo:
        options = {"dynamic_shapes": tuple(axes), "external_data": False}
    torch.onnx.export(
        model.eval(),
        tuple(examples.values()),
        path,
        input_names=list(examples),
        output_names=["logits"] + [f"present.{name}" for name in CACHES],
        dynamo=dynamo,
        **options,
    )

    # The exporter's notes are most of the file, and name paths of this machine.
    exported = onnx.load(path)
    graph = exported.graph
    for item in [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]:
        del item.metadata_props[:]
    del graph.value_info[:]
    onnx.save(exported, path)


def generate(path, takes_positions):
    session = onnxruntime.InferenceSession(path)
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, MASK.shape)
    positions = np.maximum(MASK.cumsum(1) - 1, 0)
    caches = [np.zeros((2, KEY_HEADS, 0, HEAD_WIDTH), np.float32)] * len(CACHES)
    runs = []
    for end, length in zip(np.cumsum(RUN_LENGTHS), RUN_LENGTHS, strict=True):
        feed = {"input_ids": tokens[:, end - length : end], "attention_mask": MASK[:, :end]}
        if takes_positions:
            feed["position_ids"] = positions[:, end - length : end]
        past = {f"past_key_values.{name}": c for name, c in zip(CACHES, caches, strict=True)}
        logits, *caches = session.run(None, feed | past)
        inputs = {name: value.tolist() for name, value in feed.items()}
        runs.append({"inputs": inputs, "logits": logits.astype(float).round(7).ravel().tolist()})
    return runs


def main():
    onnxruntime.disable_telemetry_events()
    torch.manual_seed(0)
    llama = {"hidden_size": 16, "intermediate_size": 12, "num_key_value_heads": KEY_HEADS}
    models = {
        "llama": Decoder("llama", num_attention_heads=4, **llama),
        "gpt2": Decoder("gpt2", num_attention_heads=KEY_HEADS, hidden_size=8),
    }
    runs = {}
    for name, model in models.items():
        # GPT-2 is left to count its positions from the length of the cache.
        takes_positions = name == "llama"
        for exporter in ("default", "legacy"):
            path = HERE / f"{name}-{exporter}.onnx"
            export(model, path, takes_positions, dynamo=exporter == "default")
            runs[path.name] = generate(path, takes_positions)
    (HERE / "runs.json").write_text(json.dumps(runs) + "\n")


if __name__ == "__main__":
    main()
