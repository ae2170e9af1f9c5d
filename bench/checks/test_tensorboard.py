"""TensorBoard's own reader loads the log of a run, and of one that was resumed."""

import json
import shutil

import numpy as np
import pytest
import whaam
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bench.job import ROOT

DIGITS = ROOT / "examples" / "digits"


def train(folder, **options):
    options |= {"epochs": 2, "batch_size": 256, "validation": 0.2, "threads": 1}
    return whaam.train(
        DIGITS / "model.onnx", DIGITS / "train.csv", out=folder / "out.onnx", **options
    )


def scalars(folder):
    """The steps and the values of each tag. The reader checks each record's checksums."""
    events = EventAccumulator(str(folder)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


@pytest.mark.filterwarnings("ignore:the model never predicts")
def test_the_events_hold_what_the_json_lines_do(tmp_path):
    train(tmp_path, log=tmp_path / "events")
    train(tmp_path, log=tmp_path / "log.jsonl")
    records = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    keys = {"train/loss": "loss", "train/lr": "lr"}
    keys |= {f"validation/{name}": f"validation_{name}" for name in ("loss", "accuracy", "f1")}
    expected = {
        tag: [(record["step"], np.float32(record[key])) for record in records if key in record]
        for tag, key in keys.items()
    }
    assert scalars(tmp_path / "events") == expected


@pytest.mark.filterwarnings("ignore:the model never predicts")
def test_a_resumed_run_replaces_the_steps_after_its_checkpoint(tmp_path, caplog):
    def copy_first_checkpoint(record):
        if record.getMessage().startswith("epoch 1:"):
            shutil.copytree(tmp_path / "last", tmp_path / "first")
        return True

    with caplog.at_level("INFO", logger="whaam"), caplog.filtering(copy_first_checkpoint):
        train(tmp_path, log=tmp_path / "events", checkpoint=tmp_path / "last")
    expected = scalars(tmp_path / "events")
    train(tmp_path, log=tmp_path / "events", checkpoint=tmp_path / "first", resume=True)
    assert len(list((tmp_path / "events").iterdir())) == 2
    assert scalars(tmp_path / "events") == expected
