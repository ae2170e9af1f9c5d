"""Writes small random decoders with ONNX Runtime GenAI's builder, and what they compute."""

import json
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import tokenizers
import torch
import transformers

HERE = Path(__file__).parent / "genai"
PROMPT = [5, 9, 3, 17, 11, 30, 8]
NEW_TOKENS = 12
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
SIZES = {
    # The builder takes any layer with this many outputs for the last one.
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
# With tied embeddings, a random Gemma only repeats its last token.
GEMMA = WINDOWS | {"tie_word_embeddings": False}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
GPT_OSS = EXPERTS | {"sliding_window": 4, "layer_types": ["sliding_attention"]}
LFM2_MOE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "tie_word_embeddings": False,
    "num_dense_layers": 0,
    "layer_types": ["full_attention"] * 2,
}
# The kind of model, its settings, and the builder's precision and provider.
MODELS = {
    "llama-int4": ("llama", {"vocab_size": 258, "max_position_embeddings": 1200}, "int4", "cpu"),
    "llama-f16": ("llama", {}, "fp16", "cuda"),
    "mistral": ("mistral", WINDOWS | {"layer_types": ["sliding_attention"] * 2}, "fp32", "cpu"),
    "phi": ("phi", {"hidden_size": 64, "head_dim": 32, "num_hidden_layers": 1}, "int4", "cpu"),
    "phi3": ("phi3", {"original_max_position_embeddings": 64}, "int4", "cpu"),
    "phi3-long": (
        "phi3",
        {"original_max_position_embeddings": 12, "rope_parameters": LONG_ROPE},
        "int4",
        "cpu",
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0}, "int4", "cpu"),
    "gemma3": ("gemma3_text", GEMMA, "int4", "cpu"),
    "qwen3": ("qwen3", {}, "int4", "cpu"),
    # For a GPU, the norms of the queries and the keys are a part of GroupQueryAttention.
    "qwen3-f16": ("qwen3", {"num_hidden_layers": 1}, "fp16", "cuda"),
    "gpt-oss": ("gpt_oss", GPT_OSS, "fp32", "cpu"),
    "lfm2-moe": ("lfm2_moe", LFM2_MOE, "int4", "cpu"),
}
# This one keeps its tokenizer.
WHOLE_FOLDER = "llama-int4"


def byte_tokenizer():
    """A token for each byte, so that most characters take several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: id for id, token in enumerate(["<s>", "</s>", *alphabet])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def read_config(*arguments, read=transformers.AutoConfig.from_pretrained, **options):
    """The builder expects Gemma 3's rotary settings where Transformers 4 had them."""
    config = read(*arguments, **options)
    if isinstance(config, transformers.Gemma3TextConfig):
        config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
        config.rope_parameters = config.rope_parameters["full_attention"]
    return config


def build(name, scratch):
    kind, settings, precision, provider = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(SIZES | settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        # Norms and biases start as ones and zeros, which would hide a mistake in their use.
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    source = scratch / name
    model.save_pretrained(source)
    byte_tokenizer().save_pretrained(source)

    out = HERE / name
    shutil.rmtree(out, ignore_errors=True)
    arguments = ["-i", source, "-o", out, "-p", precision, "-e", provider, "-c", scratch / "cache"]
    sys.argv = ["builder", *map(str, arguments)]
    with mock.patch.object(transformers.AutoConfig, "from_pretrained", read_config):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    if name != WHOLE_FOLDER:
        for file in [*out.glob("tokenizer*"), *out.glob("chat_template*")]:
            file.unlink()
    exported = onnx.load(out / "model.onnx", load_external_data=False)
    del exported.graph.value_info[:]
    onnx.save(exported, out / "model.onnx")
    return model


def runtime_logits(name):
    """A function from tokens to their last logits, by ONNX Runtime."""
    model = onnx.load(HERE / name / "model.onnx")
    for node in model.graph.node:
        for attribute in node.attribute:
            # Level 4 lets the runtime round a matmul's input to 8 bits.
            if attribute.name == "accuracy_level":
                attribute.i = 0
    session = onnxruntime.InferenceSession(model.SerializeToString())
    sizes = json.loads((HERE / name / "genai_config.json").read_text())["model"]["decoder"]

    def logits(tokens):
        ids = np.array([tokens])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        for port in session.get_inputs():
            if port.name == "position_ids":
                feed[port.name] = np.arange(len(tokens))[None]
            elif port.name.startswith("past"):
                room = 8 if "sliding" in port.shape[2] else 0
                dtype = np.float16 if "16" in port.type else np.float32
                feed[port.name] = np.zeros((1, port.shape[1], room, sizes["head_size"]), dtype)
        return session.run(["logits"], feed)[0][0, -1]

    return logits


def record(name, model):
    """The logits after the prompt, and the greedy tokens, each from a run of the whole text."""
    if name == "qwen3-f16":
        # ONNX Runtime has these norms only on a GPU.
        def logits(tokens):
            return model(torch.tensor([tokens])).logits[0, -1].detach().numpy()
    else:
        logits = runtime_logits(name)
    tokens = list(PROMPT)
    while len(tokens) < len(PROMPT) + NEW_TOKENS and tokens[-1] != SIZES["eos_token_id"]:
        tokens.append(int(logits(tokens).argmax()))
    first_logits = logits(PROMPT).astype(float).round(5).tolist()
    return {"prompt": PROMPT, "logits": first_logits, "tokens": tokens[len(PROMPT) :]}


def main():
    with tempfile.TemporaryDirectory() as scratch:
        results = {name: record(name, build(name, Path(scratch))) for name in MODELS}
    (HERE / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
