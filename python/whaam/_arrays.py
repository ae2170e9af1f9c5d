"""Moves arrays, and the lists and dicts that hold them, to and from the native module."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from whaam import _native
from whaam._errors import InputError, UnsupportedError

Array: TypeAlias = NDArray[Any]
Feed: TypeAlias = Mapping[str, Any]
# A type's name, a shape, and bytes, strings or the items of a container.
Value: TypeAlias = tuple[str, tuple[int, ...], Any]
Packed: TypeAlias = tuple[str, Value]
# For each input that is a container, its type and those inside it.
Containers: TypeAlias = Mapping[str, Sequence[str]]

# A result of this many bytes keeps the native memory, as a copy would take noticeable time.
_BORROWED_FROM = 1 << 20
# The commonest types whose arrays the native module reads as they are.
_PLAIN_TYPES = {np.dtype(name): name for name in ("float32", "int64", "int32", "uint8", "bool")}
_OBJECTS = frozenset({"string", "sequence", "optional", "map"})
_FROM_ML_DTYPES = ("bfloat16", "float8", "float6_", "float4", "int4", "uint4", "int2", "uint2")


@cache
def type_name(dtype: np.dtype[Any]) -> str:
    """The native module's name for a type, which NumPy takes microseconds to work out."""
    if dtype.kind in "OSUT":
        return "string"
    if dtype.kind in "Mm" or dtype.fields or dtype.type in (np.longdouble, np.clongdouble):
        raise TypeError(f"expected numbers or strings, found an array of {dtype}")
    return dtype.name


def _text(element: object) -> str:
    if not isinstance(element, str | bytes):
        raise TypeError(f"expected numbers or strings, found {type(element).__name__}")
    return (element if isinstance(element, bytes) else element.encode()).decode()


def pack_array(value: Any) -> Value:
    """Describe an array, and copy it only if it is not contiguous."""
    # A small model runs in a few times what the checks below take, so the usual case skips them.
    if type(value) is np.ndarray and value.ndim and value.flags.carray:
        plain_name = _PLAIN_TYPES.get(value.dtype)
        if plain_name:
            return plain_name, value.shape, value
    # The check of the type spares ordinary arrays the import of `numpy.ma`.
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise ValueError("some of its elements are masked; give them values with its filled()")
    is_foreign = not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__")
    array = np.from_dlpack(value) if is_foreign else np.asarray(value)
    name = type_name(array.dtype)
    if name == "string":
        return name, array.shape, [_text(element) for element in array.flat]
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return name, array.shape, array.reshape(-1).view(np.uint8)


def _pack_value(value: Any, types: Sequence[str]) -> Value:
    if len(types) < 2:
        return pack_array(value)
    if types[0] == "optional":
        items = [] if value is None else [_pack_value(value, types[1:])]
    elif types[0] == "sequence" and isinstance(value, list | tuple):
        items = [_pack_value(item, types[1:]) for item in value]
    elif types[0] == "map" and isinstance(value, Mapping):
        values = np.array(list(value.values()), numpy_dtype(types[1]))
        items = [pack_array(list(value) or np.zeros(0, np.int64)), pack_array(values)]
    else:
        expected = "dict" if types[0] == "map" else "list"
        raise TypeError(f"expected a {expected}, found {type(value).__name__}")
    return types[0], (), items


def pack(feed: Feed, containers: Containers | None = None) -> list[Packed]:
    """Describe each input. Lists and dicts are containers where the model declares one."""
    # Testing for an abstract class is slow.
    if type(feed) is not dict and not isinstance(feed, Mapping):
        raise InputError(f"expected a dict of arrays by name, found {type(feed).__name__}")
    packed = []
    for name, value in feed.items():
        if not isinstance(name, str):
            raise InputError(f"expected the name of an input, found {name!r}")
        try:
            packed.append(
                (name, _pack_value(value, containers.get(name, ()) if containers else ()))
            )
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"input '{name}' is not an array that fits: {error}") from error
    return packed


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy's type for an element type of the native module."""
    if name.startswith(_FROM_ML_DTYPES):
        try:
            # Importing it teaches NumPy the name.
            import ml_dtypes  # noqa: F401
        except ImportError:
            raise UnsupportedError(f"{name} tensors need the package ml_dtypes") from None
    return np.dtype(object if name in _OBJECTS else name)


def unpack_value(tensor: _native.Tensor) -> Any:
    """An array that shares its memory with nothing else, or a list, a dict or ``None``."""
    name = tensor.dtype
    if name not in _OBJECTS:
        array: Array = np.ndarray(tensor.shape, numpy_dtype(name), memoryview(tensor))
        return array.copy() if array.nbytes < _BORROWED_FROM else array
    if name == "string":
        return np.array(tensor.strings(), object).reshape(tensor.shape)
    items = [unpack_value(item) for item in tensor.items()]
    if name == "map":
        return dict(zip(items[0].tolist(), items[1].tolist(), strict=True))
    return items if name == "sequence" else next(iter(items), None)


def unpack(tensors: list[tuple[str, _native.Tensor]]) -> dict[str, Any]:
    """The results by name."""
    return {name: unpack_value(tensor) for name, tensor in tensors}
