"""The ``Builder`` in which a user's function describes a custom loss.

The function runs only once, when the trainer is made. The builder records what it does, and that is
compiled together with the model, so no Python runs during a step.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from whaam import _native
from whaam._arrays import pack_array, type_name
from whaam._errors import OptionError, checking_options
from whaam._losses import Loss
from whaam._model import Model, ModelLike, load
from whaam._value import Operand, Value


class Builder:
    """Records a loss of your own. ``Trainer`` passes one to a ``loss`` that is a function."""

    def __init__(self, given: ModelLike, trained: Model, /) -> None:
        self._native = _native.Builder()
        # The model as the trainer was given it, which may be a path, and as it was loaded.
        self._given = given
        self._trained = trained

    def call(self, model: ModelLike, *, prefix: str = "") -> dict[str, Value]:
        """Add the inputs of ``model`` under ``prefix``, and return its outputs by name.

        Calls of the model that the trainer was given share its weights. Any other is frozen.
        """
        called = self._trained if self._is_trained(model) else load(model)
        with checking_options():
            results = self._native.call(called._native, prefix)
        return {output.name: self._wrap(results[output.name]) for output in called.outputs}

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str | None]) -> Value:
        """Add an input, or stand for the model's input of that name."""
        with checking_options():
            return self._wrap(self._native.input(name, type_name(np.dtype(dtype)), shape))

    def op(self, op_type: str, /, *inputs: Operand, outputs: int = 1, **attributes: Any) -> Any:
        """Add an ONNX op of the newest opset, and return its output, or a list of ``outputs``.

        ``axes`` and ``split`` may be attributes, as in older opsets. Numbers and arrays become
        constants. An op of another domain is written ``domain.Op``.
        """
        with checking_options():
            packed_attributes = [
                (name, pack_array(value) if isinstance(value, np.ndarray) else value)
                for name, value in attributes.items()
            ]
            operands = [self._unwrap(operand) for operand in inputs]
            results = self._native.op(op_type, operands, packed_attributes, outputs)
        return (
            self._wrap(results[0]) if outputs == 1 else [self._wrap(result) for result in results]
        )

    def loss(self, loss: Loss) -> Value:
        """Apply a loss object to a value. Its labels are another value, or else an input."""
        if not isinstance(loss, Loss):
            raise OptionError(f"expected a loss such as CrossEntropy(value), found {loss!r}")
        with checking_options():
            return self._wrap(self._native.loss(loss))

    def _is_trained(self, model: ModelLike) -> bool:
        """Whether ``model`` is the object that the trainer was given, or the same path."""
        if isinstance(model, str | os.PathLike) and isinstance(self._given, str | os.PathLike):
            return os.fspath(model) == os.fspath(self._given)
        return model is self._given

    def _wrap(self, native: _native.BuilderValue) -> Value:
        return Value(native, self.op)

    def _unwrap(self, operand: Operand) -> _native.BuilderValue:
        """The native value of ``operand``. A number or an array becomes a constant."""
        if isinstance(operand, Value):
            if operand._op != self.op:
                raise OptionError("a value of the loss is from another builder")
            return operand._native
        array = np.asarray(operand)
        # A Python float is double precision, and models seldom are.
        if array.dtype == np.float64 and not hasattr(operand, "dtype"):
            array = array.astype(np.float32)
        return self._native.constant(pack_array(array))


def trace(
    function: Callable[[Builder], Value | Loss], given: ModelLike, trained: Model
) -> _native.CustomLoss:
    """Record the custom loss that ``function`` describes, for a trainer of the model ``given``."""
    builder = Builder(given, trained)
    result = function(builder)
    if isinstance(result, Loss):
        result = builder.loss(result)
    if not isinstance(result, Value):
        raise OptionError(f"the loss must return a value of its builder, found {result!r}")
    return builder._native.finish(builder._unwrap(result))
