"""Custom losses."""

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
        self._given, self._trained = given, trained

    def _value(self, name: str) -> Value:
        return Value(name, self.op)

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, Value):
            if operand._op != self.op:
                raise OptionError("a value of the loss is from another builder")
            return operand._name
        # A Python float is double precision, and models seldom are.
        array = np.asarray(operand)
        is_untyped = array.dtype == np.float64 and not hasattr(operand, "dtype")
        return self._native.constant(pack_array(array.astype(np.float32) if is_untyped else array))

    def call(self, model: ModelLike, *, prefix: str = "") -> dict[str, Value]:
        """Add the inputs of ``model`` under ``prefix``, and return its outputs by name.

        Calls of the model that the trainer was given share its weights. Any other is frozen.
        """
        paths = [os.fspath(x) for x in (model, self._given) if isinstance(x, str | os.PathLike)]
        is_trained = model is self._given or (len(paths) == 2 and paths[0] == paths[1])
        called = self._trained if is_trained else load(model)
        with checking_options():
            results = self._native.call(called._native, prefix)
        return {output.name: self._value(results[output.name]) for output in called.outputs}

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str | None]) -> Value:
        """Add an input, or stand for the model's input of that name."""
        with checking_options():
            return self._value(self._native.input(name, type_name(np.dtype(dtype)), shape))

    def op(self, op_type: str, /, *inputs: Operand, outputs: int = 1, **attributes: Any) -> Any:
        """Add an ONNX op of the newest opset, and return its output, or a list of ``outputs``.

        ``axes`` and ``split`` may be attributes, as in older opsets. Numbers and arrays become
        constants. An op of another domain is written ``domain.Op``.
        """
        with checking_options():
            settings = [
                (name, pack_array(value) if isinstance(value, np.ndarray) else value)
                for name, value in attributes.items()
            ]
            names = self._native.op(op_type, [self._name(x) for x in inputs], settings, outputs)
        return self._value(names[0]) if outputs == 1 else [self._value(name) for name in names]

    def loss(self, loss: Loss) -> Value:
        """Apply a loss object to a value. Its labels are another value, or else an input."""
        if not isinstance(loss, Loss):
            raise OptionError(f"expected a loss such as CrossEntropy(value), found {loss!r}")
        with checking_options():
            return self._value(self._native.loss(loss))


def trace(
    function: Callable[[Builder], Value | Loss], given: ModelLike, trained: Model
) -> tuple[_native.Builder, str]:
    """What the native module takes for a custom loss."""
    builder = Builder(given, trained)
    result = function(builder)
    if not isinstance(result, Value | Loss):
        raise OptionError(f"the loss must return a value of its builder, found {result!r}")
    return builder._native, builder._name(
        builder.loss(result) if isinstance(result, Loss) else result
    )
