"""The options of sessions and trainers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from whaam._arrays import Packed
from whaam._custom import CustomOp
from whaam.schedule import Schedule

Passes: TypeAlias = Mapping[str, bool] | bool
Patterns: TypeAlias = str | Sequence[str] | None


def listed(patterns: Patterns) -> list[str]:
    """One glob or several, as a list."""
    if patterns is not None and len(patterns) == 0:
        raise TypeError("expected a pattern, or None for the default")
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


@dataclass(frozen=True, kw_only=True)
class LoRA:
    """Low-rank adapters, scaled by ``alpha / rank``, which is 1 by default.

    ``targets`` are globs on the names or origins of linear layers' weights: by default all but
    those that give an output. An export adds the adapters to float weights, and keeps them as
    a side branch beside quantised ones.
    """

    rank: int = 8
    alpha: float | None = None
    targets: Patterns = None

    @property
    def _patterns(self) -> list[str]:
        return listed(self.targets)


@dataclass(frozen=True)
class Options:
    """The native module reads these by name."""

    device: str
    precision: str
    threads: int | None
    passes: Passes
    outputs: Sequence[str] | None
    memory_limit: int | None
    ops: Sequence[CustomOp]
    seed: int


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """Those that only a trainer has."""

    train: list[str]
    freeze: list[str]
    lora: LoRA | None
    repair: str
    batch_norm: str
    fixed: list[Packed]
    schedule: Schedule | None
    accumulate: int
    clip_norm: float | None
    recompute: bool
    distributed: str | None


def public_plan(plan: dict[str, Any]) -> dict[str, Any]:
    """A native plan without the fields that only profiles use."""
    kernels = [{"name": kernel["name"], "nodes": kernel["nodes"]} for kernel in plan["kernels"]]
    return plan | {"kernels": kernels}
