"""The task embedding, against what sentence-transformers computes for a small BERT."""

import json
import logging
import shutil

import numpy as np
import onnx
import pytest
import whaam
from encoder_helpers import (
    EMBEDDER,
    PLAIN_SGD,
    RESULTS,
    assert_ranks_train_as_one_process,
    assert_resumes_to_the_same_file,
    write_lines,
)
from helpers import call, result, rows

pytestmark = pytest.mark.filterwarnings("ignore:.* were truncated")

EXPECTED = RESULTS["embedding"]
ANCHORS, POSITIVES, NEGATIVES = EXPECTED["columns"]
TABLES = {
    "pairs": {"query": ANCHORS, "passage": POSITIVES},
    "triplets": {"negative": NEGATIVES, "anchor": ANCHORS, "positive": POSITIVES},
    "scored": {"sentence1": ANCHORS, "sentence2": POSITIVES, "score": EXPECTED["scores"]},
}
PAIRS = TABLES["pairs"]
TEXTS = {"text": ANCHORS}


def records(columns):
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def embeddings(model, data=TEXTS, **options):
    return np.stack([row["embedding"] for row in whaam.predict(model, data, **options)])


def copy_of_the_folder(tmp_path, files):
    """The model's folder with other contents in some ``files``. None removes one."""
    folder = shutil.copytree(EMBEDDER, tmp_path / "model")
    for name, contents in files.items():
        (folder / name).unlink()
        if contents is not None:
            (folder / name).write_text(json.dumps(contents))
    return folder


@pytest.mark.parametrize("case", [name for name in EXPECTED if " " in name])
def test_loss_metrics_and_gradients_are_those_of_sentence_transformers(case, tmp_path):
    form, pooling = case.split()
    model = copy_of_the_folder(tmp_path, {"1_Pooling/config.json": {"pooling_mode": pooling}})
    expected = dict(EXPECTED[case])
    next_loss = expected.pop("next_loss")

    found = whaam.evaluate(model, TABLES[form])
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    trained = whaam.train(model, TABLES[form], out=tmp_path / "out.onnx", epochs=1, **PLAIN_SGD)
    assert trained["loss"] == pytest.approx(next_loss, abs=1e-4)


@pytest.mark.parametrize(
    ("pooling", "config"),
    [
        ("mean", {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}),
        ("cls", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}),
        ("lasttoken", {"pooling_mode": ["lasttoken"]}),
    ],
)
def test_predictions_are_pooled_as_the_folder_states(pooling, config, tmp_path):
    model = copy_of_the_folder(tmp_path, {"1_Pooling/config.json": config})
    found = embeddings(model, task="embedding", batch_size=3)
    np.testing.assert_allclose(found, EXPECTED["embeddings"][pooling], atol=1e-5)


def test_the_folder_states_the_length_the_letter_case_and_whether_vectors_are_scaled(tmp_path):
    steps = json.loads((EMBEDDER / "modules.json").read_text())
    tokenizer = json.loads((EMBEDDER / "tokenizer_config.json").read_text())
    files = {
        "modules.json": steps[:2],
        "sentence_bert_config.json": {"max_seq_length": 4, "do_lower_case": True},
        "tokenizer_config.json": tokenizer | {"do_lower_case": False},
    }
    model = copy_of_the_folder(tmp_path, files)
    [found] = embeddings(model, {"text": ["The CAT sat on the mat"]}, task="embedding")
    [unit] = embeddings(EMBEDDER, {"text": ["the cat"]}, task="embedding")
    assert np.linalg.norm(found) > 2
    np.testing.assert_allclose(found / np.linalg.norm(found), unit, atol=1e-5)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1_Pooling/config.json": None, "modules.json": None}, "add --pool mean, first or last"),
        ({"1_Pooling/config.json": {"pooling_mode": "max"}}, r'\["max"\] is not supported.*--pool'),
        ({"modules.json": [{"type": "sentence_transformers.models.Dense"}]}, "Dense.*--pool"),
    ],
)
def test_a_pooling_that_is_not_known_needs_the_option(files, message, tmp_path):
    model = copy_of_the_folder(tmp_path, files)
    with pytest.raises(whaam.Error, match=message):
        whaam.evaluate(model, PAIRS)
    found = whaam.evaluate(model, PAIRS, pool="first")
    assert found["loss"] == pytest.approx(EXPECTED["pairs cls"]["loss"], abs=1e-5)


def test_the_export_replaces_the_file_and_needs_no_options(tmp_path):
    model = EMBEDDER / "onnx" / "model.onnx"
    out = tmp_path / "out.onnx"
    data = write_lines(tmp_path / "data.jsonl", records({"q": ANCHORS, "a": POSITIVES}))
    options = [
        "--task",
        "embedding",
        "--columns",
        "q,a",
        "--tokenizer",
        EMBEDDER,
        "--pool",
        "first",
    ]
    options += ["--epochs", 30, "--lr", 0.01, "--out", out]
    trained = result("train", model, "--data", data, *options)
    assert trained["recall_at_1"] == 1
    assert result("eval", out, "--data", data)["loss"] == pytest.approx(trained["loss"], abs=1e-5)

    before = onnx.load(model).graph
    after = onnx.load(out).graph
    assert (after.input, after.output) == (before.input, before.output)

    texts = write_lines(tmp_path / "texts.jsonl", records(TEXTS))
    call("run", out, "--data", texts, "--out", tmp_path / "raw.npz")
    first = np.load(tmp_path / "raw.npz")["last_hidden_state"][:, 0]
    printed = [json.loads(row["embedding"]) for row in rows("run", out, "--data", texts)]
    np.testing.assert_allclose(printed, first / np.linalg.norm(first, axis=1)[:, None], atol=1e-5)
    # Other data than it was trained on gets its own loss.
    assert "spearman" in whaam.evaluate(out, TABLES["scored"])


