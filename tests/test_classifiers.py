"""A classifier's last nodes, its labels and its class names, against ONNX Runtime and NumPy."""

import json
import logging

import numpy as np
import onnx
import pandas as pd
import pytest
import whaam
from helpers import call, make_model, normal, result, run_in_onnxruntime, write_table
from onnxruntime import quantization
from PIL import Image

X = normal(32, 4)
WEIGHTS = {"w1": normal(4, 6), "b1": normal(6), "w2": normal(6, 3), "b2": normal(3)}
HIDDEN = np.maximum(X @ WEIGHTS["w1"] + WEIGHTS["b1"], 0)
LOGITS = HIDDEN @ WEIGHTS["w2"] + WEIGHTS["b2"]
BEST = LOGITS.argmax(1)
LABELS = np.arange(32) % 3
ONE_HOT = np.eye(3, dtype=np.float32)[LABELS]

CONSTANTS = """
    tiny = Constant<value = float {1e-12}>()
    low = Constant<value = float {1e-7}>()
    high = Constant<value = float {0.9999999}>()
    unit = Constant<value = float {1}>()
    half = Constant<value = float {0.5}>()
    one = Constant<value = int64[1] {1}>()
"""
# Each gives the softmax of z, or its logarithm.
SOFTMAX_TAILS = {
    "plain": "y = Softmax(z)",
    "logarithm": "y = LogSoftmax(z)",
    "log of softmax": "p = Softmax(z) y = Log(p)",
    "exp of log": "p = LogSoftmax(z) y = Exp(p)",
    "cast": "p = Softmax(z) q = Cast<to = 11>(p) r = Identity(q) y = Cast<to = 1>(r)",
    "clip": "p = Softmax(z) y = Clip(p, low, high)",
    "min and max": "p = Softmax(z) q = Min(p, high) y = Max(low, q)",
    "views": "t = Transpose(z) p = Softmax<axis = 0>(t) q = Clip(p, low) r = Transpose(q)"
    " s = Unsqueeze(r, one) y = Flatten(s)",
    "spelled out": "e = Exp(z) s = ReduceSum(e, one) y = Div(e, s)",
    "with an epsilon": "e = Exp(z) s = ReduceSum(e, one) t = Add(s, tiny) y = Div(e, t)",
    "normalised": "e = Exp(z) s = ReduceL1(e, one) t = Clip(s, tiny) k = Shape(e) u = Expand(t, k)"
    " y = Div(e, u)",
    "without NaN": "p = Softmax(z) bad = IsNaN(p) y = Where(bad, low, p)",
    "ensemble": "p = Softmax(z) q = Softmax(z) s = Add(p, q) y = Mul(s, half)",
}


def network(tail="y = Identity(z)"):
    body = f"h = Gemm(x, w1, b1) a = Relu(h) z = Gemm(a, w2, b2) {CONSTANTS} {tail}"
    return make_model(f"(float[n, 4] x) => (float[n, 3] y) {{ {body} }}", **WEIGHTS)


def saved(model, folder):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def softmax(logits, axis=-1):
    weights = np.exp(logits.astype(np.float64))
    return weights / weights.sum(axis, keepdims=True)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits.astype(np.float64)))


def cross_entropy(probabilities, labels):
    """The classes are on axis 1."""
    return -np.log(np.take_along_axis(probabilities, labels[:, None], 1)).mean()


def binary_cross_entropy(probabilities, labels):
    return -np.log(np.where(labels, probabilities, 1 - probabilities)).mean()


def embedding(model, feed, **options):
    headed = whaam.load(model).with_head("auto", **options)
    found = whaam.Session(headed).run(feed)["embedding"]
    exported = run_in_onnxruntime(headed.to_bytes(), feed)["embedding"]
    np.testing.assert_allclose(found, exported, atol=0.1 if "quantised" in str(model) else 1e-5)
    return found


