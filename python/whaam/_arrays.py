"""Moves arrays to and from the native module."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from whaam import _native
from whaam._errors import InputError, UnsupportedError

Array = NDArray[Any]
Feed = Mapping[str, ArrayLike]
Packed = tuple[str, str, tuple[int, ...], NDArray[np.uint8]]

# A result of this many bytes keeps the native memory, as a copy would take noticeable time.
_BORROWED_FROM = 1 << 20


@cache
def _type_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to work it out, which a small model would notice."""
    return dtype.name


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
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return name, _type_name(array.dtype), array.shape, array.reshape(-1).view(np.uint8)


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


def _unpack_one(tensor: _native.Tensor) -> Array:
    array: Array = np.ndarray(tensor.shape, numpy_dtype(tensor.dtype), np.asarray(tensor))
    return array.copy() if array.nbytes < _BORROWED_FROM else array


def unpack(tensors: list[tuple[str, _native.Tensor]]) -> dict[str, Array]:
    """Make each result an array that shares its memory with nothing else."""
    return {name: _unpack_one(tensor) for name, tensor in tensors}
