"""The zoo's files and seeded batches, as every engine takes them."""

import subprocess
import sys
from pathlib import Path

from bench.job import ROOT, Batch
from bench.zoo import MODELS

EXPORTERS = ("default", "legacy")


def model_file(workload: str, exporter: str = "default") -> Path:
    """Return the path of the workload's ONNX file, exporting it on first use."""
    path = ROOT / "target" / "workloads" / exporter / f"{workload}.onnx"
    if not path.exists():
        flags = ["--legacy"] if exporter == "legacy" else []
        command = [sys.executable, "-m", "bench.zoo", str(path.parent), workload, *flags]
        subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)
    return path


def make_batch(workload: str, size: int, sequence: int, seed: int = 0) -> Batch:
    """Return the model's inputs, in the order its twin takes them, and ``labels``."""
    inputs, labels = MODELS[workload].example(size, sequence, seed)
    names = [*MODELS[workload].input_names, "labels"]
    return {name: tensor.numpy() for name, tensor in zip(names, [*inputs, labels], strict=True)}