def quantised(model, x, form, folder):
    class Samples(quantization.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    path = saved(model, folder)
    out = folder / "quantised.onnx"
    kind = quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(path, out, weight_type=kind)
    else:
        quantization.quantize_static(
            path,
            out,
            Samples(),
            quant_format=quantization.QuantFormat[form],
            activation_type=kind,
            weight_type=kind,
        )
    return out


@pytest.fixture
def notes(caplog):
    """Gives what jobs have said so far."""
    caplog.set_level(logging.INFO, "whaam")
    return lambda: caplog.text


# A softmax or a sigmoid is never applied twice


@pytest.mark.parametrize("tail", SOFTMAX_TAILS)
def test_every_spelling_of_a_softmax_is_seen(tail):
    model = network(SOFTMAX_TAILS[tail])
    expected = cross_entropy(softmax(LOGITS), LABELS)
    for labels in (LABELS, ONE_HOT):
        batch = {"x": X, "labels": labels}
        scores = whaam.evaluate(model, batch)
        assert scores["loss"] == pytest.approx(expected, rel=1e-4)
        assert scores["accuracy"] == np.mean(BEST == LABELS)
        gradients = whaam.Trainer(model, loss=whaam.CrossEntropy("y")).gradients(batch)
        np.testing.assert_allclose(gradients["b2"], (softmax(LOGITS) - ONE_HOT).mean(0), atol=1e-5)
    # Behind these no one last layer is found.
    features = softmax(LOGITS) if tail in ("ensemble", "without NaN") else HIDDEN
    np.testing.assert_allclose(embedding(model, {"x": X}), features, atol=1e-5)

    onnx.helper.set_model_props(model, {"whaam.classes": '["a", "b", "c"]'})
    found = [row["probability_b"] for row in whaam.predict(model, {"x": X})]
    np.testing.assert_allclose(found, softmax(LOGITS)[:, 1], atol=1e-5)


def test_a_softmax_inside_a_function_is_seen():
    model = network("y = local.Normalise(z)")
    text = '<domain: "local", opset_import: ["": 20]> Normalise (a) => (b) { b = Softmax(a) }'
    model.functions.append(onnx.parser.parse_function(text))
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    found = whaam.evaluate(model, {"x": X, "labels": ONE_HOT})["loss"]
    assert found == pytest.approx(cross_entropy(softmax(LOGITS), LABELS), rel=1e-4)


@pytest.mark.parametrize("tail", SOFTMAX_TAILS)
def test_other_losses_on_logits_apply_no_second_softmax(tail):
    model = whaam.load(network(SOFTMAX_TAILS[tail]))
    teacher = normal(32, 3)
    ratio = softmax(teacher / 2) / softmax(LOGITS / 2)
    expected = 4 * (softmax(teacher / 2) * np.log(ratio)).sum(1).mean()
    trainer = whaam.Trainer(model, loss=whaam.KLDivergence("y", temperature=2))
    assert trainer.evaluate({"x": X, "labels": teacher})["loss"] == pytest.approx(expected, 1e-4)

    def distil_and_classify(b):
        teacher = b.call(whaam.load(network(SOFTMAX_TAILS[tail])))["y"]
        return b.loss(whaam.KLDivergence("y", labels=teacher)) + b.loss(whaam.CrossEntropy("y"))

    # The teacher is the student, so only the cross-entropy is left.
    trainer = whaam.Trainer(model, loss=distil_and_classify)
    found = trainer.evaluate({"x": X, "labels": LABELS})["loss"]
    assert found == pytest.approx(cross_entropy(softmax(LOGITS), LABELS), rel=1e-4)


@pytest.mark.parametrize("loss", [whaam.CTC, whaam.NextToken])
def test_losses_on_sequences_apply_no_second_softmax(loss):
    def evaluate(tail):
        graph = (
            f"(float[n, 5, 4] x) => (float[n, 5, 3] y) {{ z = MatMul(x, w) {CONSTANTS} {tail} }}"
        )
        trainer = whaam.Trainer(make_model(graph, w=normal(4, 3)), loss=loss("y"))
        batch = {"x": normal(2, 5, 4), "labels": np.array([[1, 2, 1, -100, -100]] * 2)}
        return trainer.evaluate(batch)["loss"]

    expected = evaluate("y = Identity(z)")
    assert evaluate(SOFTMAX_TAILS["plain"]) == pytest.approx(expected, rel=1e-5)
    assert evaluate(SOFTMAX_TAILS["clip"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "tail",
    [
        "y = Sigmoid(z)",
        "p = Sigmoid(z) y = Clip(p, low, high)",
        "m = Neg(z) e = Exp(m) s = Add(e, unit) y = Reciprocal(s)",
        "m = Neg(z) e = Exp(m) s = Add(unit, e) y = Div(unit, s)",
    ],
)
def test_a_sigmoid_is_not_applied_twice(tail):
    probabilities = sigmoid(LOGITS)
    found = whaam.evaluate(network(tail), {"x": X, "labels": ONE_HOT})["loss"]
    assert found == pytest.approx(binary_cross_entropy(probabilities, ONE_HOT), rel=1e-4)
    shares = probabilities / probabilities.sum(1, keepdims=True)
    found = whaam.evaluate(network(tail), {"x": X, "labels": LABELS})["loss"]
    assert found == pytest.approx(cross_entropy(shares, LABELS), rel=1e-4)


@pytest.mark.parametrize("tail", ["p = Softmax(z) y = Div(p, half)", "p = Sigmoid(z) y = Log(p)"])
def test_a_formula_on_probabilities_gets_a_warning_with_a_way_out(tail):
    batch = {"x": X, "labels": LABELS}
    with pytest.warns(match="'y' is a formula on a softmax or a sigmoid.* --output"):
        whaam.evaluate(network(tail), batch)
    found = whaam.evaluate(network(tail), batch, output="z")["loss"]
    assert found == pytest.approx(cross_entropy(softmax(LOGITS), LABELS), rel=1e-4)


def test_a_hard_sigmoid_gives_probabilities():
    model = network("y = HardSigmoid<alpha = 0.01>(z)")
    found = whaam.evaluate(model, {"x": X, "labels": ONE_HOT})["loss"]
    assert found == pytest.approx(binary_cross_entropy(0.01 * LOGITS + 0.5, ONE_HOT), rel=1e-4)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize("activation", ["Softmax", "Sigmoid"])
def test_quantised_classifiers(form, activation, tmp_path):
    model = quantised(network(f"y = {activation}(z)"), X, form, tmp_path)
    # Some of these labels have a probability that is rounded to 0.
    found = whaam.evaluate(model, {"x": X, "labels": ONE_HOT})["loss"]
    if activation == "Softmax":
        assert found == pytest.approx(cross_entropy(softmax(LOGITS), LABELS), rel=0.02)
    else:
        assert found == pytest.approx(binary_cross_entropy(sigmoid(LOGITS), ONE_HOT), rel=0.02)
    np.testing.assert_allclose(embedding(model, {"x": X}), HIDDEN, atol=0.1)
    assert activation.lower() in result("inspect", model)["probabilities"][0]


# Labels


def test_labels_of_0_and_1_mean_cross_entropy_only_if_one_hot_on_a_softmax(notes):
    found = whaam.evaluate(network(), {"x": X, "labels": ONE_HOT})["loss"]
    assert found == pytest.approx(binary_cross_entropy(sigmoid(LOGITS), ONE_HOT), rel=1e-4)
    assert "binary-cross-entropy, since the labels are as wide as the output" in notes()
    found = whaam.evaluate(network(), {"x": X, "labels": ONE_HOT}, loss="cross-entropy")["loss"]
    assert found == pytest.approx(cross_entropy(softmax(LOGITS), LABELS), rel=1e-4)

    several = ONE_HOT.copy()
    several[5] = 1
    model = network("s = Mul(z, half) y = Softmax(s)")
    with pytest.warns(UserWarning, match="cannot say yes to several classes"):
        found = whaam.evaluate(model, {"x": X, "labels": several})["loss"]
    assert found == pytest.approx(binary_cross_entropy(softmax(LOGITS / 2), several), rel=1e-3)
    with pytest.raises(whaam.Error, match=r"example 5: .* not one-hot"):
        whaam.evaluate(model, {"x": X, "labels": several}, loss="cross-entropy")


def test_columns_of_one_hot_labels_name_the_classes_in_any_order(tmp_path):
    flags = np.eye(3, dtype=int)[BEST]
    data = write_table(tmp_path / "data.csv", [*"abcd", "owl", "crow", "wren"], *X.T, *flags.T)
    out = tmp_path / "out.onnx"
    whaam.train(network("y = Softmax(z)"), data, label=["owl", "crow", "wren"], out=out, epochs=1)
    assert whaam.evaluate(out, data, label=["wren", "owl", "crow"])["accuracy"] == 1
    expected = np.array(["owl", "crow", "wren"])[BEST].tolist()
    assert [row["class"] for row in whaam.predict(out, data)] == expected


SEGMENTERS = {
    "channels first": "y = Conv(x, w)",
    "with a softmax": "z = Conv(x, w) y = Softmax<axis = 1>(z)",
    "channels last": "z = Conv(x, w) y = Transpose<perm = [0, 2, 3, 1]>(z)",
}


@pytest.mark.parametrize("side", [3, 5])
@pytest.mark.parametrize("tail", SEGMENTERS)
def test_a_class_for_each_pixel(tail, side, notes, tmp_path):
    x = normal(8, 2, side, side)
    w = normal(3, 2, 1, 1)
    graph = f"(float[n, 2, h, v] x) => (float[n, a, b, c] y) {{ {SEGMENTERS[tail]} }}"
    model = make_model(graph, w=w)
    probabilities = softmax(np.einsum("nchw,oc->nohw", x, w[:, :, 0, 0]), 1)
    labels = probabilities.argmax(1)
    expected = pytest.approx(cross_entropy(probabilities, labels), rel=1e-4)
    assert whaam.evaluate(model, {"x": x, "labels": labels})["loss"] == expected
    assert f"on axis {3 if tail == 'channels last' else 1}, since" in notes()
    with_channel = labels[..., None] if tail == "channels last" else labels[:, None]
    assert whaam.evaluate(model, {"x": x, "labels": with_channel})["loss"] == expected
    if tail == "with a softmax":
        one_hot = np.eye(3)[labels].transpose(0, 3, 1, 2)
        assert whaam.evaluate(model, {"x": x, "labels": one_hot})["loss"] == expected

    out = tmp_path / "out.onnx"
    whaam.train(model, {"x": x, "labels": labels}, out=out, epochs=1, lr=1e-9)
    assert whaam.evaluate(out, {"x": x, "labels": labels})["loss"] == expected


def test_a_mask_needs_no_axis_for_its_one_channel():
    x = normal(8, 1, 4, 4)
    graph = "(float[n, 1, 4, 4] x) => (float[n, 1, 4, 4] y) { y = Conv(x, w) }"
    model = make_model(graph, w=np.full((1, 1, 1, 1), 2, np.float32))
    mask = x[:, 0] > 0.3
    found = whaam.evaluate(model, {"x": x, "labels": mask.astype(np.uint8)})["loss"]
    assert found == pytest.approx(binary_cross_entropy(sigmoid(2 * x[:, 0]), mask), rel=1e-4)


def test_each_position_may_answer_with_one_of_two_names():
    model = make_model("(float[n, 4, 1] x) => (float[n, 4, 1] y) { y = Identity(x) }")
    found = whaam.evaluate(model, {"x": X, "labels": np.where(X > 0.5, "yes", "no")})["loss"]
    assert found == pytest.approx(binary_cross_entropy(sigmoid(X), X > 0.5), rel=1e-4)


def test_probabilities_as_a_teachers_logits_get_a_warning():
    with pytest.warns(UserWarning, match="give their logarithms"):
        whaam.evaluate(network(), {"x": X, "labels": softmax(LOGITS)}, loss="kl-divergence")


def test_scores_may_keep_the_axes_of_one_pixel(tmp_path):
    graph = "(float[n, 4, 1, 1] x) => (float[n, 3, 1, 1] y) { z = Conv(x, w) y = Softmax(z) }"
    w = normal(3, 4, 1, 1)
    probabilities = softmax(X @ w[:, :, 0, 0].T)
    names = np.array(["a", "b", "c"])[probabilities.argmax(1)]
    out = tmp_path / "out.onnx"
    data = {"x": X, "labels": names}
    trained = whaam.train(make_model(graph, 11, w=w), data, out=out, epochs=1, lr=1e-9)
    assert trained["loss"] == pytest.approx(-np.log(probabilities.max(1)).mean(), rel=1e-4)
    assert [row["class"] for row in whaam.predict(out, data)] == names.tolist()


FLAGS = X[:, :3] > 0.2
MOODS = np.array(["anger", "fear", "it's"])
LISTS = {
    "JSON": lambda flags: json.dumps(MOODS[flags].tolist()),
    "Python": lambda flags: str(MOODS[flags].tolist()),
    "NumPy": lambda flags: str(MOODS[flags]),
    "numbers": lambda flags: str(np.flatnonzero(flags).tolist()),
    "far numbers": lambda flags: str((10 + 10 * np.flatnonzero(flags)).tolist()),
}


@pytest.mark.parametrize("form", LISTS)
def test_lists_of_classes_are_several_labels(form, tmp_path):
    cells = [LISTS[form](flags) for flags in FLAGS]
    data = write_table(tmp_path / "data.csv", [*"abcd", "labels"], *X.T, cells)
    if form != "far numbers":
        expected = binary_cross_entropy(sigmoid(LOGITS), FLAGS)
        assert whaam.evaluate(network(), data)["loss"] == pytest.approx(expected, rel=1e-4)

    out = tmp_path / "out.onnx"
    trained = whaam.train(network(), data, head="auto", out=out, epochs=2)
    probabilities = sigmoid(run_in_onnxruntime(str(out), {"x": X})["logits"])
    assert trained["loss"] == pytest.approx(binary_cross_entropy(probabilities, FLAGS), rel=1e-4)
    assert whaam.evaluate(out, data)["loss"] == pytest.approx(trained["loss"], rel=1e-4)
    last = {"numbers": "2", "far numbers": "30"}.get(form, "it's")
    found = [row[f"probability_{last}"] for row in whaam.predict(out, data)]
    np.testing.assert_allclose(found, probabilities[:, 2], atol=1e-5)


def test_lists_may_be_mostly_empty_and_an_unknown_name_has_its_row(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    frame["labels"] = [["joy", "fear"], ["joy"]] + [[]] * 30
    out = tmp_path / "out.onnx"
    whaam.train(network(), frame, head="auto", out=out, epochs=1)
    assert whaam.load(out).classes == ["fear", "joy"]
    frame["labels"] = [["joy"], ["glee"]] + [[]] * 30
    with pytest.raises(whaam.Error, match="2: label 'glee' is none of the model's classes"):
        whaam.evaluate(out, frame)


@pytest.mark.parametrize(
    "classes",
    [["10", "20", "30"], ["5", "9007199254740992", "9007199254740993"], ["cat", "dog", "eel"]],
)
def test_classes_stay_apart_and_minus_100_is_none(classes, notes, tmp_path):
    positions = np.arange(32) % 4
    labels = np.array([*classes, "-100"])[positions]
    data = write_table(tmp_path / "data.csv", [*"abcd", "label"], *X.T, labels)
    out = tmp_path / "out.onnx"
    trained = whaam.train(network(), data, head="auto", out=out, epochs=1)
    assert whaam.load(out).classes == classes
    assert "sorted order" in notes() or "ascending order" in notes()
    counted = positions < 3
    logits = run_in_onnxruntime(str(out), {"x": X[counted]})["logits"]
    expected = cross_entropy(softmax(logits), positions[counted])
    assert trained["loss"] == pytest.approx(expected, rel=1e-4)


def test_numbers_too_long_to_tell_apart_are_refused_as_classes(tmp_path):
    # As floats, they have lost digits already. Written in full, they would be names.
    labels = [1e22 * (1 + int(label)) for label in LABELS[:-1]] + [5]
    data = write_table(tmp_path / "data.csv", [*"abcd", "label"], *X.T, labels)
    with pytest.raises(whaam.Error, match="too many digits"):
        whaam.train(network(), data, head="auto", out=tmp_path / "out.onnx")


# Heads

IMAGES = normal(4, 3, 4, 4)
MAPS = np.maximum(np.einsum("nchw,oc->nohw", IMAGES, normal(4, 3, 1, 1)[:, :, 0, 0]), 0)


def convolutional(tail, output="y"):
    body = f"c = Conv(x, w) maps = Relu(c) {CONSTANTS} {tail}"
    model = make_model(
        f"(float[n, 3, 4, 4] x) => () {{ {body} }}", w=normal(4, 3, 1, 1), k=normal(5, 4, 1, 1)
    )
    model.graph.output.append(onnx.helper.make_tensor_value_info(output, 1, None))
    return model


@pytest.mark.parametrize("form", [None, "QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize(
    "tail",
    [
        "p = GlobalAveragePool(maps) s = Conv(p, k) y = Flatten(s)",
        "p = GlobalAveragePool(maps) s = Conv(p, k) z = Flatten(s) y = Softmax(z)",
        "s = Conv(maps, k) r = Relu(s) p = GlobalAveragePool(r) z = Flatten(p) y = Softmax(z)",
    ],
    ids=["logits", "softmax", "SqueezeNet"],
)
def test_a_head_replaces_a_last_layer_that_is_a_convolution(tail, form, tmp_path):
    model = quantised(convolutional(tail), IMAGES, form, tmp_path) if form else convolutional(tail)
    found = embedding(model, {"x": IMAGES})
    np.testing.assert_allclose(found, MAPS.mean((2, 3)), atol=0.1 if form else 1e-5)


@pytest.mark.parametrize(
    "tail",
    [
        "y = Conv(maps, k)",
        "s = Conv(maps, k) r = Relu(s) p = GlobalAveragePool(r) y = Flatten(p)",
        "p = GlobalAveragePool(maps) s = Conv(p, k) r = Clip(s, low, high) y = Flatten(r)",
    ],
    ids=["maps", "pooled", "clipped"],
)
def test_a_head_keeps_the_last_convolution_of_a_backbone(tail):
    features = run_in_onnxruntime(convolutional(tail), {"x": IMAGES})["y"]
    expected = features.reshape(4, 5, -1).mean(2)
    np.testing.assert_allclose(embedding(convolutional(tail), {"x": IMAGES}), expected, atol=1e-5)


@pytest.mark.parametrize(
    "tail",
    [
        "y = Identity(maps)",
        "t = Transpose<perm = [0, 2, 3, 1]>(maps) y = Relu(t)",
        "shape = Constant<value = int64[3] {0, 4, 16}>() y = Reshape(maps, shape)",
        "shape = Constant<value = int64[3] {0, 4, 16}>() r = Reshape(maps, shape)"
        " y = Transpose<perm = [0, 2, 1]>(r)",
    ],
    ids=["image", "channels last", "signal", "sequence"],
)
def test_a_head_pools_over_positions_wherever_the_channels_are(tail):
    found = embedding(convolutional(tail), {"x": IMAGES})
    np.testing.assert_allclose(found, MAPS.mean((2, 3)), atol=1e-5)


@pytest.mark.parametrize("opset", [7, 13])
@pytest.mark.parametrize("mask", ["attention_mask", "input_mask"])
def test_first_pooling_skips_padding_on_the_left(opset, mask):
    graph = f"(float[n, t, 4] x, int64[n, t] {mask}) => (float[n, t, 4] y) {{ y = Relu(x) }}"
    x = np.abs(normal(2, 3, 4))
    feed = {"x": x, mask: np.array([[0, 0, 1], [1, 1, 0]])}
    found = embedding(make_model(graph, opset), feed, pool="first")
    np.testing.assert_array_equal(found, x[[0, 1], [2, 0]])


def test_a_checkpoint_opens_whose_first_pooling_ignored_the_mask(tmp_path):
    graph = (
        "(float[n, t, 4] x, int64[n, t] attention_mask) => (float[n, {}] {}) {{ h = Tanh(x) {} }}"
    )
    by_gather = "i = Constant<value = int64 {0}>() p = Gather<axis = 1>(h, i)"
    by_gather += " logits = Gemm<transB = 1>(p, w, b)"
    earlier = make_model(graph.format(2, "logits", by_gather), w=normal(2, 4), b=normal(2))
    for initializer, name in zip(earlier.graph.initializer, ["weight", "bias"], strict=True):
        initializer.name = f"head.{name}"
    earlier.graph.node[-1].input[1:] = ["head.weight", "head.bias"]
    whaam.Trainer(earlier, loss=whaam.CrossEntropy("logits")).save_checkpoint(tmp_path / "file")

    backbone = whaam.load(make_model(graph.format("t, 4", "h", "")))
    headed = backbone.with_head("auto", classes=2, pool="first")
    trainer = whaam.Trainer(headed, loss=whaam.CrossEntropy("logits"))
    trainer.load_checkpoint(tmp_path / "file")
    np.testing.assert_array_equal(trainer.weights()["head.weight"], normal(2, 4))


def test_a_tail_that_is_a_cycle_is_refused():
    model = network("p = Softmax(y) y = Identity(p)")
    with pytest.raises(whaam.Error, match="cycle"):
        whaam.load(model).with_head("auto")
    with pytest.raises(whaam.Error, match="cycle"):
        whaam.evaluate(model, {"x": X, "labels": LABELS})


def test_the_command_says_what_a_head_reads_and_how_it_pools(tmp_path):
    model = saved(convolutional("s = Conv(maps, k) y = Sigmoid(s)"), tmp_path)
    np.savez(tmp_path / "data.npz", x=IMAGES, labels=[0, 1, 0, 1])
    options = ["--head", "auto", "--epochs", 1, "--out", tmp_path / "out.onnx"]
    said = call("train", model, "--data", tmp_path / "data.npz", *options).stderr
    assert "reads 'maps', float32[n, 4, 4, 4], the input of the Conv that gives 'y'" in said
    assert "the mean of all positions" in said
    assert "on axis 1, since a convolution" in said
    assert "cross-entropy, since the labels are whole numbers" in said


# Class names that come with a model

NAMES = np.array(["spam", "question", "complaint"])


def with_config(folder, model=None, **config):
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(NAMES)), **config}))
    return saved(model or network(), folder)


