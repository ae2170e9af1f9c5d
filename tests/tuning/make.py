"""Writes small language models with adapters, and what PEFT and TRL compute from them."""

import json
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import onnx
import peft
import tokenizers
import torch
import transformers
import trl

HERE = Path(__file__).parent
PROBE = [5, 9, 3, 17, 11, 30, 8]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    # PyTorch keeps this row of the embedding from training, so it must be one that no text has.
    "pad_token_id": 39,
}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1}
# Each model's settings, its exports, and its adapter.
MODELS = {
    "llama": (
        GROUPED,
        ["default", "legacy", "genai"],
        {
            "target_modules": ["q_proj", "v_proj", "o_proj", "gate_proj", "down_proj"],
            "rank_pattern": {"layers.1.self_attn.v_proj": 2},
            "alpha_pattern": {"down_proj": 3},
            "use_rslora": True,
        },
    ),
    "phi3": (
        GROUPED | {"original_max_position_embeddings": 64},
        ["genai"],
        {"target_modules": "all-linear"},
    ),
    "gpt2": ({"n_inner": 32}, ["legacy"], {"target_modules": "all-linear", "fan_in_fan_out": True}),
}

# The prompts, the chosen answers and the rejected ones.
TRIPLES = [
    ("is the sky", " blue", " green or red"),
    ("say th", "e word", "at"),
    ("a cat", " sat on the mat", " sat by a dog</s>"),
    ("a prompt that is long enough to fill it all up", " yes", " no"),
    ("the end", " is here at last and goes on and on", " no"),
]
MAX_LENGTH = 30
LEARNING_RATE = 0.05


def said(role, content):
    return [{"role": role, "content": content}]


FORMS = {
    "texts": lambda p, c, r: {"prompt": p, "chosen": c, "rejected": r},
    "whole texts": lambda p, c, r: {"chosen": p + c, "rejected": p + r},
    "messages": lambda p, c, r: {
        "prompt": said("user", p),
        "chosen": said("assistant", c),
        "rejected": said("assistant", r),
    },
    "whole chats": lambda p, c, r: {
        "chosen": said("user", p) + said("assistant", c),
        "rejected": said("user", p) + said("assistant", r),
    },
}


def small_tokenizer():
    """Letters and a few merges, so that a token may span the end of a prompt."""
    merges = [("t", "h"), ("th", "e"), (" ", "a"), (" ", "s"), ("o", "n")]
    tokens = ["<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz :\n", *map("".join, merges)]
    model = tokenizers.models.BPE({token: id for id, token in enumerate(tokens)}, merges)
    inner = tokenizers.Tokenizer(model)
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=TEMPLATE, **special
    )


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


def export(model, path, dynamo):
    names = ["input_ids", "attention_mask"]
    axes = {0: "batch", 1: "tokens"}
    options = {"dynamic_axes": dict.fromkeys([*names, "logits"], axes), "opset_version": 18}
    if dynamo:
        options = {"dynamic_shapes": (axes, axes), "external_data": False}
    examples = (torch.ones(2, 3).long(), torch.ones(2, 3).long())
    options |= {"input_names": names, "output_names": ["logits"], "dynamo": dynamo}
    torch.onnx.export(Wrapper(model).eval(), examples, path, **options)

    # The exporter's notes are most of the file, and its stack traces name paths of this machine.
    exported = onnx.load(path)
    for node in exported.graph.node:
        kept = [entry for entry in node.metadata_props if "stack_trace" not in entry.key]
        del node.metadata_props[:]
        node.metadata_props.extend(kept if node.op_type == "MatMul" else [])
    del exported.graph.value_info[:]
    onnx.save(exported, path)


def build_for_genai(source, scratch):
    out = source / "genai"
    arguments = ["-i", source, "-o", out, "-p", "fp32", "-e", "cpu", "-c", scratch]
    sys.argv = ["builder", *map(str, arguments)]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    exported = onnx.load(out / "model.onnx", load_external_data=False)
    del exported.graph.value_info[:]
    onnx.save(exported, out / "model.onnx")


def last_logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([PROBE])).logits[0, -1].double().round(decimals=6).tolist()


def write_model(kind, scratch):
    """Returns the logits with its adapter."""
    settings, exports, lora = MODELS[kind]
    folder = HERE / kind
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(SIZES | settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        # Norms and biases start as ones and zeros, and the exporters would merge equal ones.
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    for name in exports:
        if name == "genai":
            build_for_genai(folder, scratch)
        else:
            export(model, folder / f"{name}.onnx", dynamo=name == "default")

    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **lora)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder / "peft")
    (folder / "peft" / "README.md").unlink()
    return last_logits(adapted)


def tune_on_pairs(rows, scratch):
    """Three steps of plain SGD, each on all pairs."""
    model, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(HERE / "llama") for _ in range(2)
    )
    settings = trl.DPOConfig(
        output_dir=scratch,
        max_length=MAX_LENGTH,
        per_device_train_batch_size=len(rows),
        per_device_eval_batch_size=len(rows),
        num_train_epochs=3,
        optim="sgd",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    data = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(
        model,
        reference,
        settings,
        train_dataset=data,
        eval_dataset=data,
        processing_class=small_tokenizer(),
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    trainer.evaluate()
    final = trainer.state.log_history[-1]
    return {
        "rows": rows,
        "losses": losses,
        "loss": final["eval_loss"],
        "accuracy": final["eval_rewards/accuracies"],
        "logits": last_logits(model),
    }


def main():
    results = {"probe": PROBE, "max_length": MAX_LENGTH, "lr": LEARNING_RATE}
    with tempfile.TemporaryDirectory() as scratch:
        results["adapted"] = {kind: write_model(kind, scratch) for kind in MODELS}
        results["pairs"] = {
            name: tune_on_pairs([form(*triple) for triple in TRIPLES], scratch)
            for name, form in FORMS.items()
        }
    (HERE / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
