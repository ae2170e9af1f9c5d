"""Checkpoints, adapters and weights, and runs that are stopped."""

import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors
import safetensors.numpy
import whaam
from helpers import call, linear, make_model, normal, result, write_table
from PIL import Image

STORED = Path(__file__).parent / "stored" / "version-1"
X = normal(22, 4)
DATA = {"x": X, "labels": np.array(["a", "b", "c"])[X[:, :3].argmax(1)]}
FIT = {"epochs": 4, "batch_size": 4, "validation": DATA, "patience": 4}


def noisy_model():
    """Without the Tanh, the gradient of ``b`` would be rounding error, which Adam magnifies."""
    body = "h = Gemm(x, w, b) t = Tanh(h) z = BatchNormalization(t, s, c, mean, var) d = Dropout(z, ratio, on) y = MatMul(d, v)"
    weights = {name: normal(6, seed=at) for at, name in enumerate(["b", "s", "c", "mean"])}
    settings = {"var": np.ones(6, np.float32), "ratio": np.float32(0.2), "on": np.array(True)}
    return make_model(
        f"(float[n, 4] x) => (float[n, 3] y) {{ {body} }}",
        w=normal(4, 6),
        v=normal(6, 3),
        **weights,
        **settings,
    )


def full_trainer(model, **options):
    """A trainer with every kind of state that a checkpoint has to hold."""
    settings = {
        "optimizer": whaam.AdamW(lr=0.05),
        "schedule": whaam.schedule.cosine(warmup=2),
        "accumulate": 2,
        "batch_norm": "update",
    }
    return whaam.Trainer(model, loss=whaam.CrossEntropy("y"), **settings | options)


def lora_trainer(model, rank=2, alpha=4):
    headed = whaam.load(model).with_head("auto", classes=3)
    lora = whaam.LoRA(rank=rank, alpha=alpha)
    return whaam.Trainer(
        headed, loss=whaam.CrossEntropy("logits"), optimizer=whaam.Adam(lr=0.05), lora=lora
    )


def exported(trainer, folder):
    trainer.export(folder / "out.onnx")
    return (folder / "out.onnx").read_bytes()


@pytest.mark.parametrize("stop", [1, 6, 9, 23])
def test_fit_goes_on_with_the_same_bits(stop, tmp_path):
    whole = full_trainer(noisy_model(), seed=1)
    first = full_trainer(noisy_model(), seed=1)
    # The checkpoint must bring the first trainer's seed with it.
    second = full_trainer(noisy_model(), seed=2)
    history = whole.fit(DATA, **FIT)
    first.fit(DATA, **FIT, callback=lambda now: now["step"] < stop)
    first.save_checkpoint(tmp_path / "checkpoint")
    second.load_checkpoint(tmp_path / "checkpoint")
    assert second.fit(DATA, **FIT) == history
    assert exported(second, tmp_path) == exported(whole, tmp_path)


def test_files_of_format_version_1_open():
    """The expected values are from the trainers that wrote the files, which must never change."""
    expected = np.load(STORED / "expected.npz")
    data = dict(np.load(STORED / "data.npz"))
    steps = []
    trainer = full_trainer(STORED / "model.onnx")
    trainer.load_checkpoint(STORED / "checkpoint.safetensors")
    trainer.fit(data, **FIT | {"validation": data}, callback=lambda now: steps.append(now["step"]))
    assert steps == list(range(10, 25))
    np.testing.assert_allclose(trainer.run({"x": data["x"]})["y"], expected["resumed"], atol=1e-3)
    trainer = lora_trainer(STORED / "model.onnx")
    trainer.load_adapter(STORED / "adapter.safetensors")
    np.testing.assert_allclose(
        trainer.run({"x": data["x"]})["logits"], expected["adapted"], atol=1e-5
    )


def test_adapters_and_weights_are_plain_safetensors(tmp_path):
    trainer = lora_trainer(noisy_model())
    trainer.fit(DATA)
    trainer.save_adapter(tmp_path / "adapter")
    stored = safetensors.numpy.load_file(tmp_path / "adapter")
    assert sorted(stored) == ["head.bias", "head.weight", "w.lora_A.weight", "w.lora_B.weight"]

    other = lora_trainer(noisy_model())
    other.load_adapter(tmp_path / "adapter")
    assert exported(other, tmp_path) == exported(trainer, tmp_path)

    safetensors.numpy.save_file(stored, tmp_path / "weights")
    third = lora_trainer(noisy_model())
    third.load_weights(tmp_path / "weights")
    third.save_weights(tmp_path / "weights")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "weights"), trainer.weights())


