"""The fused ops of optimised transformer files, against ONNX Runtime."""

import numpy as np
import pytest
from helpers import assert_agrees_with_onnxruntime, build, normal
from slopes import check_slopes

ARRAYS = {
    "x": normal(2, 5, 32),
    "k": normal(2, 5, 32, seed=1),
    "v": normal(2, 5, 32, seed=2),
    "narrow": normal(2, 5, 16),
    "step": normal(2, 1, 32),
    "narrow_step": normal(2, 1, 16),
    "gain": normal(32),
    "bias": normal(32, seed=1),
    "w": normal(32, 96) / 4,
    "wide_bias": normal(96),
    "scores": normal(2, 2, 5, 5),
    "past": normal(2, 2, 2, 3, 16),
    "past_k": normal(2, 2, 3, 16),
    "past_v": normal(2, 2, 3, 16, seed=1),
    "cache": normal(2, 1, 3, 16),
    "cos": np.cos(normal(9, 8)),
    "sin": np.sin(normal(9, 8)),
    "table": normal(9, 32),
    "image": normal(1, 2, 5, 5),
    "filters": normal(3, 2, 3, 3),
    "matrix": normal(4, 32),
    "mask": np.array([[1] * 5, [1, 1, 1, 0, 0]], np.int32),
    "ends": np.array([5, 2], np.int32),
    "ids": np.array([[1, 8, 2, 0, 3]] * 2, np.int32),
    "positions": np.array([[1, 8, 2, 0, 3]] * 2),
    "last": np.array([4, 4], np.int32),
    "five": np.array(5, np.int32),
    "cached": np.array([3, 2], np.int32),
    "four": np.array(4, np.int32),
}
GROUPED = "GroupQueryAttention <num_heads = 2, kv_num_heads = 1"
NODES = [
    "y = Attention <num_heads = 2> (x, w, wide_bias, mask)",
    "y = Attention <num_heads = 2, scale = 0.5> (x, w, wide_bias, ends, , scores)",
    "y, z = Attention <num_heads = 2, unidirectional = 1> (x, w, wide_bias, , past)",
    "y = MultiHeadAttention <num_heads = 2> (x, k, v, wide_bias, mask, scores)",
    "y = MultiHeadAttention <num_heads = 2, unidirectional = 1> (x, k, v)",
    "y, z, u = MultiHeadAttention <num_heads = 2> (x, k, v, , , , past_k, past_v)",
    f"y, z, u = {GROUPED}> (x, narrow, narrow, , , last, five)",
    f"y, z, u = {GROUPED}, local_window_size = 2, softcap = 3.0> (x, narrow, narrow, , , last, five)",
    f"y, z, u = {GROUPED}, do_rotary = 1> (x, narrow, narrow, , , last, five, cos, sin)",
    f"y, z, u = {GROUPED}, do_rotary = 1, rotary_interleaved = 1> (step, narrow_step, narrow_step, cache, cache, cached, four, cos, sin)",
    "y = RotaryEmbedding (x, positions, cos, sin)",
    "y = RotaryEmbedding <interleaved = 1, num_heads = 1, rotary_embedding_dim = 16> (x, positions, cos, sin)",
    "y = Gelu (x)",
    "y = BiasGelu (x, bias)",
    "y = FastGelu (x, bias)",
    "y = QuickGelu <alpha = 1.5> (x)",
    "y = FusedMatMul <alpha = 0.5, transB = 1> (x, k)",
    "y = FusedMatMul <transA = 1> (x, k)",
    "y = FusedMatMul <transBatchA = 1, transBatchB = 1, transB = 1> (x, k)",
    'y = FusedGemm <activation = "LeakyRelu", activation_alpha = 0.25> (matrix, w, wide_bias)',
    'y = FusedConv <activation = "Clip", activation_params = [-1.0, 2.0]> (image, filters)',
    'y = FusedConv <activation = "Relu", pads = [1, 1, 1, 1]> (image, filters)',
    "y, , , z = SkipLayerNormalization <epsilon = 0.01> (x, k, gain, bias, gain)",
    "y, , , z = SkipSimplifiedLayerNormalization <epsilon = 0.01> (x, k, gain, bias)",
    "y, z = EmbedLayerNormalization (ids, ids, table, table, table, gain, bias, mask)",
]


def model_of(node):
    outputs, call = node.split(" = ", 1)
    operands = call.split("(")[1].removesuffix(")").split(", ")
    # An empty name is an optional input that is left out.
    feed = {name: ARRAYS[name] for name in operands if name}
    model = build(f"{outputs} = com.microsoft.{call}", feed, outputs.replace(",", ""))
    return model, feed


@pytest.mark.parametrize("node", NODES)
def test_outputs_and_gradients(node):
    model, feed = model_of(node)
    assert_agrees_with_onnxruntime(model, feed, atol=1e-4)
    assert check_slopes(model, feed)


def test_the_simplified_norm_in_the_standard_domain():
    feed = {name: ARRAYS[name] for name in ("x", "gain")}
    model = build("y = SimplifiedLayerNormalization <axis = -1, epsilon = 0.01> (x, gain)", feed)
    assert_agrees_with_onnxruntime(model, feed)
