"""The tensors in a custom loss, with NumPy's operators, slices and reductions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from whaam._errors import OptionError
from whaam._native import BuilderValue

if TYPE_CHECKING:
    from whaam._builder import Builder
    from whaam._native import TensorInfo

Operand: TypeAlias = "Value | ArrayLike"
Length: TypeAlias = "int | Value"
Axes: TypeAlias = int | Sequence[int] | None


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a ``Builder``. A number or an array beside it takes its type.

    Truth values count as 0 and 1, and integers become floats beside a float. ``/`` of two integers
    drops the remainder, as ONNX's Div does, unless one is a length from ``shape``.
    """

    _native: BuilderValue = field(repr=False)
    _builder: "Builder" = field(repr=False)
    # Whether it is computed from an entry of a ``shape``, and so divides as Python's ints do.
    _is_length: bool = field(default=False, repr=False)
    # What ``bool`` gives. A comparison has no answer until the loss runs.
    _truth: bool | None = field(default=True, repr=False)
    # Makes NumPy leave ``array * value`` to this class.
    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[Length, ...]:
        """The length of each axis: an int where the model fixes it, and else a value."""
        lengths: list[Length] = []
        for axis, length in enumerate(self._type["shape"] or []):
            if isinstance(length, int):
                lengths.append(length)
            else:
                measured = self._op("Gather", self._op("Shape", self), np.int64(axis))
                lengths.append(replace(measured, _is_length=True))
        return tuple(lengths)

    def reshape(self, *shape: "Length | Sequence[Length]") -> "Value":
        """The same elements in another shape, in which one length may be -1."""
        lengths = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        return self._op("Reshape", self, self._builder._integers(lengths), allowzero=1)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> "Value":
        """The sum over one axis, several, or all."""
        return self._as_number()._reduce("ReduceSum", axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> "Value":
        """The mean over one axis, several, or all."""
        return self._as_float()._reduce("ReduceMean", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "Value":
        """The largest element along one axis, several, or all."""
        return self._as_number()._reduce("ReduceMax", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Value":
        """The smallest element along one axis, several, or all."""
        return self._as_number()._reduce("ReduceMin", axis, keepdims)

    @cached_property
    def _type(self) -> "TensorInfo":
        return self._builder._type_of(self)

    def _op(self, op_type: str, /, *inputs: Operand, **attributes: Any) -> "Value":
        result: Value = self._builder.op(op_type, *inputs, **attributes)
        return result

    def _as_number(self) -> "Value":
        return self._builder._wrap(self._builder._native.as_number(self._native))

    def _as_float(self) -> "Value":
        return self._builder._wrap(self._builder._native.as_float(self._native))

    def _promoted(self, other: "Value") -> "Value":
        builder = self._builder
        return builder._wrap(builder._native.promoted(self._native, builder._unwrap(other)))

    def _reduce(self, op_type: str, axis: Axes, keepdims: bool) -> "Value":
        if axis is None:
            return self._op(op_type, self, keepdims=int(keepdims))
        axes = self._builder._integers(axis if isinstance(axis, Sequence) else [axis])
        return self._op(op_type, self, axes, keepdims=int(keepdims), noop_with_empty_axes=1)

    def _beside(self, other: Operand, *, divides: bool = False) -> tuple["Value", "Value"]:
        """This value and ``other`` in one type."""
        needs_floats = divides and (self._is_length or _is_length(other))
        if isinstance(other, Value):
            this = self._as_float() if needs_floats else self
            return this._promoted(other), other._promoted(this)
        numbers = self._builder._numbers(other)
        if numbers.dtype.kind == "f":
            needs_floats |= divides or not np.all(
                np.isfinite(numbers) & (numbers == numbers.round())
            )
        this = self._as_float() if needs_floats else self._as_number()
        return this, self._op("CastLike", other, this)

    def _combine(self, op_type: str, other: Operand, *, is_reflected: bool = False) -> "Value":
        left, right = self._beside(other, divides=op_type == "Div")
        result = self._op(op_type, right, left) if is_reflected else self._op(op_type, left, right)
        return replace(result, _is_length=self._is_length or _is_length(other))

    def _floor_divide(self, other: Operand, *, is_reflected: bool = False) -> "Value":
        left, right = self._beside(other)
        if is_reflected:
            left, right = right, left
        quotient = self._builder._native.floor_divide(left._native, right._native)
        return Value(quotient, self._builder, _is_length=self._is_length or _is_length(other))

    def _compare(self, op_type: str, other: Operand) -> "Value":
        return self._logic(op_type, *self._beside(other))

    def _logic(self, op_type: str, *inputs: Operand) -> "Value":
        return replace(self._op(op_type, *inputs), _truth=None)

    def __getitem__(self, index: Any) -> "Value":
        return self._builder._index(self, index)

    def __iter__(self) -> Iterator["Value"]:
        # Without this, Python would iterate by indexing for ever.
        shape = self.shape
        if not shape or not isinstance(shape[0], int):
            raise OptionError("a value can be unpacked only along a first axis of fixed length")
        return (self[position] for position in range(shape[0]))

    def __bool__(self) -> bool:
        if self._truth is None:
            raise OptionError(
                "a comparison in a loss is neither true nor false until it runs; multiply by it, "
                "join it to another with & or |, or choose with b.op('Where', condition, x, y)"
            )
        return self._truth

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        # ``value in values`` must go on asking which object it is.
        truth = self is other if isinstance(other, Value) else None
        return replace(self._compare("Equal", cast(Operand, other)), _truth=truth)

    def __ne__(self, other: object) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        truth = self is not other if isinstance(other, Value) else None
        return replace(~(self == other), _truth=truth)

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("Less", other)

    def __le__(self, other: Operand) -> "Value":
        return self._compare("LessOrEqual", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare("Greater", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._compare("GreaterOrEqual", other)

    def __invert__(self) -> "Value":
        return self._logic("Not", self)

    def __and__(self, other: Operand) -> "Value":
        return self._logic("And", self, other)

    def __or__(self, other: Operand) -> "Value":
        return self._logic("Or", self, other)

    __rand__ = __and__
    __ror__ = __or__

    def __neg__(self) -> "Value":
        return replace(self._op("Neg", self._as_number()), _is_length=self._is_length)

    def __abs__(self) -> "Value":
        return replace(self._op("Abs", self._as_number()), _is_length=self._is_length)

    def __add__(self, other: Operand) -> "Value":
        return self._combine("Add", other)

    def __radd__(self, other: Operand) -> "Value":
        return self._combine("Add", other, is_reflected=True)

    def __sub__(self, other: Operand) -> "Value":
        return self._combine("Sub", other)

    def __rsub__(self, other: Operand) -> "Value":
        return self._combine("Sub", other, is_reflected=True)

    def __mul__(self, other: Operand) -> "Value":
        return self._combine("Mul", other)

    def __rmul__(self, other: Operand) -> "Value":
        return self._combine("Mul", other, is_reflected=True)

    def __truediv__(self, other: Operand) -> "Value":
        return self._combine("Div", other)

    def __rtruediv__(self, other: Operand) -> "Value":
        return self._combine("Div", other, is_reflected=True)

    def __pow__(self, other: Operand) -> "Value":
        return self._combine("Pow", other)

    def __rpow__(self, other: Operand) -> "Value":
        return self._combine("Pow", other, is_reflected=True)

    def __matmul__(self, other: Operand) -> "Value":
        return self._combine("MatMul", other)

    def __rmatmul__(self, other: Operand) -> "Value":
        return self._combine("MatMul", other, is_reflected=True)

    def __floordiv__(self, other: Operand) -> "Value":
        return self._floor_divide(other)

    def __rfloordiv__(self, other: Operand) -> "Value":
        return self._floor_divide(other, is_reflected=True)


def _is_length(operand: Operand) -> bool:
    return isinstance(operand, Value) and operand._is_length
