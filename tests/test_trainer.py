"""Losses and optimisers against their formulas in NumPy, and the trainer's promises."""

import numpy as np
import onnx
import pytest
import whaam
from helpers import DIGITS, digits, linear, make_model, normal, run_in_onnxruntime, stored_weights

X = normal(5, 4)
LABELS = np.array([2, 0, -100, 1, 2])
BATCH = {"x": X, "labels": LABELS}


def cross_entropy(z, labels=LABELS, weight=(1, 1, 1), smoothing=0.0):
    kept = labels != -100
    log_p = (z - np.log(np.exp(z).sum(1, keepdims=True)))[kept]
    target = (1 - smoothing) * np.eye(3)[labels[kept]] + smoothing / 3
    return -(target * log_p * weight).sum() / np.take(weight, labels[kept]).sum()


def binary_cross_entropy(z, labels):
    p = 1 / (1 + np.exp(-z))
    return -np.mean(labels * np.log(p) + (1 - labels) * np.log(1 - p))


def differences(formula, weights):
    """The gradient of ``formula(X @ w + b)`` by central differences in float64."""

    def loss_at(name, shift):
        moved = {key: value.astype(np.float64) for key, value in weights.items()}
        moved[name] += shift
        return formula(X @ moved["w"] + moved["b"])

    def gradient(name, value):
        shifts = np.eye(value.size).reshape(-1, *value.shape) * 1e-6
        slopes = [(loss_at(name, shift) - loss_at(name, -shift)) / 2e-6 for shift in shifts]
        return np.reshape(slopes, value.shape)

    return {name: gradient(name, value) for name, value in weights.items()}


SOFT = np.abs(np.tanh(normal(5, 3)))
FLAGS = np.array([0, 1, 1, 0, 1])
WEIGHTED = whaam.CrossEntropy("y", weight=np.array([1, 2, 0.5]), label_smoothing=0.2)


@pytest.mark.parametrize(
    ("model", "loss", "labels", "formula"),
    [
        (linear(), whaam.CrossEntropy("y"), LABELS, cross_entropy),
        (linear(head="Softmax"), whaam.CrossEntropy("y"), LABELS.astype(np.int32), cross_entropy),
        (linear(head="LogSoftmax"), whaam.CrossEntropy("y"), LABELS[:, None], cross_entropy),
        (linear(), WEIGHTED, LABELS, lambda z: cross_entropy(z, LABELS, (1, 2, 0.5), 0.2)),
        (linear(), whaam.BinaryCrossEntropy("y"), SOFT, lambda z: binary_cross_entropy(z, SOFT)),
        (
            linear(1, "Sigmoid"),
            whaam.BinaryCrossEntropy("y"),
            FLAGS,
            lambda z: binary_cross_entropy(z[:, 0], FLAGS),
        ),
        (linear(1), whaam.MSE("y"), X[:, 0], lambda z: np.mean((z[:, 0] - X[:, 0]) ** 2)),
        (linear(), "y", None, np.sum),
    ],
)
def test_losses_and_their_gradients(model, loss, labels, formula):
    trainer = whaam.Trainer(model, loss=loss)
    weights = stored_weights(model)
    batch = {"x": X} if labels is None else {"x": X, "labels": labels}
    want = formula(X @ weights["w"] + weights["b"])
    assert trainer.evaluate(batch)["loss"] == pytest.approx(want, rel=1e-5)
    gradients = trainer.gradients(batch)
    for name, gradient in differences(formula, weights).items():
        np.testing.assert_allclose(gradients[name], gradient, rtol=1e-4, atol=1e-6)
    assert trainer.step(batch)["loss"] == pytest.approx(want, rel=1e-5)


def test_classes_may_lie_on_any_axis_and_labels_have_any_name():
    model = make_model("(float[n, 3, t] x) => (float[n, 3, t] y) { y = Mul(x, w) }", w=normal(3, 1))
    x = normal(2, 3, 4)
    labels = np.arange(8).reshape(2, 4) % 3
    trainer = whaam.Trainer(model, loss=whaam.CrossEntropy("y", axis=1, labels="tags"))
    rows = (x * normal(3, 1)).transpose(0, 2, 1).reshape(8, 3)
    metrics = trainer.evaluate({"x": x, "tags": labels})
    assert metrics["loss"] == pytest.approx(cross_entropy(rows, labels.ravel()), rel=1e-5)
    assert metrics["accuracy"] == np.mean(rows.argmax(1) == labels.ravel())