def table(labels):
    return dict(zip("abcd", X.T.tolist(), strict=True)) | {"label": np.asarray(labels).tolist()}


def test_id2label_gives_the_classes_in_its_order(notes, tmp_path):
    model = with_config(tmp_path, id2label={"2": NAMES[2], "0": NAMES[0], "1": NAMES[1]})
    assert whaam.load(model).classes == NAMES.tolist()
    out = tmp_path / "elsewhere.onnx"
    for labels in (NAMES[BEST], BEST):
        assert whaam.evaluate(model, table(labels))["accuracy"] == 1
        trainer = whaam.Trainer(model, loss=whaam.CrossEntropy("y"))
        assert trainer.evaluate(whaam.Data(table(labels)))["accuracy"] == 1
        whaam.train(model, table(labels), out=out, epochs=1, lr=1e-9)
        assert whaam.load(out.read_bytes()).classes == NAMES.tolist()
        assert whaam.evaluate(out, table(labels))["accuracy"] == 1
    assert "config.json" in notes()
    assert "count the model's classes from 0, which is 'spam'" in notes()
    assert whaam.evaluate(model, table(np.char.upper(NAMES)[BEST]))["accuracy"] == 1
    assert [row["class"] for row in whaam.predict(model, {"x": X})] == NAMES[BEST].tolist()


