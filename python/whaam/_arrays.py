"""Moves arrays to and from the native module."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from whaam import _native
from whaam._errors import InputError, UnsupportedError

Array = NDArray[Any]
Feed = Mapping[str, ArrayLike]
Packed = tuple[str, str, tuple[int, ...], NDArray[np.uint8]]


def _bytes_of(array: Array) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _pack_one(name: str, value: Any) -> Packed:
    if not isinstance(name, str):
        raise InputError(f"expected the name of an input, found {name!r}")
    is_foreign = not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__")
    try:
        array = np.from_dlpack(value) if is_foreign else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"input '{name}' is not an array: {error}") from error
    if array.dtype.kind in "OSUMm":
        raise InputError(f"input '{name}': expected numbers, found an array of {array.dtype}")
    array = np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED"])
    return name, array.dtype.name, array.shape, _bytes_of(array)


def pack(feed: Feed) -> list[Packed]:
    """Describe each array, copying only those that are not contiguous."""
    if not isinstance(feed, Mapping):
        raise InputError(f"expected a dict of arrays by name, found {type(feed).__name__}")
    return [_pack_one(name, value) for name, value in feed.items()]


def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy's type for an element type of the native module."""
    if name.startswith(("bfloat16", "float8")):
        try:
            # Importing it teaches NumPy the name.
            import ml_dtypes  # noqa: F401
        except ImportError:
            raise UnsupportedError(f"{name} tensors need the package ml_dtypes") from None
    return np.dtype(name)


def unpack(tensors: list[tuple[str, _native.Tensor]]) -> dict[str, Array]:
    """Copy each result into an array of its own, freeing each as soon as it is copied."""
    arrays = {}
    tensors.reverse()
    while tensors:
        name, tensor = tensors.pop()
        arrays[name] = np.empty(tensor.shape, numpy_dtype(tensor.dtype))
        tensor.copy_to(_bytes_of(arrays[name]))
    return arrays
