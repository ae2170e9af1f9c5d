"""Distillation with ``--teacher``, against the formulas in NumPy."""

import json

import numpy as np
import onnx
import pytest
import whaam
from helpers import make_model, normal, stored_weights
from PIL import Image

X = normal(12, 4)
W = normal(4, 3)
TEACHERS_W = normal(4, 3, seed=1)
CLASSES = np.arange(12) % 3
# One step of plain gradient descent, which moves the weight by its gradient.
ONE_STEP = {"epochs": 1, "optimizer": "sgd", "lr": 1, "schedule": "constant", "warmup": 0}


def model(w=W, head="Identity", x="x", y="y"):
    body = f"z = MatMul({x}, w) {y} = {head}(z)"
    return make_model(f"(float[n, 4] {x}) => (float[n, {w.shape[1]}] {y}) {{ {body} }}", w=w)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def write(path, **arrays):
    np.savez(path / "data.npz", **arrays)
    return path / "data.npz"


def gradient_of_a_run(student, data, out, **options):
    result = whaam.train(student, data, out=out, **ONE_STEP, **options)
    return stored_weights(student)["w"] - stored_weights(onnx.load(out))["w"], result


# Each is the gradient for the student's outputs.
SOFT = 2 * (softmax(X @ W / 2) - softmax(X @ TEACHERS_W / 2)) / 12
BINARY = (sigmoid(X @ W) - sigmoid(X @ TEACHERS_W)) / 36
SQUARED = 2 * (X @ W - X @ TEACHERS_W) / 36
FLAGS = (normal(12, 3) > 0).astype(np.float32)


@pytest.mark.parametrize(
    ("head", "labels", "of_labels", "of_teacher"),
    [
        ("Identity", CLASSES, (softmax(X @ W) - np.eye(3)[CLASSES]) / 12, SOFT),
        ("Softmax", CLASSES, (softmax(X @ W) - np.eye(3)[CLASSES]) / 12, SOFT),
        ("Sigmoid", FLAGS, (sigmoid(X @ W) - FLAGS) / 36, BINARY),
        ("Identity", normal(12, 3), 2 * (X @ W - normal(12, 3)) / 36, SQUARED),
    ],
)
def test_labels_and_the_teacher_count_half_each(head, labels, of_labels, of_teacher, tmp_path):
    data = write(tmp_path, x=X, labels=labels)
    out = tmp_path / "out.onnx"
    teacher = model(TEACHERS_W, head, x="input", y="output")
    gradient, result = gradient_of_a_run(model(W, head), data, out, teacher=teacher)
    np.testing.assert_allclose(gradient, X.T @ (of_labels + of_teacher) / 2, atol=1e-5)
    assert onnx.load(out).graph.node == model(W, head).graph.node
    for name, value in whaam.evaluate(out, data).items():
        assert result[name] == value


@pytest.mark.parametrize(
    ("student", "options", "expected"),
    [
        (model(head="Softmax"), {}, SOFT),
        (model(y="logits"), {}, SOFT),
        (model(), {"task": "classification"}, SOFT),
        (model(), {"task": "multi-label"}, BINARY),
        (model(), {}, SQUARED),
    ],
)
def test_without_labels_the_teacher_is_the_whole_loss(student, options, expected, tmp_path):
    out = tmp_path / "out.onnx"
    data = write(tmp_path, x=X)
    gradient, result = gradient_of_a_run(student, data, out, teacher=model(TEACHERS_W), **options)
    np.testing.assert_allclose(gradient, X.T @ expected, atol=1e-5)
    assert not {"whaam.task", "whaam.loss"} & {entry.key for entry in onnx.load(out).metadata_props}
    if expected is SOFT:
        picks = [(X @ w).argmax(1) for w in (W - gradient, TEACHERS_W)]
        assert result["agreement"] == pytest.approx(np.mean(picks[0] == picks[1]))


def test_a_language_model_learns_only_where_it_has_a_label(tmp_path):
    graph = "(int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 5] logits)"
    tables = [normal(5, 5, seed=seed) for seed in (0, 1)]
    student, teacher = (
        make_model(graph + "{ logits = Gather(w, input_ids) }", w=w) for w in tables
    )
    tokens = np.array([[0, 1, 2, 3], [2, 1, 4, 4]])
    data = write(tmp_path, input_ids=tokens, attention_mask=(tokens != 4).astype(np.int64))
    gradient, _ = gradient_of_a_run(student, data, tmp_path / "out.onnx", teacher=teacher)

    expected = np.zeros((5, 5))
    for token, following in [(0, 1), (1, 2), (2, 3), (2, 1)]:
        logits, target = (table[token] for table in tables)
        soft = 2 * (softmax(logits / 2) - softmax(target / 2))
        expected[token] += (softmax(logits) - np.eye(5)[following] + soft) / 2 / 4
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_the_teacher_may_have_an_input_that_the_model_lacks(tmp_path):
    graph = (
        "(float[n, 4] x, float[n, 3] hint) => (float[n, 3] y) { z = MatMul(x, w) y = Add(z, hint) }"
    )
    teacher = make_model(graph, w=W)
    hint = X @ (TEACHERS_W - W)
    data = write(tmp_path, x=X, hint=hint, labels=X @ W)
    gradient, _ = gradient_of_a_run(model(), data, tmp_path / "out.onnx", teacher=teacher)
    np.testing.assert_allclose(gradient, X.T @ SQUARED / 2, atol=1e-5)


def test_a_model_may_be_its_own_teacher_as_it_was_at_first(tmp_path):
    data = write(tmp_path, x=X, labels=normal(12, 3))
    student = whaam.load(model())
    options = ONE_STEP | {"epochs": 200, "lr": 0.5}
    whaam.train(student, data, out=tmp_path / "out.onnx", teacher=student, **options)
    halfway = (W + np.linalg.lstsq(X, normal(12, 3))[0]) / 2
    np.testing.assert_allclose(
        stored_weights(onnx.load(tmp_path / "out.onnx"))["w"], halfway, atol=1e-3
    )


