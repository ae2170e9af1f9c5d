"""The task token-classification, against what Transformers and seqeval compute for a small BERT."""

import json
import logging
import random
import re

import datasets
import numpy as np
import onnx
import pandas as pd
import pytest
import whaam
from encoder_helpers import (
    EMBEDDER,
    PLAIN_SGD,
    RESULTS,
    TAGGER,
    assert_ranks_train_as_one_process,
    assert_resumes_to_the_same_file,
    write_lines,
)
from helpers import result, rows, run_in_onnxruntime

pytestmark = pytest.mark.filterwarnings(
    "ignore:.* (in windows|are field|quoted cell|never predicts)"
)

EXPECTED = RESULTS["tagging"]
ROWS = [
    {"tokens": tokens, "ner_tags": tags}
    for tokens, tags in zip(EXPECTED["tokens"], EXPECTED["tags"], strict=True)
]
MODELS_TAGS = list(json.loads((TAGGER / "config.json").read_text())["id2label"].values())
ANIMALS = {"red": "B-PET", "blue": "B-PET", "cat": "I-PET", "dog": "I-PET"}


def assert_scores_as_seqeval_does(data, **options):
    found = whaam.evaluate(TAGGER, data, **options)
    for name in ["loss", "accuracy", "f1"]:
        assert found[name] == pytest.approx(EXPECTED[name], abs=1e-5), name
    for kind, figures in EXPECTED["classes"].items():
        expected = {name: figures[name] for name in ["precision", "recall"]}
        assert found["classes"][kind] == pytest.approx(expected | {"count": figures["support"]})


def predicted_tags(model, data, **options):
    return [list(row["tags"]) for row in whaam.predict(model, data, **options)]


def pets(count, longest):
    """Texts in which a word alone decides its tag."""
    rng = random.Random(0)
    phrases = ["red cat", "blue dog", "sat", "ran in the park", "Oslo"]
    texts = [
        " ".join(rng.choices(phrases, k=rng.randint(1, longest))).split() for _ in range(count)
    ]
    return [
        {"tokens": words, "tags": [ANIMALS.get(word, "O") for word in words]} for words in texts
    ]


def test_loss_metrics_tags_and_gradients_are_those_of_transformers_and_seqeval(tmp_path):
    assert_scores_as_seqeval_does(ROWS, batch_size=7)
    assert predicted_tags(TAGGER, {"tokens": EXPECTED["tokens"]}) == EXPECTED["predicted"]
    trained = whaam.train(TAGGER, ROWS, out=tmp_path / "out.onnx", epochs=1, **PLAIN_SGD)
    assert trained["loss"] == pytest.approx(EXPECTED["next_loss"], abs=1e-4)


