"""Ops that users define."""

import numpy as np
import pytest
import whaam
from helpers import build, make_model, normal

FEED = {"x": normal(4, 3)}
BODY = "h = MatMul(x, w) y = custom.Power <exponent = 3> (h)"
POWER = whaam.CustomOp(
    "custom",
    "Power",
    lambda x, exponent: x**exponent,
    gradient=lambda inputs, _, seeds, exponent: seeds[0] * exponent * inputs[0] ** (exponent - 1),
)


def test_an_op_runs_and_trains_like_its_standard_twin():
    twin = build("h = MatMul(x, w) y = Pow(h, three)", FEED, w=normal(3, 2), three=np.float32(3))
    options = {"loss": "y", "optimizer": whaam.SGD(lr=0.01), "ops": [POWER]}
    custom = whaam.Trainer(build(BODY, FEED, w=normal(3, 2)), **options)
    standard = whaam.Trainer(twin, **options)
    for _ in range(3):
        assert custom.step(FEED)["loss"] == pytest.approx(standard.step(FEED)["loss"], 1e-5)


def test_a_shape_rule_may_leave_a_length_to_the_data():
    def gradient(inputs, outputs, seeds):
        spread = np.zeros_like(inputs[0])
        spread[inputs[0] > 0] = seeds[0]
        return [spread + seeds[1]]

    op = whaam.CustomOp(
        "custom",
        "Positive",
        lambda x: [x[x > 0], x],
        shape=lambda x: [(x[0], [None]), x],
        gradient=gradient,
    )
    graph = "(float[n] x) => (float[m] y) { p, same = custom.Positive(x) y = Mul(p, p) }"
    session = whaam.Session(whaam.grad(make_model(graph), of="y", wrt=["x"]), ops=[op])
    for x in (normal(9), normal(4)):
        got = session.run({"x": x})
        np.testing.assert_allclose(got["y"], x[x > 0] ** 2)
        np.testing.assert_allclose(got["grad/x"], 2 * np.maximum(x, 0))


def fails(error):
    def compute(*_, **__):
        raise error

    return compute


@pytest.mark.parametrize(
    ("compute", "options", "message"),
    [
        (fails(ValueError("too hot")), {"gradient": POWER.gradient}, "Power.*too hot"),
        (lambda x, **_: x[:1], {"gradient": POWER.gradient}, r"Power.*float32\[1, 2\]"),
        (POWER.compute, {}, "Power has no gradient"),
        (POWER.compute, {"gradient": lambda *_, **__: [None, None]}, "each of 1 inputs"),
        (POWER.compute, {"shape": lambda x, **_: [(x[0], ["typo"])]}, "axis 'typo'"),
    ],
)
def test_a_faulty_op_is_named(compute, options, message):
    ops = [whaam.CustomOp("custom", "Power", compute, **options)]
    with pytest.raises(whaam.Error, match=message):
        whaam.Trainer(build(BODY, FEED, w=normal(3, 2)), loss="y", ops=ops).step(FEED)


def test_a_failure_keeps_its_cause_and_the_weights():
    error = ValueError("too hot")
    op = whaam.CustomOp("custom", "Power", POWER.compute, gradient=fails(error))
    trainer = whaam.Trainer(build(BODY, FEED, w=normal(3, 2)), loss="y", ops=[op])
    with pytest.raises(whaam.Error) as failure:
        trainer.step(FEED)
    assert failure.value.__cause__ is error
    assert (trainer.weights()["w"] == normal(3, 2)).all()
