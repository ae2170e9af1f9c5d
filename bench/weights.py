"""Which of a workload's initializers are weights, decided without asking whaam."""

import onnx


def weights_of(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """Return the float initializers but the scalars, which in these models are the constants."""
    return [
        tensor
        for tensor in model.graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims
    ]
