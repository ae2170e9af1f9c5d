"""The task seq2seq on T5-small, against Transformers and Optimum. The texts are from templates."""

import pytest
import torch
import whaam
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from bench.tasks.in_optimum import exported, texts_of
from bench.tasks.phrases import commands, write_rows
from bench.tasks.race import compare, run_recipe, run_whaam, scaled
from bench.tasks.seq2seq import T5, encode, text_metrics


def test_a_batch_gives_what_transformers_does():
    rows = [
        {"source": "translate English to German: It is late.", "target": "Es ist spät."},
        {"source": "translate English to French: The door is open.", "target": "Elle est ouverte."},
        *commands()[:2],
    ]
    tokenizer = AutoTokenizer.from_pretrained(T5)
    model = AutoModelForSeq2SeqLM.from_pretrained(T5).eval()
    batch = encode(tokenizer, rows)
    with torch.no_grad():
        loss = model(**batch).loss.item()
    most_tokens = 2 * batch.pop("labels").shape[1] + 16
    tokens = model.generate(**batch, max_new_tokens=most_tokens)
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)

    expected = text_metrics(rows, texts) | {"loss": loss}
    assert whaam.evaluate(exported(T5), rows) == pytest.approx(expected, rel=1e-4)


def test_t5_learns_commands(tmp_path, show):
    rows = commands()
    held_out = rows[: scaled(200)]
    test = write_rows(tmp_path / "test.csv", held_out)
    data = ["--data", write_rows(tmp_path / "train.csv", rows[-scaled(1600) :])]
    data += ["--validation", test]

    ours = run_whaam("train", exported(T5), *data, "--out", tmp_path / "tuned")
    settings = ["--epochs", ours.printed["epochs"], "--batch-size", 16, "--lr", 3e-4]
    peer = run_recipe("seq2seq", *data, *settings, "--out", tmp_path / "tuned.pt")
    before = peer.printed["before"]
    show(f"from {before['exact_match']:.4f} to {compare(ours, peer, 'exact_match')}")

    after = text_metrics(held_out, texts_of(tmp_path / "tuned", test))
    assert {name: ours.printed[name] for name in after} == pytest.approx(after)
    assert 1 - after["exact_match"] <= (1 - before["exact_match"]) * 2 / 3
    # Two standard errors of such a share are at most this.
    assert after["exact_match"] >= peer.printed["exact_match"] - len(held_out) ** -0.5
    assert ours.peak_mb < peer.peak_mb
