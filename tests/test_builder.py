"""Custom losses."""

import numpy as np
import pytest
import whaam
from helpers import DIGITS, linear, make_model, normal, stored_weights

X = normal(6, 4)
OTHER = normal(6, 4, seed=1)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def assert_matches(trainer, batch, formula):
    """``formula`` gives the loss from the weights of ``linear``."""
    weights = stored_weights(linear())
    w = weights["w"].astype(float)
    b = weights["b"].astype(float)
    assert trainer.evaluate(batch)["loss"] == pytest.approx(formula(w, b), rel=1e-5)
    steps = np.eye(w.size).reshape(-1, *w.shape) * 1e-5
    slopes = [(formula(w + step, b) - formula(w - step, b)) / 2e-5 for step in steps]
    gradients = trainer.gradients(batch)
    assert list(gradients) == ["b", "w"]
    np.testing.assert_allclose(gradients["w"].ravel(), slopes, atol=1e-4)


def test_distillation_leaves_the_teacher_frozen_in_its_own_opset():
    weights = {"w": normal(4, 3, seed=5), "half": np.float32(0.5), "on": np.array(True)}
    body = "z = MatMul(x, w) d = Dropout(z, half, on) u = Unsqueeze<axes=[0]>(d) y = Squeeze<axes=[0]>(u)"
    teacher = make_model(f"(float[n, 4] x) => (float[n, 3] y) {{ {body} }}", 12, **weights)
    student = linear()
    labels = np.arange(6) % 3

    def loss(b):
        logits = b.call(student)["y"]
        target = b.call(teacher)["y"]
        soft = b.loss(whaam.KLDivergence(logits, labels=target, temperature=2))
        return 0.7 * soft + b.loss(whaam.CrossEntropy(logits)) * 0.3

    def formula(w, b):
        log_student = log_softmax((X @ w + b) / 2)
        log_teacher = log_softmax(X @ weights["w"] / 2)
        soft = 4 * (np.exp(log_teacher) * (log_teacher - log_student)).sum(1).mean()
        hard = -log_softmax(X @ w + b)[np.arange(6), labels].mean()
        return 0.7 * soft + 0.3 * hard

    trainer = whaam.Trainer(student, loss=loss)
    assert_matches(trainer, {"x": X, "labels": labels}, formula)
    assert len(trainer.fit({"x": X, "labels": ["a", "b", "c"] * 2})) == 3


def test_contrastive_calls_share_the_weights(tmp_path):
    model = linear()

    def loss(b):
        one = b.op("LpNormalization", b.call(model, prefix="a/")["y"])
        other = b.op("LpNormalization", b.call(model, prefix="b/")["y"])
        scores = one @ b.op("Transpose", other) * 5
        count = b.op("Squeeze", b.op("Shape", scores, end=1))
        return whaam.CrossEntropy(scores, labels=b.op("Range", 0, count, 1))

    def unit_rows(y):
        return y / np.linalg.norm(y, axis=1, keepdims=True)

    def formula(w, b):
        one = unit_rows(X @ w + b)
        other = unit_rows(OTHER @ w + b)
        return -np.diag(log_softmax(one @ other.T * 5)).mean()

    trainer = whaam.Trainer(model, loss=loss)
    batch = {"a/x": X, "b/x": OTHER}
    assert_matches(trainer, batch, formula)
    trainer.step(batch)
    trainer.export(tmp_path / "out.onnx")
    exported = whaam.Session(tmp_path / "out.onnx").run({"x": X})["y"]
    np.testing.assert_allclose(exported, trainer.run({"x": X})["y"], atol=1e-6)


def test_inputs_operators_and_attributes():
    model = linear()

    def loss(b):
        y = b.call(model)["y"]
        share = b.input("share", np.float32, ["n", 1])
        best, _ = b.op("TopK", y, np.array([2]), outputs=2)
        return b.op("ReduceSum", abs(np.array([1, 2]) - best) ** 2 * share / -(3 + share), axes=[1])

    def formula(w, b):
        best = np.sort(X @ w + b)[:, :0:-1]
        return (([1, 2] - best) ** 2 * OTHER[:, :1] / -(3 + OTHER[:, :1])).sum()

    assert_matches(whaam.Trainer(model, loss=loss), {"x": X, "share": OTHER[:, :1]}, formula)


def test_a_plain_loss_at_the_end_keeps_its_accuracy():
    path = DIGITS / "model.onnx"

    def loss(b):
        return b.loss(whaam.CrossEntropy(b.call(str(path))["logits"] * 2))

    trainer = whaam.Trainer(path, loss=loss)
    history = trainer.fit(DIGITS / "test.csv", validation=DIGITS / "test.csv")
    assert history[-1]["validation_accuracy"] > 0.3


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda b: 1.0, "must return a value"),
        (lambda b: b.op("Nothing", 1.0), "Nothing is not supported"),
        (lambda b: b.call(linear())["y"], "nothing to train"),
        (lambda b: b.input("extra", np.float32, [2]) + np.ones(3), "Add"),
    ],
)
def test_mistakes_are_named(loss, message):
    with pytest.raises(whaam.Error, match=message):
        whaam.Trainer(linear(), loss=loss)
