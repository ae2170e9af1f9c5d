"""The task seq2seq on T5-small, with Transformers' model."""

from collections.abc import Sequence
from typing import Any

import sacrebleu
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from bench.tasks.phrases import Row, read_rows
from bench.tasks.training import fit, parse_recipe

T5 = "google-t5/t5-small"
# When whaam judges, it lets a text have this many tokens more than twice the longest target.
SPARE_TOKENS = 16


def text_metrics(rows: Sequence[Row], texts: Sequence[str]) -> dict[str, float]:
    targets = [row["target"] for row in rows]
    equal = sum(target == text for target, text in zip(targets, texts, strict=True))
    return {"exact_match": equal / len(rows), "chrf": sacrebleu.corpus_chrf(texts, [targets]).score}


def encode(tokenizer: Any, rows: Sequence[Row]) -> Any:
    sources = [row["source"] for row in rows]
    targets = [row["target"] for row in rows]
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch


def main() -> None:
    """Train without dropout, which the exported files lack too."""
    recipe = parse_recipe("Tune T5-small in PyTorch.")
    tokenizer = AutoTokenizer.from_pretrained(T5)
    model = AutoModelForSeq2SeqLM.from_pretrained(T5).eval()
    examples = read_rows(recipe.data)
    lengths = {row["source"]: len(tokenizer(row["source"]).input_ids) for row in examples}
    held_out = sorted(read_rows(recipe.validation), key=lambda row: len(row["source"]))
    most_tokens = 2 * encode(tokenizer, held_out)["labels"].shape[1] + SPARE_TOKENS

    def loss_of(batch: list[Row]) -> Tensor:
        loss: Tensor = model(**encode(tokenizer, batch), use_cache=False).loss
        return loss

    def evaluate() -> dict[str, float]:
        texts = []
        for start in range(0, len(held_out), recipe.batch_size):
            batch = encode(tokenizer, held_out[start : start + recipe.batch_size])
            model(**batch)
            del batch["labels"]
            tokens = model.generate(**batch, max_new_tokens=most_tokens)
            texts += tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return text_metrics(held_out, texts)

    fit(
        recipe,
        model,
        examples,
        loss_of=loss_of,
        evaluate=evaluate,
        length_of=lambda row: lengths[row["source"]],
    )


if __name__ == "__main__":
    main()
