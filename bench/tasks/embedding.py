"""The task embedding on MiniLM, with sentence-transformers' model and loss."""

from collections.abc import Sequence

import numpy as np
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from torch import Tensor

from bench.job import Array
from bench.tasks.sentences import Row, read_lines
from bench.tasks.training import fit, parse_recipe

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def retrieval_metrics(queries: Array, passages: Array) -> dict[str, float]:
    """Rank all passages for each query. The vectors have unit length, and all texts differ."""
    cosines = queries @ passages.T
    ranks = (cosines >= np.diag(cosines)[:, None]).sum(1)
    return {"recall_at_1": float(np.mean(ranks == 1)), "mrr": float(np.mean(1 / ranks))}


def column(rows: Sequence[Row], name: str) -> list[str]:
    return [row[name] for row in rows]


def main() -> None:
    """Train without dropout, which the published ONNX file lacks too."""
    recipe = parse_recipe("Tune MiniLM's embeddings in PyTorch.")
    model = SentenceTransformer(MINILM, device="cpu").eval()
    loss = MultipleNegativesRankingLoss(model)
    examples = read_lines(recipe.data)
    held_out = read_lines(recipe.validation)
    for row in examples:
        row["length"] = sum(map(len, model.tokenizer([row["query"], row["passage"]])["input_ids"]))

    def loss_of(batch: list[Row]) -> Tensor:
        return loss([model.preprocess(column(batch, name)) for name in ["query", "passage"]], None)

    def evaluate() -> dict[str, float]:
        queries = model.encode(column(held_out, "query"))
        return retrieval_metrics(queries, model.encode(column(held_out, "passage")))

    fit(
        recipe,
        model,
        examples,
        loss_of=loss_of,
        evaluate=evaluate,
        length_of=lambda row: row["length"],
    )


if __name__ == "__main__":
    main()
