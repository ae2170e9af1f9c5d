"""What ONNX Runtime's quantisers write, against ONNX Runtime itself."""

import numpy as np
import onnx
import pytest
import whaam
from helpers import assert_agrees_with_onnxruntime, build, normal, run_in_onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

IMAGES = {"x": normal(6, 4, 7, 7)}
WEIGHTS = {
    "filters": normal(4, 4, 3, 3) / 6,
    "bias": normal(4),
    "w": normal(196, 5) / 14,
    "rows": normal(5, 196) / 14,
    "offsets": normal(5),
    "square": normal(7, 7) / 3,
    "scales": np.array([1, 1, 2, 2], np.float32),
    "pads": np.array([0, 0, 1, 2, 0, 0, 2, 1]),
    "stripes": np.arange(7) % 2 == 0,
}
PADDED = "kernel_shape = [3, 3], pads = [1, 1, 1, 1]"
STRIDED = "kernel_shape = [2, 2], strides = [2, 2]"
# Each follows a convolution that gives `c`.
LAYERS = {
    "f = Flatten(c) y = Gemm(f, w, offsets)": "QGemm",
    "f = Flatten(c) y = Gemm <transB = 1> (f, rows, offsets)": "QGemm",
    "f = Flatten(c) t = Transpose(f) y = Gemm <transA = 1, alpha = 0.5> (t, w)": "QGemm",
    "y = MatMul(c, square)": "QLinearMatMul",
    "y = Add(c, x)": "QLinearAdd",
    "y = Mul(c, x)": "QLinearMul",
    "y = Sigmoid(c)": "QLinearSigmoid",
    "y = LeakyRelu <alpha = 0.2> (c)": "QLinearLeakyRelu",
    "y = Softmax(c)": "QLinearSoftmax",
    "y = Softmax <axis = 1> (c)": "QLinearSoftmax",
    "y = GlobalAveragePool(c)": "QLinearGlobalAveragePool",
    f"y = AveragePool <{PADDED}> (c)": "QLinearAveragePool",
    f"y = AveragePool <{STRIDED}, ceil_mode = 1> (c)": "QLinearAveragePool",
    f"y = AveragePool <{PADDED}, count_include_pad = 1> (c)": "QLinearAveragePool",
    "y = Concat <axis = -3> (c, x, c)": "QLinearConcat",
    "y = Where(stripes, c, x)": "QLinearWhere",
    "r = Relu(c) y = MaxPool <kernel_shape = [2, 2]> (r)": "MaxPool",
    "y = Pad(c, pads)": "Pad",
    "left, right = Split <axis = 1> (c) y = Add(left, right)": "Split",
    "y = Resize(c, , scales)": "Resize",
    'y = Resize <mode = "linear"> (c, , scales)': "Resize",
}