def sgd(settings, lr, weight, gradient, state, step):
    gradient = gradient + settings.weight_decay * weight
    if step == 1:
        velocity = gradient
    else:
        velocity = settings.momentum * state["velocity"] + (1 - settings.dampening) * gradient
    state["velocity"] = velocity
    if settings.nesterov:
        return weight - lr * (gradient + settings.momentum * velocity)
    return weight - lr * velocity


def adam(settings, lr, weight, gradient, state, step):
    if isinstance(settings, whaam.AdamW):
        weight = weight * (1 - lr * settings.weight_decay)
    else:
        gradient = gradient + settings.weight_decay * weight
    beta1, beta2 = settings.betas
    state["mean"] = beta1 * state.get("mean", 0) + (1 - beta1) * gradient
    state["square"] = beta2 * state.get("square", 0) + (1 - beta2) * gradient * gradient
    mean = state["mean"] / (1 - beta1**step)
    square = state["square"] / (1 - beta2**step)
    return weight - lr * mean / (np.sqrt(square) + settings.eps)


@pytest.mark.parametrize("options", [{}, {"passes": False}, {"device": "reference"}])
@pytest.mark.parametrize(
    ("optimizer", "update"),
    [
        (whaam.SGD(lr=0.1), sgd),
        (whaam.SGD(lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1), sgd),
        (whaam.SGD(lr=0.1, momentum=0.8, nesterov=True), sgd),
        (whaam.Adam(lr=0.05, betas=(0.0, 0.9), eps=1e-2, weight_decay=0.1), adam),
        (whaam.AdamW(lr=0.05), adam),
    ],
)
def test_optimizers_follow_their_formulas(optimizer, update, options):
    trainer = whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"), optimizer=optimizer, **options)
    weights = stored_weights(linear())
    states = {"w": {}, "b": {}}
    for step in range(1, 21):
        if step == 10:
            trainer.lr /= 2
        for name, gradient in differences(cross_entropy, weights).items():
            state = states[name]
            weights[name] = update(optimizer, trainer.lr, weights[name], gradient, state, step)
        trainer.step(BATCH)
    for name, got in trainer.weights().items():
        np.testing.assert_allclose(got, weights[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.array([0, 1, 3, 0, 0])}, "label 3 is out of range.*3 classes"),
        ({"labels": np.array([0, 1, -1, 0, 0])}, "label -1 is out of range"),
        ({"labels": LABELS[:4]}, r"'labels': expected int64\[n\] with n = 5 as in 'x'"),
        ({"labels": LABELS / 2}, "'labels': expected class numbers"),
        ({"x": X * np.nan}, "NaN.*lower learning rate"),
    ],
)
def test_a_failed_step_changes_nothing(change, message):
    troubled = whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"))
    calm = whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"))
    for _ in range(2):
        with pytest.raises(whaam.Error, match=message):
            troubled.step(BATCH | change)
        assert troubled.step(BATCH) == calm.step(BATCH)
    np.testing.assert_equal(troubled.weights(), calm.weights())


def test_a_batch_without_counted_labels_has_no_loss():
    trainer = whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"))
    batch = {"x": X, "labels": np.full(5, -100)}
    assert not any(gradient.any() for gradient in trainer.gradients(batch).values())
    assert trainer.step(batch)["loss"] == 0


def test_the_export_is_the_users_file_with_new_weights(tmp_path):
    original = onnx.load(DIGITS / "model.onnx")
    original.doc_string = "About"
    original.graph.node[0].doc_string = "A node"
    onnx.helper.set_model_props(original, {"licence": "mine"})
    path = tmp_path / "model.onnx"
    onnx.save(
        onnx.ModelProto.FromString(original.SerializeToString()), path, save_as_external_data=True
    )
    model = whaam.load(path)
    test = digits("test")
    trainer = whaam.Trainer(model, loss=whaam.CrossEntropy("logits"))
    trainer.step(test)
    trainer.export(path)

    onnx.checker.check_model(path, full_check=True)
    exported = onnx.load(path)
    feed = {"pixels": test["pixels"]}
    want = run_in_onnxruntime(exported, feed)["logits"]
    np.testing.assert_allclose(trainer.run(feed)["logits"], want, atol=1e-5)
    np.testing.assert_equal(stored_weights(exported), trainer.weights())
    assert onnx.load_from_string(model.to_bytes()) == original
    for before, after in zip(original.graph.initializer, exported.graph.initializer, strict=True):
        assert before.raw_data != after.raw_data
        after.raw_data = before.raw_data
    assert exported == original


