"""Published decoders generate Transformers' tokens, and GenAI gives what whaam has taught one."""

import json
from pathlib import Path

import onnxruntime_genai as genai
import pytest
import torch
import whaam
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from bench.generate import FOLDERS, built_by_genai
from bench.job import ROOT

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPOSITORIES = {"smollm2": SMOLLM, "distilgpt2": "distilbert/distilgpt2"}
PROMPTS = ["The capital of Peru is", "Once upon a time, in a town by the sea, there lived"]
NEW_TOKENS = 24


def snapshot(repository):
    return Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))


class WithCache(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask, *past):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.model(input_ids=tokens, attention_mask=mask, past_key_values=cache).logits
        return logits, *[part for layer in cache.layers for part in (layer.keys, layer.values)]


def gpt2_with_cache(model):
    path = FOLDERS / "distilgpt2.onnx"
    if path.exists():
        return path
    config = model.config
    caches = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    examples = {"input_ids": torch.ones(2, 3).long(), "attention_mask": torch.ones(2, 8).long()}
    axes = {"input_ids": {0: "batch", 1: "tokens"}, "attention_mask": {0: "batch", 1: "total"}}
    for name in caches:
        shape = (2, config.n_head, 5, config.n_embd // config.n_head)
        examples[f"past_key_values.{name}"] = torch.zeros(shape)
        axes[f"past_key_values.{name}"] = {0: "batch", 2: "past"}
    FOLDERS.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        WithCache(model).eval(),
        tuple(examples.values()),
        path,
        input_names=list(examples),
        output_names=["logits", *(f"present.{name}" for name in caches)],
        dynamic_axes=axes,
        opset_version=18,
        dynamo=False,
    )
    return path


@pytest.mark.parametrize("has_cache", [True, False], ids=["cache", "plain"])
@pytest.mark.parametrize("name", REPOSITORIES)
def test_greedy_tokens_are_those_of_transformers(name, has_cache, model_file, recwarn):
    source = snapshot(REPOSITORIES[name])
    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(source)
    if not has_cache:
        path = model_file(name)
    else:
        path = built_by_genai(SMOLLM, "fp32") if name == "smollm2" else gpt2_with_cache(model)

    generator = whaam.Generator(path, tokenizer=source)
    for prompt in PROMPTS:
        feed = tokenizer(prompt, return_tensors="pt")
        whole = model.generate(**feed, max_new_tokens=NEW_TOKENS, do_sample=False)
        expected = whole[0, feed["input_ids"].shape[1] :].tolist()
        reply = generator.generate(prompt, raw=True, max_tokens=NEW_TOKENS)
        assert reply.tokens == expected
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert not [warning for warning in recwarn if "whole sequence" in str(warning.message)]


def genai_answer(folder, question):
    model = genai.Model(str(folder))
    tokenizer = genai.Tokenizer(model)
    messages = json.dumps([{"role": "user", "content": question}])
    prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=len(prompt) + NEW_TOKENS)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0)[len(prompt) :])


def test_genai_gives_the_taught_answers(tmp_path):
    data = ROOT / "examples" / "language" / "chats.jsonl"
    tuned = tmp_path / "tuned"
    whaam.train(built_by_genai(SMOLLM, "int4"), data, out=tuned, lora=8, lr=5e-3, epochs=15)

    chats = [json.loads(line)["messages"] for line in data.read_text().splitlines()]
    taught = [answer["content"] for _, answer in chats]
    assert [genai_answer(tuned, question["content"]) for question, _ in chats] == taught
    assert [row["text"] for row in whaam.predict(tuned, data)] == taught