ARRAYS = {
    "q": np.arange(32, dtype=np.uint8).reshape(2, 2, 2, 4),
    "m": np.arange(16, dtype=np.uint8).reshape(4, 4),
    "s": np.array(0.1, np.float32),
    "z": np.array(3, np.uint8),
    "sums": np.arange(4, dtype=np.int32),
    "choice": np.arange(4) > 1,
    "x": normal(3, 2, 4),
    "w": np.ones((1, 4, 4), np.uint8),
    "r": np.ones((1, 1, 4), np.uint8),
    "ss": np.float32([0.1]),
    "zs": np.uint8([3]),
    "row": np.arange(4, dtype=np.uint8),
    "column": normal(4, 1),
    "ids": np.int32([[0, 1, 3]]),
}
# One valid node of each op, which `test_malformed.py` damages.
NODES = [
    "QGemm <transB = 1> (m, s, z, m, s, z, sums, s, z)",
    "QLinearAdd (q, s, z, row, s, z, s, z)",
    "QLinearLeakyRelu <alpha = 0.5> (q, s, z, s, z)",
    "QLinearSoftmax <opset = 12, axis = 1> (q, s, z, s, z)",
    "QLinearReduceMean <axes = [1], keepdims = 0> (q, s, z, s, z)",
    "QLinearAveragePool <kernel_shape = [2, 2], channels_last = 1> (q, s, z, s, z)",
    "QLinearConv <channels_last = 0> (q, s, z, q, s, z, s, z)",
    "NhwcMaxPool <kernel_shape = [2, 2]> (q)",
    "QLinearConcat <axis = 1> (s, z, q, s, z, q, s, z)",
    "QLinearWhere (choice, q, s, z, row, s, z, s, z)",
    "MatMulBnb4 <K = 4, N = 2, block_size = 16, quant_type = 1> (x, row, ss)",
    "GatherBlockQuantized <gather_axis = 0, quantize_axis = 1, block_size = 16> (m, ids, column)",
    "DynamicQuantizeLSTM <hidden_size = 1> (x, w, r, , , , , , ss, zs, ss, zs)",
    "QEmbedLayerNormalization (ids, ids, m, m, m, row, row, ids, s, s, s, s, s, z, z, z, z, z)",
]


def model_of(node):
    operands = node.split("(")[1].removesuffix(")").split(", ")
    feed = {name: ARRAYS[name] for name in operands if name}
    return build(f"y = com.microsoft.{node}", feed), feed


@pytest.mark.parametrize("node", NODES)
def test_each_node_is_valid(node):
    model, feed = model_of(node)
    assert np.isfinite(whaam.Session(model).run(feed)["y"]).all()


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        # The range is wider than the data's, since no gradient passes where a value saturates.
        self.batches = iter({"x": feed["x"] * factor} for factor in (-1.5, 1.5))

    def get_next(self):
        return next(self.batches, None)


def typed(model):
    """The quantisers need the types of all tensors."""
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return onnx.shape_inference.infer_shapes(model)


def quantize_static(model, feed, folder, form=QuantFormat.QOperator, **options):
    onnx.save(typed(model), folder / "float.onnx")
    path = folder / "quantised.onnx"
    options["extra_options"] = {"ForceQuantizeNoInputCheck": "Where" in op_types(model)}
    quantization.quantize_static(folder / "float.onnx", path, Calibration(feed), form, **options)
    return onnx.load(path)


def quantize_dynamic(model, folder, **options):
    onnx.save(typed(model), folder / "float.onnx")
    quantization.quantize_dynamic(folder / "float.onnx", folder / "quantised.onnx", **options)
    return onnx.load(folder / "quantised.onnx")


def op_types(model):
    return {node.op_type for node in model.graph.node}


def slope(model, feed):
    """The gradient of the sum of the squares of ``y``."""
    squared = onnx.ModelProto()
    squared.CopyFrom(model)
    squared.graph.node.append(onnx.helper.make_node("Mul", ["y", "y"], ["squares"]))
    squared.graph.output.append(onnx.ValueInfoProto(name="squares"))
    return whaam.Session(whaam.grad(squared, of="squares", wrt=["x"])).run(feed)["grad/x"]


def assert_slopes_are_alike(quantised, model, feed):
    found = slope(quantised, feed)
    expected = slope(model, feed)
    assert np.linalg.norm(found - expected) < 0.25 * np.linalg.norm(expected)


def assert_within_one_code(model, feed):
    """A sum in another order can round to the next code."""
    last = next(node for node in model.graph.node if node.output[0] == "y")
    assert last.op_type == "DequantizeLinear"
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == last.input[1])
    assert_agrees_with_onnxruntime(model, feed, atol=1.01 * onnx.numpy_helper.to_array(scale))