def conll(line, before="", ending="\n", start=1):
    """The rows with a ``line`` for each word, and a text ``before`` each sentence."""
    lines = []
    for row in ROWS:
        lines += before.splitlines()
        words = enumerate(zip(row["tokens"], row["ner_tags"], strict=True), start)
        lines += [line.format(number=number, word=word, tag=tag) for number, (word, tag) in words]
        lines.append("")
    return ending.join(lines)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("eng.train", "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN B-NP {tag}")),
        ("windows.txt", "\ufeff" + conll("{word}\t{tag}\t", ending="\r\n").strip()),
        ("header.conll", "Word\tTag\n" + conll("{word}\t{tag}")),
        ("comments.conll", conll("{word} _ _ {tag}", before="# id 7f3\tdomain=en")),
        ("from-zero.conll", conll("{number}\t{word}\t{tag}", start=0)),
        ("numbered.iob2", conll("{number}\t{word}\t{tag}\t-\t-", before="# text = a b")),
        (
            "tree.conllu",
            conll("{number}\t{word}\t_\t{tag}" + "\t_" * 6, before="# s = 1\n1-2\tdel" + "\t_" * 8),
        ),
    ],
    ids=lambda value: value.split()[0][:14],
)
def test_conll_and_its_relatives(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert_scores_as_seqeval_does(tmp_path / name)


def test_a_hash_may_be_a_word_and_a_line_needs_its_tag(tmp_path):
    path = tmp_path / "data.conll"
    path.write_text('# O\n" O\ncat B-PER\n\n#dog O\n')
    assert [len(tags) for tags in predicted_tags(TAGGER, path)] == [3, 1]
    path.write_text("the O\n\ncat B-PER\nsat\n")
    with pytest.raises(whaam.Error, match="line 4 has 1 fields, but the first word's line has 2"):
        whaam.evaluate(TAGGER, path)


@pytest.mark.parametrize("as_cell", [list, np.array, " ".join], ids=["list", "numpy", "spaces"])
def test_lists_as_pandas_writes_them_to_csv(as_cell, tmp_path):
    pd.DataFrame(ROWS).map(as_cell).to_csv(tmp_path / "data.csv")
    assert_scores_as_seqeval_does(tmp_path / "data.csv")


def test_numbers_stand_for_the_files_names_or_else_for_the_models(tmp_path):
    names = sorted(MODELS_TAGS)
    data = datasets.Dataset.from_list(ROWS)
    data = data.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=names)))
    data.to_parquet(tmp_path / "data.parquet")
    assert_scores_as_seqeval_does(tmp_path / "data.parquet")
    assert_scores_as_seqeval_does(data)
    numbered = [row | {"ner_tags": [*map(MODELS_TAGS.index, row["ner_tags"])]} for row in ROWS]
    assert_scores_as_seqeval_does(numbered)

    whaam.train(EMBEDDER, tmp_path / "data.parquet", out=tmp_path / "out.onnx", epochs=1)
    assert whaam.load(tmp_path / "out.onnx").classes == names


def test_a_new_head_learns_long_texts_and_its_export_needs_no_options(tmp_path):
    texts = pets(12, longest=20)
    data = write_lines(tmp_path / "data.jsonl", texts)
    out = tmp_path / "out.onnx"
    trained = result("train", EMBEDDER, "--data", data, "--out", out, "--epochs", 20, "--lr", 0.02)
    assert trained["f1"] == 1
    # The head starts with no preference among the three tags.
    assert trained["before"]["loss"] == pytest.approx(np.log(3))
    assert result("eval", out, "--data", data)["loss"] == pytest.approx(trained["loss"], abs=1e-5)
    printed = [json.loads(row["predicted_tags"]) for row in rows("run", out, "--data", data)]
    assert printed == [row["tags"] for row in texts]

    onnx.checker.check_model(out, full_check=True)
    vocabulary = json.loads((EMBEDDER / "tokenizer.json").read_text())["model"]["vocab"]
    ids = np.array([[vocabulary[token] for token in ["[CLS]", "red", "cat", "sat", "[SEP]"]]])
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    best = run_in_onnxruntime(onnx.load(out), feed)["logits"][0, 1:-1].argmax(-1)
    assert [whaam.load(out).classes[tag] for tag in best] == ["B-PET", "I-PET", "O"]


def test_each_word_of_a_long_text_is_tagged_in_the_window_that_has_it_more_in_the_middle():
    words = random.Random(0).choices(["the", "red", "cat", "dog", "sat", "on", "a", "mat"], k=20)
    # Eight words fit a window, and two in a row share two.
    first, second, third = predicted_tags(TAGGER, {"tokens": [words[:8], words[6:14], words[12:]]})
    found = predicted_tags(TAGGER, whaam.Data({"tokens": [words]}, max_length=10))
    assert found == [first[:7] + second[1:7] + third[1:]]


def test_an_entity_that_spans_windows_counts_once():
    texts = whaam.Data({"tokens": [["cat"] * 30]}, max_length=10)
    [found] = predicted_tags(TAGGER, texts)
    assert found[6:8] == ["I-PER", "I-PER"]
    # Two entities where the model sees one, parted just where the first window hands over.
    parted = [*found[:7], "B-PER", *found[8:]]
    data = whaam.Data([{"tokens": ["cat"] * 30, "tags": parted}], max_length=10)
    scores = whaam.evaluate(TAGGER, data, batch_size=2)
    assert scores["accuracy"] == pytest.approx(29 / 30)
    assert scores["f1"] < 1


