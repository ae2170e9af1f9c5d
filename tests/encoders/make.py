"""Writes a small BERT, and what sentence-transformers, Transformers and seqeval compute from it."""

import json
import os
import random
import shutil
import string
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import seqeval.metrics
import torch
import transformers
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses, modules

HERE = Path(__file__).parent
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
WORDS = ["the", "a", "red", "blue", "cat", "dog", "sat", "ran", "on", "in", "mat", "park"]
NAMES = ["Bo", "Ana", "Oslo", "Rio", "Dr.", "Zoë"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "E-LOC", "S-PER"]
MAX_LENGTH = 14
LEARNING_RATE = 0.05


class Exported(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(**dict(zip(INPUTS, inputs, strict=True)))[0]


def export(model, output, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    padded = torch.tensor([[1, 1, 1], [1, 1, 0]])
    torch.onnx.export(
        Exported(model).eval(),
        (padded, padded.clone(), padded * 0),
        path,
        input_names=INPUTS,
        output_names=[output],
        dynamic_axes={name: {0: "batch", 1: "sequence"} for name in [*INPUTS, output]},
        dynamo=False,
    )


def loss_around_a_step(model, loss_of):
    """The loss before and after a step of plain SGD, which is then undone."""
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    optimizer.zero_grad()
    before = loss_of()
    before.backward()
    optimizer.step()
    result = {"loss": before.item(), "next_loss": loss_of().item()}
    model.load_state_dict(weights)
    return result


def embedding_results(folder, rng):
    def text():
        return " ".join(rng.choices(WORDS + NAMES, k=rng.randrange(2, 10)))

    columns = [[text() for _ in range(7)] for _ in range(3)]
    scores = [0.5, 4.0, 2.5, 2.5, 0.0, 5.0, 1.0]
    encoder = modules.Transformer(str(folder), max_seq_length=MAX_LENGTH)
    results = {"columns": columns, "scores": scores, "embeddings": {}}
    for pooling in ["cls", "lasttoken", "mean"]:
        parts = [encoder, modules.Pooling(encoder.get_embedding_dimension(), pooling)]
        model = SentenceTransformer(modules=[*parts, modules.Normalize()]).eval()
        results["embeddings"][pooling] = model.encode(columns[0]).tolist()

        def step(loss, count, model=model):
            features = [model.preprocess(texts) for texts in columns[:count]]
            return loss_around_a_step(
                model, lambda: loss(model)([dict(each) for each in features], torch.tensor(scores))
            )

        results[f"pairs {pooling}"] = step(losses.MultipleNegativesRankingLoss, 2)
    results["triplets mean"] = step(losses.MultipleNegativesRankingLoss, 3)
    results["scored mean"] = step(losses.CoSENTLoss, 2)

    for form, count in [("pairs mean", 2), ("triplets mean", 3)]:
        passages = [passage for texts in columns[1:count] for passage in texts]
        metrics = evaluation.InformationRetrievalEvaluator(
            {str(row): query for row, query in enumerate(columns[0])},
            {f"p{row}": passage for row, passage in enumerate(passages)},
            {str(row): {f"p{row}"} for row in range(7)},
            mrr_at_k=[100],
        )(model)
        results[form]["recall_at_1"] = metrics["cosine_recall@1"]
        results[form]["mrr"] = metrics["cosine_mrr@100"]
    cosines = (model.encode(columns[0]) * model.encode(columns[1])).sum(1)
    results["scored mean"]["spearman"] = spearmanr(cosines, scores).statistic

    model.save(str(folder), create_model_card=False)
    (folder / "model.safetensors").unlink()
    return results


def tagging_results(model, tokenizer, rng):
    texts = [rng.choices(WORDS + NAMES, k=rng.randrange(1, 12)) for _ in range(30)]
    batch = tokenizer(texts, is_split_into_words=True, padding=True, return_tensors="pt")
    best = model(**batch).logits.argmax(-1)
    labels = torch.full_like(best, -100)
    found = []
    expected = []
    for row, words in enumerate(texts):
        starts = [batch.word_to_tokens(row, word).start for word in range(len(words))]
        found.append([TAGS[best[row, start]] for start in starts])
        # Most tags are the model's, so that it gets some entities right.
        expected.append([tag if rng.random() < 0.7 else rng.choice(TAGS) for tag in found[-1]])
        labels[row, starts] = torch.tensor([TAGS.index(tag) for tag in expected[-1]])

    report = seqeval.metrics.classification_report(expected, found, output_dict=True)
    return {
        "tokens": texts,
        "tags": expected,
        "predicted": found,
        "accuracy": seqeval.metrics.accuracy_score(expected, found),
        "f1": seqeval.metrics.f1_score(expected, found),
        "classes": {
            kind: {name: float(value) for name, value in report[kind].items()}
            for kind in ["LOC", "PER"]
        },
    } | loss_around_a_step(model, lambda: model(**batch, labels=labels).loss)


def main():
    torch.manual_seed(0)
    rng = random.Random(0)
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *WORDS, *letters])
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, model_max_length=64)
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=64,
        initializer_range=0.3,
        id2label=dict(enumerate(TAGS)),
    )
    tagger = transformers.BertForTokenClassification(config).eval()

    for name in ["embedder", "tagger"]:
        shutil.rmtree(HERE / name, ignore_errors=True)
        tokenizer.save_pretrained(HERE / name)
    config.save_pretrained(HERE / "tagger")
    export(tagger, "logits", HERE / "tagger" / "model.onnx")
    tagger.bert.save_pretrained(HERE / "embedder")
    export(tagger.bert, "last_hidden_state", HERE / "embedder" / "onnx" / "model.onnx")

    results = {
        "learning_rate": LEARNING_RATE,
        "embedding": embedding_results(HERE / "embedder", rng),
        "tagging": tagging_results(tagger, tokenizer, rng),
    }
    (HERE / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