@pytest.mark.parametrize("body", LAYERS)
@pytest.mark.parametrize("codes", [QuantType.QUInt8, QuantType.QInt8])
def test_static_quantisation_to_operators(body, codes, tmp_path):
    convolved = "c = Conv <pads = [1, 1, 1, 1]> (x, filters, bias) "
    weights = {name: value for name, value in WEIGHTS.items() if name in convolved + body}
    model = build(convolved + body, IMAGES, opset=17, **weights)
    options = {"activation_type": codes, "weight_type": codes, "reduce_range": True}
    per_channel = codes == QuantType.QInt8
    quantised = quantize_static(model, IMAGES, tmp_path, per_channel=per_channel, **options)
    assert LAYERS[body] in op_types(quantised)
    assert_within_one_code(quantised, IMAGES)
    assert_slopes_are_alike(quantised, model, IMAGES)
    assert not any(parameter.trainable for parameter in whaam.load(quantised).parameters)


@pytest.mark.parametrize("body", ["y = Softmax(x)", "y = Softmax <axis = 2> (x)"])
def test_a_quantised_softmax_of_an_old_opset(body, tmp_path):
    model = build(body, IMAGES, opset=12)
    quantised = quantize_static(model, IMAGES, tmp_path, activation_type=QuantType.QUInt8)
    assert "QLinearSoftmax" in op_types(quantised)
    assert_within_one_code(quantised, IMAGES)


@pytest.mark.parametrize(
    "node",
    [
        "QLinearAveragePool <kernel_shape = [2, 2], channels_last = 1> (q, s, z, s, z)",
        "QLinearConv <channels_last = 1> (q, s, z, filters, fine, z, s, z)",
        "NhwcMaxPool <kernel_shape = [2, 2], strides = [2, 2]> (q)",
    ],
)
def test_the_optimisers_ops_with_channels_last(node):
    body = f"q = QuantizeLinear(x, s, z) r = com.microsoft.{node} y = DequantizeLinear(r, s, z)"
    filters = np.random.default_rng(0).integers(100, 156, (3, 7, 2, 2), np.uint8)
    settings = {"s": np.float32(0.03), "fine": np.float32(0.01), "z": np.uint8(128)}
    assert_within_one_code(build(body, IMAGES, filters=filters, **settings), IMAGES)


def test_a_quantised_mean():
    body = """q = QuantizeLinear(x, s, z)
              r = com.microsoft.QLinearReduceMean <axes = [-1, 1], keepdims = 0> (q, s, z, fine, z)
              y = DequantizeLinear(r, fine, z)"""
    model = build(body, IMAGES, s=np.float32(0.04), fine=np.float32(0.01), z=np.uint8(128))
    found = whaam.Session(model).run(IMAGES)["y"]
    np.testing.assert_allclose(found, IMAGES["x"].mean((1, 3)), atol=0.015)


def test_a_quantised_gemm_may_give_floats():
    feed = {"x": normal(3, 8)}
    body = "q = QuantizeLinear(x, s, z) y = com.microsoft.QGemm(q, s, z, w, s, z, bias)"
    w = np.random.default_rng(0).integers(0, 256, (8, 2), np.uint8)
    bias = np.array([700, -300], np.int32)
    model = build(body, feed, w=w, bias=bias, s=np.float32(0.03), z=np.uint8(128))
    assert_agrees_with_onnxruntime(model, feed)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("lengths", [[5, 5, 5], [4, 1, 3]])
