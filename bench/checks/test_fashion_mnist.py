"""The command line trains a small convolutional model on Fashion-MNIST, by Zalando Research."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from bench.checks.outputs import onnxruntime_logits
from bench.workloads import model_file

DATASET = Path("/usr/share/datasets/fashion-mnist")


def read_idx(name, header_bytes):
    contents = gzip.decompress((DATASET / name).read_bytes())
    return np.frombuffer(contents, np.uint8, offset=header_bytes)


def read_split(split):
    pixels = read_idx(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
    labels = read_idx(f"{split}-labels-idx1-ubyte.gz", 8)
    return {"x": pixels.astype(np.float32) / 255, "labels": labels.astype(np.int64)}


def test_cnn_reaches_90_percent(tmp_path, show):
    if not DATASET.is_dir():
        pytest.fail(f"{DATASET} is missing: run `apt-get install dataset-fashion-mnist`")
    test = read_split("t10k")
    np.savez(tmp_path / "train.npz", **read_split("train"))
    np.savez(tmp_path / "test.npz", **test)

    command = [Path(sys.executable).with_name("whaam"), "train", model_file("cnn")]
    data = ["--data", "train.npz", "--validation", "test.npz", "--out", "tuned.onnx"]
    options = ["--epochs", "4", "--batch-size", "64", "--lr", "1e-3", "--json"]
    reported = json.loads(subprocess.check_output(command + data + options, cwd=tmp_path))

    onnx.checker.check_model(tmp_path / "tuned.onnx")
    chunks = [{"x": pixels} for pixels in np.array_split(test["x"], 20)]
    logits = np.concatenate(onnxruntime_logits(tmp_path / "tuned.onnx", chunks))
    accuracy = np.mean(logits.argmax(axis=1) == test["labels"])
    label_logits = logits[np.arange(len(logits)), test["labels"]]
    losses = np.logaddexp.reduce(logits, axis=1) - label_logits
    show(f"{accuracy:.2%} in ONNX Runtime; whaam reported {reported['accuracy']:.2%}")
    assert accuracy >= 0.90
    # Rounding may settle a near tie either way.
    assert reported["accuracy"] == pytest.approx(accuracy, abs=2.5 / len(logits))
    assert reported["loss"] == pytest.approx(losses.mean(), rel=1e-4)
