"""Adapters in PEFT's format, against those that PEFT wrote and the logits that it gives."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
import whaam
from helpers import build, call, normal, run_in_onnxruntime
from onnxruntime.quantization import quantize_dynamic

TUNING = Path(__file__).parent / "tuning"
RESULTS = json.loads((TUNING / "results.json").read_text())
PROBE = np.array([RESULTS["probe"]])
BATCH = {"input_ids": PROBE, "attention_mask": np.ones_like(PROBE)}
EXPORTS = [
    "llama/default.onnx",
    "llama/legacy.onnx",
    "llama/genai",
    "phi3/genai",
    "gpt2/legacy.onnx",
]
LLAMA = TUNING / "llama"


def trainer_of(model, rank=4, alpha=6, **lora):
    loss = whaam.NextToken("logits")
    lora = whaam.LoRA(rank=rank, alpha=alpha, **lora)
    return whaam.Trainer(model, loss=loss, lora=lora, optimizer=whaam.AdamW(lr=0.02))


def logits_of(runner):
    return runner.run(BATCH)["logits"][0, -1]


def read_tensors(folder):
    data = (folder / "adapter_model.safetensors").read_bytes()
    start = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        tensors[name] = np.frombuffer(data[start + first : start + end], "<f4").reshape(
            entry["shape"]
        )
    return tensors


def changes(folder):
    """What the adapter in ``folder`` adds to each module's weight, by PEFT's formula."""
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors = read_tensors(folder)
    found = {}
    for name, a in tensors.items():
        if module := name.endswith(".lora_A.weight") and name.removesuffix(".lora_A.weight"):
            alphas = [
                alpha for key, alpha in config["alpha_pattern"].items() if module.endswith(key)
            ]
            divisor = len(a) ** 0.5 if config.get("use_rslora") else len(a)
            scale = [*alphas, config["lora_alpha"]][0] / divisor
            found[module] = scale * tensors[f"{module}.lora_B.weight"] @ a
    return found


def edited_adapter(tmp_path, **options):
    folder = shutil.copytree(LLAMA / "peft", tmp_path / "edited")
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    return folder


@pytest.fixture
def nameless(tmp_path):
    """The Llama without the exporter's notes, as ONNX Runtime's tools leave it."""
    model = onnx.load(LLAMA / "default.onnx")
    for item in [model.graph, *model.graph.node]:
        del item.metadata_props[:]
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.filterwarnings("ignore:the adapter has alpha")
@pytest.mark.parametrize("export", EXPORTS)
def test_pefts_adapter_gives_its_logits_and_goes_back_unchanged(export, tmp_path):
    kind = export.split("/")[0]
    trainer = trainer_of(TUNING / export)
    trainer.step(BATCH)
    trainer.load_adapter(TUNING / kind / "peft")
    np.testing.assert_allclose(logits_of(trainer), RESULTS["adapted"][kind], atol=2e-5)

    trainer.export(tmp_path / "merged.onnx")
    merged = trainer_of(tmp_path / "merged.onnx")
    np.testing.assert_allclose(logits_of(merged), RESULTS["adapted"][kind], atol=2e-5)

    trainer.save_adapter(tmp_path / "out", format="peft")
    written = changes(tmp_path / "out")
    expected = changes(TUNING / kind / "peft")
    assert set(expected) <= set(written)
    for module, change in written.items():
        np.testing.assert_allclose(change, expected.get(module, 0), atol=1e-6, err_msg=module)
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert {f"base_model.model.{name}" for name in config["target_modules"]} == set(written)
    assert config["fan_in_fan_out"] == (kind == "gpt2")


@pytest.mark.parametrize("targets", [{}, {"targets": ["*q_proj*", "*v_proj*"]}])
def test_an_adapter_from_merged_queries_keys_and_values_fits_other_exports(targets, tmp_path):
    trained = trainer_of(LLAMA / "genai", **targets)
    before = logits_of(trained)
    trained.step(BATCH)
    assert np.abs(logits_of(trained) - before).max() > 0.01
    trained.save_adapter(tmp_path / "peft", format="peft")
    trained.save_adapter(tmp_path / "whaam")
    assert any("k_proj" in module for module in changes(tmp_path / "peft")) == (not targets)

    for export, adapter in [("default.onnx", "peft"), ("genai", "peft"), ("genai", "whaam")]:
        trainer = trainer_of(LLAMA / export, **targets)
        trainer.load_adapter(tmp_path / adapter)
        np.testing.assert_allclose(logits_of(trainer), logits_of(trained), atol=2e-5)


@pytest.mark.filterwarnings("ignore:the adapter has alpha")
def test_a_checkpoint_keeps_the_adapters_that_a_load_has_split(tmp_path):
    trainer = trainer_of(LLAMA / "genai")
    trainer.load_adapter(LLAMA / "peft" / "adapter_model.safetensors")
    trainer.step(BATCH)
    trainer.save_checkpoint(tmp_path / "checkpoint")

    resumed = trainer_of(LLAMA / "genai")
    resumed.load_checkpoint(tmp_path / "checkpoint")
    assert resumed.step(BATCH) == trainer.step(BATCH)


@pytest.mark.filterwarnings("ignore:the adapter has alpha")
def test_layers_without_names_are_found_by_their_place(nameless, tmp_path):
    trainer = trainer_of(nameless)
    trainer.load_adapter(LLAMA / "peft")
    np.testing.assert_allclose(logits_of(trainer), RESULTS["adapted"]["llama"], atol=2e-5)

    with pytest.raises(whaam.Error, match=r"Put its config\.json .* beside it"):
        trainer.save_adapter(tmp_path / "out", format="peft")
    assert not (tmp_path / "out").exists()
    shutil.copy(LLAMA / "config.json", tmp_path)
    trainer.save_adapter(tmp_path / "out", format="peft")
    assert set(changes(LLAMA / "peft")) <= set(changes(tmp_path / "out"))


def test_patterns_match_after_onnxruntimes_quantiser(nameless, tmp_path):
    quantize_dynamic(nameless, tmp_path / "int8.onnx", op_types_to_quantize=["MatMul"])
    named = trainer_of(LLAMA / "default.onnx", targets=["*k_proj*", "*1.mlp.up_proj*"])
    trainer = trainer_of(tmp_path / "int8.onnx", targets=["*k_proj*", "*1.mlp.up_proj*"])
    # The quantised gradients point the same way only if they are those of the same layers.
    expected = named.gradients(BATCH).values()
    for found, right in zip(trainer.gradients(BATCH).values(), expected, strict=True):
        assert np.linalg.norm(found - right) <= 0.2 * np.linalg.norm(right)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"init_lora_weights": "pissa"},
        {"modules_to_save": ["lm_head"]},
        {"peft_type": "IA3"},
        {"an_option_of_the_future": 2},
    ],
)
def test_an_option_that_would_change_the_result_is_refused_by_name(options, tmp_path):
    with pytest.raises(whaam.Error, match=f"adapter_config.json: {next(iter(options))} is"):
        trainer_of(LLAMA / "legacy.onnx").load_adapter(edited_adapter(tmp_path, **options))


def test_an_adapter_that_does_not_fit_changes_nothing(tmp_path):
    trainer = trainer_of(LLAMA / "legacy.onnx", rank=2)
    trainer.step(BATCH)
    before = logits_of(trainer)
    for adapter, message in [
        (TUNING / "gpt2" / "peft", "adapter of another model"),
        (TUNING / "phi3" / "peft", "adapter of another model"),
        (edited_adapter(tmp_path, target_modules=["k_proj"]), "another model.*k_proj"),
        (LLAMA / "peft", "has the rank 4, and this trainer's LoRA only 2"),
        (LLAMA, "has no adapter_config.json"),
    ]:
        with pytest.raises(whaam.Error, match=message):
            trainer.load_adapter(adapter)
        np.testing.assert_array_equal(logits_of(trainer), before)


def test_the_command_writes_either_kind(tmp_path):
    data = tmp_path / "texts.jsonl"
    data.write_text('{"text": "the cat"}\n{"text": "sat on a mat"}\n')
    arguments = ["train", LLAMA / "genai", "--data", data, "--epochs", 2, "--lr", 0.02]
    arguments += ["--lora", 4, "--lora-alpha", 6]
    for name in ["folder", "file.safetensors"]:
        call(*arguments, "--out", tmp_path / "tuned", "--adapter-out", tmp_path / name)
        assert (tmp_path / name).is_dir() == (name == "folder")
        trainer = trainer_of(LLAMA / "genai")
        trainer.load_adapter(tmp_path / name)
        expected = logits_of(trainer_of(tmp_path / "tuned"))
        np.testing.assert_allclose(logits_of(trainer), expected, atol=2e-5)

    others = [
        "--train",
        "*norm*",
        "--out",
        tmp_path / "never",
        "--adapter-out",
        tmp_path / "folder",
    ]
    assert "changes too" in call(*arguments, *others, status=1).stderr
    assert not (tmp_path / "never").exists()


def test_a_gates_results_are_not_kept_for_the_backward_pass():
    layers = [
        f"a{n} = MatMul(x{n}, g{n}) s{n} = Sigmoid(a{n}) h{n} = Mul(a{n}, s{n}) "
        f"b{n} = MatMul(x{n}, u{n}) m{n} = Mul(h{n}, b{n}) x{n + 1} = MatMul(m{n}, d{n})"
        for n in range(8)
    ]
    weights = {}
    for n in range(8):
        weights |= {f"g{n}": normal(4, 256, seed=n), f"u{n}": normal(4, 256, seed=8 + n)}
        weights[f"d{n}"] = normal(256, 4, seed=n) / 64
    batch = {"x0": normal(64, 4)}
    model = build(" ".join(layers), batch, "x8", **weights)
    lean, plain = (
        whaam.Trainer(model, loss="x8", lora=whaam.LoRA(rank=2), passes={"recompute-norms": is_on})
        for is_on in [True, False]
    )
    assert lean.plan(batch)["workspace_bytes"] < 0.65 * plain.plan(batch)["workspace_bytes"]
    for name, gradient in plain.gradients(batch).items():
        np.testing.assert_array_equal(lean.gradients(batch)[name], gradient)


def test_adapters_on_parts_of_a_quantised_layer_run_in_onnxruntime(tmp_path):
    trainer = trainer_of(TUNING.parent / "decoders/genai/llama-int4", targets=["*.[kv]_proj*"])
    before = logits_of(trainer)
    trainer.step(BATCH)
    trainer.export(tmp_path / "tuned.onnx")

    model = onnx.load(tmp_path / "tuned.onnx")
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        # Level 4 lets the runtime round a matmul's input to 8 bits.
        if attribute.name == "accuracy_level":
            attribute.i = 0
    caches = [port.name for port in model.graph.input if port.name.startswith("past")]
    feed = BATCH | dict.fromkeys(caches, np.zeros((1, 1, 0, 16), np.float32))
    found = run_in_onnxruntime(model, feed)["logits"][0, -1]
    np.testing.assert_allclose(found, logits_of(trainer), atol=1e-4)
    assert np.abs(found - before).max() > 0.1


@pytest.mark.parametrize("export", EXPORTS)
def test_a_generator_takes_pefts_adapter_without_a_trainer(export):
    kind = export.split("/")[0]
    options = {"tokenizer": TUNING / kind, "adapter": TUNING / kind / "peft"}
    reply = whaam.Generator(TUNING / export, **options).generate(RESULTS["probe"], max_tokens=1)
    assert list(reply.tokens) == [np.argmax(RESULTS["adapted"][kind])]
