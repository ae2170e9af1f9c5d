"""Models that compute each example's Jacobian."""

import numpy as np
import onnx
import pytest
import whaam
from helpers import linear, make_model, normal, run_in_onnxruntime, stored_weights

X = normal(5, 4).astype(float)
WEIGHTS = {"w": normal(4, 6).astype(float), "shape": np.array([-1, 2, 3])}
BODIES = {
    "apart": "z = MatMul(x, w) t = Tanh(z) y = Reshape(t, shape)",
    "mixing": "z = MatMul(x, w) t = Softmax <axis = 0> (z) y = Reshape(t, shape)",
}


def model_of(body, batch="n", **weights):
    graph = f"(double[{batch}, 4] x) => (double[{batch}, 2, 3] y) {{ {body} }}"
    return make_model(graph, **WEIGHTS | weights)


def slopes(function, at):
    """The central differences of ``function``, in its shape followed by that of ``at``."""
    steps = np.eye(at.size).reshape(-1, *at.shape) * 1e-6
    columns = np.stack([(function(at + step) - function(at - step)) / 2e-6 for step in steps], -1)
    return columns.reshape(*columns.shape[:-1], *at.shape)


@pytest.mark.parametrize("batch", ["n", 5])
@pytest.mark.parametrize("kind", BODIES)
def test_jacobians_of_an_input_and_of_a_weight(kind, batch):
    body = BODIES[kind]
    by_all_inputs = slopes(lambda x: run_in_onnxruntime(model_of(body), {"x": x})["y"], X)
    expected = {
        "jacobian/x": np.einsum("nijnk->nijk", by_all_inputs),
        "jacobian/w": slopes(
            lambda w: run_in_onnxruntime(model_of(body, w=w), {"x": X})["y"], WEIGHTS["w"]
        ),
    }
    model = whaam.jacobian(model_of(body, batch), of="y", wrt=["x", "w"])
    assert [output.name for output in model.outputs] == ["y", *expected]
    assert model.outputs[1].shape == (batch, 2, 3, 4)
    saved = onnx.load_from_string(model.to_bytes())
    onnx.checker.check_model(saved, full_check=True)
    for got in [whaam.Session(model).run({"x": X}), run_in_onnxruntime(saved, {"x": X})]:
        for name, want in expected.items():
            np.testing.assert_allclose(got[name], want, atol=1e-7)


def test_the_work_grows_only_with_the_number_of_examples():
    # With a pass over the whole batch for each example, this would take hours.
    x = normal(100_000, 4)
    got = whaam.Session(whaam.jacobian(linear(), of="y", wrt=["x"])).run({"x": x})["jacobian/x"]
    np.testing.assert_array_equal(got, np.broadcast_to(normal(4, 3).T, (len(x), 3, 4)))


def test_the_jacobian_of_a_gradient_is_the_hessian():
    graph = "(double[n, 4] x) => (double[n, 6] y) { z = MatMul(x, w) y = Sin(z) }"
    w = WEIGHTS["w"]
    gradient = whaam.grad(make_model(graph, w=w), of="y", wrt=["x"])
    got = whaam.Session(whaam.jacobian(gradient, of="grad/x", wrt=["x", "z"])).run({"x": X})
    np.testing.assert_allclose(got["jacobian/x"], np.einsum("nk,ik,jk->nij", -np.sin(X @ w), w, w))
    np.testing.assert_allclose(got["jacobian/z"], np.einsum("nk,ik->nik", -np.sin(X @ w), w))


def test_a_loss_gives_each_examples_own_gradient():
    x = normal(5, 4)
    labels = np.arange(5) % 3
    weights = stored_weights(linear())
    powers = np.exp(x @ weights["w"] + weights["b"])
    errors = powers / powers.sum(1, keepdims=True) - np.eye(3)[labels]
    model = whaam.jacobian(linear(), of=whaam.CrossEntropy("y"), wrt=["w", "x"])
    got = whaam.Session(model).run({"x": x, "labels": labels})
    np.testing.assert_allclose(got["jacobian/w"], x[:, :, None] * errors[:, None], atol=1e-5)
    np.testing.assert_allclose(got["jacobian/x"], errors @ weights["w"].T, atol=1e-5)


@pytest.mark.parametrize(
    ("of", "wrt", "message"),
    [
        ("y", ["typo"], "no tensor 'typo'"),
        ("y", ["shape"], "only floats"),
        ("y", [], "at least one"),
        ("total", ["x"], "one number for all examples"),
    ],
)
def test_bad_arguments_are_named(of, wrt, message):
    model = model_of(BODIES["apart"] + " total = ReduceSum <keepdims = 0> (y)")
    with pytest.raises(whaam.Error, match=message):
        whaam.jacobian(model, of=of, wrt=wrt)
