"""Jobs that whaam now reads differently, and the files that release 0.1 stored for them."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import whaam
from encoder_helpers import EMBEDDER
from fed_tokens import save_tokenizer
from helpers import call, linear, make_model, normal, result, rows, write_table
from PIL import Image

STORED = Path(__file__).parent / "stored" / "version-1-jobs"
X = normal(8, 4)
LABELS = np.arange(8) % 3
NAMES = np.array(["cat", "ant", "bee"])[LABELS]
TEXTS = [" ab ", "c ", " bca", "a", "cc a ", "b", " abc", "ba "]
TOKENS = "int64[n, t] input_ids, int64[n, t] attention_mask"
WORDS = normal(300, 2)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(labels=LABELS, header="abcd"):
    return ["--data", write_table(Path("data.csv"), [*header, "label"], *X.T, labels)]


def channels_last():
    """The head's weights have one shape, whichever axis it pools."""
    body = "c = Conv(x, k) y = Transpose<perm = [0, 2, 3, 1]>(c)"
    graph = f"(float[n, 1, 2, 2] x) => (float[n, 2, 2, 2] y) {{ {body} }}"
    onnx.save(make_model(graph, k=normal(2, 1, 1, 1)), "model.onnx")
    return [*table(), "--head", "auto"]


def crossed_columns():
    body = "x = Concat<axis = 1>(a, b) y = MatMul(x, w)"
    graph = f"(float[n, 1] a, float[n, 1] b) => (float[n, 3] y) {{ {body} }}"
    onnx.save(make_model(graph, w=normal(2, 3)), "model.onnx")
    return [*table(), "--columns", "b,a"]


def spaces_and_padding():
    body = (
        "w = Gather(words, input_ids) m = ReduceMean<axes = [1], keepdims = 0>(w) y = MatMul(m, o)"
    )
    graph = f"({TOKENS}) => (float[n, 3] y) {{ {body} }}"
    onnx.save(make_model(graph, 13, words=WORDS, o=normal(2, 3)), "model.onnx")
    save_tokenizer(Path(), eos_token="</s>")
    Path("config.json").write_text(json.dumps({"pad_token_id": 7}))
    data = write_table(Path("data.csv"), ["text", "label"], TEXTS, LABELS)
    return ["--data", data, "--tokenizer", ".", "--train", "o"]


