"""The task token-classification on MiniLM, with Transformers' model and collator, and seqeval."""

from collections.abc import Sequence
from typing import Any

from seqeval.metrics import accuracy_score, f1_score
from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
)

from bench.job import Array
from bench.tasks.sentences import Row, read_lines
from bench.tasks.training import fit, parse_recipe

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
IGNORED_LABEL = -100


def encode(tokenizer: Any, row: Row, classes: Sequence[str]) -> Row:
    """Return a sentence's tokens, with each word's class on its first token."""
    encoded = tokenizer(row["tokens"], is_split_into_words=True)
    labels = [IGNORED_LABEL] * len(encoded["input_ids"])
    for word, tag in enumerate(row["tags"]):
        labels[encoded.word_to_tokens(word).start] = classes.index(tag)
    return {**encoded, "labels": labels}


def tags_of(logits: Array, labels: Array, classes: Sequence[str]) -> list[str]:
    """Return the likeliest tag of each word of one sentence."""
    return [classes[best] for best in logits.argmax(-1)[labels != IGNORED_LABEL]]


def entity_metrics(expected: list[list[str]], found: list[list[str]]) -> dict[str, float]:
    return {"accuracy": accuracy_score(expected, found), "f1": f1_score(expected, found)}


def main() -> None:
    """Train without dropout, which the published ONNX file lacks too."""
    recipe = parse_recipe("Teach MiniLM to find names in PyTorch.")
    rows = read_lines(recipe.data)
    classes = sorted({tag for row in rows for tag in row["tags"]})
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    model = AutoModelForTokenClassification.from_pretrained(MINILM, num_labels=len(classes)).eval()
    collate = DataCollatorForTokenClassification(tokenizer)

    examples = [encode(tokenizer, row, classes) for row in rows]
    held_out = sorted(read_lines(recipe.validation), key=lambda row: len(row["tokens"]))
    encoded = [encode(tokenizer, row, classes) for row in held_out]

    def evaluate() -> dict[str, float]:
        found = []
        for start in range(0, len(encoded), recipe.batch_size):
            batch = collate(encoded[start : start + recipe.batch_size])
            for logits, labels in zip(model(**batch).logits, batch["labels"], strict=True):
                found.append(tags_of(logits.numpy(), labels.numpy(), classes))
        return entity_metrics([row["tags"] for row in held_out], found)

    fit(
        recipe,
        model,
        examples,
        loss_of=lambda batch: model(**collate(batch)).loss,
        evaluate=evaluate,
        length_of=lambda example: len(example["input_ids"]),
        new_head=model.classifier,
    )


if __name__ == "__main__":
    main()
