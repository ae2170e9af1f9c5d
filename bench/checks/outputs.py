"""ONNX Runtime as the reference for a file's outputs."""

from collections.abc import Iterable
from pathlib import Path

import onnxruntime

from bench.job import Array, Batch, inputs_of


def onnxruntime_logits(path: Path, batches: Iterable[Batch]) -> list[Array]:
    """Return the file's logits for each batch."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return [session.run(["logits"], inputs_of(batch))[0] for batch in batches]
