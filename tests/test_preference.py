"""Preference tuning, against what TRL's DPOTrainer makes of the same model and pairs."""

import json
import logging
import math
from pathlib import Path

import numpy as np
import pytest
import whaam

TUNING = Path(__file__).parent / "tuning"
RESULTS = json.loads((TUNING / "results.json").read_text())
LLAMA = TUNING / "llama"
PAIRS = RESULTS["pairs"]["messages"]["rows"]
PLAIN_SGD = {"optimizer": "sgd", "lr": RESULTS["lr"], "schedule": "constant", "warmup": 0}


def tune(rows, out, model=LLAMA / "default.onnx", **options):
    options = {"epochs": 3, "max_length": RESULTS["max_length"], **PLAIN_SGD, **options}
    return whaam.train(model, rows, out=out, tokenizer=LLAMA, **options)


def logits_of(path):
    probe = np.array([RESULTS["probe"]])
    feed = {"input_ids": probe, "attention_mask": np.ones_like(probe)}
    return whaam.Session(path).run(feed)["logits"][0, -1]


def assert_like_trl(result, out, form):
    expected = RESULTS["pairs"][form]
    losses = [epoch["loss"] for epoch in result["history"]]
    np.testing.assert_allclose(losses, expected["losses"], atol=1e-5)
    assert result["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert result["accuracy"] == pytest.approx(expected["accuracy"])
    np.testing.assert_allclose(logits_of(out), expected["logits"], atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*(truncated|nothing left)")
class TestAgainstTrl:
    @pytest.mark.parametrize("form", RESULTS["pairs"])
    def test_each_form_of_pairs(self, form, tmp_path):
        result = tune(RESULTS["pairs"][form]["rows"], tmp_path / "out.onnx")
        assert_like_trl(result, tmp_path / "out.onnx", form)

    def test_accumulated_batches_and_other_column_names(self, tmp_path):
        rows = [dict(zip("qab", row.values(), strict=True)) for row in PAIRS]
        options = {"task": "preference", "columns": ["q", "a", "b"]}
        result = tune(rows, tmp_path / "out.onnx", batch_size=2, accumulate=3, **options)
        assert_like_trl(result, tmp_path / "out.onnx", "messages")
        assert set(whaam.evaluate(tmp_path / "out.onnx", rows)) == {"loss", "accuracy"}

    def test_a_question_as_text_beside_whole_chats(self, tmp_path):
        chats = RESULTS["pairs"]["whole chats"]["rows"]
        rows = [{"prompt": row["chosen"][0]["content"], **row} for row in chats]
        assert_like_trl(tune(rows, tmp_path / "out.onnx"), tmp_path / "out.onnx", "whole chats")


@pytest.mark.parametrize("lora", [None, 4])
def test_a_resumed_run_keeps_the_first_weights_as_its_reference(lora, tmp_path):
    options = {"model": LLAMA / "genai", "lora": lora, "max_length": 64, "validation": 0.4}
    options |= {"checkpoint": tmp_path / "checkpoint"}
    whole = tune(PAIRS, tmp_path / "whole", **options)
    assert whole["history"][0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert whole["history"][2]["loss"] < math.log(2) - 1e-3

    # Nothing is left to train, but the last step's weights are scored again.
    del options["validation"]
    options["checkpoint"] = tmp_path / "other"
    first = tune(PAIRS, tmp_path / "first", **options)
    assert tune(PAIRS, tmp_path / "resumed", resume=True, **options) == first
    assert first["accuracy"] > 0.5


def test_tuning_on_chats_and_on_pairs_can_follow_one_another(tmp_path, caplog):
    caplog.set_level(logging.INFO, "whaam")
    chats = [{"messages": row["prompt"] + row["chosen"]} for row in PAIRS]
    options = {"epochs": 1, "max_length": 64}
    tune(chats, tmp_path / "first.onnx", **options)
    tune(PAIRS, tmp_path / "second.onnx", tmp_path / "first.onnx", **options)
    assert "The loss is dpo, since the data has chosen and rejected answers" in caplog.text
    assert "perplexity" in whaam.evaluate(tmp_path / "second.onnx", chats)

    # A table that can be either stays what it was for the first release.
    both = [chat | pair for chat, pair in zip(chats, PAIRS, strict=True)]
    assert "perplexity" in whaam.evaluate(tmp_path / "first.onnx", both)
    assert "--task preference learns from" in caplog.text
    assert "perplexity" not in whaam.evaluate(tmp_path / "first.onnx", both, task="preference")
    assert "perplexity" not in whaam.evaluate(tmp_path / "second.onnx", both)


def test_without_a_reference_the_likelier_answer_wins():
    rows = [{"prompt": "a", "chosen": " b", "rejected": " b c d e f g h i j k l m"}] * 3
    rows.append({"prompt": "a", "chosen": rows[0]["rejected"], "rejected": " b"})
    assert whaam.evaluate(LLAMA / "genai", rows)["accuracy"] == 0.75


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"text": "a"}], {"task": "preference"}, "no column 'chosen'"),
        ([{"prompt": "a", "chosen": "b", "rejected": ""}], {}, "rejected"),
        ([{"chosen": PAIRS[0]["chosen"], "rejected": PAIRS[0]["rejected"]}], {}, "no prompt in"),
        (PAIRS, {"task": "preference", "loss": "mse"}, "mse is no loss of the task preference"),
        (PAIRS, {"task": "preference", "head": "auto"}, "takes no new head"),
        (PAIRS, {"task": "dpo"}, "no task 'dpo'; expected one of preference"),
    ],
)
def test_bad_input_is_named(rows, options, message, tmp_path):
    with pytest.raises(whaam.Error, match=message):
        tune(rows, tmp_path / "out.onnx", **options)


def test_pairs_stay_together_when_a_batch_is_split(tmp_path):
    rows = [{"prompt": "a " * n, "chosen": "b" * n, "rejected": "c"} for n in [1, 19, 2, 18, 3, 1]]
    options = {"model": LLAMA / "genai", "lora": 2, "max_length": 64, "lr": 0.5}
    split = tune(rows, tmp_path / "split", **options)
    # A memory limit keeps batches whole.
    whole = tune(rows, tmp_path / "whole", memory_limit=1 << 30, **options)
    assert split["loss"] == pytest.approx(whole["loss"], abs=1e-5)
    assert split["loss"] < 0.6
