"""The training loop of ``whaam train`` in PyTorch, which each task's recipe gives its own loss.

A recipe is a command that takes the options of ``parse_recipe``. As whaam does, it evaluates before
training and after each epoch, and saves the result. It prints its last metrics as JSON.
"""

import argparse
import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

# Examples are sorted by length within this many batches, so that a batch needs little padding.
BATCHES_PER_WINDOW = 50
# The warm-up takes one of this many parts of the run.
WARMUP_PARTS = 20

Example = TypeVar("Example")


@dataclass(frozen=True)
class Recipe:
    """The files and the settings of a run, under the names of whaam's options."""

    data: Path
    validation: Path
    out: Path
    epochs: int
    batch_size: int
    lr: float
    head_lr: float
    clip_norm: float | None
    seed: int


def parse_recipe(description: str) -> Recipe:
    """Read the command line, and seed the random generators."""
    parser = argparse.ArgumentParser(description=description)
    for name in ["--data", "--validation", "--out"]:
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--head-lr", type=float, default=1e-3)
    parser.add_argument("--clip-norm", type=float)
    parser.add_argument("--seed", type=int, default=0)
    recipe = Recipe(**vars(parser.parse_args()))
    random.seed(recipe.seed)
    torch.manual_seed(recipe.seed)
    return recipe


def batches(
    examples: Sequence[Example], size: int, length_of: Callable[[Example], int]
) -> Iterator[list[Example]]:
    """Shuffle, and group examples of like length as whaam does."""
    shuffled = random.sample(examples, len(examples))
    window_size = size * BATCHES_PER_WINDOW
    for window_start in range(0, len(shuffled), window_size):
        window = sorted(shuffled[window_start : window_start + window_size], key=length_of)
        batch_starts = range(0, len(window), size)
        for start in random.sample(batch_starts, len(batch_starts)):
            yield window[start : start + size]


def warm_up_then_decay(total_steps: int) -> Callable[[int], float]:
    """Return the learning rate's factor at each step."""
    warmup_steps = math.ceil(total_steps / WARMUP_PARTS)

    def factor(step: int) -> float:
        rising = (step + 1) / warmup_steps
        falling = (total_steps - step) / max(total_steps - warmup_steps, 1)
        return min(rising, falling)

    return factor


def fit(
    recipe: Recipe,
    module: nn.Module,
    examples: Sequence[Example],
    *,
    loss_of: Callable[[list[Example]], Tensor],
    evaluate: Callable[[], dict[str, float]],
    length_of: Callable[[Example], int] = lambda _: 0,
    new_head: nn.Module | None = None,
) -> None:
    """Train ``module``, of which ``new_head`` is a part, save it, and print its metrics."""
    head_weights = set(new_head.parameters()) if new_head else set()
    other_weights = [weight for weight in module.parameters() if weight not in head_weights]
    groups: list[dict[str, Any]] = [{"params": other_weights, "lr": recipe.lr}]
    if new_head:
        groups.append({"params": new_head.parameters(), "lr": recipe.head_lr})
    optimizer = torch.optim.AdamW(groups, fused=True)
    total_steps = recipe.epochs * math.ceil(len(examples) / recipe.batch_size)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay(total_steps))

    with torch.no_grad():
        before = evaluate()
    metrics = before
    for _ in range(recipe.epochs):
        for batch in batches(examples, recipe.batch_size, length_of):
            loss_of(batch).backward()
            if recipe.clip_norm is not None:
                nn.utils.clip_grad_norm_(module.parameters(), recipe.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.no_grad():
            metrics = evaluate()

    torch.save(module.state_dict(), recipe.out)
    print(json.dumps(metrics | {"before": before}))
