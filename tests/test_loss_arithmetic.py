"""Custom losses that read as arithmetic: slices, gradients, parameters, and models in a chain."""

import re
import warnings

import numpy as np
import onnx
import pytest
import whaam
from helpers import (
    DIGITS,
    digits,
    linear,
    make_model,
    normal,
    run_in_onnxruntime,
    stored_weights,
    write_table,
)

X = normal(6, 4)
POINTS = normal(8, 2)
NETWORK = """(float[batch, 2] x) => (float[batch, 1] u) {
    z = Gemm <transB = 1> (x, "0.weight", "0.bias")
    hidden = Tanh(z)
    u = MatMul(hidden, "2.weight") }"""
WEIGHTS = {"0.weight": normal(5, 2), "0.bias": normal(5), "2.weight": normal(5, 1)}


def network():
    return make_model(NETWORK, **WEIGHTS)


def assert_matches(trainer, batch, formula, weights=WEIGHTS):
    """``formula`` gives the loss from the weights, in double precision."""
    weights = {name: value.astype(float) for name, value in weights.items()}
    assert trainer.evaluate(batch)["loss"] == pytest.approx(formula(weights), rel=1e-5)
    gradients = trainer.gradients(batch)
    assert gradients.keys() == weights.keys()
    for name, value in weights.items():
        slopes = []
        for step in np.eye(value.size).reshape(-1, *value.shape) * 1e-6:
            above = formula(weights | {name: value + step})
            slopes.append((above - formula(weights | {name: value - step})) / 2e-6)
        np.testing.assert_allclose(gradients[name].ravel(), slopes, rtol=1e-3, atol=1e-4)


def hidden_layer(weights, x):
    return np.tanh(x @ weights["0.weight"].T + weights["0.bias"])


