"""Audio as data, and the task speech. The right values are Transformers' and jiwer's."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import whaam
from helpers import MPICH, call, make_model, result, rows, stored_weights, write_table
from sequence_data import (
    LANGUAGES,
    MODELS,
    RATE,
    SOURCES,
    TARGETS,
    TRANSCRIPTS,
    chord,
    clip,
    write_clips,
    write_wav,
)

RESULTS = json.loads((MODELS / "results.json").read_text())
# A random Whisper never ends its texts.
pytestmark = pytest.mark.filterwarnings("ignore:a reply was cut")

PLAIN_SAMPLES = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "do_normalize": False}


def features_of(file, folder, config=PLAIN_SAMPLES, axes="samples"):
    """What a model is given for the clip in ``file``."""
    model = make_model(
        f"(float[n, {axes}] x) => (float[n, {axes}] hidden) {{ hidden = Identity(x) }}"
    )
    (folder / "config.json").write_text(json.dumps(config | {"sampling_rate": RATE}))
    [row] = whaam.predict(model, {"audio": [str(file)]}, preprocess=folder / "config.json")
    return np.array(row["hidden"])


def assert_is_the_chord(samples, seconds, atol):
    assert len(samples) == seconds * RATE
    # A filter has nothing to go by beyond the ends, and its delay is undone only in whole samples.
    positions = np.arange(200, len(samples) - 200)
    delays = np.linspace(-2, 2, 801)[:, None]
    errors = np.abs(chord((positions + delays) / RATE) - samples[positions]).max(axis=1)
    assert errors.min() < atol


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 2), (44100, 1), (48000, 6)])
def test_a_wav_file_of_any_rate_gives_the_mean_of_its_channels(rate, channels, tmp_path):
    times = np.arange(rate // 5) / rate
    samples = chord(times)[:, None] * (np.linspace(0.5, 1.5, channels) if channels > 1 else 1)
    if rate > 2 * RATE:
        # This tone is too high for the model's rate, and must not come back as a lower one.
        samples += 0.05 * np.sin(2 * np.pi * 11000 * times)[:, None]
    file = write_wav(tmp_path / "chord.wav", samples, rate)
    assert_is_the_chord(features_of(file, tmp_path), 0.2, atol=2e-3)


@pytest.mark.parametrize(("name", "atol"), [("chord.flac", 2e-3), ("chord.mp3", 3e-2)])
def test_compressed_files_keep_their_length_and_their_timing(name, atol, tmp_path):
    assert_is_the_chord(features_of(MODELS / name, tmp_path), 0.2, atol)


def test_an_mp3_file_that_states_no_length_is_read_whole(tmp_path):
    # The first frame, of 417 bytes, says that nine follow. Their bit rates vary.
    frames = (MODELS / "chord.mp3").read_bytes()[417:]
    (tmp_path / "bare.mp3").write_bytes(frames * 5)
    samples = features_of(tmp_path / "bare.mp3", tmp_path)
    assert len(samples) == pytest.approx(5 * 9 * 1152 * RATE / 44100, abs=1)


def test_a_wav_file_that_was_written_to_a_pipe_is_read_whole(tmp_path):
    file = write_wav(tmp_path / "piped.wav", clip(0))
    contents = file.read_bytes()
    file.write_bytes(b"RIFF\x24\xf0\xff\x7f" + contents[8:40] + b"\x00\xf0\xff\x7f" + contents[44:])
    np.testing.assert_array_equal(features_of(file, tmp_path), clip(0))


@pytest.mark.parametrize(
    ("name", "axes"),
    [("WhisperFeatureExtractor", "80, 3000"), ("ASTFeatureExtractor", "1024, 128")],
)
def test_spectrograms_are_those_of_transformers(name, axes, tmp_path):
    file = write_wav(tmp_path / "clip.wav", clip(0))
    found = features_of(file, tmp_path, {"feature_extractor_type": name}, axes)
    np.testing.assert_allclose(found[:80:3, :80:3], RESULTS[name], atol=2e-4)


@pytest.mark.parametrize("name", ["whisper", "wav2vec2", "wav2vec2-masked"])
def test_the_loss_the_texts_and_their_errors_are_those_of_transformers(name, tmp_path):
    table = write_clips(tmp_path, language=["English", "de", "de-AT", "zh"])
    expected = RESULTS[name]
    scores = result("eval", MODELS / name, "--data", table)
    for metric in ["loss", "wer", "cer"]:
        assert scores[metric] == pytest.approx(expected[metric], rel=1e-4)
    assert [row["text"] for row in whaam.predict(MODELS / name, table)] == expected["texts"]


def test_whisper_listens_for_the_language_if_nothing_says_it(tmp_path):
    table = write_clips(tmp_path)
    found = [row["text"] for row in whaam.predict(MODELS / "whisper", table)]
    assert found == RESULTS["whisper"]["texts_when_detecting"]
    done = call(
        "train", MODELS / "whisper", "--data", table, "--out", tmp_path / "t", "--epochs", 1
    )
    assert "the model hears zh, zh, zh, zh" in done.stderr
    assert "taken to be in 'zh'" in call("run", tmp_path / "t", "--data", table).stderr


def test_whisper_learns_transcripts_and_its_export_needs_no_other_file(tmp_path):
    table = write_clips(tmp_path, language=LANGUAGES)
    tuned = tmp_path / "tuned.onnx"
    assert whaam.train(MODELS / "whisper", table, out=tuned, epochs=50, lr=0.03)["wer"] == 0
    assert [row["text"] for row in whaam.predict(tuned, table)] == TRANSCRIPTS


def test_the_export_of_a_ctc_model_needs_no_other_file(tmp_path):
    table = write_clips(tmp_path)
    scores = whaam.train(
        MODELS / "wav2vec2", table, out=tmp_path / "tuned.onnx", epochs=10, lr=0.02
    )
    assert scores["loss"] < RESULTS["wav2vec2"]["loss"] / 5
    again = whaam.evaluate(tmp_path / "tuned.onnx", table)
    assert again == pytest.approx({name: scores[name] for name in ["loss", "wer", "cer"]})


def test_resuming_notices_other_features(tmp_path):
    config = tmp_path / "config.json"
    options = {"out": tmp_path / "tuned", "epochs": 1, "resume": True, "preprocess": config}
    config.write_text(json.dumps(PLAIN_SAMPLES | {"sampling_rate": RATE}))
    whaam.train(MODELS / "wav2vec2", write_clips(tmp_path), **options)
    config.write_text(json.dumps(PLAIN_SAMPLES | {"sampling_rate": RATE, "do_normalize": True}))
    with pytest.raises(whaam.Error, match="differs in: data"):
        whaam.train(MODELS / "wav2vec2", tmp_path / "clips.csv", **options)


def test_a_new_head_gives_a_speech_model_classes(tmp_path):
    table = write_clips(tmp_path, label=["low", "low", "high", "high"])
    options = {"out": tmp_path / "tuned.onnx", "head": "auto", "epochs": 20, "lr": 0.01}
    assert whaam.train(MODELS / "wav2vec2", table, **options)["accuracy"] == 1
    assert whaam.predict(tmp_path / "tuned.onnx", table)[3]["class"] == "high"


def test_ctc_learns_a_text_in_the_characters_that_the_model_has(tmp_path):
    table = write_clips(tmp_path, text=["Go on!", "“All-off”", " a. ", "turn  it\nup"])
    done = call("eval", MODELS / "wav2vec2", "--data", table, "--json")
    assert "3 of 4 texts lose punctuation" in done.stderr
    for metric in ["loss", "cer"]:
        assert json.loads(done.stdout)[metric] == pytest.approx(RESULTS["wav2vec2"][metric], 1e-4)


def test_whole_clips_are_classified_from_paths_from_inside_a_table_or_by_folder(tmp_path):
    model = MODELS / "clip-classifier"
    table = write_clips(tmp_path, label=["low", "low", "high", "high"])
    [row] = whaam.predict(model, {"path": [str(tmp_path / "0.wav")]})
    np.testing.assert_allclose(row["logits"], RESULTS["clip-classifier"]["logits"], atol=1e-4)

    whaam.train(model, table, out=tmp_path / "tuned.onnx", epochs=30, lr=0.01)
    files = [{"bytes": (tmp_path / f"{n}.wav").read_bytes(), "path": None} for n in (3, 0)]
    pq.write_table(pa.table({"audio": files}), tmp_path / "clips.parquet")
    found = rows("run", tmp_path / "tuned.onnx", "--data", tmp_path / "clips.parquet")
    assert [row["class"] for row in found] == ["high", "low"]

    for number, label in [(0, "low"), (2, "high"), (3, "high")]:
        (tmp_path / "sorted" / label).mkdir(parents=True, exist_ok=True)
        write_wav(tmp_path / "sorted" / label / f"{number}.WAV", clip(number))
    (tmp_path / "sorted" / "low" / "._0.WAV").write_bytes(b"macOS")
    assert whaam.evaluate(tmp_path / "tuned.onnx", tmp_path / "sorted")["accuracy"] == 1


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "the file is empty"),
        (b"<html>Not found</html>", "expected WAV, FLAC or MP3"),
        (slice(5000), "cut short"),
        ((MODELS / "chord.flac").read_bytes()[:5000], "cut short"),
        ((MODELS / "chord.mp3").read_bytes()[:1800], "cut short"),
        (np.zeros(10), "lasts only 0.001 s"),
    ],
    ids=["missing", "empty", "text", "cut-wav", "cut-flac", "cut-mp3", "short"],
)
def test_an_unreadable_clip_is_named_by_its_row(contents, message, tmp_path):
    table = write_clips(tmp_path)
    file = tmp_path / "2.wav"
    if contents is None:
        file.unlink()
    elif isinstance(contents, np.ndarray):
        write_wav(file, contents)
    else:
        file.write_bytes(file.read_bytes()[contents] if isinstance(contents, slice) else contents)
    with pytest.raises(whaam.Error, match=f"line 4, column 'audio'.*2.wav.*{message}"):
        whaam.train(MODELS / "wav2vec2", table, out=tmp_path / "tuned")


def test_a_text_or_a_clip_that_the_model_cannot_take_is_named_by_its_row(tmp_path):
    def refusal(name, **columns):
        table = write_clips(tmp_path, **{"language": LANGUAGES} | columns)
        with pytest.raises(whaam.Error, match="line 4") as raised:
            whaam.train(MODELS / name, table, out=tmp_path / "tuned")
        return str(raised.value)

    # The clip of 0.3 s has 14 frames, and a repeated letter takes two.
    assert "needs 15 frames, and 0.30 s give 14" in refusal(
        "wav2vec2", text=["a", "a", "a" * 8, "a"]
    )
    assert "no '7'; spell out" in refusal("wav2vec2", text=["a", "a", "7 up", "a"])
    assert "at most 24 tokens" in refusal("whisper", text=["a", "a", "a" * 30, "a"])
    assert "no language 'elvish'" in refusal("whisper", language=["en", "en", "elvish", "en"])
    write_wav(tmp_path / "long.wav", np.zeros(RATE + 8000))
    assert "lasts 1.5 s" in refusal("whisper", audio=["0.wav", "0.wav", "long.wav", "0.wav"])
    with pytest.raises(whaam.Error, match="--preprocess"):
        whaam.predict(MODELS / "wav2vec2" / "model.onnx", tmp_path / "clips.csv")


@pytest.mark.parametrize("name", ["t5", "whisper", "wav2vec2-masked"])
def test_lora_gives_one_result_alone_resumed_and_on_two_ranks(name, tmp_path):
    table = write_clips(tmp_path, language=LANGUAGES)
    if name == "t5":
        table = write_table(table, ["source", "target"], SOURCES, TARGETS)
    options = ["--data", table, "--lora", 2, "--epochs", 2, "--batch-size", 3, "--threads", 1]
    train = ["train", MODELS / name, *options, "--optimizer", "sgd", "--lr", 0.05, "--json"]

    checkpoints = ["--checkpoint", tmp_path / "checkpoint", "--checkpoint-every", 3]
    alone = json.loads(call(*train, "--out", tmp_path / "alone", *checkpoints).stdout)
    done = call(*train, "--out", tmp_path / "resumed", *checkpoints, "--resume")
    assert "Resuming after step" in done.stderr
    assert json.loads(done.stdout)["loss"] == alone["loss"]

    command = [*MPICH, "-n", 2, sys.executable, "-m", "whaam", *train, "--out", tmp_path / "ranks"]
    on_ranks = json.loads(subprocess.check_output(list(map(str, command)), timeout=240))
    # Each rank has written a share of the texts that these scores are of.
    for score in ["loss", "chrf" if name == "t5" else "cer"]:
        assert on_ranks[score] == pytest.approx(alone[score], rel=1e-4)
    for file in (MODELS / name).glob("*.onnx"):
        before, after, shared = (
            stored_weights(onnx.load(folder / file.name))
            for folder in [MODELS / name, tmp_path / "alone", tmp_path / "ranks"]
        )
        assert any((before[key] != after[key]).any() for key in before)
        for key in before:
            np.testing.assert_allclose(shared[key], after[key], atol=1e-5)
