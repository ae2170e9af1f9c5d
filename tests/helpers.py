"""Small models, and ONNX Runtime as the judge of what they compute."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

DIGITS = Path(__file__).parent.parent / "examples" / "digits"

onnxruntime.disable_telemetry_events()


def make_model(graph, opset=20, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> g {graph}')
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def linear(outputs=3, head="Identity"):
    """``y = head(x @ w + b)`` on four features."""
    graph = f"(float[n, 4] x) => (float[n, {outputs}] y) {{ z = Gemm(x, w, b) y = {head}(z) }}"
    return make_model(graph, w=normal(4, outputs), b=normal(outputs))


def run_in_onnxruntime(model, feed):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def stored_weights(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def store_inputs(model, arrays):
    """A copy of ``model`` in which these inputs are initializers."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    kept = [value for value in copy.graph.input if value.name not in arrays]
    del copy.graph.input[:]
    copy.graph.input.extend(kept)
    for name, array in arrays.items():
        copy.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return copy


def digits(name):
    table = np.loadtxt(DIGITS / f"{name}.csv", delimiter=",", skiprows=1, dtype=np.float32)
    return {"pixels": table[:, :-1], "labels": table[:, -1].astype(np.int64)}