# Each is applied to a value and to a NumPy array of [6, 2, 3].
EXPRESSIONS = [
    "y[:, 0]",
    "y[-1]",
    "y[1:4, ::-1, :-1]",
    "y[4:0:-2]",
    "y[..., 1]",
    "y[None, 1, ..., None, ::2]",
    "y[..., 0, :, None]",
    "y[:, :, [2, 0]]",
    "y[:, np.array([True, False])]",
    "y[y[:, 0, 0] > 0]",
    "y[y > 0]",
    "y[: y.shape[0] // 2] - y[-(y.shape[0] // 2) :]",
    "y.sum(1) + y.mean(axis=(0, 2), keepdims=True)[0, :1] + y.max() - y.min(-2)",
    "y.reshape(y.shape[0], -1) + y.reshape((-1, 6)) + y.reshape(y.shape).reshape(-1, 6)",
    "y * (1 / y.shape[0]) * y.shape[0] ** -0.5 + y.sum() / (y.shape[0] + 1) * (y.shape[0] / 4)",
    "(y > 0) * y + 0.5 * (0.3 >= y) - (y <= y[:1]) * 2 + (y < 1).mean() + (y > 0).sum() / 4",
    "y * (((y > 0) & ~(y > 1)) | (y == y[0])) + (y != y[1]) + y // 0.5",
    "sum(row * row for row in y[0])",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_means_what_it_does_in_numpy(expression):
    model = linear(6)
    weights = stored_weights(model)

    def compute(y):
        return eval(expression, {"np": np, "y": y})

    wanted = compute((X @ weights["w"] + weights["b"]).reshape(6, 2, 3))
    # A weight for each element, so that one in the wrong place shows.
    factors = normal(*wanted.shape, seed=3)

    def loss(b):
        result = compute(b.call(model)["y"].reshape(-1, 2, 3))
        assert len(result.shape) == wanted.ndim
        return result * factors

    def formula(weights):
        return (compute((X @ weights["w"] + weights["b"]).reshape(6, 2, 3)) * factors).sum()

    assert_matches(whaam.Trainer(model, loss=loss), {"x": X}, formula, weights)


def test_integers_keep_their_division_and_values_their_identity():
    model = linear()

    def loss(b):
        y = b.call(model)["y"]
        count = b.input("count", np.int64, [])
        assert y.shape[1:] == (3,)
        assert y and y in [count, y] and count not in [y, None] and {y: 1}[y]
        return 0 * y.sum() + count / 2 + 100 * (count * 0.5)

    assert whaam.Trainer(model, loss=loss).evaluate({"x": X, "count": np.array(7)})["loss"] == 353


def test_a_physics_informed_loss_and_its_plain_export(tmp_path):
    model = network()

    def loss(b):
        x = b.input("x", np.float32, ["n", 2])
        u = b.call(model, inputs={"x": x})["u"]
        residual = b.grad(u, x)[:, 0] - u[:, 0]
        return (residual**2).mean() + 0.01 * (b.parameter("0.weight") ** 2).sum()

    def formula(weights):
        hidden = hidden_layer(weights, POINTS)
        slope = ((1 - hidden**2) * weights["0.weight"][:, 0]) @ weights["2.weight"]
        residual = slope - hidden @ weights["2.weight"]
        return (residual**2).mean() + 0.01 * (weights["0.weight"] ** 2).sum()

    trainer = whaam.Trainer(model, loss=loss, optimizer=whaam.Adam(lr=0.05))
    assert_matches(trainer, {"x": POINTS}, formula)
    history = trainer.fit({"x": POINTS}, epochs=30)
    assert history[-1]["loss"] < 0.1 * history[0]["loss"]

    trainer.export(tmp_path / "out.onnx")
    exported = onnx.load(tmp_path / "out.onnx")
    for part in ["node", "input", "output"]:
        assert getattr(exported.graph, part) == getattr(model.graph, part)
    assert stored_weights(exported).keys() == WEIGHTS.keys()
    assert not exported.functions
    assert exported.opset_import == model.opset_import


def test_a_second_derivative_of_a_model_that_is_fed_from_two_inputs():
    model = network()

    def loss(b):
        place = b.input("place", np.float32, ["n"])
        time = b.input("time", np.float32, ["n"])
        x = b.op("Concat", place[:, None], time[:, None], axis=1)
        u = b.call(model, inputs={"x": x})["u"]
        start = b.call(model, inputs={"x": [[0.0, 0.0]]})["u"]
        return ((b.grad(u, time) - b.grad(b.grad(u, place), place)) ** 2).mean() + start.sum()

    def formula(weights):
        hidden = hidden_layer(weights, POINTS)
        by_place, by_time = weights["0.weight"].T
        residual = ((1 - hidden**2) * (by_time + 2 * hidden * by_place**2)) @ weights["2.weight"]
        start = hidden_layer(weights, np.zeros(2)) @ weights["2.weight"]
        return (residual**2).mean() + start.sum()

    batch = {"place": POINTS[:, 0], "time": POINTS[:, 1]}
    assert_matches(whaam.Trainer(model, loss=loss), batch, formula)


def test_frozen_models_before_and_after_the_trained_one():
    model = network()
    encoder = linear(2, "Sigmoid")
    body = "z = MatMul(u, w) features = Sin(z) y = Relu(features)"
    critic = make_model(f"(float[n, 1] u) => (float[n, 3] y) {{ {body} }}", 13, w=normal(1, 3))

    def loss(b):
        raw = b.input("raw", np.float32, ["n", 4])
        code = b.call(encoder, inputs={"x": raw}, outputs=["z"])["z"]
        inner = b.call(model, inputs={"x": code}, outputs=["u", "hidden"])
        features = b.call(critic, inputs={"u": inner["u"]}, outputs=["features"])["features"]
        return features.mean() + abs(inner["hidden"]).mean()

    def formula(weights):
        hidden = hidden_layer(weights, X @ normal(4, 2) + normal(2))
        return np.sin(hidden @ weights["2.weight"] @ normal(1, 3)).mean() + abs(hidden).mean()

    assert_matches(whaam.Trainer(model, loss=loss), {"raw": X}, formula)


def test_models_that_were_exported_for_one_example_take_any_number_of_values(tmp_path):
    graph = "(float[1, 2] x) => (float[1, 2] y) { z = Mul(x, w) y = Reshape(z, shape) }"
    model, frozen = (make_model(graph, w=w, shape=np.array([1, 2])) for w in normal(2, 2))

    def loss(b):
        x = b.input("x", np.float32, ["n", 2])
        count = x.shape[0]
        y = b.call(model, inputs={"x": x})["y"]
        return b.call(frozen, inputs={"x": y})["y"].sum() / count

    def formula(weights):
        return (POINTS * weights["w"] * normal(2, 2)[1]).sum() / len(POINTS)

    trainer = whaam.Trainer(model, loss=loss)
    assert_matches(trainer, {"x": POINTS}, formula, {"w": normal(2, 2)[0]})
    trainer.export(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").graph.input == model.graph.input


def test_a_batch_needs_no_input_that_a_value_replaces():
    graph = (
        "(float[n, 4] x, float[n, 4] gate) => (float[n, 4] y) { z = Mul(x, w) y = Mul(z, gate) }"
    )
    model = make_model(graph, w=normal(4))

    def loss(b):
        return b.call(model, inputs={"gate": b.input("x", np.float32, ["n", 4]) > 0})["y"]

    trainer = whaam.Trainer(model, loss=loss)
    assert_matches(trainer, {"x": X}, lambda w: (X * w["w"] * (X > 0)).sum(), {"w": normal(4)})
    np.testing.assert_allclose(trainer.run({"x": X, "gate": X})["y"], X * normal(4) * X, rtol=1e-6)


def weighted_error(model):
    def loss(b):
        error = b.call(model)["u"][:, 0] - b.input("measured", np.float32, ["n"])
        return (b.input("trust", np.float32, ["n", 1])[:, 0] * error**2).mean()

    return loss


def test_a_tables_columns_feed_the_builders_inputs(tmp_path):
    measured, trust = normal(2, 8, seed=1)
    header = ["trust", "place", "measured", "time"]
    table = write_table(tmp_path / "table.csv", header, trust, POINTS[:, 0], measured, POINTS[:, 1])
    model = network()
    trainer = whaam.Trainer(model, loss=weighted_error(model))
    error = (hidden_layer(WEIGHTS, POINTS) @ WEIGHTS["2.weight"])[:, 0] - measured
    history = trainer.fit(table, epochs=1, validation=table)
    assert history[0]["loss"] == pytest.approx((trust * error**2).mean(), rel=1e-5)

    # The export knows its own two columns, and needs no others.
    trainer.export(tmp_path / "out.onnx")
    new = [{"time": float(time), "place": float(place)} for place, time in POINTS]
    got = [row["u"] for row in whaam.predict(tmp_path / "out.onnx", new)]
    want = run_in_onnxruntime(tmp_path / "out.onnx", {"x": POINTS})["u"]
    np.testing.assert_allclose(got, want, rtol=1e-5)

    write_table(table, header[1:], POINTS[:, 0], measured, POINTS[:, 1])
    with pytest.raises(whaam.Error, match="column 'trust'"):
        whaam.Trainer(model, loss=weighted_error(model)).fit(table)


def test_a_column_may_feed_both_the_model_and_the_loss(tmp_path):
    model = network()
    table = write_table(tmp_path / "table.csv", ["measured", "trust"], *POINTS.T)
    error = (hidden_layer(WEIGHTS, POINTS) @ WEIGHTS["2.weight"])[:, 0] - POINTS[:, 0]
    trainer = whaam.Trainer(model, loss=weighted_error(model))
    with pytest.warns(UserWarning, match="feeds the model as well as the loss"):
        got = trainer.evaluate(table)["loss"]
    with warnings.catch_warnings(action="error"):
        assert trainer.evaluate(whaam.Data(table, columns=["measured", "trust"]))["loss"] == got
    assert got == pytest.approx((POINTS[:, 1] * error**2).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("b.grad(u, x[:, 0])", "not computed from the second"),
        ("b.grad(x, u)", "not computed from the second"),
        ("b.grad(u, 'x')", "two values"),
        ("b.parameter('weight')", "no parameter 'weight'.*0.weight"),
        ("b.call(model, inputs={'y': x})['u']", r"no input 'y', only \[\"x\"\]"),
        ("b.call(model, inputs={'x': u})['u']", r"'x' takes float32\[batch, 2\].*\[batch, 1\]"),
        ("b.call(model, inputs=[x])['u']", "expected inputs such as"),
        ("b.call(model, outputs=['typo'])['typo']", "no tensor 'typo'"),
        ("u + b.call(model)", r"found a dict; pick one of \['u'\]"),
        ("u if u > 0 else -u", "neither true nor false"),
        ("u * (0 < u < 1)", "neither true nor false"),
        ("sum(u)", "first axis of fixed length"),
        ("u[:, 1]", "Gather"),
        ("u[0, 0, 0]", "axis"),
        ("u[x]", "found float32"),
        ("u[[0], [0]]", "only one array"),
        ("u[:, [True, False]]", "does not fit"),
        ("u[:0.5]", "expected an int"),
    ],
)
def test_mistakes_are_named(expression, message):
    model = network()

    def loss(b):
        x = b.input("x", np.float32, ["n", 2])
        names = {"b": b, "x": x, "u": b.call(model)["u"], "model": model}
        return eval(expression, names)

    with pytest.raises(whaam.Error, match=message):
        whaam.Trainer(model, loss=loss)


def test_a_copy_of_the_model_is_frozen_and_the_error_says_so():
    with pytest.raises(whaam.Error, match="very model that the trainer was given"):
        whaam.Trainer(network(), loss=lambda b: b.call(network())["u"])


def batch_normalised():
    body = "z = MatMul(x, w) y = BatchNormalization(z, scale, shift, mean, variance)"
    ones = np.ones(3, np.float32)
    weights = {"w": normal(4, 3), "scale": ones, "shift": 0 * ones, "mean": 0 * ones}
    return make_model(f"(float[n, 4] x) => (float[n, 3] y) {{ {body} }}", variance=ones, **weights)


def test_buffers_carry_running_statistics_to_another_trainer():
    client, server = (
        whaam.Trainer(batch_normalised(), loss=whaam.MSE("y"), batch_norm="update") for _ in "ab"
    )
    client.step({"x": X, "labels": normal(6, 3)})
    weights = client.weights(buffers=True)
    assert weights.keys() - client.weights().keys() == {"mean", "variance"}
    np.testing.assert_allclose(weights["mean"], 0.1 * (X @ normal(4, 3)).mean(0), rtol=1e-5)
    server.set_weights(weights)
    np.testing.assert_array_equal(server.run({"x": X})["y"], client.run({"x": X})["y"])

    frozen = whaam.Trainer(batch_normalised(), loss=whaam.MSE("y"))
    assert frozen.weights(buffers=True).keys() == weights.keys()
    frozen.set_weights(frozen.weights(buffers=True))
    with pytest.raises(whaam.Error, match=r"'mean' is a constant.*batch_norm"):
        frozen.set_weights(weights)
    np.testing.assert_array_equal(frozen.weights()["w"], normal(4, 3))


def test_the_guide_to_federated_averaging_runs(tmp_path, monkeypatch):
    root = DIGITS.parent.parent
    (tmp_path / "examples").symlink_to(root / "examples")
    monkeypatch.chdir(tmp_path)
    page = (root / "docs/guides/federated.md").read_text()
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, {})
    test = digits("test")
    logits = run_in_onnxruntime("averaged.onnx", {"pixels": test["pixels"]})["logits"]
    assert np.mean(logits.argmax(1) == test["labels"]) > 0.85