def test_a_word_without_tokens_keeps_its_tag():
    with pytest.warns(UserWarning, match="2 words give no tokens"):
        [found] = predicted_tags(TAGGER, {"tokens": [["the", "\u200b", "cat", ""]]})
    assert [found] == predicted_tags(TAGGER, {"tokens": [["the", "[UNK]", "cat", "[UNK]"]]})


def test_other_tags_replace_the_head_in_training_and_are_an_error_in_evaluation(tmp_path):
    texts = pets(4, longest=3)
    with pytest.raises(whaam.Error, match=r"record \d, column 'tags': tag 'B-PET' is none of the"):
        whaam.evaluate(TAGGER, texts)
    with pytest.warns(UserWarning, match="a new head replaces it"):
        whaam.train(TAGGER, texts, out=tmp_path / "out", epochs=1)
    assert whaam.load(tmp_path / "out").classes == ["O", "B-PET", "I-PET"]

    # Other tools find the tags in the folder, which a second run may replace.
    report = tmp_path / "report.html"
    with pytest.warns(UserWarning):
        whaam.train(TAGGER, texts, out=tmp_path / "out", epochs=1, lr=1e-9, report=report)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["id2label"] == {"0": "O", "1": "B-PET", "2": "I-PET"}
    assert config["label2id"] == {"O": 0, "B-PET": 1, "I-PET": 2}
    assert re.search(r"(cat|dog) \[(O|B-PET), not I-PET\]", report.read_text())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tokens": ["a", "cat"], "ner_tags": ["O"]}, "'ner_tags': there are 1 tags for 2 words"),
        ({"tokens": ["a", None], "ner_tags": ["O", "O"]}, "'tokens': expected .* found null"),
        ({"tokens": ["a"], "ner_tags": [""]}, "'ner_tags': tag 1 is empty"),
        ({"tokens": [], "ner_tags": []}, "'tokens': there are no words"),
        ({"tokens": "['a' ... 'cat']", "ner_tags": ["O"] * 3}, "'tokens': .* cut short"),
    ],
)
def test_a_bad_row_is_named_before_training(row, message, tmp_path):
    with pytest.raises(whaam.Error, match=f"record 3, column {message}"):
        whaam.train(EMBEDDER, [*ROWS[:2], row], out=tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_a_label_for_the_whole_text_stays_a_classification(tmp_path, caplog):
    caplog.set_level(logging.INFO, "whaam")
    both = [row | {"text": "a cat", "label": number % 2} for number, row in enumerate(ROWS)]
    whaam.train(EMBEDDER, both, out=tmp_path / "out.onnx", head="auto", epochs=1)
    assert "token-classification" not in caplog.text
    assert len(whaam.load(tmp_path / "out.onnx").outputs[0].shape) == 2


def test_lora_trains_the_new_head_and_resumes(tmp_path, caplog):
    texts = pets(24, longest=8)
    options = {"lora": 4, "lr": 0.03, "batch_size": 4, "validation": 0.2, "epochs": 16}
    assert_resumes_to_the_same_file(EMBEDDER, texts, tmp_path, caplog, **options)
    assert whaam.evaluate(tmp_path / "resumed.onnx", texts)["f1"] > 0.9


def test_rare_tags_can_count_more(tmp_path):
    texts = [{"tokens": ["cat"] * 4, "tags": ["O"] * 4}] * 3 + [
        {"tokens": ["cat"] * 4, "tags": ["PET"] * 4}
    ]
    out = tmp_path / "out.onnx"
    trained = whaam.train(EMBEDDER, texts, out=out, class_weight="balanced", epochs=40, lr=0.01)
    # The same words have both tags, so the best that a balanced model can do is to call it even.
    assert trained["loss"] == pytest.approx(np.log(2), abs=0.03)


def test_two_ranks_train_as_one_process(tmp_path):
    assert_ranks_train_as_one_process(TAGGER, ROWS, tmp_path, ranks=2, batch_size=29)
