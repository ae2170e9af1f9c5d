"""The options of sessions, trainers and jobs, on their way to the native module.

Plain options travel as JSON under their keyword's name, so a new one needs no line here.
"""

import contextlib
import json
import math
import operator
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat, SupportsIndex, TypeAlias

import numpy as np

from whaam._arrays import Packed
from whaam._custom import CustomOp
from whaam._data import PreparedData
from whaam._errors import OptionError
from whaam.schedule import Schedule

Passes: TypeAlias = Mapping[str, bool] | bool
Patterns: TypeAlias = str | Sequence[str] | None

# These take whatever Python counts as a number, and so also a bool, which in JSON is none.
_BOOL_IS_A_NUMBER = {"accumulate", "clip_norm", "memory_limit", "seed", "threads"}


def pattern_list(patterns: Patterns) -> list[str]:
    """One glob or several, as a list."""
    if patterns is None:
        return []
    if len(patterns) == 0:
        raise TypeError("expected a pattern, or None for the default")
    return [patterns] if isinstance(patterns, str) else list(patterns)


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
        return pattern_list(self.targets)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of a session or a trainer: JSON, and beside it what JSON cannot hold."""

    json: str
    ops: Sequence[CustomOp]
    lora: LoRA | None = None
    schedule: Schedule | None = None
    fixed: list[Packed] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options of ``Trainer.fit``."""

    epochs: int
    batch_size: int
    shuffle: bool
    validation: PreparedData | None
    validation_share: float | None
    patience: int | None


def to_json(**options: Any) -> str:
    """The options as one JSON object. The native module checks their types and ranges."""
    plain = {}
    for name, value in options.items():
        if isinstance(value, bool) and name in _BOOL_IS_A_NUMBER:
            value = int(value)
        try:
            plain[name] = _plain(value)
        except (TypeError, ValueError):
            raise OptionError(f"{name} cannot be {value!r}") from None
    return json.dumps(plain)


def _plain(value: Any) -> Any:
    """``value`` in the types that JSON has."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    if isinstance(value, SupportsIndex):
        # A PyTorch tensor has this method whatever its type, and raises if it holds a float.
        with contextlib.suppress(TypeError):
            return operator.index(value)
    if isinstance(value, SupportsFloat) and not math.isnan(value):
        # JSON has no infinity, and as a limit the largest float is as good.
        return max(-sys.float_info.max, min(float(value), sys.float_info.max))
    raise TypeError(value)


def distributed_mode(distributed: bool | str | None) -> str | None:
    """The name of the mode, for which ``True`` and ``False`` are short."""
    if distributed is True:
        return "data"
    return distributed or None


def public_plan(plan: dict[str, Any]) -> dict[str, Any]:
    """A native plan without the fields that only profiles use."""
    fields = ["name", "nodes", "flops", "bytes"]
    kernels = [{field: kernel[field] for field in fields} for kernel in plan["kernels"]]
    return plan | {"kernels": kernels}
