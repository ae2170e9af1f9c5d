"""The options that sessions and trainers share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from whaam._custom import CustomOp

Passes: TypeAlias = Mapping[str, bool] | bool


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
    accumulate: int = 1
    clip_norm: float | None = None
    recompute: bool = False


def public_plan(plan: dict[str, Any]) -> dict[str, Any]:
    """A native plan without the fields that only profiles use."""
    kernels = [{"name": kernel["name"], "nodes": kernel["nodes"]} for kernel in plan["kernels"]]
    return plan | {"kernels": kernels}