@pytest.mark.parametrize(
    "config",
    [
        {"id2label": {0: "spam ", 1: " question", 2: "complaint"}},
        {"id2label": dict(enumerate(NAMES)), "time_step_limit": [0.0, float("inf")]},
        {"label2id": {"complaint": 2, "question": 1, "spam": 0}},
        {
            "id2label": {0: "LABEL_0", 1: "LABEL_1", 2: "LABEL_2"},
            "label2id": {"complaint": "2", "question": "1", "spam": "0"},
        },
        {"label_names": dict(enumerate(NAMES))},
    ],
)
def test_other_ways_in_which_a_config_names_the_classes(config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert whaam.evaluate(saved(network(), tmp_path), table(NAMES[BEST]))["accuracy"] == 1


def test_id2label_may_have_numbers_as_names(tmp_path):
    model = with_config(tmp_path, id2label={0: 50, 1: 30, 2: 10})
    assert whaam.evaluate(model, table(np.array([50, 30, 10])[BEST]))["accuracy"] == 1


def test_id2label_is_found_beside_the_preprocessing_and_above_a_folder_onnx(tmp_path):
    graph = "(float[n, 3, 2, 2] x) => (float[n, 3] y) { p = GlobalAveragePool(x) y = Flatten(p) }"
    for folder in ("hub/onnx", "other"):
        (tmp_path / folder).mkdir(parents=True)
    with_config(tmp_path / "hub")
    settings = {"do_resize": False, "do_rescale": False, "do_normalize": False}
    (tmp_path / "hub/preprocessor_config.json").write_text(json.dumps(settings))
    for name, colour in zip(NAMES, ["red", "lime", "blue"], strict=True):
        (tmp_path / "pictures" / name).mkdir(parents=True)
        Image.new("RGB", (2, 2), colour).save(tmp_path / "pictures" / name / "a.png")
    model = saved(make_model(graph), tmp_path / "other")
    scores = whaam.evaluate(model, tmp_path / "pictures", preprocess=tmp_path / "hub")
    assert scores["accuracy"] == 1
    assert whaam.load(saved(make_model(graph), tmp_path / "hub/onnx")).classes == NAMES.tolist()


def test_id2label_is_ignored_where_it_is_not_about_the_output(tmp_path):
    placeholders = {number: f"LABEL_{number}" for number in range(3)}
    assert whaam.load(with_config(tmp_path, id2label=placeholders)).classes is None
    assert whaam.load(with_config(tmp_path, id2label={0: "no", 1: "yes"})).classes is None
    recorded = network()
    onnx.helper.set_model_props(recorded, {"whaam.classes": '["a", "b", "c"]'})
    assert whaam.load(with_config(tmp_path, recorded)).classes == ["a", "b", "c"]

    out = tmp_path / "out.onnx"
    whaam.train(with_config(tmp_path), table(NAMES[LABELS]), head="auto", out=out, epochs=1)
    assert whaam.load(out).classes == sorted(NAMES)
    whaam.train(with_config(tmp_path), table(LABELS), head="auto", out=out, epochs=1)
    assert whaam.load(out).classes is None


def test_other_labels_than_those_of_id2label_are_trained_with_a_warning(tmp_path):
    model = with_config(tmp_path)
    out = tmp_path / "out.onnx"
    with pytest.warns(UserWarning, match="no label is among the classes"):
        whaam.train(model, table(np.array(["c", "a", "b"])[LABELS]), out=out, epochs=1)
    assert whaam.load(out).classes == ["a", "b", "c"]

    partly = table(np.array(["spam", "praise", "complaint"])[LABELS])
    with pytest.warns(UserWarning, match='replace its \\["question"\\]'):
        whaam.train(model, partly, out=out, epochs=1)
    assert whaam.load(out).classes == ["spam", "praise", "complaint"]
    with pytest.warns(UserWarning), pytest.raises(whaam.Error, match=r"praise.*only training"):
        whaam.evaluate(model, partly)


def test_numbers_are_positions_before_they_are_names_in_id2label(tmp_path):
    model = with_config(tmp_path, id2label={0: "1", 1: "2", 2: "3"})
    assert whaam.evaluate(model, table(BEST))["accuracy"] == 1
    assert whaam.evaluate(model, table(BEST + 1))["accuracy"] == 1


def test_a_damaged_config_stops_only_a_run_that_needs_its_names(tmp_path):
    model = with_config(tmp_path, id2label={0: "a", 1: "b", 5: "c"})
    with (
        pytest.warns(UserWarning),
        pytest.raises(whaam.Error, match=r"config\.json: the keys of id2label"),
    ):
        whaam.evaluate(model, table(NAMES[BEST]))
    with pytest.warns(UserWarning, match="going on without it"):
        assert whaam.evaluate(model, table(BEST))["accuracy"] == 1


def test_two_classes_of_one_name_keep_their_columns_and_make_no_label(tmp_path):
    model = with_config(tmp_path, id2label={0: "crane", 1: "owl", 2: "crane"})
    row = whaam.predict(model, {"x": X})[0]
    found = [row[f"probability_{name}"] for name in ("crane", "owl", "crane_2")]
    np.testing.assert_allclose(found, softmax(LOGITS)[0], atol=1e-5)
    with pytest.raises(whaam.Error, match="two classes are called 'crane'"):
        whaam.evaluate(model, table(["crane", "owl"] * 16))


def test_the_problem_type_says_what_the_scores_are(tmp_path):
    model = with_config(tmp_path, problem_type="multi_label_classification")
    found = [row["probability_question"] for row in whaam.predict(model, {"x": X})]
    np.testing.assert_allclose(found, sigmoid(LOGITS)[:, 1], atol=1e-5)
    lists = table(LABELS) | {"label": [NAMES[flags].tolist() for flags in FLAGS]}
    expected = binary_cross_entropy(sigmoid(LOGITS), FLAGS)
    assert whaam.evaluate(model, lists)["loss"] == pytest.approx(expected, rel=1e-4)

    model = with_config(tmp_path, problem_type="regression")
    found = whaam.evaluate(model, {"x": X, "labels": ONE_HOT})["loss"]
    assert found == pytest.approx(np.mean((LOGITS - ONE_HOT) ** 2), rel=1e-4)
    assert "class" not in whaam.predict(model, {"x": X})[0]


def test_inspect_spells_out_control_codes_in_class_names(tmp_path):
    model = with_config(tmp_path, id2label={0: "\x1b[2Jcat", 1: "dog", 2: "eel"})
    assert "\\u001b[2Jcat, dog, eel" in call("inspect", model).stdout


def test_the_names_of_ultralytics_and_timm(tmp_path):
    names = ["potter's wheel", 'a "b", c: \\', "\u00e9\u200b"]
    model = network("y = Softmax(z)")
    onnx.helper.set_model_props(model, {"names": str(dict(enumerate(names)))})
    assert whaam.load(model).classes == names
    assert whaam.evaluate(model, table(np.array(names)[BEST]))["accuracy"] == 1
    assert whaam.load(model).with_head("auto", classes=3).classes is None

    (tmp_path / "config.json").write_text(json.dumps({"label_names": names}))
    assert whaam.load(saved(network(), tmp_path)).classes == names
