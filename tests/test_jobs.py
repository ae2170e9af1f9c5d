"""``whaam.train``, ``evaluate`` and ``predict``, which must give the command's results."""

import json
import logging
import signal

import datasets
import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
import whaam
from helpers import call, linear, make_model, normal, result, rows, run_in_onnxruntime, write_table
from PIL import Image

FEATURES = normal(40, 4).astype(float).round(3)
NAMES = np.array(["wren", "crow", "owl"])[FEATURES[:, :3].argmax(1)].tolist()
COLUMNS = dict(zip("abcd", FEATURES.T.tolist(), strict=True)) | {"label": NAMES}


def table_job(folder):
    onnx.save(linear(), folder / "model.onnx")
    data = write_table(folder / "data.csv", COLUMNS, *COLUMNS.values())
    return data, {"epochs": 4, "validation": 0.25, "optimizer": "sgd", "lr": 0.1, "patience": 2}


def text_job(folder):
    words = ["<pad>", "<unknown>", *"abcdef"]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = {
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unknown>"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    graph = """(int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 8] hidden) {
        embedded = Gather(words, input_ids)  mixed = MatMul(embedded, w)  hidden = Tanh(mixed)
    }"""
    onnx.save(make_model(graph, words=normal(8, 8), w=normal(8, 8, seed=1)), folder / "model.onnx")
    texts = ["a b", "d e f", "c", "f d", "b b a c", "e"] * 3
    data = write_table(folder / "data.csv", ["review", "mood"], texts, ["sad", "glad"] * 9)
    return data, {"label": "mood", "tokenizer": folder, "head": "auto", "lora": 2, "epochs": 2}


def picture_job(folder):
    rng = np.random.default_rng(0)
    for name, level in {"dark": 40, "light": 200}.items():
        (folder / "pictures" / name).mkdir(parents=True)
        for number in range(5):
            pixels = rng.integers(level, level + 40, (10, 12, 3), np.uint8)
            Image.fromarray(pixels).save(folder / "pictures" / name / f"{number}.png")
    settings = {"size": 8, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    graph = "(float[n, 3, 8, 8] x) => (float[n, 4, 6, 6] y) { y = Conv(x, w) }"
    onnx.save(make_model(graph, w=normal(4, 3, 3, 3) / 5), folder / "model.onnx")
    options = {"preprocess": folder, "head": "auto", "augment": ["flip", "crop"], "seed": 3}
    return folder / "pictures", options | {"epochs": 2, "batch_size": 4}


def as_arguments(options):
    arguments = []
    for name, value in options.items():
        text = ",".join(value) if isinstance(value, list) else value
        arguments += [f"--{name.replace('_', '-')}", text]
    return arguments


@pytest.mark.parametrize("write_job", [table_job, text_job, picture_job])
def test_each_function_gives_what_the_command_gives(write_job, tmp_path):
    data, options = write_job(tmp_path)
    model = tmp_path / "model.onnx"
    from_command = tmp_path / "command.onnx"
    from_python = tmp_path / "python.onnx"

    printed = result("train", model, "--data", data, "--out", from_command, *as_arguments(options))
    assert whaam.train(model, data, out=from_python, **options) == printed
    assert from_python.read_bytes() == from_command.read_bytes()
    assert len(printed["history"]) == printed["epochs"]

    assert whaam.evaluate(from_python, data) == result("eval", from_command, "--data", data)

    written = rows("run", from_command, "--data", data)
    for prediction, row in zip(whaam.predict(from_python, data), written, strict=True):
        assert prediction["class"] == row["class"]
        likeliest = f"probability_{row['class']}"
        assert prediction[likeliest] == pytest.approx(float(row[likeliest]), abs=1e-4)


@pytest.fixture
def train(tmp_path):
    """Trains ``linear`` for an epoch, and returns the file's bytes."""

    def train(data=COLUMNS, **options):
        whaam.train(linear(), data, out=tmp_path / "out.onnx", **{"epochs": 1} | options)
        return (tmp_path / "out.onnx").read_bytes()

    return train


def as_records(columns):
    return pd.DataFrame(columns).to_dict("records")


@pytest.mark.parametrize(
    "make_table",
    [dict, as_records, pd.DataFrame, pl.DataFrame, datasets.Dataset.from_dict, whaam.Data],
)
def test_a_table_in_memory_trains_as_its_file_does(make_table, train, tmp_path):
    path = write_table(tmp_path / "data.csv", COLUMNS, *COLUMNS.values())
    table = make_table(COLUMNS)
    assert train(table, validation=table) == train(path, validation=path)


def test_predictions_hold_the_outputs_of_the_exported_model(train, tmp_path):
    train()
    out = tmp_path / "out.onnx"
    logits = run_in_onnxruntime(out, {"x": FEATURES.astype(np.float32)})["y"]
    unlabelled = pd.DataFrame(COLUMNS).drop(columns="label")
    for data in (unlabelled, {"x": FEATURES}):
        predictions = whaam.predict(out, data)
        np.testing.assert_allclose([row["y"] for row in predictions], logits, atol=1e-5)
        classes = np.array(["crow", "owl", "wren"])[logits.argmax(1)]
        assert [row["class"] for row in predictions] == classes.tolist()


