"""The edits that a file needs before ONNX Runtime Training accepts it. None changes its values."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def make_trainable(model: onnx.ModelProto) -> None:
    """Apply every edit, in place."""
    expose_saved_outputs(model.graph)
    flatten_logits(model.graph)


def expose_saved_outputs(graph: onnx.GraphProto) -> None:
    """Name the optional outputs that gradient rules read."""
    for node in graph.node:
        if node.op_type == "LayerNormalization" and len(node.output) == 1:
            node.output.extend([f"{node.output[0]}/mean", f"{node.output[0]}/inv_std"])


def flatten_logits(graph: onnx.GraphProto) -> None:
    """Give the logits two dimensions, since its loss reads classes from the second axis."""
    (logits,) = graph.output
    dims = logits.type.tensor_type.shape.dim
    if len(dims) == 2:
        return
    classes = dims[-1].dim_value
    graph.initializer.append(numpy_helper.from_array(np.array([-1, classes]), "flat_shape"))
    graph.node.append(helper.make_node("Reshape", [logits.name, "flat_shape"], ["flat_logits"]))
    logits.CopyFrom(
        helper.make_tensor_value_info("flat_logits", onnx.TensorProto.FLOAT, ["rows", classes])
    )
