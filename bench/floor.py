"""The time a step would take at the machine's peak rates.

A training step is three forward passes of arithmetic plus the optimiser's memory traffic; an
inference step is one forward pass. Only matmuls, convolutions and recurrent layers count.
"""

import json
import subprocess
from dataclasses import dataclass
from math import prod
from pathlib import Path

import onnx
from onnx import helper

from bench.job import ROOT, Batch, Mode, inputs_of
from bench.weights import weights_of

# AdamW reads and writes each weight and its two moments.
OPTIMISER_BYTES_PER_PARAMETER = 24
COUNTED_OPS = ("MatMul", "Gemm", "Conv", "LSTM", "GRU")


@dataclass(frozen=True)
class Peak:
    """The best rates that the machine reaches at the moment."""

    isa: str
    gflops: float
    gb_per_s: float


@dataclass(frozen=True)
class Work:
    """The size of a model on one batch."""

    forward_gflop: float
    parameters: int


def floor_ms(mode: Mode, work: Work, peak: Peak) -> float:
    """Return the floor for one step."""
    forward_ms = work.forward_gflop / peak.gflops * 1e3
    if mode == "inference":
        return forward_ms
    traffic_ms = work.parameters * OPTIMISER_BYTES_PER_PARAMETER / peak.gb_per_s / 1e6
    return 3 * forward_ms + traffic_ms


def measure_peak(threads: int) -> Peak:
    """Measure the machine; a neighbour's load changes the answer, so ask beside each workload."""
    command = ["cargo", "run", "--release", "-q", "-p", "whaam-kernels", "--example", "peak"]
    printed = subprocess.check_output([*command, "--", str(threads)], cwd=ROOT)
    return Peak(**json.loads(printed))


def count_work(path: Path, batch: Batch) -> Work:
    """Count from the shapes that the file's tensors have on this batch."""
    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.op_type in COUNTED_OPS]
    tensors: set[str] = set()
    for node in nodes:
        # An optional input that is left out has an empty name.
        tensors.update(name for name in node.input[:3] if name)
        tensors.add(node.output[0])
    shapes = observe_shapes(model, sorted(tensors), inputs_of(batch))
    return Work(
        forward_gflop=2 * sum(multiply_adds(node, shapes) for node in nodes) / 1e9,
        parameters=sum(prod(tensor.dims) for tensor in weights_of(model)),
    )


def multiply_adds(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> int:
    """Count the multiply-adds of one node."""
    left = shapes[node.input[0]]
    right = shapes[node.input[1]]
    result = shapes[node.output[0]]
    match node.op_type:
        case "MatMul":
            return prod(result) * left[-1]
        case "Gemm":
            return prod(left) * result[-1]
        case "Conv":
            return prod(result) * prod(right[1:])
        case _:
            # A recurrent layer uses each of its input and recurrent weights once for each token.
            tokens = prod(left[:2])
            recurrent_weights = shapes[node.input[2]]
            return tokens * (prod(right) + prod(recurrent_weights))


def observe_shapes(model: onnx.ModelProto, names: list[str], feed: Batch) -> dict[str, list[int]]:
    """Add Shape outputs and run the model, since static inference stops at computed shapes."""
    # A machine that measures only its GPU need not have this.
    import onnxruntime

    probes = [f"{name}/shape" for name in names]
    for name, probe in zip(names, probes, strict=True):
        model.graph.node.append(helper.make_node("Shape", [name], [probe]))
        model.graph.output.append(helper.make_empty_tensor_value_info(probe))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    shapes = session.run(probes, feed)
    return {name: shape.tolist() for name, shape in zip(names, shapes, strict=True)}
