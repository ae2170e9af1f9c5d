"""Writes a small GPT-2 and Llama as Optimum and PyTorch export them, and Transformers' tokens."""

import json
import os
import shutil
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import torch
import transformers
from optimum.exporters.onnx import export, onnx_export_from_model
from optimum.exporters.onnx.model_configs import GPT2OnnxConfig
from optimum.onnx import merge_decoders

HERE = Path(__file__).parent / "optimum"
PROMPTS = [[5, 9, 3, 17, 11, 30, 8], [4], [7, 7, 21]]
SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 24,
    "initializer_range": 0.5,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def random_model(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        # Norms and biases start equal, which those of a trained model are not.
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def export_in_parts(model, folder):
    """The three files of Optimum 1's `--legacy`: for the prompt, for later tokens, and both."""
    paths = [folder / "decoder_model.onnx", folder / "decoder_with_past_model.onnx"]
    for path, takes_past in zip(paths, (False, True), strict=True):
        config = GPT2OnnxConfig(
            model.config, task="text-generation", use_past=True, use_past_in_inputs=takes_past
        )
        export(model, config, path)
    merge_decoders(*paths, save_path=folder / "decoder_model_merged.onnx")
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)


def export_plain(model, folder):
    model.config.use_cache = False
    feed = {key: torch.ones(2, 8, dtype=torch.long) for key in ("input_ids", "attention_mask")}
    axes = {key: {0: "batch", 1: "sequence"} for key in feed}
    path = folder / "model.onnx"
    options = {"dynamic_shapes": axes, "output_names": ["logits"], "external_data": False}
    torch.onnx.export(model, (), path, kwargs=feed, **options)
    model.config.save_pretrained(folder)


def export_with_past(model, folder):
    onnx_export_from_model(model, folder, task="text-generation-with-past", do_validation=False)


def strip_notes(path):
    """The exporter's notes are most of the file, and name paths of this machine."""
    model = onnx.load(path)
    graph = model.graph
    for item in [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]:
        del item.metadata_props[:]
    del graph.value_info[:]
    onnx.save(model, path)


def greedy_tokens(model, prompt):
    ids = torch.tensor([prompt])
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12)
    return whole[0, len(prompt) :].tolist()


def main():
    shutil.rmtree(HERE, ignore_errors=True)
    llama = {"intermediate_size": 12, "num_key_value_heads": 2}
    results = {}
    for name, model, write in [
        ("gpt2-parts", random_model("gpt2", n_inner=12), export_in_parts),
        ("gpt2-plain", random_model("gpt2", n_inner=12), export_plain),
        ("llama", random_model("llama", **llama), export_with_past),
        ("llama-plain", random_model("llama", **llama), export_plain),
    ]:
        results[name] = [{"prompt": ids, "tokens": greedy_tokens(model, ids)} for ids in PROMPTS]
        (HERE / name).mkdir(parents=True)
        write(model, HERE / name)
        for path in (HERE / name).glob("*.onnx"):
            strip_notes(path)
    (HERE / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
