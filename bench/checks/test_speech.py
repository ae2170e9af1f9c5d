"""The task speech on Whisper-tiny and wav2vec2, against Transformers and Optimum.

The clips are espeak-ng's, of sentences from templates.
"""

from typing import NamedTuple

import numpy as np
import pytest
import soundfile
import torch
import whaam
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

from bench.job import ROOT
from bench.tasks import wav2vec2, whisper
from bench.tasks.in_optimum import exported, texts_of
from bench.tasks.phrases import spoken_orders, write_rows
from bench.tasks.race import compare, run_recipe, run_whaam, scaled
from bench.tasks.speech import RATE, error_rates, read_clips


class Job(NamedTuple):
    model: str
    batch_size: int
    writes_capitals: bool


JOBS = {"whisper": Job(whisper.WHISPER, 4, False), "wav2vec2": Job(wav2vec2.WAV2VEC2, 8, True)}


@pytest.mark.parametrize("name", JOBS)
def test_a_batch_gives_the_loss_that_transformers_does(name, tmp_path):
    rows = [row | {"language": "en"} for row in spoken_orders(tmp_path, 2)]
    table = write_rows(tmp_path / "clips.csv", rows)
    clips = read_clips(table)
    # Resamplers differ, so both sides get the same samples.
    for row, clip in zip(rows, clips, strict=True):
        soundfile.write(tmp_path / row["audio"], clip.samples, RATE, "FLOAT")

    if name == "whisper":
        model = AutoModelForSpeechSeq2Seq.from_pretrained(whisper.WHISPER).eval()
        batch = whisper.encode(whisper.load_processor(), clips)
    else:
        model = wav2vec2.load_model()
        batch = wav2vec2.encode(AutoProcessor.from_pretrained(wav2vec2.WAV2VEC2), clips)
    with torch.no_grad():
        loss = model(**batch).loss.item()
    assert whaam.evaluate(exported(JOBS[name].model), table)["loss"] == pytest.approx(
        loss, rel=1e-3
    )


@pytest.mark.parametrize("name", JOBS)
def test_a_model_learns_the_names_of_medicines(name, tmp_path, show):
    job = JOBS[name]
    held_out_count = scaled(40)
    rows = spoken_orders(tmp_path, held_out_count + scaled(150))
    test = write_rows(tmp_path / "test.csv", rows[:held_out_count])
    data = ["--data", write_rows(tmp_path / "train.csv", rows[held_out_count:])]
    data += ["--validation", test]

    ours = run_whaam("train", exported(job.model), *data, "--out", tmp_path / "tuned")
    settings = ["--epochs", ours.printed["epochs"], "--batch-size", job.batch_size]
    peer = run_recipe(name, *data, *settings, "--out", tmp_path / "tuned.pt")
    before = peer.printed["before"]
    show(f"from {before['wer']:.4f} to {compare(ours, peer, 'wer')}")

    expected = [row["text"] for row in rows[:held_out_count]]
    if job.writes_capitals:
        expected = [text.upper() for text in expected]
    after = error_rates(expected, texts_of(tmp_path / "tuned", test))
    show(f"{after} in Optimum")
    # Two standard errors of a share of the words are at most this.
    noise = len(" ".join(expected).split()) ** -0.5
    assert ours.printed["wer"] == pytest.approx(after["wer"], abs=noise / 2)
    assert after["wer"] <= before["wer"] * 2 / 3
    assert after["wer"] <= peer.printed["wer"] + noise
    assert ours.peak_mb < peer.peak_mb


@pytest.mark.parametrize("name", ["t5", "whisper", "wav2vec2"])
def test_ten_times_the_data_takes_no_more_memory(name, tmp_path, show):
    """The model is one of the tests' tiny ones, so that the data is all that could take room."""
    soundfile.write(tmp_path / "clip.wav", np.sin(np.arange(RATE // 2)), RATE)
    row = {"audio": "clip.wav", "text": "go on", "language": "en"}
    if name == "t5":
        row = {"source": "one two three " * 10, "target": "1 2 3 " * 5}
    test = write_rows(tmp_path / "test.csv", [row])

    peaks = []
    for count in [scaled(10_000), scaled(100_000)]:
        data = ["--data", write_rows(tmp_path / "train.csv", [row] * count), "--validation", test]
        options = ["--max-steps", 10, "--out", tmp_path / "tuned.onnx"]
        peaks.append(run_whaam("train", ROOT / "tests/sequences" / name, *data, *options).peak_mb)
    show(f"{peaks[0]:.0f} MB, and {peaks[1]:.0f} MB with ten times the rows")
    # Each temporary file of rows starts in memory, and leaves it at 4 MB.
    assert peaks[1] < peaks[0] + 30
