"""The recipe of ``whaam train --head auto`` in PyTorch, as a command that prints its accuracy.

python -m bench.tune text|images TRAIN TEST EPOCHS SEED
"""

import argparse
import csv
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench.tasks.training import batches, warm_up_then_decay

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32
BACKBONE_LEARNING_RATE = 5e-5
HEAD_LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Example:
    """A text's token ids or a picture's path, and its class."""

    source: list[int] | str
    label: int

    @property
    def token_count(self) -> int:
        """The length of a text, and zero for a picture."""
        return len(self.source) if isinstance(self.source, list) else 0


@dataclass(frozen=True)
class Backbone:
    """A pretrained model without its head, and how to feed it."""

    module: nn.Module
    feature_count: int
    read: Callable[[Path], list[Example]]
    features: Callable[[list[Any]], Tensor]
    """Runs the module on the sources of one batch."""


def text_backbone() -> Backbone:
    """MiniLM without dropout, as in its published file, and the mean over its mask."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    module = AutoModel.from_pretrained(MINILM, add_pooling_layer=False).eval()

    def read(table: Path) -> list[Example]:
        with table.open(newline="") as file:
            rows = list(csv.DictReader(file))
        token_ids = tokenizer([row["text"] for row in rows])["input_ids"]
        return [Example(ids, int(row["label"])) for ids, row in zip(token_ids, rows, strict=True)]

    def features(token_ids: list[Any]) -> Tensor:
        batch = tokenizer.pad({"input_ids": token_ids}, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        return (module(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    return Backbone(module, feature_count=384, read=read, features=features)


def image_backbone() -> Backbone:
    """ResNet-18 with BatchNorm folded, as in its exported file."""
    import timm
    from torchvision.datasets.folder import ImageFolder, pil_loader

    from bench import twin

    module = twin.build("resnet18").to(memory_format=torch.channels_last)
    module.fc = nn.Identity()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=module))

    def read(folder: Path) -> list[Example]:
        return [Example(file, label) for file, label in ImageFolder(folder).samples]

    def features(files: list[Any]) -> Tensor:
        pixels = torch.stack([transform(pil_loader(file)) for file in files])
        return module(pixels.contiguous(memory_format=torch.channels_last))

    return Backbone(module, feature_count=512, read=read, features=features)


BACKBONES = {"text": text_backbone, "images": image_backbone}


def labels_of(batch: list[Example]) -> Tensor:
    return torch.tensor([example.label for example in batch])


def fine_tune(
    backbone: Backbone, train_path: Path, test_path: Path, epochs: int, seed: int
) -> float:
    """Train the backbone with a new head, and return the accuracy on the test set."""
    train = backbone.read(train_path)
    test = backbone.read(test_path)
    random.seed(seed)
    torch.manual_seed(seed)

    classes = {example.label for example in train}
    head = nn.Linear(backbone.feature_count, len(classes))
    groups = [
        {"params": backbone.module.parameters(), "lr": BACKBONE_LEARNING_RATE},
        {"params": head.parameters(), "lr": HEAD_LEARNING_RATE},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    total_steps = epochs * math.ceil(len(train) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay(total_steps))

    def logits_of(batch: list[Example]) -> Tensor:
        return head(backbone.features([example.source for example in batch]))

    for _ in range(epochs):
        for batch in batches(train, BATCH_SIZE, lambda example: example.token_count):
            nn.functional.cross_entropy(logits_of(batch), labels_of(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    correct = 0
    with torch.no_grad():
        for batch in batches(test, BATCH_SIZE, lambda example: example.token_count):
            correct += int((logits_of(batch).argmax(1) == labels_of(batch)).sum())
    return correct / len(test)


def main() -> None:
    """Read the command line, train, and print the accuracy."""
    parser = argparse.ArgumentParser(description="Fine-tune in PyTorch and print the accuracy.")
    parser.add_argument("kind", choices=BACKBONES)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("epochs", type=int)
    parser.add_argument("seed", type=int)
    given = parser.parse_args()
    backbone = BACKBONES[given.kind]()
    print(fine_tune(backbone, given.train, given.test, given.epochs, given.seed))


if __name__ == "__main__":
    main()