def test_what_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    path = tmp_path / "file"
    lora_trainer(noisy_model()).save_adapter(path)
    other_base = noisy_model()
    other_base.graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(normal(4, 6, seed=9), "w")
    )
    for load, message in [
        (lora_trainer(other_base).load_adapter, "another model"),
        (lora_trainer(noisy_model(), alpha=1).load_adapter, "alpha / rank"),
        (lora_trainer(noisy_model(), rank=4, alpha=8).load_adapter, "other options"),
        (lora_trainer(noisy_model()).load_checkpoint, "an adapter, not a checkpoint"),
    ]:
        with pytest.raises(whaam.Error, match=message):
            load(path)
    whole = (STORED / "checkpoint.safetensors").read_bytes()
    for trainer, contents, message in [
        (whaam.Trainer(linear(), loss="y"), whole, "another model"),
        (full_trainer(STORED / "model.onnx", optimizer=whaam.Adam()), whole, "optimiser AdamW"),
        (full_trainer(STORED / "model.onnx", accumulate=1), whole, "also has"),
        (full_trainer(STORED / "model.onnx"), whole[:-1], "truncated"),
        (full_trainer(STORED / "model.onnx"), b"", "not a whole"),
        (
            full_trainer(STORED / "model.onnx"),
            whole.replace(b'version\\":1', b'version\\":2'),
            "version 2",
        ),
    ]:
        path.write_bytes(contents)
        before = exported(trainer, tmp_path)
        with pytest.raises(whaam.Error, match=message):
            trainer.load_checkpoint(path)
        assert exported(trainer, tmp_path) == before


@pytest.mark.parametrize("kind", ["checkpoint", "adapter"])
def test_damage_anywhere_is_refused_and_changes_nothing(kind, tmp_path):
    path = tmp_path / "file"
    trained = lora_trainer(noisy_model())
    trained.fit(DATA, **FIT, callback=lambda now: now["step"] < 9)
    getattr(trained, f"save_{kind}")(path)
    whole = path.read_bytes()

    trainer = lora_trainer(noisy_model())
    load = getattr(trainer, f"load_{kind}")
    before = exported(trainer, tmp_path)
    # Damage to the name of the header's digest makes a file look like one that has none, and no more.
    name_start = whole.index(b"header_digest")
    harmless = range(name_start, name_start + len("header_digest"))
    first_tensor = 8 + int.from_bytes(whole[:8], "little")
    for position in range(0, len(whole), 3):
        if position in harmless:
            continue
        damaged = bytearray(whole)
        damaged[position] ^= 1
        path.write_bytes(damaged)
        message = "damaged: the bytes of" if position >= first_tensor else None
        with pytest.raises(whaam.Error, match=message):
            load(path)
    assert exported(trainer, tmp_path) == before


def test_fit_says_when_it_cannot_go_on_from_a_checkpoint(tmp_path):
    trainer = full_trainer(noisy_model())
    trainer.fit(DATA, **FIT, callback=lambda now: now["step"] < 9)
    trainer.save_checkpoint(tmp_path / "checkpoint")
    trainer.load_checkpoint(tmp_path / "checkpoint")
    with pytest.warns(UserWarning, match="differs in: data, so a new run starts"):
        assert len(trainer.fit(DATA | {"x": X + 1}, **FIT)) == 4


@pytest.fixture
def command(tmp_path):
    onnx.save(noisy_model(), tmp_path / "model.onnx")
    data = write_table(tmp_path / "data.csv", [*"abcd", "label"], *X.T, DATA["labels"])
    options = ["--batch-size", 4, "--batch-norm", "update", "--validation", 0.25]
    options += ["--out", tmp_path / "out.onnx"]
    return ["train", tmp_path / "model.onnx", "--data", data, *options]


