"""``CustomOp``, an op that a user's own Python functions compute.

The native module calls its private methods, which convert tensors to NumPy's arrays and back around
each of those functions.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np

from whaam import _native
from whaam._arrays import Value, numpy_dtype, pack_array, type_name, unpack_value

# The name of an element type, and a shape.
_NativeType: TypeAlias = tuple[str, list[int | str | None]]


def _arrays(tensors: list[_native.Tensor]) -> list[Any]:
    return [unpack_value(tensor) for tensor in tensors]


def _keywords(attributes: dict[str, Any]) -> dict[str, Any]:
    """A node's attributes as keyword arguments, with arrays in place of tensors."""
    return {
        name: unpack_value(value) if isinstance(value, _native.Tensor) else value
        for name, value in attributes.items()
    }


def _as_sequence(result: Any) -> Sequence[Any]:
    """A function with one result need not put it in a list."""
    return result if isinstance(result, list | tuple) else [result]


@dataclass(frozen=True)
class CustomOp:
    """An op that your own functions compute, for nodes with this ``domain`` and ``name``.

    Each function gets the node's attributes as keyword arguments.

    ``compute(*inputs)`` returns an array, or a list of them. Equal inputs must give equal results.

    ``shape(*inputs)`` gets a ``(dtype, shape)`` for each input, and returns a list of those for the
    outputs. Each length in a shape is a number, a name taken from an input's shape, or ``None`` for
    any other length. Without ``shape`` there is one output, of the first input's type.

    ``gradient(inputs, outputs, output_gradients)`` gets three lists, and returns for each input its
    gradient or ``None``. Without it, a gradient through the op is an error.
    """

    domain: str
    name: str
    compute: Callable[..., Any]
    _: KW_ONLY
    shape: Callable[..., Sequence[tuple[Any, Sequence[int | str | None]]]] | None = None
    gradient: Callable[..., Any] | None = None

    def _infer(self, inputs: list[_NativeType], attributes: dict[str, Any]) -> list[_NativeType]:
        if self.shape is None:
            return inputs[:1]
        types = [(numpy_dtype(dtype), tuple(shape)) for dtype, shape in inputs]
        outputs = self.shape(*types, **_keywords(attributes))
        return [(type_name(np.dtype(dtype)), list(shape)) for dtype, shape in outputs]

    def _compute(self, inputs: list[_native.Tensor], attributes: dict[str, Any]) -> list[Value]:
        outputs = self.compute(*_arrays(inputs), **_keywords(attributes))
        return [pack_array(output) for output in _as_sequence(outputs)]

    def _gradient(
        self,
        inputs: list[_native.Tensor],
        outputs: list[_native.Tensor],
        output_gradients: list[_native.Tensor],
        attributes: dict[str, Any],
    ) -> list[Value | None]:
        if self.gradient is None:
            # For the type checker: the native module never calls this without a gradient.
            return []
        gradients = self.gradient(
            _arrays(inputs), _arrays(outputs), _arrays(output_gradients), **_keywords(attributes)
        )
        return [
            None if gradient is None else pack_array(gradient)
            for gradient in _as_sequence(gradients)
        ]
