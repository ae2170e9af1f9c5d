"""A padded batch of texts that runs in parts, against the same batch run whole."""

from pathlib import Path

import numpy as np
import pytest
import whaam
from helpers import run_in_onnxruntime

TUNING = Path(__file__).parent / "tuning"
LENGTHS = [60, 3, 17, 61, 9, 2, 33, 5, 64, 58, 7, 1, 63, 62, 59, 57, 60, 12]


def padded_batch():
    tokens = np.random.default_rng(0).integers(2, 39, (len(LENGTHS), max(LENGTHS)))
    mask = np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]
    labels = np.where(mask & (tokens % 3 > 0), tokens, -100)
    return {"input_ids": tokens, "attention_mask": mask.astype(np.int64), "labels": labels}


def trainer_of(export, splits=True, **options):
    return whaam.Trainer(
        TUNING / export,
        loss=whaam.NextToken("logits"),
        lora=whaam.LoRA(rank=2),
        optimizer=whaam.SGD(lr=0.2, momentum=0.5),
        passes={"split-batches": splits},
        **options,
    )


def assert_same_weights(first, second):
    weights = second.weights()
    for name, expected in first.weights().items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("export", "options"),
    [
        ("llama/default.onnx", {}),
        ("llama/genai", {"accumulate": 2, "clip_norm": 0.1}),
        ("gpt2/legacy.onnx", {}),
    ],
)
def test_steps_are_those_of_the_whole_batch(export, options):
    batch = padded_batch()
    unlabelled = {name: batch[name] for name in ["input_ids", "attention_mask"]}
    # A label counts even where the mask rules its token out.
    all_labelled = batch | {"labels": batch["input_ids"]}
    split = trainer_of(export, **options)
    whole = trainer_of(export, splits=False, **options)
    for feed in [batch, unlabelled, all_labelled, batch]:
        assert split.step(feed)["loss"] == pytest.approx(whole.step(feed)["loss"], rel=1e-5)
    assert_same_weights(whole, split)
    assert split.evaluate(batch) == pytest.approx(whole.evaluate(batch), rel=1e-5)

    plans = [trainer.plan(batch) for trainer in [split, whole]]
    flops = [sum(kernel["flops"] for kernel in plan["kernels"]) for plan in plans]
    assert flops[0] < 0.7 * flops[1]
    assert plans[0]["workspace_bytes"] < 0.6 * plans[1]["workspace_bytes"]


def test_the_loss_is_that_of_each_text_alone():
    batch = padded_batch()
    losses = []
    for tokens, labels, length in zip(batch["input_ids"], batch["labels"], LENGTHS, strict=True):
        feed = {"input_ids": tokens[None, :length], "attention_mask": np.ones((1, length), int)}
        logits = run_in_onnxruntime(TUNING / "gpt2" / "legacy.onnx", feed)["logits"][0]
        for row, label in zip(logits, labels[1:length], strict=False):
            if label >= 0:
                losses.append(np.log(np.exp(row).sum()) - row[label])
    loss = trainer_of("gpt2/legacy.onnx").step(batch)["loss"]
    assert loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_step_that_fails_in_its_last_part_changes_nothing(tmp_path):
    batch = padded_batch()
    bad = batch | {"labels": batch["labels"].copy()}
    bad["labels"][LENGTHS.index(2), 1] = 1000
    failed = trainer_of("llama/legacy.onnx")
    with pytest.raises(whaam.Error, match="1000"):
        failed.step(bad)

    whole = trainer_of("llama/legacy.onnx", splits=False)
    for trainer in [failed, whole]:
        trainer.step(batch)
    assert_same_weights(whole, failed)

    # A checkpoint does not show whether batches were split.
    failed.save_checkpoint(tmp_path / "split")
    whole.save_checkpoint(tmp_path / "whole")
    whole.load_checkpoint(tmp_path / "split")
    failed.load_checkpoint(tmp_path / "whole")