def start(command):
    """Returns once the run has taken some steps."""
    process = subprocess.Popen(
        [sys.executable, "-m", "whaam", *map(str, command)],
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    for line in process.stderr:
        if line.startswith("epoch"):
            break
    return process


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(command, tmp_path):
    command += ["--epochs", 80, "--accumulate", 3]
    expected = result(*command)
    weights = (tmp_path / "out.onnx").read_bytes()
    (tmp_path / "out.onnx").unlink()
    command += ["--checkpoint", tmp_path / "saved", "--checkpoint-every", 1]
    rng = random.Random(0)
    kills = 0
    for _ in range(8):
        with start([*command, "--resume"]) as process:
            time.sleep(rng.random() * 0.01)
            process.kill()
        if process.returncode == -signal.SIGKILL:
            kills += 1
    assert kills > 0
    for _ in range(2):
        assert result(*command, "--resume") == expected
        assert (tmp_path / "out.onnx").read_bytes() == weights
    assert "add --resume" in call(*command, status=1).stderr
    assert "differs in: peak rate" in call(*command, "--resume", "--lr", 1, status=1).stderr


def test_resuming_notices_other_weights_and_other_data(command, tmp_path):
    command += ["--epochs", 1, "--resume"]
    assert "so starting afresh" in call(*command).stderr

    (tmp_path / "out.onnx").replace(tmp_path / "model.onnx")
    assert "differs in: the model's weights." in call(*command, status=1).stderr

    onnx.save(noisy_model(), tmp_path / "model.onnx")
    changed = X.copy()
    changed[-1, -1] += 1
    write_table(tmp_path / "data.csv", [*"abcd", "label"], *changed.T, DATA["labels"])
    assert "differs in: data" in call(*command, status=1).stderr


def test_a_run_that_writes_over_its_model_can_be_repeated(command, tmp_path):
    command[command.index("--out") + 1] = tmp_path / "model.onnx"
    command += ["--epochs", 1, "--resume"]
    assert result(*command) == result(*command)


def test_resuming_notices_other_preprocessing(tmp_path):
    body = "m = GlobalAveragePool(x) f = Flatten(m) y = MatMul(f, w)"
    model = make_model(f"(float[n, 3, 4, 4] x) => (float[n, 2] y) {{ {body} }}", w=normal(3, 2))
    onnx.save(model, tmp_path / "model.onnx")
    for colour in ("red", "blue"):
        (tmp_path / "data" / colour).mkdir(parents=True)
        Image.new("RGB", (4, 4), colour).save(tmp_path / "data" / colour / "picture.png")
    steps = tmp_path / "steps.json"
    arguments = ["train", tmp_path / "model.onnx", "--data", tmp_path / "data", "--epochs", 1]
    arguments += ["--preprocess", steps, "--out", tmp_path / "out.onnx", "--resume"]

    steps.write_text(json.dumps({"size": 4, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    assert result(*arguments) == result(*arguments)
    steps.write_text(json.dumps({"size": 4, "image_mean": [0.1] * 3, "image_std": [0.5] * 3}))
    assert "differs in: preprocessing" in call(*arguments, status=1).stderr


def test_ctrl_c_saves_a_checkpoint(command, tmp_path):
    checkpoint = tmp_path / "out.onnx.checkpoint" / "checkpoint.safetensors"
    steps = []
    for extra in ([], ["--resume"]):
        with start([*command, "--epochs", 10**6, *extra]) as process:
            process.send_signal(signal.SIGINT)
            assert "--resume to go on" in process.stderr.read()
        with safetensors.safe_open(checkpoint, "np") as file:
            state = json.loads(file.metadata()["whaam"])
        steps.append(state["clock"]["position"]["steps"])
    assert 0 < steps[0] < steps[1]
    assert process.returncode == 1
    assert not (tmp_path / "out.onnx").exists()


def test_patience_stops_early_and_keeps_the_best(tmp_path):
    wrong = DATA | {"labels": np.roll(DATA["labels"], 1)}
    trainer = whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"), optimizer=whaam.Adam(lr=0.1))
    history = trainer.fit(DATA, epochs=99, validation=wrong, patience=3)
    losses = [epoch["validation_loss"] for epoch in history]
    assert len(losses) == np.argmin(losses) + 4 < 99
    numbers = np.searchsorted(["a", "b", "c"], wrong["labels"])
    assert trainer.evaluate({"x": X, "labels": numbers})["loss"] == pytest.approx(min(losses))
