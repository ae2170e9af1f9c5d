"""The task token-classification, against Transformers and seqeval. The texts are from templates."""

import shutil
from collections import Counter, defaultdict

import numpy as np
import onnxruntime
import pytest
import torch
import whaam
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, DataCollatorForTokenClassification

from bench.job import ROOT
from bench.tasks.race import compare, run_recipe, run_whaam, scaled
from bench.tasks.sentences import catalogue, tagged_sentences, write_lines
from bench.tasks.token_classification import encode, entity_metrics, tags_of

MINILM = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minilm")
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(hf_hub_download(MINILM, name), folder / name)
    (folder / "model.onnx").symlink_to(hf_hub_download(MINILM, "onnx/model.onnx"))
    return folder


def results_in_onnxruntime(folder, rows):
    """The loss and seqeval's metrics, on one batch from Transformers' tokenizer and collator."""
    classes = whaam.load(folder).classes
    tokenizer = AutoTokenizer.from_pretrained(folder)
    batch = DataCollatorForTokenClassification(tokenizer)(
        [encode(tokenizer, row, classes) for row in rows]
    )
    labels = batch.pop("labels")
    feed = {name: tensor.numpy() for name, tensor in batch.items()}
    [logits] = onnxruntime.InferenceSession(folder / "model.onnx").run(["logits"], feed)

    found = [tags_of(*text, classes) for text in zip(logits, labels.numpy(), strict=True)]
    loss = torch.nn.functional.cross_entropy(torch.from_numpy(logits).transpose(1, 2), labels)
    return {"loss": loss.item()} | entity_metrics([row["tags"] for row in rows], found)


def dictionary_f1(training, held_out):
    """The F1 of giving each word its commonest tag, which stands in for a model without a head."""
    seen = defaultdict(lambda: Counter({"O": 0}))
    for row in training:
        for word, tag in zip(row["tokens"], row["tags"], strict=True):
            seen[word][tag] += 1
    found = [[seen[word].most_common(1)[0][0] for word in row["tokens"]] for row in held_out]
    return entity_metrics([row["tags"] for row in held_out], found)["f1"]


def test_minilm_learns_names(minilm, tmp_path, show):
    training = tagged_sentences(scaled(2000), held_out=False)
    held_out = tagged_sentences(scaled(500), held_out=True)
    data = ["--data", write_lines(tmp_path / "train.jsonl", training)]
    data += ["--validation", write_lines(tmp_path / "test.jsonl", held_out)]

    differences = []
    # The held-out names are few, so PyTorch's F1 moves by four points with the seed.
    for seed in range(3):
        tuned = tmp_path / f"tuned{seed}"
        ours = run_whaam("train", minilm, *data, "--seed", seed, "--out", tuned)
        settings = ["--seed", seed, "--epochs", ours.printed["epochs"]]
        peer = run_recipe("token_classification", *data, *settings, "--out", tmp_path / "tuned.pt")
        after = results_in_onnxruntime(tuned, held_out)
        baseline = max(dictionary_f1(training, held_out), peer.printed["before"]["f1"])
        show(f"from {baseline:.4f} to {compare(ours, peer, 'f1')}")

        assert {name: ours.printed[name] for name in after} == pytest.approx(after, abs=1e-4)
        assert 1 - after["f1"] <= (1 - baseline) * 2 / 3
        assert ours.peak_mb < peer.peak_mb
        differences.append(after["f1"] - peer.printed["f1"])
    # Two standard errors of a share of as many sentences are at most this.
    assert np.mean(differences) >= -(len(held_out) ** -0.5)


@pytest.mark.parametrize(
    "repository",
    ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "google-bert/bert-base-cased"],
)
def test_words_get_the_tokens_that_transformers_gives(repository, tmp_path):
    """A model whose scores are a table of its tokens shows which tokens it was given."""
    tokenizer = AutoTokenizer.from_pretrained(repository, add_prefix_space=True)
    folder = tmp_path / "model"
    AutoTokenizer.from_pretrained(repository).save_pretrained(folder)
    table = torch.nn.Embedding.from_pretrained(torch.randn(len(tokenizer), 9))
    axes = {name: {0: "batch", 1: "sequence"} for name in ["input_ids", "logits"]}
    names = {"input_names": ["input_ids"], "output_names": ["logits"], "dynamic_axes": axes}
    torch.onnx.export(
        table, (torch.ones(2, 3).long(),), folder / "model.onnx", dynamo=False, **names
    )

    words = ["Zoë", "didn't", "visit", "São Paulo", "東京", "in", "1999", ",", "unbelievably", "🙂"]
    encoded = tokenizer(words, is_split_into_words=True)
    logits = table(torch.tensor(encoded["input_ids"])).numpy()
    starts = [encoded.word_to_tokens(word).start for word in range(len(words))]

    data = write_lines(tmp_path / "words.jsonl", [{"tokens": words}])
    [found] = whaam.predict(folder, data, task="token-classification", out=tmp_path / "raw.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "raw.npz")["logits"][0], logits)
    assert list(found["tags"]) == [str(best) for best in logits[starts].argmax(1)]


@pytest.mark.parametrize("task", ["embedding", "token-classification"])
def test_ten_times_the_data_takes_no_more_memory(task, tmp_path, show):
    """The model is tiny, so that what the data takes is not hidden."""
    rows = catalogue() if task == "embedding" else tagged_sentences(2400, held_out=False)
    command = ["train", ROOT / "tests" / "encoders" / "embedder", "--max-length", 64]
    command += ["--epochs", 1, "--out", tmp_path / "out.onnx"]
    peaks = []
    for copies in [scaled(10), 10 * scaled(10)]:
        finished = run_whaam(
            *command, "--data", write_lines(tmp_path / "data.jsonl", rows * copies)
        )
        show(f"{len(rows) * copies} rows: {finished}")
        peaks.append(finished.peak_mb)
    assert peaks[1] < 1.2 * peaks[0]
