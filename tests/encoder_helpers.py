"""What the tests of the tasks embedding and token-classification share."""

import json
import logging
from pathlib import Path

import numpy as np
import onnx
import pytest
import whaam
from helpers import MPICH, stored_weights
from test_distributed import finish, start_command
from test_jobs import CtrlCAfterAnEpoch

ENCODERS = Path(__file__).parent / "encoders"
EMBEDDER = ENCODERS / "embedder"
TAGGER = ENCODERS / "tagger"
RESULTS = json.loads((ENCODERS / "results.json").read_text())
PLAIN_SGD = {
    "optimizer": "sgd",
    "lr": RESULTS["learning_rate"],
    "schedule": "constant",
    "warmup": 0,
}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def assert_resumes_to_the_same_file(model, data, folder, caplog, **options):
    whaam.train(model, data, out=folder / "whole.onnx", **options)

    caplog.set_level(logging.INFO, logger="whaam")
    logger = logging.getLogger("whaam")
    handler = CtrlCAfterAnEpoch()
    logger.addHandler(handler)
    out = folder / "resumed.onnx"
    try:
        with pytest.raises(KeyboardInterrupt):
            whaam.train(model, data, out=out, **options)
    finally:
        logger.removeHandler(handler)

    whaam.train(model, data, out=out, resume=True, **options)
    assert "Resuming after step" in caplog.text
    assert out.read_bytes() == (folder / "whole.onnx").read_bytes()


def assert_ranks_train_as_one_process(model, rows, folder, *, ranks, batch_size, mode="data"):
    data = write_lines(folder / "data.jsonl", rows)
    options = PLAIN_SGD | {"epochs": 2, "batch_size": batch_size}
    alone = whaam.train(model, data, out=folder / "alone.onnx", **options)

    arguments = ["train", model, "--data", data, "--out", folder / "shared.onnx", "--json"]
    for name, value in (options | {"distributed": mode}).items():
        arguments += [f"--{name.replace('_', '-')}", value]
    printed = finish(start_command(MPICH, ranks, *arguments))
    assert f"On {ranks} ranks" in printed.stderr
    shared = json.loads(printed.stdout)
    for name, value in alone.items():
        if isinstance(value, float):
            assert shared[name] == pytest.approx(value, abs=1e-5), name

    expected = stored_weights(onnx.load(folder / "alone.onnx"))
    for name, weight in stored_weights(onnx.load(folder / "shared.onnx")).items():
        np.testing.assert_allclose(weight, expected[name], atol=1e-5, err_msg=name)
