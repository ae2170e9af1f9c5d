"""Models that compute gradients."""

import numpy as np
import onnx
import pytest
import whaam
from helpers import linear, make_model, normal

GRAPH = """(float[n] x, int64[n] i) => (float[n] y) {
    alias = Identity(x)
    s = Sin(alias)
    k = Exp(c)
    scaled = Mul(s, k)
    y = Mul(scaled, x) }"""
MODEL = make_model(GRAPH, c=np.float32(0.5))
K = np.exp(0.5)
X = normal(4)
FEED = {"x": X, "i": np.arange(4)}


def test_inputs_constants_and_intermediate_tensors_have_gradients():
    model = whaam.grad(MODEL, of="y", wrt=["x", "c", "s", "alias"])
    assert [output.name for output in model.outputs][:2] == ["y", "grad/x"]
    onnx.checker.check_model(onnx.load_from_string(model.to_bytes()))
    got = whaam.Session(model.to_bytes()).run(FEED)
    expected = {
        "x": K * (np.sin(X) + X * np.cos(X)),
        "c": np.sum(K * X * np.sin(X)),
        "s": K * X,
        "alias": K * X * np.cos(X),
    }
    for name, want in expected.items():
        np.testing.assert_allclose(got[f"grad/{name}"], want, rtol=1e-5)


def test_a_gradient_can_be_weighted_and_differentiated_again():
    first = whaam.grad(MODEL, of="y", wrt=["x"])
    second = whaam.grad(first, of="grad/x", wrt=["x"], cotangent="v")
    got = whaam.Session(second).run(FEED | {"v": X + 1})["grad/grad/x"]
    np.testing.assert_allclose(got, (X + 1) * K * (2 * np.cos(X) - X * np.sin(X)), rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"wrt": ["i"]}, "only floats have gradients, and 'i' is int64"),
        ({"wrt": ["typo"]}, "no tensor 'typo'"),
        ({"wrt": []}, "at least one"),
        ({"wrt": ["x"], "cotangent": "s"}, "'s' is taken"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(whaam.Error, match=message):
        whaam.grad(MODEL, of="y", **arguments)


@pytest.mark.parametrize(
    ("head", "loss", "labels"),
    [
        ("Identity", whaam.MSE("y"), normal(4, 3)),
        ("Sigmoid", whaam.BinaryCrossEntropy("y"), np.abs(np.tanh(normal(4, 3)))),
        ("Softmax", whaam.CrossEntropy("y", weight=[1, 2, 3]), np.array([0, -100, 2, 1])),
        ("Identity", whaam.CrossEntropy("y", axis=0), np.array([3, 0, 1])),
    ],
)
def test_a_loss_gives_the_trainers_gradient(head, loss, labels):
    model = linear(head=head)
    batch = {"x": normal(4, 4), "labels": labels}
    gradients = whaam.grad(model, of=loss, wrt=["w"])
    onnx.checker.check_model(onnx.load_from_string(gradients.to_bytes()))
    want = whaam.Trainer(model, loss=loss).gradients(batch)["w"]
    np.testing.assert_allclose(whaam.Session(gradients).run(batch)["grad/w"], want, atol=1e-6)


@pytest.mark.parametrize("function", [whaam.grad, whaam.jacobian])
def test_one_name_in_place_of_a_list_is_answered_with_the_list(function):
    model = make_model("(float[n] x) => (float[n] y) { y = Sin(x) }")
    with pytest.raises(whaam.Error, match=r"wrt takes a list of names, such as \['x'\]"):
        function(model, of="y", wrt="x")
