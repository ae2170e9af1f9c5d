"""Quantised models: their results, their memory, and the gradients that pass through them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import whaam
from helpers import (
    DIGITS,
    assert_agrees_with_onnxruntime,
    build,
    digits,
    normal,
    run_in_onnxruntime,
    stored_weights,
)
from onnxruntime import quantization


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def slope(model, feed):
    return whaam.Session(whaam.grad(model, of="y", wrt=["x"])).run(feed)["grad/x"]


@pytest.mark.parametrize(
    ("zero", "inside"),
    [
        (np.uint8(3), (-1.5, 126)),
        (np.int8(0), (-64, 63.5)),
        (np.array(0, ml_dtypes.int4), (-4, 3.5)),
        (np.array(0, ml_dtypes.float8_e4m3fn), (-224, 224)),
    ],
)
def test_a_pair_passes_gradients_unless_it_saturates(zero, inside):
    feed = {"x": np.array([-300, -70, -3.1, -1.5, 0.2, 1.26, 3.5, 60, 126, 300], np.float32)}
    body = "q = QuantizeLinear(x, s, z) r = Transpose(q) y = DequantizeLinear(r, s, z)"
    model = build(body, feed, opset=21, s=np.float32(0.5), z=zero)
    lowest, highest = inside
    is_inside = (lowest <= feed["x"]) & (feed["x"] <= highest)
    assert (slope(model, feed) == is_inside).all()


@pytest.mark.parametrize(
    "body",
    [
        """q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z, zero)
           f = Cast <to = 1> (p) both = Mul(s, scale) y = Mul(f, both)""",
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, scale, zero)",
        """q = QuantizeLinear(x, fine, middle)
           p = QLinearMatMul(q, fine, middle, w, scale, zero, coarse, middle)
           y = DequantizeLinear(p, coarse, middle)""",
        "f = DequantizeLinear(w, scale, zero) y = MatMul(x, f)",
    ],
)
def test_integer_matmuls_have_the_gradient_of_the_float_matmul(body):
    feed = {"x": normal(5, 96)}
    w = codes(96, 800)
    settings = {"scale": np.float32(0.01), "fine": np.float32(0.05), "coarse": np.float32(1)}
    model = build(body, feed, w=w, zero=np.uint8(120), middle=np.uint8(128), **settings)
    assert_agrees_with_onnxruntime(model, feed, atol=1e-4)
    want = np.broadcast_to(((w - 120.0) * 0.01).sum(1), (5, 96))
    np.testing.assert_allclose(slope(model, feed), want, rtol=1e-4, atol=1e-3)
    plan = whaam.Session(model).plan(feed)
    assert plan["state_bytes"] < 1.2 * w.nbytes


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_blocks_of_narrow_codes(bits, has_zeros):
    feed = {"x": normal(2, 3, 250)}
    w = codes(300, 8, 4 * bits)
    body = f"y = com.microsoft.MatMulNBits <K = 250, N = 300, bits = {bits}, block_size = 32>"
    body += "(x, w, scales, zeros)" if has_zeros else "(x, w, scales)"
    model = build(body, feed, w=w, scales=normal(300, 8) / 2**bits, zeros=codes(300, bits))
    assert_agrees_with_onnxruntime(model, feed, atol=1e-4)
    plan = whaam.Session(model).plan(feed)
    assert plan["state_bytes"] + plan["workspace_bytes"] < w.nbytes + 50_000
    # Multiplying the identity gives the dequantised weights.
    identity = {"x": np.eye(250, dtype=np.float32)}
    dequantised = whaam.Session(build(body, identity, **stored_weights(model))).run(identity)["y"]
    want = dequantised.sum(1)
    np.testing.assert_allclose(slope(model, feed)[1, 2], want, atol=1e-4)


def four_bit_layer(feed, accuracy_level, has_zeros=False):
    body = "y = com.microsoft.MatMulNBits <K = 256, N = 304, bits = 4, block_size = 32, "
    body += f"accuracy_level = {accuracy_level}>"
    body += "(x, w, scales, zeros)" if has_zeros else "(x, w, scales)"
    return build(body, feed, w=codes(304, 8, 16), scales=normal(304, 8) / 16, zeros=codes(304, 4))


@pytest.mark.parametrize("has_zeros", [False, True])
def test_activations_are_rounded_as_onnx_runtime_rounds_them(has_zeros):
    feed = {"x": normal(2, 3, 256)}
    model = four_bit_layer(feed, accuracy_level=4, has_zeros=has_zeros)
    session = whaam.Session(model, passes={"round-activations": True})
    got = session.run(feed)["y"]
    np.testing.assert_allclose(got, run_in_onnxruntime(model, feed)["y"], atol=1e-4)
    assert np.abs(got - whaam.Session(model).run(feed)["y"]).max() > 1e-2
    # The codes are kept once, beside their scales and zero points.
    assert session.plan(feed)["state_bytes"] < 2 * stored_weights(model)["w"].nbytes


def test_activations_are_rounded_only_where_the_file_allows_it():
    feed = {"x": normal(2, 256)}
    model = four_bit_layer(feed, accuracy_level=0)
    got = whaam.Session(model, passes={"round-activations": True}).run(feed)["y"]
    np.testing.assert_allclose(got, run_in_onnxruntime(model, feed)["y"], atol=1e-4)


def test_rounding_hides_no_nan_and_makes_none():
    feed = {"x": normal(4, 256)}
    feed["x"][0, 40] = np.nan
    feed["x"][1, 40] = np.inf
    feed["x"][2] = 0
    feed["x"][3] = 1e-42
    session = whaam.Session(four_bit_layer(feed, 4), passes={"round-activations": True})
    got = session.run(feed)["y"]
    assert not np.isfinite(got[:2]).any()
    assert not got[2:].any()


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"pixels": digits("train")["pixels"][:200]}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_onnx_runtimes_own_quantised_files_run_and_train(form, tmp_path):
    path = tmp_path / "quantised.onnx"
    batch = digits("test")
    only = {"op_types_to_quantize": ["Conv", "Relu", "MaxPool"]}
    if form == "dynamic":
        quantization.quantize_dynamic(
            DIGITS / "model.onnx", path, weight_type=quantization.QuantType.QUInt8, **only
        )
    else:
        style = quantization.QuantFormat[form]
        quantization.quantize_static(DIGITS / "model.onnx", path, Calibration(), style, **only)
    feed = {"pixels": batch["pixels"]}
    want = run_in_onnxruntime(onnx.load(path), feed)["logits"]
    # A sum in another order can round to the next code.
    assert np.abs(whaam.Session(path).run(feed)["logits"] - want).mean() < 2e-3 * want.std()
    trainer = whaam.Trainer(path, loss=whaam.CrossEntropy("logits"), optimizer=whaam.Adam(lr=0.02))
    losses = [trainer.step(batch)["loss"] for _ in range(20)]
    assert losses[-1] < 0.7 * losses[0]
