"""The zoo's files and seeded batches, as every engine takes them."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.job import ROOT, Batch
from bench.zoo import MODELS

EXPORTERS = ("default", "legacy")


@dataclass(frozen=True)
class Size:
    """The number of examples in a batch, and for text the number of tokens in each."""

    batch: int
    sequence: int = 0


# The sizes for training. Inference uses a batch of one, at the same length.
SIZES = {
    "mlp": Size(128),
    "cnn": Size(64),
    "resnet18": Size(16),
    "mobilenet_v2": Size(16),
    "minilm": Size(16, 128),
    "distilbert": Size(8, 128),
    "distilgpt2": Size(4, 128),
    "vit": Size(4),
    "lstm": Size(32, 64),
}
# These run only when they are named.
EXTRA_SIZES = {
    "efficientnet_b0": Size(8),
    "smollm2": Size(2, 128),
    "smollm2_long": Size(1, 2048),
    "gru": Size(32, 64),
}
# The GPU's ten, which are also those that can have random weights.
GPU_SIZES = SIZES | {"smollm2": Size(1, 512)}
# A workload that is another one at a different size shares its file.
FILE_NAMES = {"smollm2_long": "smollm2"}


def model_file(workload: str, exporter: str = "default") -> Path:
    """Return the path of the workload's ONNX file, exporting it on first use."""
    name = FILE_NAMES.get(workload, workload)
    path = ROOT / "target" / "workloads" / exporter / f"{name}.onnx"
    if not path.exists():
        flags = ["--legacy"] if exporter == "legacy" else []
        command = [sys.executable, "-m", "bench.zoo", str(path.parent), name, *flags]
        subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)
    return path


def random_model_file(workload: str) -> Path:
    """Like ``model_file``, for the same model with random weights. Nothing is downloaded."""
    path = ROOT / "target" / "workloads" / "random" / f"{workload}.onnx"
    if not path.exists():
        command = [sys.executable, "-m", "bench.random_models", str(path.parent), workload]
        subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)
    return path


def make_batch(workload: str, size: int, sequence: int, seed: int = 0) -> Batch:
    """Return the model's inputs, in the order its twin takes them, and ``labels``."""
    model = MODELS[workload]
    sample = model.example(size, sequence, seed)
    tensors = dict(zip(model.input_names, sample.inputs, strict=True))
    tensors["labels"] = sample.labels
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def write_batch(path: Path, workload: str, size: Size) -> None:
    """Save a batch for a process that must not import PyTorch to make one."""
    np.savez(path, allow_pickle=False, **make_batch(workload, size.batch, size.sequence))