def deit():
    graph = "(float[n, 3, 2, 2] x) => (float[n, 3] y) { f = Flatten(x) y = MatMul(f, w) }"
    onnx.save(make_model(graph, w=normal(12, 3)), "model.onnx")
    for number, name in enumerate(NAMES):
        Path("pictures", name).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 255, (4, 12, 3), np.uint8)
        # This format has no compression that could change with Pillow's version.
        Image.fromarray(pixels).save(f"pictures/{name}/{number}.ppm")
    settings = {"feature_extractor_type": "DeiTFeatureExtractor", "size": 4, "crop_size": 2}
    settings |= {"do_center_crop": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    Path("preprocessor_config.json").write_text(json.dumps(settings))
    return ["--data", "pictures", "--preprocess", "."]


def one_hot():
    onnx.save(linear(head="Softmax"), "model.onnx")
    np.savez("data.npz", x=X, labels=np.eye(3)[LABELS])
    return ["--data", "data.npz"]


def numbers_beside_names():
    onnx.save(linear(), "model.onnx")
    Path("config.json").write_text(json.dumps({"id2label": {0: "no", 1: "maybe", 2: "yes"}}))
    return table()


def training(job):
    options = ["--epochs", 2, "--checkpoint", ".", "--out", "out.onnx"]
    return ["train", "model.onnx", *job(), *options]


def store(job):
    shutil.copy(STORED / f"{job.__name__}.safetensors", "checkpoint.safetensors")


@pytest.mark.parametrize("job", [channels_last, crossed_columns, spaces_and_padding, deit])
def test_a_run_goes_on_as_it_began(job):
    expected = json.loads((STORED / "losses.json").read_text())[job.__name__]
    store(job)
    assert result(*training(job), "--resume")["loss"] == pytest.approx(expected, rel=1e-5)
    Path("checkpoint.safetensors").unlink()
    assert result(*training(job))["loss"] != pytest.approx(expected, rel=1e-4)


def test_a_run_keeps_its_loss():
    store(one_hot)
    messages = call(*training(one_hot), "--resume").stderr
    assert "binary-cross-entropy on 'y'" in messages
    # So short a run may leave a class unlearnt, but nothing about its reading is in doubt.
    assert "warning" not in messages.replace("warning: the model never predicts", "")


def test_an_export_keeps_its_labels_beside_a_column_of_tags():
    words = [["good", "day"], ["bad", "day"]] * 2
    plain = {"tokens": words, "sentiment": ["glad", "sad"] * 2}
    tagged = plain | {"ner_tags": [["O", "B-DATE"]] * 4}
    options = {"columns": ["tokens"], "label": "sentiment", "head": "auto", "epochs": 1}
    whaam.train(EMBEDDER, plain, out="out.onnx", task="classification", **options)
    assert whaam.evaluate("out.onnx", tagged) == whaam.evaluate("out.onnx", plain)


def test_a_named_output_is_regressed_on_the_scores_of_pairs():
    body = """axes = Constant<value_ints=[1]>()  last_hidden_state = Gather(words, input_ids)
        pooled = ReduceMean<keepdims=0>(last_hidden_state, axes)  similarity = MatMul(pooled, w)"""
    outputs = "float[n, t, 2] last_hidden_state, float[n, 1] similarity"
    graph = f"({TOKENS}) => ({outputs}) {{ {body} }}"
    model = make_model(graph, words=normal(5000, 2), w=normal(2, 1))
    pairs = {"sentence1": TEXTS, "sentence2": TEXTS[::-1], "score": X[:, 0].tolist()}
    scores = whaam.evaluate(model, pairs, tokenizer=EMBEDDER, label="score", output="similarity")
    assert scores.keys() == {"loss", "mae", "r2"}


def test_other_data_is_refused_with_both_possible_causes():
    store(numbers_beside_names)
    arguments = training(numbers_beside_names)
    table(LABELS[::-1])
    message = call(*arguments, "--resume", status=1).stderr
    assert "differs in: data. If the files are the same, release 0.1" in message


def test_a_run_goes_on_after_its_columns_were_renamed():
    store(numbers_beside_names)
    arguments = training(numbers_beside_names)
    table(header="pqrs")
    assert "Resuming after step 2" in call(*arguments, "--resume").stderr


def test_a_head_keeps_its_place_through_later_checkpoints():
    channels_last()
    model = whaam.load("model.onnx").with_head("auto", classes=3)
    batch = {"x": X.reshape(8, 1, 2, 2), "labels": LABELS}
    expected = json.loads((STORED / "losses.json").read_text())["channels_last"]
    for path in (STORED / "channels_last.safetensors", "later"):
        trainer = whaam.Trainer(model, loss=whaam.CrossEntropy("logits"), optimizer=whaam.AdamW())
        with pytest.warns(UserWarning, match="another choice of weights"):
            trainer.load_checkpoint(path)
        assert trainer.evaluate(batch)["loss"] == pytest.approx(expected, rel=1e-5)
        trainer.save_checkpoint("later")


def test_an_export_that_learnt_numbers_takes_no_names_from_a_config():
    data = numbers_beside_names()
    shutil.copy(STORED / "numbers_beside_names.onnx", "export.onnx")
    first = rows("run", "export.onnx", *data)[0]
    assert first["class"] in "012"
    assert "probability_2" in first
    assert whaam.load("export.onnx").classes is None


def test_training_needs_no_names_from_a_config_that_cannot_give_them():
    onnx.save(linear(), "model.onnx")
    Path("config.json").write_text(json.dumps({"id2label": {1: "a", 2: "b", 3: "c"}}))
    done = call("train", "model.onnx", *table(NAMES), "--epochs", 1, "--out", "out.onnx")
    assert "the keys of id2label" in done.stderr
    assert whaam.load("out.onnx").classes == ["ant", "bee", "cat"]


def test_an_output_for_each_token_starts_at_the_first_token():
    graph = f"({TOKENS}) => (float[n, t, 2] logits) {{ logits = Gather(words, input_ids) }}"
    model = make_model(graph, words=WORDS)
    save_tokenizer(Path(), eos_token="</s>", padding_side="left")
    data = {"text": ["a", "abc"], "prompt": ["x", "y"], "completion": ["z", "z"]}
    short, long = whaam.predict(model, data, tokenizer=".")
    assert len(long["logits"]) == 3
    np.testing.assert_array_equal(short["logits"][0], long["logits"][0])
