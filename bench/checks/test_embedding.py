"""The task embedding on MiniLM, against sentence-transformers. The texts are from templates."""

import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import whaam
from huggingface_hub import hf_hub_download
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from transformers import AutoTokenizer

from bench.tasks.embedding import MINILM, column, retrieval_metrics
from bench.tasks.race import compare, run_recipe, run_whaam, scaled
from bench.tasks.sentences import catalogue, write_lines

FILES = ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "config.json"]
FILES += ["tokenizer.json", "tokenizer_config.json"]


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    """sentence-transformers' folder, with Xenova's export of its weights."""
    folder = tmp_path_factory.mktemp("minilm")
    (folder / "1_Pooling").mkdir()
    for name in FILES:
        shutil.copyfile(hf_hub_download(MINILM, name), folder / name)
    (folder / "model.onnx").symlink_to(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )
    return folder


def metrics_in_onnxruntime(folder, rows):
    """Embed one text at a time, with Transformers' tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def embed(text):
        feed = dict(tokenizer([text], return_tensors="np", return_token_type_ids=True))
        mean = session.run(["last_hidden_state"], feed)[0][0].mean(0)
        return mean / np.linalg.norm(mean)

    queries = np.stack([embed(text) for text in column(rows, "query")])
    return retrieval_metrics(queries, np.stack([embed(text) for text in column(rows, "passage")]))


def test_a_batch_gives_what_sentence_transformers_does(minilm):
    rows = catalogue()[:12]
    anchors = column(rows[:6], "query")
    # One text is cut at the 256 tokens that the folder states, and not at the tokenizer's 512.
    positives = [*column(rows[:5], "passage"), " Crème brûlée, " + rows[5]["passage"] * 40]
    negatives = column(rows[6:], "passage")
    scores = [0.1, 0.9, 0.5, 0.5, 0.3, 1.0]
    model = SentenceTransformer(MINILM, device="cpu").eval()

    def expected(loss, *columns):
        with torch.no_grad():
            value = loss(model)(
                [model.preprocess(texts) for texts in columns], torch.tensor(scores)
            )
        return pytest.approx(value.item(), rel=1e-4)

    triplets = whaam.evaluate(
        minilm, {"anchor": anchors, "positive": positives, "negative": negatives}
    )
    assert triplets["loss"] == expected(
        losses.MultipleNegativesRankingLoss, anchors, positives, negatives
    )
    scored = whaam.evaluate(minilm, {"sentence1": anchors, "sentence2": positives, "score": scores})
    assert scored["loss"] == expected(losses.CoSENTLoss, anchors, positives)

    vectors = model.encode(positives)
    cosines = (model.encode(anchors) * vectors).sum(1)
    assert scored["spearman"] == pytest.approx(spearmanr(cosines, scores).statistic)
    found = [
        row["embedding"] for row in whaam.predict(minilm, {"text": positives}, task="embedding")
    ]
    np.testing.assert_allclose(found, vectors, atol=1e-5)


def test_minilm_learns_a_catalogue(minilm, tmp_path, show):
    rows = catalogue()
    held_out = rows[: scaled(600)]
    data = ["--data", write_lines(tmp_path / "train.jsonl", rows[-scaled(1800) :])]
    data += ["--validation", write_lines(tmp_path / "test.jsonl", held_out)]

    ours = run_whaam("train", minilm, *data, "--out", tmp_path / "tuned")
    peer = run_recipe(
        "embedding", *data, "--epochs", ours.printed["epochs"], "--out", tmp_path / "tuned.pt"
    )
    before = metrics_in_onnxruntime(minilm, held_out)
    after = metrics_in_onnxruntime(tmp_path / "tuned", held_out)
    show(f"from {before['recall_at_1']:.4f} to {compare(ours, peer, 'recall_at_1')}")

    one_query = 1 / len(held_out)
    assert {name: ours.printed[name] for name in after} == pytest.approx(
        after, abs=1.01 * one_query
    )
    assert 1 - after["recall_at_1"] <= (1 - before["recall_at_1"]) * 2 / 3
    # Two standard errors of such a share are at most this.
    assert after["recall_at_1"] >= peer.printed["recall_at_1"] - one_query**0.5
    assert ours.peak_mb < peer.peak_mb