def test_a_folder_keeps_its_pooling_and_the_report_shows_the_worst_searches(tmp_path, caplog):
    caplog.set_level(logging.INFO, "whaam")
    whaam.train(EMBEDDER, PAIRS, out=tmp_path / "out", epochs=1, report=tmp_path / "report.html")
    assert "The task is embedding, since the data has texts that belong together" in caplog.text
    for name in ["modules.json", "1_Pooling/config.json", "2_Normalize/config.json"]:
        assert (tmp_path / "out" / name).read_bytes() == (EMBEDDER / name).read_bytes()
    assert "The worst searches" in (tmp_path / "report.html").read_text()


def test_a_model_that_pools_by_itself_is_taken_as_it_is(tmp_path):
    pooled = whaam.load(EMBEDDER / "onnx" / "model.onnx").with_head("last_hidden_state")
    found = whaam.evaluate(pooled, whaam.Data(PAIRS, tokenizer=EMBEDDER))
    assert found["loss"] == pytest.approx(EXPECTED["pairs mean"]["loss"], abs=1e-5)


def test_duplicates_are_kept_apart_and_are_never_negatives():
    expected = EXPECTED["pairs mean"]
    # Each batch of seven can have each pair once, and only then has their loss.
    thrice = {name: [text for text in texts for _ in range(3)] for name, texts in PAIRS.items()}
    found = whaam.evaluate(EMBEDDER, thrice, batch_size=7)
    assert found == pytest.approx({name: expected[name] for name in found}, abs=1e-5)

    # With one answer to all, or one question, nothing in a batch is wrong.
    for name in PAIRS:
        found = whaam.evaluate(EMBEDDER, PAIRS | {name: ["a cat", "A CAT"] * 3 + ["a cat"]})
        assert found == {"loss": 0, "recall_at_1": 1, "mrr": 1}


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (PAIRS | {"passage": [*POSITIVES[:6], " "]}, {}, "record 7, column 'passage': .* empty"),
        (PAIRS | {"passage": [[text] for text in POSITIVES]}, {}, "record 1, .* found a list"),
        (TABLES["scored"] | {"score": [1, 2, "high", 4, 5, 6, 7]}, {}, "record 3, column 'score'"),
        (TABLES["scored"] | {"score": [1] * 7}, {}, "every score is 1"),
        ({"a": ANCHORS, "b": POSITIVES}, {"task": "embedding"}, "Found a, b. --columns names"),
        (PAIRS, {"loss": "cosent"}, "needs a score for each pair"),
        (PAIRS, {"batch_size": 1}, "a batch needs at least 2"),
        (PAIRS, {"validation": TABLES["triplets"]}, "3 columns of texts, but the training data"),
        (PAIRS, {"validation": TABLES["scored"]}, "has scores, but the training data has none"),
    ],
)
def test_bad_data_is_named_before_training(data, options, message, tmp_path):
    with pytest.raises(whaam.Error, match=message):
        whaam.train(EMBEDDER, data, out=tmp_path / "out.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_scored_pairs_with_a_head_stay_a_regression(tmp_path):
    data = whaam.Data(TABLES["scored"], label="score")
    trained = whaam.train(EMBEDDER, data, out=tmp_path / "out.onnx", head="auto", epochs=1)
    assert "spearman" not in trained
    assert "spearman" not in whaam.evaluate(tmp_path / "out.onnx", TABLES["scored"])


def test_lora_learns_and_resumes(tmp_path, caplog):
    options = {"lora": 4, "lr": 0.02, "batch_size": 4, "epochs": 10}
    assert_resumes_to_the_same_file(EMBEDDER, TABLES["triplets"], tmp_path, caplog, **options)
    merged = whaam.evaluate(tmp_path / "resumed.onnx", TABLES["triplets"])
    assert merged["loss"] < 0.8 * EXPECTED["triplets mean"]["loss"]


# Seven examples in batches of three leave one rank nothing of the last.
@pytest.mark.parametrize(
    ("form", "batch_size", "mode"), [("triplets", 3, "data"), ("scored", 7, "sharded")]
)
def test_two_ranks_compare_across_the_whole_batch(form, batch_size, mode, tmp_path):
    data = records(TABLES[form])
    options = {"ranks": 2, "batch_size": batch_size, "mode": mode}
    assert_ranks_train_as_one_process(EMBEDDER, data, tmp_path, **options)


def test_negatives_count_for_a_model_that_learnt_from_pairs(tmp_path):
    triplets = TABLES["triplets"]
    pairs = {name: triplets[name] for name in ["anchor", "positive"]}
    whaam.train(EMBEDDER, pairs, out=tmp_path / "out.onnx", epochs=1, lr=1e-12)
    expected = whaam.evaluate(EMBEDDER, triplets)["loss"]
    assert whaam.evaluate(tmp_path / "out.onnx", triplets)["loss"] == pytest.approx(expected)