def test_a_trainer_fits_and_evaluates_a_frame_as_it_does_arrays():
    arrays = {"x": FEATURES.astype(np.float32), "labels": np.array(NAMES)}
    frame = pd.DataFrame(COLUMNS)
    on_arrays = whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"))
    on_frame = whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"))
    assert on_frame.fit(frame, epochs=2) == on_arrays.fit(arrays, epochs=2)
    numbered = arrays | {"labels": np.searchsorted(["crow", "owl", "wren"], NAMES)}
    expected = on_arrays.evaluate(numbered)["loss"]
    assert on_frame.evaluate(frame)["loss"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "did you mean 'epochs'"),
        ({"epochs": 0}, "epochs"),
        ({"epochs": "three"}, "epochs"),
        ({"lr": -1}, "learning rate"),
        ({"validation": 1.5}, "validation"),
        ({"loss": "hinge"}, "hinge"),
        ({"optimizer": "newton"}, "newton"),
        ({"schedule": "sawtooth"}, "sawtooth"),
        ({"precision": "f8"}, "f8"),
        ({"augment": ["blur"]}, "blur"),
        ({"patience": 2}, "validation"),
        ({"lora_targets": "w"}, "lora"),
        ({"batch_size": 0}, "batch"),
    ],
)
def test_a_wrong_option_is_named_and_nothing_is_written(options, message, train, tmp_path):
    with pytest.raises(whaam.Error, match=message):
        train(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (COLUMNS | {"a": [1.0]}, "different lengths"),
        (pd.DataFrame(COLUMNS).assign(b=[0.5, None] * 20), "record 2.*'b'"),
        ([[1, 2, 3, 4, "owl"]], "record 1 is a list"),
        (FEATURES, "arrays need names"),
        ((FEATURES, np.zeros(40)), "arrays need names"),
        (whaam.Data(COLUMNS, columns="a"), r"columns takes a list of names, such as \['a'\]"),
        ({"a": 1.0, "label": "owl"}, "put its dict in a list"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict(COLUMNS)), "splits"),
    ],
)
def test_a_wrong_table_is_named(data, message, train):
    with pytest.raises(whaam.Error, match=message):
        train(data)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("loss", whaam.MSE("y")),
        ("loss", lambda builder: None),
        ("optimizer", whaam.SGD()),
        ("schedule", whaam.schedule.cosine()),
        ("lora", whaam.LoRA()),
    ],
)
def test_an_object_for_a_trainer_is_answered_with_an_example(keyword, value, train):
    with pytest.raises(whaam.Error, match=f"such as {keyword}=.*only a Trainer"):
        train(COLUMNS, **{keyword: value})


class CtrlCAfterAnEpoch(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith("epoch 1:"):
            signal.raise_signal(signal.SIGINT)


def test_the_command_resumes_a_run_that_ctrl_c_stopped_in_python(train, tmp_path, caplog):
    onnx.save(linear(), tmp_path / "model.onnx")
    data = write_table(tmp_path / "data.csv", COLUMNS, *COLUMNS.values())
    expected = train(data, epochs=3)
    out = tmp_path / "resumed.onnx"

    caplog.set_level(logging.INFO, logger="whaam")
    logger = logging.getLogger("whaam")
    handler = CtrlCAfterAnEpoch()
    logger.addHandler(handler)
    try:
        with pytest.raises(KeyboardInterrupt, match="stopped after step 2"):
            whaam.train(tmp_path / "model.onnx", data, out=out, epochs=3)
    finally:
        logger.removeHandler(handler)
    assert not out.exists()

    arguments = ["--data", data, "--out", out, "--epochs", 3, "--resume"]
    assert "Resuming after step 2" in call("train", tmp_path / "model.onnx", *arguments).stderr
    assert out.read_bytes() == expected


def test_a_resumed_run_records_the_columns_as_they_are_now_called(tmp_path):
    before = write_table(tmp_path / "before.csv", COLUMNS, *COLUMNS.values())
    renamed = write_table(tmp_path / "renamed.csv", [*"pqrs", "label"], *COLUMNS.values())
    options = {"out": tmp_path / "out.onnx", "epochs": 1, "checkpoint": tmp_path / "saved"}
    first = whaam.train(linear(), before, validation=before, **options)
    assert whaam.train(linear(), renamed, validation=renamed, resume=True, **options) == first
    assert whaam.evaluate(tmp_path / "out.onnx", renamed)["loss"] == pytest.approx(first["loss"])


def test_a_new_head_does_not_inherit_the_old_heads_class_names(tmp_path):
    graph = """(float[n, 4] x) => (string[n] label, float[n, 2] scores) {
        hidden = MatMul(x, w)
        label, scores = ai.onnx.ml.LinearClassifier<
            classlabels_strings=["no", "yes"], coefficients=[1.0, 2.0, 3.0, 4.0],
            intercepts=[0.0, 0.0]
        >(hidden)
    }"""
    model = make_model(graph, w=normal(4, 2))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    assert whaam.load(model).classes == ["no", "yes"]

    measurements = COLUMNS | {"label": FEATURES.sum(1).tolist()}
    whaam.train(model, measurements, out=tmp_path / "out.onnx", head="hidden", epochs=1)
    assert whaam.load(tmp_path / "out.onnx").classes is None
    assert whaam.predict(tmp_path / "out.onnx", measurements)[0].keys() == {"logits"}