def test_weights_are_set_all_or_not_at_all(tmp_path):
    trainer = whaam.Trainer(DIGITS / "model.onnx", loss=whaam.CrossEntropy("logits"))
    before = trainer.weights()
    new = {"conv2.weight": normal(32, 16, 3, 3)}
    with pytest.raises(whaam.Error, match=r"'head.bias': expected float32\[10\]"):
        trainer.set_weights(new | {"head.bias": normal(3)})
    np.testing.assert_equal(trainer.weights(), before)
    trainer.set_weights(new)
    np.testing.assert_equal(trainer.weights(), before | new)
    trainer.set_weights({"head.bias": normal(10) * np.nan})
    with pytest.raises(whaam.Error, match="NaN"):
        trainer.export(tmp_path / "broken.onnx")
    assert not list(tmp_path.iterdir())


def fitted(data, threads=2, **options):
    trainer = whaam.Trainer(
        DIGITS / "model.onnx", loss=whaam.CrossEntropy("logits"), threads=threads
    )
    history = trainer.fit(data, epochs=2, batch_size=100, **options)
    return history, trainer.weights()


def test_fit_gives_the_same_bits_from_any_source_on_any_threads():
    history, weights = fitted(digits("train"), validation=digits("test"))
    assert history[1]["loss"] < history[0]["loss"]
    assert history[1]["validation_accuracy"] > 0.7
    for threads in (1, 3):
        again = fitted(DIGITS / "train.csv", threads, validation=whaam.Data(DIGITS / "test.csv"))
        np.testing.assert_equal(again, (history, weights))


def test_fit_takes_ready_batches_and_stops_when_told():
    data = digits("test")
    batches = []
    for start in range(0, 359, 100):
        batches.append({name: column[start : start + 100] for name, column in data.items()})
    _, from_batches = fitted(batches)
    _, from_arrays = fitted(data, shuffle=False)
    np.testing.assert_equal(from_batches, from_arrays)

    steps = []

    def stop_after_three(progress):
        steps.append(progress["step"])
        return len(steps) < 3

    for source in (batches, data):
        steps.clear()
        history, _ = fitted(source, callback=stop_after_three)
        assert steps == [1, 2, 3]
        assert len(history) == 1
    with pytest.raises(whaam.Error, match="epoch 2 got no batches"):
        fitted(iter(batches))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": whaam.CrossEntropy("typo")}, r"no tensor 'typo'; the outputs are \[\"y\"\]"),
        ({"loss": "x"}, "nothing to train"),
        ({"loss": whaam.MSE("y", labels="x")}, "give the labels another name"),
        ({"loss": whaam.CrossEntropy("y", weight=[1, 2])}, "expected 3 weights, found 2"),
        ({"loss": "y", "optimizer": whaam.Adam(lr=-1)}, "learning rate"),
        ({"loss": "y", "optimizer": whaam.Adam(betas=(1, 0.5))}, "betas"),
        ({"loss": "y", "optimizer": "adam"}, "expected an optimizer"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(whaam.Error, match=message):
        whaam.Trainer(linear(), **options)


class StreamOfUnknownLength(list):
    """Behaves as PyTorch's DataLoader does on an iterable data set."""

    def __len__(self):
        raise TypeError("this data set has no length")


def test_ready_batches_need_no_length_and_ignore_how_data_sets_are_batched():
    batches = [{"x": normal(2, 4), "labels": np.array([0, 2])}] * 3

    def fit(data, **options):
        return whaam.Trainer(linear(), loss=whaam.CrossEntropy("y")).fit(data, **options)

    expected = fit(batches)
    assert fit(StreamOfUnknownLength(batches)) == expected
    assert fit(batches, batch_size=None, shuffle=None, validation={}) == expected


def test_an_option_takes_whatever_python_counts_as_an_integer():
    class Two:
        def __index__(self):
            return 2

    batch = {"x": normal(2, 4), "labels": np.array([0, 2])}
    trainer = whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"), accumulate=Two(), seed=True)
    losses = [trainer.step(batch)["loss"] for _ in range(3)]
    assert losses[0] == losses[1] > losses[2]
