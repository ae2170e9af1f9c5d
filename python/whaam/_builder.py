"""The ``Builder`` in which a user's function describes a custom loss.

The function runs only once, when the trainer is made. The builder records what it does, and that is
compiled together with the model, so no Python runs during a step.
"""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from whaam import _native
from whaam._arrays import pack_array, type_name
from whaam._errors import OptionError, checking_options
from whaam._indexing import indexed
from whaam._losses import Loss
from whaam._model import Model, ModelLike, load
from whaam._options import Options
from whaam._value import Operand, Value


class Builder:
    """Records a loss of your own. ``Trainer`` passes one to a ``loss`` that is a function."""

    def __init__(self, given: ModelLike, trained: Model, options: Options, /) -> None:
        self._native = _native.Builder()
        # The model as the trainer was given it, which may be a path, and as it was loaded.
        self._given = given
        self._trained = trained
        self._options = options

    def call(
        self,
        model: ModelLike,
        *,
        prefix: str = "",
        inputs: Mapping[str, Operand] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> dict[str, Value]:
        """Call ``model``, and return its outputs by name, or else the tensors named in ``outputs``.

        ``inputs`` feeds some of its inputs from values. The others come from the batch, with
        ``prefix`` before their names. Calls of the model that the trainer was given share its
        weights. Any other is frozen, and passes gradients on to what feeds it.
        """
        if not isinstance(inputs, Mapping | None):
            raise OptionError(f"expected inputs such as {{'x': value}}, found {inputs!r}")
        called = self._trained if self._is_trained(model) else load(model)
        names = [outputs] if isinstance(outputs, str) else outputs
        with checking_options():
            fed = {name: self._unwrap(value) for name, value in (inputs or {}).items()}
            results = self._native.call(called._native, prefix, fed, names)
        if names is None:
            names = [output.name for output in called.outputs]
        return {name: self._wrap(results[name]) for name in names}

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str | None]) -> Value:
        """Add an input, or stand for the model's input of that name.

        A table feeds it from the column of that name.
        """
        with checking_options():
            value = self._wrap(self._native.input(name, type_name(np.dtype(dtype)), shape))
        for info in self._trained.inputs:
            if info.name == name and info.shape is not None and _contradict(info.shape, shape):
                warnings.warn(
                    f"'{name}' is the model's own input, so its shape is {list(info.shape)} and "
                    f"not {list(shape)}; a new input needs another name",
                    stacklevel=2,
                )
        return value

    def parameter(self, name: str) -> Value:
        """The trained model's parameter with this name or origin, as the file stores it."""
        with checking_options():
            return self._wrap(self._native.parameter(name))

    def grad(self, of: Value, wrt: Value) -> Value:
        """The gradient of the sum of ``of`` with respect to ``wrt``, in the shape of ``wrt``.

        ``of`` must be computed from ``wrt``. The result can be differentiated again.
        """
        for value in (of, wrt):
            if not isinstance(value, Value):
                raise OptionError(f"grad takes two values of the builder, found {value!r}")
        return self._wrap(self._native.grad(self._unwrap(of), self._unwrap(wrt)))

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
        return Value(native, self)

    def _unwrap(self, operand: Operand) -> _native.BuilderValue:
        """The native value of ``operand``. A number or an array becomes a constant."""
        if isinstance(operand, Value):
            if operand._builder is not self:
                raise OptionError("a value of the loss is from another builder")
            return operand._native
        array = self._numbers(operand)
        # A Python float is double precision, and models seldom are.
        if array.dtype == np.float64 and not hasattr(operand, "dtype"):
            array = array.astype(np.float32)
        return self._native.constant(pack_array(array))

    def _numbers(self, operand: object) -> NDArray[Any]:
        if isinstance(operand, Mapping):
            raise OptionError(f"expected a value, found a dict; pick one of {list(operand)}")
        return np.asarray(operand)

    def _integers(self, items: Sequence[object]) -> Operand:
        """A vector of ``items``, which are ints or values that hold one."""
        for item in items:
            if not isinstance(item, int | np.integer | Value):
                raise OptionError(f"expected an int as a length, axis or position, found {item!r}")
        if not any(isinstance(item, Value) for item in items):
            return np.array(items, np.int64)
        parts = [
            item.reshape(1) if isinstance(item, Value) else np.array([item], np.int64)
            for item in items
        ]
        vector: Value = self.op("Concat", *parts, axis=0)
        return vector

    def _index(self, value: Value, index: object) -> Value:
        return indexed(value, index)

    def _type_of(self, value: Value) -> "_native.TensorInfo":
        with checking_options():
            return self._native.type_of(value._native, self._trained._native, self._options)


def _contradict(shape: Sequence[object], other: Sequence[object]) -> bool:
    """Whether no tensor has both shapes."""
    if len(shape) != len(other):
        return True
    pairs = zip(shape, other, strict=True)
    return any(isinstance(one, int) and isinstance(two, int) and one != two for one, two in pairs)


def trace(
    function: Callable[[Builder], Value | Loss], given: ModelLike, trained: Model, options: Options
) -> _native.CustomLoss:
    """Record the custom loss that ``function`` describes, for a trainer of the model ``given``."""
    builder = Builder(given, trained, options)
    result = function(builder)
    if isinstance(result, Loss):
        result = builder.loss(result)
    if not isinstance(result, Value):
        raise OptionError(f"the loss must return a value of its builder, found {result!r}")
    return builder._native.finish(builder._unwrap(result))
