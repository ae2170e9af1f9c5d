"""Writes the untrained model and the two tables beside this file.

It needs ``numpy``, ``onnx`` and ``scikit-learn``.
"""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from sklearn.datasets import load_digits

FOLDER = Path(__file__).parent
TEST_SHARE = 0.2

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
digits (float[batch, 64] pixels) => (float[batch, 10] logits) {
    brightest = Constant <value_float = 16.0> ()
    image_shape = Constant <value_ints = [-1, 1, 8, 8]> ()
    scaled = Div (pixels, brightest)
    image = Reshape (scaled, image_shape)
    conv1 = Conv <pads = [1, 1, 1, 1]> (image, "conv1.weight", "conv1.bias")
    relu1 = Relu (conv1)
    conv2 = Conv <pads = [1, 1, 1, 1]> (relu1, "conv2.weight", "conv2.bias")
    relu2 = Relu (conv2)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (relu2)
    features = Flatten (pooled)
    logits = Gemm <transB = 1> (features, "head.weight", "head.bias")
}
"""
WEIGHT_SHAPES = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "head": (10, 32 * 4 * 4)}


def write_model(rng: np.random.Generator) -> None:
    """Write a small convolutional network with He's initialisation."""
    model = onnx.parser.parse_model(GRAPH)
    for layer, shape in WEIGHT_SHAPES.items():
        fan_in = np.prod(shape[1:])
        weight = rng.normal(0, np.sqrt(2 / fan_in), shape).astype(np.float32)
        bias = np.zeros(shape[0], np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{layer}.weight"))
        model.graph.initializer.append(onnx.numpy_helper.from_array(bias, f"{layer}.bias"))
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, FOLDER / "model.onnx")


def write_tables(rng: np.random.Generator) -> None:
    """Split the digits at random."""
    digits = load_digits()
    rows = rng.permutation(np.column_stack([digits.data, digits.target]))
    header = ",".join([*digits.feature_names, "label"])
    test_count = round(TEST_SHARE * len(rows))
    tables = {"test.csv": rows[:test_count], "train.csv": rows[test_count:]}
    for name, table in tables.items():
        np.savetxt(FOLDER / name, table, fmt="%d", delimiter=",", header=header, comments="")


if __name__ == "__main__":
    write_model(np.random.default_rng(0))
    write_tables(np.random.default_rng(0))
