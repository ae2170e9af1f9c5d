"""Models that were exported for one size of batch, and run or train on another."""

import numpy as np
import onnx
import pytest
import whaam
from helpers import make_model, normal, run_in_onnxruntime, stored_weights

EXAMPLES = 12
WEIGHTS = {
    "w": normal(4, 4),
    "token": normal(1, 1, 4),
    "kernel": normal(1, 1, 3, 3),
    "gates": normal(1, 16, 4),
    "state": normal(1, 1, 4),
}


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()"


# Each takes x of [1, 3, 4] and gives y of [1, 4].
BODIES = {
    "reshape": f"""{ints("flat", 3, 4)} {ints("back", 1, 3, -1)}
        rows = Reshape(x, flat) product = MatMul(rows, w) h = Reshape(product, back)""",
    "class token": "joined = Concat<axis = 1>(token, x) h = MatMul(joined, w)",
    "heads that share an axis with the batch": f"""
        {ints("split", 3, 2, 2)} {ints("flat", 3, 4)} {ints("back", 3, 1, 4)}
        time_first = Transpose<perm = [1, 0, 2]>(x) mixed = MatMul(time_first, w)
        parts = Reshape(mixed, split)
        q = Transpose<perm = [1, 0, 2]>(parts) k = Transpose<perm = [1, 2, 0]>(parts)
        scores = MatMul(q, k) shares = Softmax(scores) heads = MatMul(shares, q)
        by_time = Transpose<perm = [1, 0, 2]>(heads) rows = Reshape(by_time, flat)
        out = Gemm(rows, w) whole = Reshape(out, back) h = Transpose<perm = [1, 0, 2]>(whole)""",
    "resize": f"""{ints("image", 1, 1, 3, 4)} {ints("sizes", 1, 1, 6, 4)} {ints("back", 1, 6, 4)}
        picture = Reshape(x, image) large = Resize<mode = "linear">(picture, , , sizes)
        filtered = Conv<pads = [1, 1, 1, 1]>(large, kernel) h = Reshape(filtered, back)""",
    "initial state": f"""{ints("second", 1)} time_first = Transpose<perm = [1, 0, 2]>(x)
        all = LSTM<hidden_size = 4>(time_first, gates, gates, , , state, state)
        steps = Squeeze(all, second) h = Transpose<perm = [1, 0, 2]>(steps)""",
}
MIXING = {
    "softmax": "z = MatMul(x, w) h = Softmax<axis = 0>(z)",
    "mean": f"{ints('first', 0)} z = MatMul(x, w) mean = ReduceMean(z, first) h = Add(z, mean)",
    "count": "n = Size(x) count = Cast<to = 1>(n) z = MatMul(x, w) h = Div(z, count)",
    "first example": f"{ints('zero', 0)} z = MatMul(x, w) one = Gather(z, zero) h = Add(z, one)",
}


def model_with(body, batch=1):
    pooling = f"{ints('time', 1)} y = ReduceMean<keepdims = 0>(h, time)"
    weights = {
        name: value for name, value in WEIGHTS.items() if f" {name})" in body or f"{name}," in body
    }
    return make_model(
        f"(float[{batch}, 3, 4] x) => (float[{batch}, 4] y) {{ {body} {pooling} }}", **weights
    )


def one_by_one(model, x):
    return np.concatenate([run_in_onnxruntime(model, {"x": row[None]})["y"] for row in x])


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "data.npz", x=normal(EXAMPLES, 3, 4), labels=normal(EXAMPLES, 4))
    return tmp_path / "data.npz"


@pytest.mark.parametrize("name", BODIES)
def test_a_batch_gives_what_its_examples_give_alone(name, data):
    model = model_with(BODIES[name])
    expected = one_by_one(model, normal(EXAMPLES, 3, 4))
    found = [row["y"] for row in whaam.predict(model, data, batch_size=5)]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    loss = whaam.evaluate(model, data, batch_size=5)["loss"]
    assert loss == pytest.approx(np.mean((expected - normal(EXAMPLES, 4)) ** 2), rel=1e-4)


def test_training_equals_that_of_an_open_batch_and_the_export_keeps_its_shape(data, tmp_path):
    fixed = model_with(BODIES["reshape"])
    for name, model in [("fixed", fixed), ("open", model_with("h = MatMul(x, w)", batch="n"))]:
        result = whaam.train(
            model, data, out=tmp_path / f"{name}.onnx", epochs=2, batch_size=5, lr=0.1
        )
        assert result["steps"] == 6
    tuned = onnx.load(tmp_path / "fixed.onnx")
    expected = stored_weights(onnx.load(tmp_path / "open.onnx"))["w"]
    np.testing.assert_allclose(stored_weights(tuned)["w"], expected, atol=1e-5)
    for part in ["input", "output", "node"]:
        assert getattr(tuned.graph, part) == getattr(fixed.graph, part)


def test_only_the_option_lifts_it_for_a_regression(data, tmp_path):
    result = whaam.train(model_with(BODIES["reshape"]), data, out=tmp_path / "out.onnx", epochs=1)
    assert result["steps"] == EXAMPLES


def test_a_larger_fixed_batch_is_lifted_too(data):
    body = f"{ints('flat', 15, 4)} {ints('back', 5, 3, 4)} "
    body += "rows = Reshape(x, flat) z = MatMul(rows, w) h = Reshape(z, back)"
    found = [row["y"] for row in whaam.predict(model_with(body, batch=5), data, batch_size=7)]
    np.testing.assert_allclose(found, (normal(EXAMPLES, 3, 4) @ WEIGHTS["w"]).mean(1), atol=1e-5)


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_its_examples_is_refused(name, data):
    with pytest.raises(
        whaam.Error, match=r"takes only batches of 1, not 4, and that cannot be lifted: node"
    ):
        whaam.evaluate(model_with(MIXING[name]), data, batch_size=4)


def test_run_ignores_a_size_that_it_cannot_lift_to_if_the_data_is_one_batch(tmp_path):
    model = model_with(MIXING["softmax"], batch=3)
    x = normal(3, 3, 4)
    np.savez(tmp_path / "data.npz", x=x)
    found = [row["y"] for row in whaam.predict(model, tmp_path / "data.npz", batch_size=8)]
    np.testing.assert_allclose(found, run_in_onnxruntime(model, {"x": x})["y"], atol=1e-5)
