"""The weights of a QDQ file train in place, and stay what integer kernels need."""

import json
import re
import shlex

import numpy as np
import onnx
import onnxruntime
import pytest
import whaam
from helpers import DIGITS, call, digits, make_model, normal, run_in_onnxruntime, stored_weights
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

LOSS = whaam.CrossEntropy("logits")
BATCH = {name: values[:64] for name, values in digits("test").items()}
CODES = [
    f"{layer}.{part}_quantized"
    for layer in ["conv1", "conv2", "head"]
    for part in ["bias", "weight"]
]
FORMS = {
    "per tensor": {},
    "per channel": {"per_channel": True},
    "unsigned": {"weight_type": QuantType.QUInt8, "activation_type": QuantType.QUInt8},
    "seven bits": {"per_channel": True, "reduce_range": True},
    "four bits": {"weight_type": QuantType.QInt4},
}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"pixels": digits("train")["pixels"][:200]}])

    def get_next(self):
        return next(self.batches, None)


def quantise(folder, source=DIGITS / "model.onnx", **options):
    path = folder / "quantised.onnx"
    quantization.quantize_static(source, path, Calibration(), **options)
    return path


def kernels(path):
    """The ops that ONNX Runtime runs for the file."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(".optimised.onnx"))
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return sorted(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


@pytest.mark.parametrize("form", FORMS)
def test_only_the_codes_change(form, tmp_path):
    path = quantise(tmp_path, **FORMS[form])
    out = tmp_path / "out.onnx"
    trainer = whaam.Trainer(path, loss=LOSS, optimizer=whaam.Adam(lr=0.003))
    assert list(trainer.weights()) == CODES
    trainer.export(out)
    before = stored_weights(onnx.load(path))
    np.testing.assert_equal(stored_weights(onnx.load(out)), before)

    losses = [trainer.step(BATCH)["loss"] for _ in range(30)]
    assert losses[-1] < 0.5 * losses[0]
    trainer.export(out)
    after = stored_weights(onnx.load(out))
    assert sorted(name for name in after if not np.array_equal(after[name], before[name])) == CODES
    assert onnx.load(out).graph.node == onnx.load(path).graph.node
    assert all(after[name].dtype == before[name].dtype for name in before)
    assert kernels(out) == kernels(path)
    if form != "four bits":
        assert "QLinearConv" in kernels(out)
    if form in ["per channel", "seven bits"]:
        limit = 64 if form == "seven bits" else 127
        assert after["conv2.weight_quantized"].min() == -limit
        assert after["conv2.weight_quantized"].max() == limit

    # What trained is what the file computes. A sum in another order can round to the next code.
    feed = {"pixels": BATCH["pixels"]}
    want = run_in_onnxruntime(out, feed)["logits"]
    assert np.abs(trainer.run(feed)["logits"] - want).mean() < 2e-3 * want.std()


def layer(dtype=np.int8, **changes):
    """``y = x @ w + b``, where ``w`` has a scale and a zero point for each column."""
    body = "w = DequantizeLinear <axis = -1> (q, s, z) b = DequantizeLinear(c, t) y = Gemm(x, w, b)"
    weights = {
        "q": np.array([[0, 5, 127], [9, 100, 3]], dtype),
        "s": np.array([0.5, 0.25, 2], np.float32),
        "z": np.array([0, 7, 20], dtype),
        "c": np.array([1000, -70000, 3], np.int32),
        "t": np.float32(0.125),
    }
    return make_model(f"(float[n, 2] x) => (float[n, 3] y) {{ {body} }}", **weights | changes)


def test_a_float_copy_is_rounded_and_gets_the_gradient_unless_it_saturates(tmp_path):
    trainer = whaam.Trainer(layer(), loss="y")
    steps = (trainer.weights()["q"] - [[0, -0.5, 214], [4.5, 23.25, -34]]) / [0.5, 0.25, 2]
    assert -0.5 < steps.min() < -0.25 < 0.25 < steps.max() < 0.5
    np.testing.assert_array_equal(trainer.weights()["c"], [125, -8750, 0.375])

    copy = np.array([[0.74, -0.4, 214.9], [-500, 31, -35]], np.float32)
    trainer.set_weights({"q": copy, "c": np.array([0.2, 1e9, -1], np.float32)})
    trainer.export(tmp_path / "out.onnx")
    stored = stored_weights(onnx.load(tmp_path / "out.onnx"))
    np.testing.assert_array_equal(stored["q"], [[1, 5, 127], [-127, 127, 2]])
    np.testing.assert_array_equal(stored["c"], [2, 2**31 - 1, -8])
    x = normal(4, 2)
    expected = x.sum(0)[:, None] * [[1, 1, 1], [0, 0, 1]]
    np.testing.assert_allclose(trainer.gradients({"x": x})["q"], expected, rtol=1e-5)
    with pytest.raises(whaam.Error, match="int8"):
        trainer.set_weights({"q": stored["q"]})


def test_a_custom_loss_reads_a_quantised_parameter_as_floats():
    trainer = whaam.Trainer(layer(), loss=lambda b: b.parameter("q") ** 2, train="q")
    weight = np.array([[0, -0.5, 214], [4.5, 23.25, -34]])
    np.testing.assert_allclose(trainer.gradients({"x": normal(1, 2)})["q"], 2 * weight)


def test_a_checkpoint_resumes_to_the_same_bits(tmp_path):
    path = quantise(tmp_path, per_channel=True)
    whole, first, second = (whaam.Trainer(path, loss=LOSS) for _ in range(3))
    for trainer in [whole, whole, whole, first]:
        trainer.step(BATCH)
    first.save_checkpoint(tmp_path / "checkpoint")
    second.load_checkpoint(tmp_path / "checkpoint")
    second.step(BATCH)
    second.step(BATCH)
    np.testing.assert_equal(second.weights(), whole.weights())


@pytest.mark.filterwarnings("ignore:the scale")
def test_a_run_of_the_first_release_goes_on_with_the_scales_that_it_chose(tmp_path):
    # There, '*' matched only the scales. Its files are those of today without their digests.
    earlier = whaam.Trainer(layer(), loss="y", train=["s", "t"])
    feed = {"x": normal(4, 2)}
    earlier.step(feed)
    path = tmp_path / "checkpoint"
    earlier.save_checkpoint(path)
    with safe_open(path, "np") as file:
        header = json.loads(file.metadata()["whaam"])
    del header["digests"], header["header_digest"]
    save_file(load_file(path), path, {"whaam": json.dumps(header)})

    trainer = whaam.Trainer(layer(), loss="y", train="*")
    with pytest.warns(UserWarning, match="another choice of weights"):
        trainer.load_checkpoint(path)
    assert trainer.step(feed) == earlier.step(feed)
    np.testing.assert_equal(trainer.weights(), earlier.weights())


def test_they_train_where_nothing_else_would_or_where_they_are_named(tmp_path):
    def trained(model, **options):
        return list(whaam.Trainer(model, loss=LOSS, **options).weights())

    model = whaam.load(quantise(tmp_path))
    listed = {found.name: found for found in model.parameters if found.trainable}
    assert sorted(listed) == CODES
    assert (listed[CODES[1]].dtype, listed[CODES[1]].origin) == (np.int8, "conv1.weight")
    assert trained(model, train="*") == CODES
    assert trained(model, train="conv2.*") == CODES[2:4]
    assert trained(model, train="head.weight") == CODES[5:]
    assert trained(model, freeze="conv*") == CODES[4:]
    assert trained(model.with_head(classes=10)) == ["head.bias", "head.weight"]
    assert all("lora" in name for name in trained(model, lora=whaam.LoRA(rank=2)))

    mixed = quantise(tmp_path, op_types_to_quantize=["Conv"])
    assert trained(mixed) == ["head.bias", "head.weight"]
    assert trained(mixed, freeze="head.*") == CODES[:4]
    assert trained(mixed, train="*") == [*CODES[:4], "head.bias", "head.weight"]
    with pytest.warns(UserWarning, match="most weights are quantised.*--train"):
        assert trained(quantise(tmp_path, op_types_to_quantize=["Gemm"]))[0] == "conv1.bias"


def test_a_scale_that_is_named_trains_but_stays_positive(tmp_path):
    with pytest.warns(UserWarning, match="the scale 's' trains"):
        trainer = whaam.Trainer(layer(), loss="y", train="s", optimizer=whaam.SGD(lr=1))
    feed = {"x": np.ones((1, 2), np.float32)}
    trainer.step(feed)
    trainer.export(tmp_path / "out.onnx")
    assert (stored_weights(onnx.load(tmp_path / "out.onnx"))["s"] > 0).all()
    np.testing.assert_allclose(
        trainer.run(feed)["y"], run_in_onnxruntime(tmp_path / "out.onnx", feed)["y"], rtol=1e-6
    )
    with pytest.raises(whaam.Error, match="'s' cannot train together with its weight"):
        whaam.Trainer(layer(), loss="y", train=["s", "q"])


@pytest.mark.parametrize("train", [None, "*", "conv1.*"])
def test_a_qoperator_file_says_what_to_do_instead(train, tmp_path):
    path = quantise(tmp_path, quant_format=QuantFormat.QOperator)
    with pytest.raises(whaam.Error, match=r"only in the QDQ form.*QLinearConv.*--head"):
        whaam.Trainer(path, loss=LOSS, train=train)


def test_a_dynamic_file_trains_its_floats_and_says_so(tmp_path):
    path = tmp_path / "dynamic.onnx"
    quantization.quantize_dynamic(DIGITS / "model.onnx", path, weight_type=QuantType.QUInt8)
    with pytest.warns(UserWarning, match="most weights are quantised.*ConvInteger"):
        trainer = whaam.Trainer(path, loss=LOSS)
    assert list(trainer.weights()) == ["conv1.bias", "conv2.bias", "head.bias"]
    with pytest.raises(whaam.Error, match="only in the QDQ form"):
        whaam.Trainer(path, loss=LOSS, train="conv1.weight")


def test_the_guide_wins_back_three_quarters_of_what_was_lost(tmp_path, monkeypatch):
    root = DIGITS.parent.parent
    (tmp_path / "examples").symlink_to(root / "examples")
    monkeypatch.chdir(tmp_path)
    page = (root / "docs/guides/int8.md").read_text()
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, {})
        else:
            for line in code.splitlines():
                call(*shlex.split(line)[1:])

    test = digits("test")
    accuracy = {}
    for name in ["float", "int8", "repaired"]:
        logits = run_in_onnxruntime(f"{name}.onnx", {"pixels": test["pixels"]})["logits"]
        accuracy[name] = np.mean(logits.argmax(1) == test["labels"])
    lost = accuracy["float"] - accuracy["int8"]
    assert lost >= 0.05
    assert accuracy["repaired"] - accuracy["int8"] >= 0.75 * lost
    before, after = tmp_path / "int8.onnx", tmp_path / "repaired.onnx"
    assert 0.99 * before.stat().st_size < after.stat().st_size <= before.stat().st_size
    assert kernels(after) == kernels(before)
