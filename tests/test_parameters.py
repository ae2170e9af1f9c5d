"""Repair, the choice of what trains, heads, BatchNorm, half precision and LoRA."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import whaam
from helpers import (
    call,
    linear,
    make_model,
    normal,
    result,
    run_in_onnxruntime,
    stored_weights,
    write_table,
)
from onnxruntime.quantization import quantize_dynamic
from pytorch.recipes import STEPS, TOKENS
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier

PYTORCH = Path(__file__).parent / "pytorch"
FRESH = json.loads((PYTORCH / "runs.json").read_text())["fresh"]
EXPORTS = [PYTORCH / "default.onnx", PYTORCH / "legacy.onnx"]
TEXT = {"input_ids": TOKENS}


def assert_exports(trainer, feed, folder, atol=1e-5):
    """The export is valid, and ONNX Runtime computes with it what the trainer does."""
    trainer.export(folder / "out.onnx")
    onnx.checker.check_model(folder / "out.onnx", full_check=True)
    found = run_in_onnxruntime(folder / "out.onnx", feed)
    for name, expected in trainer.run(feed).items():
        assert found[name].dtype == expected.dtype
        np.testing.assert_allclose(found[name], expected, atol=atol, rtol=atol)
    return onnx.load(folder / "out.onnx")


@pytest.mark.parametrize(("path", "repair"), list(zip(EXPORTS, ["proven", "all"], strict=True)))
def test_a_repaired_export_trains_as_its_source_does(path, repair, tmp_path):
    options = {"loss": whaam.NextToken("y"), "optimizer": whaam.SGD(lr=0.05)}
    trainer = whaam.Trainer(path, repair=repair, **options)
    assert sum(value.size for value in trainer.weights().values()) == FRESH["count"]
    losses = [trainer.step(TEXT)["loss"] for _ in range(STEPS)]
    np.testing.assert_allclose(losses, FRESH["losses"], rtol=1e-4)
    assert_exports(trainer, TEXT, tmp_path)
    described = result("inspect", tmp_path / "out.onnx", "--repair", repair)
    assert described["trainable_count"] == FRESH["count"]
    damaged = whaam.Trainer(path, repair="none", **options)
    assert set(damaged.weights()) <= set(stored_weights(onnx.load(path)))
    damaged_losses = [damaged.step(TEXT)["loss"] for _ in range(3)]
    assert damaged_losses[2] != pytest.approx(losses[2], rel=1e-3)


@pytest.mark.parametrize("path", EXPORTS)
def test_source_names_choose_what_trains(path):
    origins = {parameter.name: parameter.origin for parameter in whaam.load(path).parameters}
    trainer = whaam.Trainer(
        path, loss="y", train=["*query*", "conv.bias"], freeze="blocks.0.*.bias"
    )
    assert {origins[name] for name in trainer.weights()} == {
        "blocks.0.query.weight",
        "blocks.1.query.weight",
        "blocks.1.query.bias",
        "conv.bias",
    }
    shown = call("inspect", path).stdout
    assert "from blocks.1.query.weight" in shown
    assert "untied 'blocks.1.norm.weight'" in shown
    with pytest.raises(whaam.Error, match=r"'\*key\*' matches no parameter"):
        whaam.Trainer(path, loss="y", freeze="*key*")


@pytest.mark.parametrize("path", EXPORTS)
def test_gradient_models_have_the_repaired_parameters(path):
    expected = whaam.Trainer(path, loss="y").gradients(TEXT)
    found = run_in_onnxruntime(whaam.grad(path, of="y", wrt=list(expected)).to_bytes(), TEXT)
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[f"grad/{name}"], gradient, rtol=1e-3, atol=1e-3)


def test_all_unties_what_nothing_attests():
    graph = "(float[n, 4] x) => (float[n, 4] y) { a = Mul(x, s) t = Tanh(a) y = Mul(t, s) }"
    model = make_model(graph, s=np.ones(4, np.float32))
    assert len(whaam.Trainer(model, loss="y", repair="proven").weights()) == 1
    assert len(whaam.Trainer(model, loss="y", repair="all").weights()) == 2


def test_constants_train_on_request_and_unreached_weights_are_reported():
    graph = "(float[n, 4] x) => (float[n, 4] y, float[n, 4] z) { a = Mul(x, s) y = Add(a, b) z = Add(x, c) }"
    model = make_model(graph, s=np.float32(2), b=normal(4), c=normal(4, seed=1))
    assert list(whaam.Trainer(model, loss="y", train="s").weights()) == ["s"]
    with pytest.warns(UserWarning, match="no gradient reaches c,"):
        assert list(whaam.Trainer(model, loss="y", train="*").weights()) == ["b", "c"]


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("pool", ["mean", "first", "last"])
def test_heads_pool_over_the_mask(opset, pool, tmp_path):
    graph = "(float[n, t, 4] x, int64[n, t] attention_mask) => (float[n, t, 4] logits) { logits = Mul(x, s) }"
    model = whaam.load(make_model(graph, opset, s=normal(4)))
    mask = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 0]])
    feed = {"x": normal(3, 3, 4), "attention_mask": mask}
    hidden = feed["x"] * normal(4)
    expected = {
        "mean": (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdims=True),
        "first": hidden[[0, 1, 2], [0, 1, 0]],
        "last": hidden[[0, 1, 2], [1, 2, 0]],
    }
    found = run_in_onnxruntime(model.with_head("auto", pool=pool).to_bytes(), feed)["embedding"]
    np.testing.assert_allclose(found, expected[pool], atol=1e-6)
    headed = model.with_head("logits", classes=["b", "a"], pool=pool)
    trainer = whaam.Trainer(headed, loss=whaam.CrossEntropy("logits"))
    trainer.fit(feed | {"labels": ["a", "b", "a"]})
    assert list(trainer.weights()) == ["head.bias", "head.weight", "s"]
    assert assert_exports(trainer, feed, tmp_path).opset_import[0].version == opset
    assert whaam.load(tmp_path / "out.onnx").classes == ["b", "a"]


def test_auto_replaces_the_last_linear_layer():
    graph = "(float[n, 4] x) => (float[n, 3] y) { h = Mul(x, s) p = MatMul(h, w) z = Add(b, p) y = Softmax(z) }"
    model = whaam.load(make_model(graph, s=normal(4), w=normal(4, 3), b=normal(3)))
    headed = model.with_head("auto", classes=7)
    shapes = {parameter.name: parameter.shape for parameter in headed.parameters}
    assert shapes == {"s": (4,), "head.weight": (7, 4), "head.bias": (7,)}


@pytest.mark.parametrize("opset", [9, 15])
@pytest.mark.parametrize("mode", ["file", "update", "freeze"])
@pytest.mark.parametrize("is_training", [False, True])
def test_batch_norm_statistics_update_or_stay(opset, mode, is_training, tmp_path):
    if not is_training:
        op = "y = BatchNormalization"
    elif opset > 14:
        op = "y, m, v = BatchNormalization<training_mode=1>"
    else:
        op = "y, m, v, a, c = BatchNormalization"
    node = f"{op}(x, scale, bias, mean, var)"
    weights = {
        "scale": normal(4),
        "bias": normal(4, seed=1),
        "mean": normal(4, seed=2),
        "var": np.full(4, 2, np.float32),
    }
    model = make_model(f"(float[n, 4] x) => (float[n, 4] y) {{ {node} }}", opset, **weights)
    x = normal(8, 4)
    trainer = whaam.Trainer(model, loss=whaam.MSE("y"), optimizer=whaam.SGD(lr=0), batch_norm=mode)
    updates = mode == "update" or (mode == "file" and is_training)

    def output(mean, var):
        return (x - mean) / np.sqrt(var + 1e-5) * weights["scale"] + weights["bias"]

    step_mean = x.mean(0) if updates else weights["mean"]
    step_var = x.var(0) if updates else weights["var"]
    loss = ((output(step_mean, step_var) - x) ** 2).mean()
    assert trainer.step({"x": x, "labels": x})["loss"] == pytest.approx(loss, rel=1e-5)
    running_mean = 0.9 * weights["mean"] + 0.1 * step_mean
    running_var = 0.9 * weights["var"] + 0.1 * step_var
    y = trainer.run({"x": x})["y"]
    np.testing.assert_allclose(y, output(running_mean, running_var), atol=1e-5)
    trainer.export(tmp_path / "out.onnx")
    exported = onnx.load(tmp_path / "out.onnx")
    np.testing.assert_allclose(stored_weights(exported)["var"], running_var, atol=1e-6)
    assert exported.graph.node == model.graph.node
    assert list(trainer.weights()) == ["bias", "scale"]


@pytest.mark.parametrize(
    ("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)]
)
def test_half_precision_keeps_small_updates_and_its_type(name, dtype, tmp_path):
    model = make_model(
        f"({name}[n, 4] x) => ({name}[n, 4] y) {{ y = Mul(x, w) }}", w=np.ones(4, dtype)
    )
    trainer = whaam.Trainer(model, loss="y", optimizer=whaam.SGD(lr=1e-4))
    feed = {"x": np.ones((1, 4), dtype)}
    for _ in range(100):
        trainer.step(feed)
    np.testing.assert_allclose(trainer.weights()["w"], 0.99, atol=1e-5)
    trainer.export(tmp_path / "out.onnx")
    for y in (whaam.Session(tmp_path / "out.onnx").run(feed)["y"], trainer.run(feed)["y"]):
        assert y.dtype == dtype
        assert y[0, 0] == dtype(0.99)


def train_lora(model, feed, targets=None, loss=None):
    lora = whaam.LoRA(rank=2, alpha=3, targets=targets)
    trainer = whaam.Trainer(
        model, loss=loss or whaam.NextToken("y"), optimizer=whaam.Adam(lr=0.02), lora=lora
    )
    losses = [trainer.step(feed)["loss"] for _ in range(15)]
    assert losses[-1] < 0.95 * losses[0]
    assert all(".lora_" in name for name in trainer.weights())
    return trainer


@pytest.mark.parametrize("path", EXPORTS)
def test_lora_is_merged_into_float_weights(path, tmp_path):
    trainer = train_lora(path, TEXT, "*query*")
    assert trainer.weights()["blocks.1.query.lora_A.weight"].shape == (2, 8)
    exported = stored_weights(assert_exports(trainer, TEXT, tmp_path))
    assert not any("lora" in name for name in exported)
    trainer = train_lora(path, TEXT)
    assert len(trainer.weights()) == 6
    assert_exports(trainer, TEXT, tmp_path)


def test_lora_on_a_tied_table_leaves_the_embedding(tmp_path):
    graph = "(int64[n, t] input_ids) => (float[n, t, 40] y) { h = Gather(e, input_ids) w = Transpose(e) y = MatMul(h, w) }"
    trainer = train_lora(make_model(graph, e=normal(40, 8)), TEXT)
    exported = stored_weights(assert_exports(trainer, TEXT, tmp_path))
    assert (exported["e"] == normal(40, 8)).all()


@pytest.mark.parametrize("form", ["dynamic", "dequantize", "four bits"])
def test_lora_is_a_side_branch_beside_quantised_weights(form, tmp_path):
    codes = np.random.default_rng(0).integers(0, 255, (16, 16), np.uint8)
    if form == "dynamic":
        body = "y = MatMul(x, w)"
        weights = {"w": normal(16, 16)}
    elif form == "dequantize":
        body = "w = DequantizeLinear(q, s) y = MatMul(x, w)"
        weights = {"q": codes, "s": np.float32(0.01)}
    else:
        body = "y = com.microsoft.MatMulNBits<K=16, N=16, bits=4, block_size=16>(x, q, s)"
        weights = {"q": codes[:, None, :8], "s": np.full(16, 0.01, np.float32)}
    model = make_model(f"(float[n, 16] x) => (float[n, 16] y) {{ {body} }}", **weights)
    path = tmp_path / "model.onnx"
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)
    if form == "dynamic":
        quantize_dynamic(path, path)
    feed = {"x": normal(5, 16)}
    trainer = train_lora(path, feed | {"labels": np.arange(5)}, loss=whaam.CrossEntropy("y"))
    exported = stored_weights(assert_exports(trainer, feed, tmp_path, atol=1e-4))
    for name, value in stored_weights(onnx.load(path)).items():
        assert (exported[name] == value).all(), name


def test_fixed_inputs_are_repeated_for_each_example(tmp_path):
    graph = "(float[n, 4] x, float[n, 4] gain, float k) => (float[n, 4] y) { a = Mul(x, gain) b = Mul(a, k) y = Add(b, w) }"
    model = make_model(graph, w=np.zeros(4, np.float32))
    x = normal(5, 4)
    trainer = whaam.Trainer(model, loss="y", fixed={"gain": [1, 2, 3, 4], "k": 0.5})
    np.testing.assert_allclose(trainer.run({"x": x})["y"], x * [1, 2, 3, 4] / 2)
    np.testing.assert_allclose(trainer.run({"x": x, "gain": x})["y"], x * x / 2)
    onnx.save(model, tmp_path / "model.onnx")
    table = write_table(tmp_path / "data.csv", "abcd", *x.T)
    found = result(
        "run", tmp_path / "model.onnx", "--data", table, "--set", "gain=2", "--set", "k=3"
    )
    np.testing.assert_allclose(found["y"], 6 * x, rtol=1e-6)
    with pytest.raises(whaam.Error, match="no input 'z'"):
        whaam.Trainer(linear(), loss="y", fixed={"z": 1})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("names", [["no", "yes"], ["a", "b", "c"], [3, 5, 9]])
@pytest.mark.parametrize(
    "kind",
    [LogisticRegression(C=0.01), MLPClassifier([8], random_state=0), DecisionTreeClassifier()],
)
def test_scikit_learns_classifiers_train_from_the_command(kind, names, tmp_path):
    x = normal(120, 4)
    labels = np.array(names)[x[:, : len(names)].argmax(1)]
    onnx.save(to_onnx(kind.fit(x, np.roll(labels, 1)), x[:1]), tmp_path / "model.onnx")
    data = write_table(tmp_path / "data.csv", [*"abcd", "label"], *x.T, labels)
    command = ["train", tmp_path / "model.onnx", "--data", data, "--out", tmp_path / "out.onnx"]
    command += ["--lr", 0.05, "--epochs", 40]
    if isinstance(kind, DecisionTreeClassifier):
        assert "nothing to train" in call(*command, status=1).stderr
        return
    accuracy = result(*command)["accuracy"]
    predicted = run_in_onnxruntime(tmp_path / "out.onnx", {"X": x})["output_label"]
    assert np.mean(predicted == labels) == accuracy > 0.9
