"""Small models, and ONNX Runtime as the judge of what they compute."""

import csv
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import whaam
from node_cases import as_value, assert_same

DIGITS = Path(__file__).parent.parent / "examples" / "digits"
MPICH = [Path(sys.prefix) / "bin" / "mpiexec"]

onnxruntime.disable_telemetry_events()


def make_model(graph, opset=20, **weights):
    """A model from a graph in ONNX's text form, with ``weights`` as its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> g {graph}')
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def declare(arrays):
    """The arrays as a graph's inputs in ONNX's text form, such as ``float[2, 3] x, int64 n``."""
    declarations = []
    for name, value in arrays.items():
        array = np.asarray(value)
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        element_type = onnx.TensorProto.DataType.Name(code).lower()
        shape = str(list(array.shape)) if array.ndim else ""
        declarations.append(f"{element_type}{shape} {name}")
    return ", ".join(declarations)


def build(body, feed, outputs="y", opset=20, **weights):
    """A model from ``feed`` to the named outputs, whose types it leaves open."""
    model = make_model(f"({declare(feed)}) => () {{ {body} }}", opset, **weights)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    for domain in ("ai.graphcore", "com.microsoft", "custom"):
        if f"{domain}." in body:
            model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
    return model


def normal(*shape, seed=0):
    """Random float32 values, which are the same whenever the shape and the seed are."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def linear(outputs=3, head="Identity"):
    """``y = head(x @ w + b)`` on four features."""
    graph = f"(float[n, 4] x) => (float[n, {outputs}] y) {{ z = Gemm(x, w, b) y = {head}(z) }}"
    return make_model(graph, w=normal(4, outputs), b=normal(outputs))


def run_in_onnxruntime(model, feed):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    options = onnxruntime.SessionOptions()
    # Some of its rewrites trade accuracy for speed.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # Fatal errors only.
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def assert_agrees_with_onnxruntime(model, *feeds, atol=1e-5):
    """One session for all feeds, on each device and with the optional passes on and off."""
    expected = [run_in_onnxruntime(model, feed) for feed in feeds]
    for options in ({}, {"passes": False}, {"device": "reference"}):
        session = whaam.Session(model, **options)
        for feed, outputs in zip(feeds, expected, strict=True):
            got = session.run(feed)
            for name, want in outputs.items():
                assert_same(got[name], as_value(want), 1e-4, atol)


def stored_weights(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def digits(name):
    table = np.loadtxt(DIGITS / f"{name}.csv", delimiter=",", skiprows=1, dtype=np.float32)
    return {"pixels": table[:, :-1], "labels": table[:, -1].astype(np.int64)}


def call(*arguments, status=0):
    """Runs the whaam command, which must end with ``status``."""
    command = [sys.executable, "-m", "whaam", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done


def result(*arguments):
    """What the command prints with ``--json``."""
    return json.loads(call(*arguments, "--json").stdout)


def write_table(path, header, *columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *zip(*columns, strict=True)])
    return path


def rows(*arguments):
    """The CSV table that the command prints, with a dict for each row."""
    return list(csv.DictReader(call(*arguments).stdout.splitlines(keepends=True)))


def run_guide(name):
    """Runs the Python and the whaam commands of a page of docs/guides, in the current folder."""
    page = (DIGITS.parent.parent / "docs" / "guides" / f"{name}.md").read_text()
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, {})
        else:
            for line in code.replace("\\\n", "").splitlines():
                call(*shlex.split(line)[1:])
