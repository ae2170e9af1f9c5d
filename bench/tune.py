"""The recipe of ``whaam train --head auto`` in PyTorch, as a command that prints its accuracy.

python -m bench.tune text|images TRAIN TEST EPOCHS SEED
"""

import csv
import math
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE, WINDOW = 32, 50

Examples = Sequence[tuple[Any, int]]
Features = Callable[[list[Any]], Tensor]


def text(paths: list[Path]) -> tuple[nn.Module, Features, int, list[Examples]]:
    """MiniLM without dropout, as in its published file, and the mean over its mask."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    body = AutoModel.from_pretrained(MINILM, add_pooling_layer=False).eval()

    def read(path: Path) -> Examples:
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        tokens = tokenizer([row["text"] for row in rows])["input_ids"]
        return [(own, int(row["label"])) for own, row in zip(tokens, rows, strict=True)]

    def features(tokens: list[Any]) -> Tensor:
        batch = tokenizer.pad({"input_ids": tokens}, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        return (body(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    return body, features, 384, [read(path) for path in paths]


def images(paths: list[Path]) -> tuple[nn.Module, Features, int, list[Examples]]:
    """ResNet-18 with BatchNorm folded, as in its exported file."""
    import timm
    import torchvision

    from bench import twin

    body = twin.build("resnet18").to(memory_format=torch.channels_last)
    body.fc = nn.Identity()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=body))

    def features(files: list[Any]) -> Tensor:
        pixels = [transform(torchvision.datasets.folder.pil_loader(file)) for file in files]
        return body(torch.stack(pixels).contiguous(memory_format=torch.channels_last))

    return body, features, 512, [torchvision.datasets.ImageFolder(path).samples for path in paths]


def batches(examples: Examples) -> Iterator[tuple[list[Any], Tensor]]:
    """Shuffle, and group tokens by length as whaam does."""
    order = random.sample(examples, len(examples))
    for start in range(0, len(order), BATCH_SIZE * WINDOW):
        window = order[start : start + BATCH_SIZE * WINDOW]
        window.sort(key=lambda own: len(own[0]) if isinstance(own[0], list) else 0)
        cuts = range(0, len(window), BATCH_SIZE)
        for cut in random.sample(cuts, len(cuts)):
            inputs, labels = zip(*window[cut : cut + BATCH_SIZE], strict=True)
            yield list(inputs), torch.tensor(labels)


def main(kind: str, train_path: str, test_path: str, epochs: int, seed: int) -> float:
    """Train, and return the accuracy."""
    load = {"text": text, "images": images}[kind]
    body, features, width, (train, test) = load([Path(train_path), Path(test_path)])
    random.seed(seed)
    torch.manual_seed(seed)
    head = nn.Linear(width, len({label for _, label in train}))
    groups = [{"params": body.parameters(), "lr": 5e-5}, {"params": head.parameters(), "lr": 1e-3}]
    optimizer, total = (
        torch.optim.AdamW(groups, fused=True),
        epochs * math.ceil(len(train) / BATCH_SIZE),
    )
    warmup = math.ceil(total / 20)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / warmup, (total - done) / (total - warmup))
    )
    for _ in range(epochs):
        for inputs, labels in batches(train):
            nn.functional.cross_entropy(head(features(inputs)), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    with torch.no_grad():
        right = sum(int((head(features(x)).argmax(1) == y).sum()) for x, y in batches(test))
    return right / len(test)


if __name__ == "__main__":
    print(main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5])))
