"""LoRA on language models: its results beside PEFT's and TRL's, and the memory that it takes."""

import json
import subprocess
import sys

import datasets
import numpy as np
import pytest
import torch
import trl
import whaam
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import lora
from bench.checks import random_llama
from bench.checks.test_generation import REPOSITORIES, SMOLLM, built_by_genai, snapshot
from bench.job import ROOT

SMALL = ROOT / "tests" / "tuning"
SMALL_EXPORTS = [
    "llama/default.onnx",
    "llama/legacy.onnx",
    "llama/genai",
    "phi3/genai",
    "gpt2/legacy.onnx",
]
TOKENS = np.random.default_rng(0).integers(2, 39, (2, 9))
BATCH = {"input_ids": TOKENS, "attention_mask": np.ones_like(TOKENS)}
MIB = 1 << 20
# A process's own peak. That of getrusage would include its parent's.
MEASURED_COMMAND = """
import json, sys, whaam
from bench.worker import memory_mb
model, data, options = json.loads(sys.argv[1])
whaam.train(model, data, **options)
print(memory_mb("VmHWM") * 1e6)
"""


@pytest.fixture(params=[*SMALL_EXPORTS, "smollm2", "distilgpt2", "smollm2-genai"])
def export_and_source(request, model_file):
    if request.param in SMALL_EXPORTS:
        return SMALL / request.param, SMALL / request.param.split("/")[0]
    if request.param == "smollm2-genai":
        return built_by_genai(SMOLLM, "fp32"), SMOLLM
    return model_file(request.param), REPOSITORIES[request.param]


def load(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


def assert_same_logits(trainer, adapted, show):
    with torch.no_grad():
        expected = adapted(torch.from_numpy(TOKENS)).logits.numpy()
        with adapted.disable_adapter():
            unadapted = adapted(torch.from_numpy(TOKENS)).logits.numpy()
    error = np.abs(trainer.run(BATCH)["logits"] - expected).max()
    change = np.abs(expected - unadapted).max()
    show(f"the logits differ by {error:.1e}, and the adapter changes them by {change:.1e}")
    assert error < 1e-3 < 0.1 < change


def trainer_of(export):
    adapters = whaam.LoRA(rank=4, alpha=8)
    optimizer = whaam.AdamW(lr=5e-3)
    return whaam.Trainer(export, loss=whaam.NextToken("logits"), lora=adapters, optimizer=optimizer)


def test_adapters_go_to_peft_and_come_from_it(export_and_source, tmp_path, show, recwarn):
    export, source = export_and_source
    trainer = trainer_of(export)
    for _ in range(2):
        trainer.step(BATCH)
    trainer.save_adapter(tmp_path / "whaam", format="peft")
    assert_same_logits(trainer, PeftModel.from_pretrained(load(source), tmp_path / "whaam"), show)
    assert not [warning for warning in recwarn if "peft" in warning.filename]

    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
    adapted = get_peft_model(load(source), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    adapted.save_pretrained(tmp_path / "peft")
    trainer.load_adapter(tmp_path / "peft")
    assert_same_logits(trainer, adapted.eval(), show)


def test_preference_tuning_takes_trls_steps(model_file, tmp_path, show):
    chats = lora.chats(6)
    rows = [
        {"prompt": chat[:1], "chosen": chat[1:], "rejected": other[1:]}
        for chat, other in zip(chats[:3], chats[3:], strict=True)
    ]
    rate = 0.01
    options = {"lora": 4, "optimizer": "sgd", "schedule": "constant", "warmup": 0}
    options |= {"tokenizer": snapshot(SMOLLM), "max_length": 96, "out": tmp_path / "out.onnx"}
    export = model_file("smollm2")
    whaam.train(export, rows[:1], epochs=1, lr=0, adapter_out=tmp_path / "start", **options)
    result = whaam.train(export, rows, epochs=2, lr=rate, adapter_out=tmp_path / "end", **options)

    model = PeftModel.from_pretrained(load(SMOLLM), tmp_path / "start", is_trainable=True)
    settings = trl.DPOConfig(
        output_dir=tmp_path,
        max_length=96,
        per_device_train_batch_size=len(rows),
        num_train_epochs=2,
        optim="sgd",
        learning_rate=rate,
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
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    trainer = trl.DPOTrainer(model, args=settings, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    np.testing.assert_allclose([epoch["loss"] for epoch in result["history"]], losses, atol=1e-4)

    # B starts at zero, so under plain SGD it is the sum of its gradients.
    model.load_adapter(tmp_path / "end", "whaam")
    parameters = {name: value.detach() for name, value in model.named_parameters()}
    errors = [
        float((parameters[name.replace("default", "whaam")] - value).norm() / value.norm())
        for name, value in parameters.items()
        if "lora_B.default" in name
    ]
    show(f"losses {losses}, and gradients within {max(errors):.1e}")
    assert max(errors) < 1e-3


def test_chats_of_mixed_lengths_have_pefts_losses_in_a_third_of_its_memory(show):
    results = lora.race(lora.Settings())
    show(lora.describe(results))
    np.testing.assert_allclose(results["whaam"].losses, results["peft"].losses, atol=1e-3)
    assert results["whaam"].peak_mb < results["peft"].peak_mb / 3


def peak_of_training(model, data, **options):
    arguments = json.dumps([model, data, {"lora": 8, "epochs": 1, **options}], default=str)
    command = [sys.executable, "-c", MEASURED_COMMAND, arguments]
    return float(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def test_the_int4_folder_trains_in_400_mib(tmp_path, show):
    rows = [
        {"text": f"Chat {row}. " + "The baker walks past the library. " * 12} for row in range(6)
    ]
    options = {"batch_size": 2, "max_length": 64, "out": tmp_path / "tuned"}
    peak = peak_of_training(built_by_genai(SMOLLM, "int4"), rows, **options)
    show(f"{peak / MIB:.0f} MiB")
    assert peak < 400 * MIB


def test_an_int4_llama_of_a_billion_parameters_trains_in_2_gib(tmp_path, show):
    tokens = np.random.default_rng(0).integers(0, random_llama.VOCABULARY, (1, 512))
    np.savez(tmp_path / "data.npz", input_ids=tokens, attention_mask=np.ones_like(tokens))
    try:
        model = random_llama.write(tmp_path)
        peak = peak_of_training(model, tmp_path / "data.npz", out=tmp_path / "tuned.onnx")
    finally:
        # pytest would keep them, and they take 1.5 GB.
        for file in tmp_path.iterdir():
            file.unlink()
    show(f"{peak / MIB:.0f} MiB")
    assert peak < 2048 * MIB
