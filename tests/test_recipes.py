"""Optimisers, losses and schedules, against PyTorch's results and their own definitions."""

import json
from pathlib import Path

import numpy as np
import pytest
import whaam
from helpers import linear, make_model, normal, run_in_onnxruntime
from pytorch.recipes import LOSSES, OPTIMIZERS, STEPS, TARGETS, WEIGHTS, X

RUNS = json.loads((Path(__file__).parent / "pytorch" / "runs.json").read_text())
MODEL = make_model(
    "(float[n, t, 4] x) => (float[n, t, 5] y) { z = MatMul(x, w) y = Add(z, b) }", **WEIGHTS
)
BATCH = {"x": X, "labels": TARGETS}


def assert_same_run(expected, loss, optimizer, inputs):
    trainer = whaam.Trainer(MODEL, loss=loss, optimizer=optimizer)
    losses = [trainer.step({"x": X} | inputs)["loss"] for _ in range(STEPS)]
    np.testing.assert_allclose(losses, expected["losses"], rtol=2e-5)
    np.testing.assert_allclose(trainer.weights()["w"].ravel(), expected["w"], atol=2e-5)


@pytest.mark.parametrize(
    ("case", "expected"), list(zip(OPTIMIZERS, RUNS["optimizers"], strict=True))
)
def test_optimizers_match_pytorch(case, expected):
    name, settings = case
    optimizer = getattr(whaam, name)(**settings)
    assert_same_run(expected, whaam.MSE("y"), optimizer, BATCH)


@pytest.mark.parametrize(("case", "expected"), list(zip(LOSSES, RUNS["losses"], strict=True)))
def test_losses_match_pytorch(case, expected):
    name, settings, inputs = case
    loss = getattr(whaam, name)("y", **settings)
    assert_same_run(expected, loss, whaam.SGD(lr=0.3), inputs)


def test_lamb_follows_its_paper():
    trainer = whaam.Trainer(MODEL, loss=whaam.MSE("y"), optimizer=whaam.Lamb(lr=0.05))
    # The letters are the paper's.
    w = WEIGHTS["w"].astype(float)
    m = 0
    v = 0
    for step in range(1, STEPS + 1):
        g = trainer.gradients(BATCH)["w"]
        trainer.step(BATCH)
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * g * g
        r = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-6) + 0.01 * w
        w -= 0.05 * np.linalg.norm(w) / np.linalg.norm(r) * r
    np.testing.assert_allclose(trainer.weights()["w"], w, atol=1e-5)


def slope_trainer(lr=1, groups=None, **options):
    """Each update lowers ``a`` and ``b`` by their rates."""
    zero = np.zeros(1, np.float32)
    graph = "(float[n] x) => (float[n] y) { z = Add(x, a) y = Add(z, b) }"
    model = make_model(graph, a=zero, b=zero)
    return whaam.Trainer(model, loss="y", optimizer=whaam.SGD(lr=lr, groups=groups), **options)


ONE = {"x": np.zeros(1, np.float32)}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (whaam.schedule.linear(warmup=2), [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (whaam.schedule.linear(4), [1, 0.75, 0.5, 0.25, 0, 0]),
        (whaam.schedule.cosine(warmup=3), [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        (whaam.schedule.step(2, gamma=0.5, warmup=1), [1, 1, 1, 0.5, 0.5, 0.25]),
    ],
)
@pytest.mark.parametrize("data", [{"x": np.zeros(3, np.float32)}, [ONE] * 3])
def test_schedules_count_updates(schedule, rates, data):
    trainer = slope_trainer(schedule=schedule, accumulate=2)
    seen = [0]
    trainer.fit(
        data, epochs=4, batch_size=1, callback=lambda _: seen.append(trainer.weights()["a"][0])
    )
    np.testing.assert_allclose(-np.diff(seen[::2]), rates, atol=1e-6)


def test_a_decay_without_a_length_is_refused_outside_fit():
    with pytest.raises(whaam.Error, match="needs steps"):
        slope_trainer(schedule=whaam.schedule.cosine()).step(ONE)


def test_groups_keep_their_ratio_to_the_rate():
    trainer = slope_trainer(groups={"b": {"lr": 0.25}, "[ab]": {"weight_decay": 0}})
    trainer.step(ONE)
    trainer.lr = 2
    trainer.step(ONE)
    assert {name: value[0] for name, value in trainer.weights().items()} == {"a": -3, "b": -0.75}
    for groups, message in [({"c": {}}, "matches no"), ({"a": {"rho": 1}}, "no argument 'rho'")]:
        with pytest.raises(whaam.Error, match=message):
            slope_trainer(groups=groups)


@pytest.mark.parametrize("case", LOSSES[:7], ids=lambda case: case[0])
def test_gradient_models_take_the_losses(case):
    name, settings, inputs = case
    loss = getattr(whaam, name)("y", **settings)
    feed = {"x": X} | inputs
    written = whaam.grad(MODEL, of=loss, wrt=["w"]).to_bytes()
    expected = whaam.Trainer(MODEL, loss=loss).gradients(feed)["w"]
    np.testing.assert_allclose(run_in_onnxruntime(written, feed)["grad/w"], expected, atol=1e-6)


def test_f1_is_scikit_learns():
    from sklearn.metrics import f1_score

    x = normal(50, 4)
    labels = np.arange(50) % 3
    trainer = whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"))
    expected = f1_score(labels, trainer.run({"x": x})["y"].argmax(1), average="macro")
    assert trainer.evaluate({"x": x, "labels": labels})["f1"] == pytest.approx(expected)
    trainer = whaam.Trainer(linear(1), loss=whaam.BinaryCrossEntropy("y"))
    expected = f1_score(labels % 2, trainer.run({"x": x})["y"][:, 0] > 0)
    assert trainer.evaluate({"x": x, "labels": labels % 2})["f1"] == pytest.approx(expected)
