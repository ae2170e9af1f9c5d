"""The gradients of norms and distances at zero, in the forms that PyTorch's two exporters write.

PyTorch gives a norm the gradient zero there. So do central differences, since a norm is symmetric.
"""

import numpy as np
import pytest
import whaam
from helpers import build, run_in_onnxruntime

# A row of zeros, a row that equals its partner, one with some zeros, and one without deviation.
FEED = {
    "x": np.float32([[0, 0, 0, 0], [1, 2, -2, 3], [0, 1, 0, -3], [2, 2, 2, 2]]),
    "other": np.float32([[1, -1, 2, 0.5], [1, 2, -2, 3], [0, 2, 1, -3], [1, 0, 0, 0]]),
}
NUMBERS = {"zero": 0, "floor": 0.01, "third": 1 / 3, "half": 0.5, "two": 2, "three": 3, "four": 4}
SQUARES = "xx = Mul(x, x) xs = ReduceSum(xx, last) "
VARIANCE = "m = ReduceMean(x, last) c = Sub(x, m) cc = Mul(c, c) v = ReduceMean(cc, last) "


def norm(x, p=2):
    return np.linalg.norm(x, p, axis=-1)


FORMS = {
    "vector_norm, p = 2": ("y = ReduceL2(x, last)", lambda x, _: norm(x)),
    "vector_norm, p = 3": (
        "a = Abs(x) p = Pow(a, three) s = ReduceSum(p, last) y = Pow(s, third)",
        lambda x, _: norm(x, 3),
    ),
    "vector_norm, p = 0.5": (
        "a = Abs(x) p = Pow(a, half) s = ReduceSum(p, last) y = Pow(s, two)",
        lambda x, _: norm(x, 0.5),
    ),
    "matrix_norm": (SQUARES + "y = Sqrt(xs)", lambda x, _: norm(x)),
    "normalize, p = 3": (
        """a = Abs(x) p = Pow(a, three) s = ReduceSum(p, last) r = Pow(s, third)
           c = Clip(r, floor) y = Div(x, c)""",
        lambda x, _: x / np.maximum(norm(x, 3), 0.01)[:, None],
    ),
    "pairwise_distance": (
        "d = Sub(x, other) p = Pow(d, two) s = ReduceSum(p, last) y = Pow(s, half)",
        lambda x, other: norm(x - other),
    ),
    "cdist": (
        SQUARES
        + """oo = Mul(other, other) os = ReduceSum(oo, last) ot = Transpose(os) both = Add(xs, ot)
             t = Transpose(other) dots = MatMul(x, t) twice = Mul(dots, two) d = Sub(both, twice)
             c = Max(d, zero) y = Sqrt(c)""",
        lambda x, other: norm(x[:, None] - other),
    ),
    "cosine_similarity": (
        SQUARES
        + """oo = Mul(other, other) os = ReduceSum(oo, last) both = Mul(xs, os) r = Sqrt(both)
             xo = Mul(x, other) dot = ReduceSum(xo, last) n = Max(r, floor) y = Div(dot, n)""",
        lambda x, other: (x * other).sum(1) / np.maximum(norm(x) * norm(other), 0.01),
    ),
    "std": (
        VARIANCE + "s = Mul(v, four) u = Div(s, three) y = Sqrt(u)",
        lambda x, _: x.std(1, ddof=1),
    ),
    "std with a measured length": (
        VARIANCE
        + """shape = Shape(x) len = Gather(shape, last) n = Cast <to = 1> (len)
             one = Div(two, two) less = Sub(n, one) s = Mul(v, n) u = Div(s, less) y = Sqrt(u)""",
        lambda x, _: x.std(1, ddof=1),
    ),
    "standardised": (
        VARIANCE + "r = Sqrt(v) d = Add(r, half) y = Div(c, d)",
        lambda x, _: (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 0.5),
    ),
    "LpPool": (
        "image = Unsqueeze(x, first) y = LpPool <kernel_shape = [2], p = 3> (image)",
        lambda x, _: norm(np.stack([x[:, :-1], x[:, 1:]], -1), 3),
    ),
    "a root behind a Clip": (
        "a = Add(x, three) r = Sqrt(a) y = Clip(r, half)",
        lambda x, _: np.sqrt(np.maximum(x + 3, 0.25)),
    ),
    "a root behind a Where": (
        "is = Greater(x, half) r = Pow(x, third) y = Where(is, r, x)",
        lambda x, _: np.where(x > 0.5, np.cbrt(x), x),
    ),
}


def model_of(body):
    numbers = {name: np.float32(value) for name, value in NUMBERS.items()}
    return build(body, FEED, first=np.array([0]), last=np.array([1]), **numbers)


def central_differences(function):
    """Of a weighted sum of the function's results. Returns them with the weights."""
    x = FEED["x"].astype(np.float64)
    weights = np.arange(1.0, function(x, FEED["other"]).size + 1)
    slopes = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        step = np.zeros_like(x)
        step[index] = 1e-7
        change = function(x + step, FEED["other"]) - function(x - step, FEED["other"])
        slopes[index] = change.ravel() @ weights / 2e-7
    return slopes, weights.astype(np.float32)


@pytest.mark.parametrize("form", FORMS)
def test_the_gradient_is_pytorchs(form):
    body, function = FORMS[form]
    expected, weights = central_differences(function)
    model = model_of(body)
    shape = whaam.Session(model).run(FEED)["y"].shape
    gradient = whaam.grad(model, of="y", wrt=["x"], cotangent="weights")
    feed = FEED | {"weights": weights.reshape(shape)}
    results = [whaam.Session(gradient, passes=passes).run(feed) for passes in (True, False)]
    results.append(run_in_onnxruntime(gradient.to_bytes(), feed))
    for found in results:
        np.testing.assert_allclose(found["grad/x"], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("body", ["y = Sqrt(x)", "y = Pow(x, half)", "y = Pow(x, third)"])
@pytest.mark.parametrize("passes", [True, False])
def test_a_bare_root_keeps_its_infinite_slope(body, passes):
    session = whaam.Session(whaam.grad(model_of(body), of="y", wrt=["x"]), passes=passes)
    assert np.isposinf(session.run(FEED)["grad/x"][0]).all()


def test_a_norm_has_a_finite_second_derivative_at_zero():
    first = whaam.grad(model_of(SQUARES + "y = Sqrt(xs)"), of="y", wrt=["x"])
    found = whaam.Session(whaam.grad(first, of="grad/x", wrt=["x"])).run(FEED)["grad/grad/x"]
    x = FEED["x"][1:]
    length = norm(x)[:, None]
    assert not found[0].any()
    expected = 1 / length - x * x.sum(1, keepdims=True) / length**3
    np.testing.assert_allclose(found[1:], expected, atol=1e-6)
