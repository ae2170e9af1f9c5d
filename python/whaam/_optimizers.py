"""Optimisers, with PyTorch's argument names, defaults and formulas.

These classes only hold arguments. The native module finds the formula by ``_kind``, and takes the
arguments as a flat list of named numbers, whose names and ranges it checks.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar, TypeAlias

import numpy as np

NamedNumbers: TypeAlias = list[tuple[str, float]]


def _as_numbers(arguments: Mapping[str, Any]) -> NamedNumbers:
    """Make each argument one number: a switch 0 or 1, and ``betas`` ``beta1`` and ``beta2``."""
    flat = dict(arguments)
    if "betas" in flat:
        betas = flat.pop("betas")
        if np.shape(betas) != (2,):
            raise TypeError(f"betas cannot be {betas!r}")
        flat["beta1"], flat["beta2"] = betas

    numbers = []
    for name, value in flat.items():
        if not isinstance(value, Real | np.bool_):
            raise TypeError(f"{name} cannot be {value!r}")
        numbers.append((name, float(value)))
    return numbers


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """What all optimisers have.

    ``groups`` gives other arguments to the parameters that match a glob, as in
    ``{"*.bias": {"weight_decay": 0}}``. The first group that matches a parameter wins.
    """

    _kind: ClassVar[str]
    lr: float = 1e-3
    weight_decay: float = 0.0
    groups: Mapping[str, Mapping[str, Any]] | None = None

    def _arguments(self) -> NamedNumbers:
        """Return the arguments that hold for all parameters."""
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        del arguments["groups"]
        return _as_numbers(arguments)

    def _group_arguments(self) -> list[tuple[str, NamedNumbers]]:
        """Return each group's pattern, with the arguments that it overrides."""
        groups = self.groups or {}
        is_valid = isinstance(groups, Mapping) and all(
            isinstance(arguments, Mapping) for arguments in groups.values()
        )
        if not is_valid:
            raise TypeError(f"groups cannot be {groups!r}; expected a dict for each pattern")
        return [(pattern, _as_numbers(arguments)) for pattern, arguments in groups.items()]


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Stochastic gradient descent."""

    _kind = "SGD"
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam, whose weight decay is added to the gradient."""

    _kind = "Adam"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    amsgrad: bool = False


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    _kind = "AdamW"
    weight_decay: float = 1e-2


@dataclass(frozen=True, kw_only=True)
class Adamax(Optimizer):
    """Adam with the infinity norm."""

    _kind = "Adamax"
    lr: float = 2e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


@dataclass(frozen=True, kw_only=True)
class RMSprop(Optimizer):
    """Steps that are divided by a running root mean square."""

    _kind = "RMSprop"
    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    momentum: float = 0.0
    centered: bool = False


@dataclass(frozen=True, kw_only=True)
class Adagrad(Optimizer):
    """Steps that are divided by the root of all squared gradients so far."""

    _kind = "Adagrad"
    lr: float = 1e-2
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10


@dataclass(frozen=True, kw_only=True)
class Adadelta(Optimizer):
    """Steps whose size follows that of earlier ones."""

    _kind = "Adadelta"
    lr: float = 1.0
    rho: float = 0.9
    eps: float = 1e-6


@dataclass(frozen=True, kw_only=True)
class Lamb(Optimizer):
    """Adam whose step is scaled to the norm of each weight (You et al., 2020)."""

    _kind = "Lamb"
    weight_decay: float = 1e-2
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6