def test_a_dynamically_quantised_lstm(direction, per_channel, lengths, tmp_path):
    count = 2 if direction == "bidirectional" else 1
    feed = {"x": normal(5, 3, 6), "lengths": np.array(lengths, np.int32)}
    weights = {"w": normal(count, 32, 6) / 2, "r": normal(count, 32, 8) / 2, "b": normal(count, 64)}
    body = f'y, h, c = LSTM <hidden_size = 8, direction = "{direction}"> (x, w, r, b, lengths)'
    model = build(body, feed, "y h c", opset=17, **weights)
    quantised = quantize_dynamic(model, tmp_path, per_channel=per_channel, reduce_range=True)
    assert "DynamicQuantizeLSTM" in op_types(quantised)
    assert_agrees_with_onnxruntime(quantised, feed, atol=1e-4)
    assert_slopes_are_alike(quantised, model, feed)
    parameters = whaam.load(quantised).parameters
    assert [parameter.name for parameter in parameters if parameter.trainable] == ["b"]


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_bert_layer(per_channel, tmp_path):
    feed = {
        "ids": np.array([[1, 8, 2, 0, 3], [4, 4, 7, 0, 0]], np.int32),
        "segments": np.array([[0, 0, 1, 1, 1]] * 2, np.int32),
        "mask": np.array([[1] * 5, [1, 1, 1, 0, 0]], np.int32),
    }
    body = """e, ends = com.microsoft.EmbedLayerNormalization <epsilon = 0.01>
                  (ids, segments, words, positions, kinds, gain, shift, mask)
              y = com.microsoft.Attention <num_heads = 2> (e, w, bias, ends)"""
    tables = {"words": normal(9, 16), "positions": normal(6, 16), "kinds": normal(2, 16)}
    norm = {"gain": normal(16), "shift": normal(16, seed=1)}
    model = build(body, feed, opset=17, w=normal(16, 48) / 4, bias=normal(48), **tables, **norm)
    quantised = quantize_dynamic(model, tmp_path, per_channel=per_channel, reduce_range=True)
    assert {"QEmbedLayerNormalization", "QAttention"} <= op_types(quantised)
    assert_agrees_with_onnxruntime(quantised, feed, atol=1e-4)
    parameters = whaam.load(quantised).parameters
    assert [parameter.name for parameter in parameters if parameter.trainable] == ["bias"]


def quantize_to_4_bit_floats(model, kind, block_size=16):
    copy = onnx.load_from_string(model.SerializeToString())
    quantizer = MatMulBnb4Quantizer(copy, kind, block_size)
    quantizer.process()
    return quantizer.model.model


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
@pytest.mark.parametrize("shape", [(64, 32), (37, 9)])
def test_weights_of_4_bit_floats(kind, shape):
    feed = {"x": normal(2, 3, shape[0])}
    quantised = quantize_to_4_bit_floats(build("y = MatMul(x, w)", feed, w=normal(*shape)), kind)
    assert op_types(quantised) == {"MatMulBnb4"}
    assert_agrees_with_onnxruntime(quantised, feed)
    assert not any(parameter.trainable for parameter in whaam.load(quantised).parameters)

    # Multiplying the identity gives the decoded weights.
    quantised.graph.input[0].type.tensor_type.ClearField("shape")
    decoded = run_in_onnxruntime(quantised, {"x": np.eye(shape[0], dtype=np.float32)})["y"]
    expected = 2 * feed["x"] @ decoded @ decoded.T
    quantised.graph.input[0].CopyFrom(build("y = Identity(x)", feed).graph.input[0])
    np.testing.assert_allclose(slope(quantised, feed), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("gather_axis", [0, 1])
@pytest.mark.parametrize("block_axis", [0, 1])
def test_a_lookup_in_blocks_along_either_axis(gather_axis, block_axis):
    feed = {"ids": np.array([[0, 39], [-1, 17]])}
    shape = [40, 40]
    shape[block_axis] = 3
    rng = np.random.default_rng(0)
    uint4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.UINT4)
    table = rng.integers(0, 16, (40, 40)).astype(uint4)
    zeros = rng.integers(0, 16, shape).astype(uint4)
    axes = f"gather_axis = {gather_axis}, quantize_axis = {block_axis}, block_size = 16"
    body = f"y = com.microsoft.GatherBlockQuantized <{axes}> (table, ids, scales, zeros)"
    model = build(body, feed, opset=21, table=table, scales=normal(*shape), zeros=zeros)
    assert_agrees_with_onnxruntime(model, feed)