@pytest.mark.parametrize("labels", [{}, {"labels": X @ W}])
def test_a_fixed_batch_is_lifted_on_both_sides(labels, tmp_path):
    graph = "(float[1, 4] x) => (float[1, 3] y) { z = MatMul(x, w) y = Reshape(z, shape) }"
    student, teacher = (make_model(graph, w=w, shape=np.array([1, 3])) for w in (W, TEACHERS_W))
    data = write(tmp_path, x=X, **labels)
    out = tmp_path / "out.onnx"
    gradient, _ = gradient_of_a_run(student, data, out, teacher=teacher, batch_size=12)
    np.testing.assert_allclose(gradient, X.T @ SQUARED / (2 if labels else 1), atol=1e-5)


def test_sample_weights_apply_to_the_labels(tmp_path):
    weights = np.arange(12, dtype=np.float32)
    data = write(tmp_path, x=X, labels=CLASSES, trust=weights)
    options = {"teacher": model(TEACHERS_W), "sample_weight": "trust"}
    gradient, _ = gradient_of_a_run(model(), data, tmp_path / "out.onnx", **options)
    of_labels = (softmax(X @ W) - np.eye(3)[CLASSES]) * weights[:, None] / weights.sum()
    np.testing.assert_allclose(gradient, X.T @ (of_labels + SOFT) / 2, atol=1e-5)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_segmenter_learns_each_pixel_from_its_teacher(channels, tmp_path):
    graph = f"(float[n, 3, 4, 4] x) => (float[n, {channels}, 4, 4] y) {{ y = Conv(x, w) }}"
    filters = [normal(channels, 3, 1, 1, seed=seed) for seed in (0, 1)]
    student, teacher = (make_model(graph, w=w) for w in filters)
    picture = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
    for folder, pixels in {"images": picture, "masks": picture[..., 0] % 2}.items():
        (tmp_path / "data" / folder).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / "data" / folder / "0.png")
    out = tmp_path / "out.onnx"
    alone, _ = gradient_of_a_run(student, tmp_path / "data", out)
    taught, _ = gradient_of_a_run(student, tmp_path / "data", out, teacher=teacher)

    rows = picture.reshape(16, 3) / 255
    logits, target = (rows @ w[:, :, 0, 0].T for w in filters)
    soft = 2 * (softmax(logits / 2) - softmax(target / 2))
    if channels == 1:
        soft = sigmoid(logits) - sigmoid(target)
    np.testing.assert_allclose((2 * taught - alone)[:, :, 0, 0], soft.T @ rows / 16, atol=1e-5)


def test_a_folder_of_pictures_needs_no_classes(tmp_path):
    graph = "(float[n, 3, 2, 2] x) => (float[n, 3] logits) { f = Flatten(x) logits = MatMul(f, w) }"
    student, teacher = (make_model(graph, w=normal(12, 3, seed=seed)) for seed in (0, 1))
    (tmp_path / "pictures").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 2, 2, 3), "u1")):
        Image.fromarray(pixels).save(tmp_path / "pictures" / f"{number}.png")
    steps = tmp_path / "preprocessor_config.json"
    steps.write_text(json.dumps({"do_resize": False, "do_normalize": False, "do_rescale": True}))
    options = {"teacher": teacher, "preprocess": steps, "lr": 0.1, "epochs": 100}
    result = whaam.train(student, tmp_path / "pictures", out=tmp_path / "out.onnx", **options)
    assert result["agreement"] == 1


def named(model, classes):
    model.metadata_props.add(key="whaam.classes", value=json.dumps(classes))
    return model


def test_labels_are_numbered_as_the_teachers_classes_are(tmp_path):
    rows = [
        {"x": row.tolist(), "label": "abc"[label]} for row, label in zip(X, CLASSES, strict=True)
    ]
    teacher = named(model(TEACHERS_W), ["c", "a", "b"])
    whaam.train(model(), rows, out=tmp_path / "out.onnx", teacher=teacher, epochs=1)
    assert whaam.load(tmp_path / "out.onnx").classes == ["c", "a", "b"]
    with pytest.raises(whaam.Error, match="class 0 is 'a', but the teacher's is 'c'"):
        whaam.train(named(model(), [*"abc"]), rows, out=tmp_path / "out.onnx", teacher=teacher)


def test_mistakes_are_named(tmp_path):
    data = write(tmp_path, x=X, labels=CLASSES)
    path = tmp_path / "teacher.onnx"
    onnx.save(model(TEACHERS_W), path)
    wider = make_model("(float[n, 5] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=normal(5, 3))
    for teacher, out, message in [
        (model(normal(4, 2)), "out.onnx", r"teacher gives float32\[n, 2\].*float32\[n, 3\]"),
        (wider, "out.onnx", r"'x' takes float32\[n, 5\]"),
        (tmp_path / "missing.onnx", "out.onnx", "the teacher.*missing.onnx"),
        (path, "teacher.onnx", "teacher.onnx"),
    ]:
        with pytest.raises(whaam.Error, match=message):
            whaam.train(model(), data, out=tmp_path / out, teacher=teacher)
    assert onnx.load(path) == model(TEACHERS_W)

    options = {"out": tmp_path / "out.onnx", "epochs": 1, "resume": True}
    whaam.train(model(), data, teacher=path, **options)
    for other in [None, model(normal(4, 3, seed=2))]:
        with pytest.raises(whaam.Error, match="differs in: loss"):
            whaam.train(model(), data, teacher=other, **options)
