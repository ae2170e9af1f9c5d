"""Weights and optimiser state that are not finite never replace good ones."""

import json
import re

import numpy as np
import onnx
import pytest
import safetensors
import safetensors.numpy
import whaam
from helpers import call, linear, make_model, normal, stored_weights


def root():
    """At an input of zeros, its loss is finite and its gradient is not."""
    body = "h = MatMul(x, w) y = Sqrt(h)"
    return make_model(f"(float[n, 4] x) => (float[n, 1] y) {{ {body} }}", w=1 + abs(normal(4, 1)))


def examples(count, zeros_at=None):
    data = {"x": abs(normal(count, 4)), "labels": abs(normal(count, 1))}
    if zeros_at is not None:
        data["x"][zeros_at] = 0
    return data


def root_command(folder):
    """The arguments of a run whose weights turn NaN after some good steps."""
    onnx.save(root(), folder / "model.onnx")
    np.savez(folder / "data.npz", **examples(64, zeros_at=40))
    arguments = ["train", folder / "model.onnx", "--data", folder / "data.npz", "--loss", "mse"]
    return [*arguments, "--batch-size", 4, "--out", folder / "out.onnx"]


def assert_keeps_its_checkpoint(stderr, path):
    with safetensors.safe_open(path, "np") as file:
        step = json.loads(file.metadata()["whaam"])["clock"]["position"]["steps"]
    assert f"The checkpoint of step {step} is kept in '{path}'" in stderr
    for tensor in safetensors.numpy.load_file(path).values():
        assert np.isfinite(tensor).all()


@pytest.mark.parametrize(
    ("options", "culprit"),
    [
        ([1], "the weight 'w'"),
        ([2], "the weight 'w'"),
        ([1, "--accumulate", 16], "the optimiser's state 'accumulator/w'"),
    ],
    ids=["each step", "every other step", "accumulating"],
)
def test_the_command_keeps_its_last_good_files_and_says_so(options, culprit, tmp_path):
    (tmp_path / "out.onnx").write_text("an earlier result")
    saving = ["--checkpoint", tmp_path, "--checkpoint-every", *options]
    stderr = call(*root_command(tmp_path), *saving, status=1).stderr
    assert "Nothing was written to" in stderr
    assert (tmp_path / "out.onnx").read_text() == "an earlier result"
    assert f"{culprit} has turned NaN" in stderr
    assert_keeps_its_checkpoint(stderr, tmp_path / "checkpoint.safetensors")


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("save", ["save_checkpoint", "save_adapter", "save_weights", "export"])
def test_no_way_of_saving_replaces_a_good_file(save, value, tmp_path):
    trainer = whaam.Trainer(root(), loss=whaam.MSE("y"), lora=whaam.LoRA(rank=1, targets="w"))
    path = tmp_path / "file"
    getattr(trainer, save)(path)
    before = path.read_bytes()
    trainer.set_weights({"w.lora_A.weight": np.float32([[0, value, 0, 0]])})
    with pytest.raises(whaam.Error, match=r"'w.lora_A.weight' has turned NaN.*left as it was"):
        getattr(trainer, save)(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_moment_that_overflows_is_not_saved(tmp_path):
    trainer = whaam.Trainer(linear(), loss="y", optimizer=whaam.Adam())
    trainer.step({"x": normal(1, 4) * np.float32(1e25)})
    assert np.isfinite(trainer.weights()["w"]).all()
    with pytest.raises(whaam.Error, match="the optimiser's state 'second_moment/w' has turned"):
        trainer.save_checkpoint(tmp_path / "file")


def test_a_running_statistic_that_overflows_is_not_exported(tmp_path):
    graph = "(float[n, 2] x) => (float[n, 2] y) { y = BatchNormalization(x, s, b, mean, var) }"
    model = make_model(
        graph, **{name: np.ones(2, np.float32) for name in ("s", "b", "mean", "var")}
    )
    trainer = whaam.Trainer(model, loss="y", batch_norm="update")
    trainer.step({"x": normal(4, 2) * np.float32(1e25)})
    with pytest.raises(whaam.Error, match="the running statistic 'var' has turned"):
        trainer.export(tmp_path / "out.onnx")


def test_an_adapter_that_overflows_its_weight_is_not_exported(tmp_path):
    trainer = whaam.Trainer(root(), loss="y", lora=whaam.LoRA(rank=1, targets="w"))
    trainer.set_weights({name: np.full_like(x, 1e30) for name, x in trainer.weights().items()})
    with pytest.raises(whaam.Error, match="with its adapter, the weight 'w' has turned"):
        trainer.export(tmp_path / "out.onnx")


def test_fit_fails_if_its_last_update_ruins_the_weights():
    trainer = whaam.Trainer(root(), loss=whaam.MSE("y"))
    with pytest.raises(whaam.Error, match="the weight 'w' has turned NaN"):
        trainer.fit(examples(4, zeros_at=3), epochs=1)


def test_fit_falls_back_to_its_best_weights():
    """Validation never reads the second row of the table, so its loss stays finite and falls."""
    graph = "(int64[n] ids) => (float[n, 1] y) { y = Gather(w, ids) }"
    trainer = whaam.Trainer(make_model(graph, w=np.ones((2, 1), np.float32)), loss=whaam.MSE("y"))
    data = {"ids": np.array([0]), "labels": np.zeros((1, 1), np.float32)}
    best = {}

    def ruin_after_two_epochs(progress):
        if progress["epoch"] == 2:
            best.update(trainer.weights())
            trainer.set_weights({"w": best["w"] * np.float32([[1], [np.nan]])})

    with pytest.raises(whaam.Error, match=r"'w' has turned NaN.*the weights of epoch 2 again"):
        trainer.fit(data, epochs=9, validation=data, patience=3, callback=ruin_after_two_epochs)
    np.testing.assert_equal(trainer.weights(), best)


@pytest.mark.parametrize("is_in_file", [True, False], ids=["in the file", "set by the user"])
@pytest.mark.parametrize("optimizer", [whaam.AdamW(), whaam.SGD(lr=0.1, momentum=0.9)], ids=repr)
def test_a_mask_of_minus_infinity_is_no_divergence(optimizer, is_in_file, tmp_path):
    bias = np.float32([0, 0, -np.inf])
    graph = "(float[n, 4] x) => (float[n, 3] y) { y = Gemm(x, w, b) }"
    model = make_model(graph, w=normal(4, 3), b=bias if is_in_file else normal(3))
    data = {"x": normal(8, 4), "labels": np.arange(8) % 2}
    trainer = whaam.Trainer(model, loss=whaam.CrossEntropy("y"), optimizer=optimizer)
    if not is_in_file:
        trainer.set_weights({"b": bias})
    trainer.fit(data, validation=data, patience=1)
    trainer.save_checkpoint(tmp_path / "checkpoint")

    resumed = whaam.Trainer(model, loss=whaam.CrossEntropy("y"), optimizer=optimizer)
    resumed.load_checkpoint(tmp_path / "checkpoint")
    resumed.export(tmp_path / "out.onnx")
    exported = stored_weights(onnx.load(tmp_path / "out.onnx"))["b"]
    assert exported[0] != 0
    assert exported[2] == -np.inf

    # The mask excuses only its own elements, and only with their own value.
    for ruined in ([np.inf, 0, -np.inf], [0, 0, np.nan]):
        resumed.set_weights({"b": np.float32(ruined)})
        with pytest.raises(whaam.Error, match=re.escape("the weight 'b' has turned")):
            resumed.save_checkpoint(tmp_path / "checkpoint")
