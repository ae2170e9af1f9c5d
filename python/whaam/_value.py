"""The tensors in a custom loss."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from numpy.typing import ArrayLike

from whaam._native import BuilderValue

Operand: TypeAlias = "Value | ArrayLike"


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a ``Builder``. A number or an array beside it takes its type."""

    _native: BuilderValue = field(repr=False)
    _op: Callable[..., "Value"] = field(repr=False)
    # Makes NumPy leave ``array * value`` to this class.
    __array_ufunc__ = None

    def _like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self._op("CastLike", other, self)

    def __neg__(self) -> "Value":
        return self._op("Neg", self)

    def __abs__(self) -> "Value":
        return self._op("Abs", self)

    def __add__(self, other: Operand) -> "Value":
        return self._op("Add", self, self._like(other))

    def __radd__(self, other: Operand) -> "Value":
        return self._op("Add", self._like(other), self)

    def __sub__(self, other: Operand) -> "Value":
        return self._op("Sub", self, self._like(other))

    def __rsub__(self, other: Operand) -> "Value":
        return self._op("Sub", self._like(other), self)

    def __mul__(self, other: Operand) -> "Value":
        return self._op("Mul", self, self._like(other))

    def __rmul__(self, other: Operand) -> "Value":
        return self._op("Mul", self._like(other), self)

    def __truediv__(self, other: Operand) -> "Value":
        return self._op("Div", self, self._like(other))

    def __rtruediv__(self, other: Operand) -> "Value":
        return self._op("Div", self._like(other), self)

    def __pow__(self, other: Operand) -> "Value":
        return self._op("Pow", self, self._like(other))

    def __rpow__(self, other: Operand) -> "Value":
        return self._op("Pow", self._like(other), self)

    def __matmul__(self, other: Operand) -> "Value":
        return self._op("MatMul", self, self._like(other))

    def __rmatmul__(self, other: Operand) -> "Value":
        return self._op("MatMul", self._like(other), self)
