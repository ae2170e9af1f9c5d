"""Schedules: factors on the learning rate, which count updates.

Each first rises to 1 over ``warmup`` updates. ``steps`` is the number of updates after which a
decay has reached 0. Without it each call of ``fit`` is that long, and ``Trainer.step`` is refused.
"""

from dataclasses import dataclass

__all__ = ["Schedule", "cosine", "linear", "step"]


@dataclass(frozen=True)
class Schedule:
    """What this module's functions return. Only ``step`` uses ``every`` and ``gamma``."""

    _kind: str
    warmup: int
    steps: int | None = None
    every: int = 1
    gamma: float = 1.0


def linear(steps: int | None = None, *, warmup: int = 0) -> Schedule:
    """Fall to 0 in a straight line."""
    return Schedule("linear", warmup, steps)


def cosine(steps: int | None = None, *, warmup: int = 0) -> Schedule:
    """Fall to 0 along half a cosine."""
    return Schedule("cosine", warmup, steps)


def step(every: int, *, gamma: float = 0.1, warmup: int = 0) -> Schedule:
    """Multiply by ``gamma`` after each ``every`` updates."""
    return Schedule("step", warmup, every=every, gamma=gamma)
