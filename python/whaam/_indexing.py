"""Turns ``value[...]`` in a custom loss into ONNX ops."""

from typing import Any

import numpy as np

from whaam._errors import OptionError
from whaam._value import Value

_INT64 = np.iinfo(np.int64)


def indexed(value: Value, index: Any) -> Value:
    """``value[index]``, for ints, slices, ``None``, ``...``, and one array or mask."""
    items = [_checked(value, item) for item in (index if isinstance(index, tuple) else [index])]
    if sum(_rank(item) > 0 for item in items) > 1:
        raise OptionError(
            "only one array may index a value at a time; b.op('GatherElements', x, positions, "
            "axis=1) picks an element of each row"
        )
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise OptionError("an index can have only one ellipsis")
    if any(_is_mask(item) and _rank(item) != 1 for item in items):
        return _masked(value, items)

    # The rank is not known, so axes after the ellipsis count from the end. Each side is worked
    # through from the middle outwards, so that no item moves the axis of one that is still to come.
    middle = ellipses[0] if ellipses else len(items)
    for position in reversed(range(middle)):
        value = _apply(value, items[position], _axes_taken(items[:position]))
    for position in range(middle + 1, len(items)):
        value = _apply(value, items[position], -1 - _axes_taken(items[position + 1 :]))
    return value


def _checked(value: Value, item: Any) -> Any:
    """``item``, or the array that it stands for."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, Value):
        value._builder._unwrap(item)
        dtype = item._type["dtype"] or ""
        if dtype == "bool" or "int" in dtype:
            return item
        raise OptionError(f"a value is indexed by integers or truth values, found {dtype}")
    array = np.asarray(item)
    if array.dtype.kind not in "biu":
        raise OptionError(f"a value is indexed by integers or truth values, found {item!r}")
    return array if array.dtype == np.bool_ else array.astype(np.int64)


def _rank(item: Any) -> int:
    if isinstance(item, Value):
        return len(item._type["shape"] or [])
    return item.ndim if isinstance(item, np.ndarray) else 0


def _is_mask(item: Any) -> bool:
    if isinstance(item, Value):
        return item._type["dtype"] == "bool"
    return isinstance(item, np.ndarray) and item.dtype == np.bool_


def _axes_taken(items: list[Any]) -> int:
    return sum(item is not None for item in items)


def _masked(value: Value, items: list[Any]) -> Value:
    """The elements that a mask of several axes picks."""
    if len(items) > 1 or _rank(items[0]) == 0:
        raise OptionError("a mask must have one axis, or have several and be the whole index")
    mask = items[0]
    _check_mask(value, mask, 0)
    return value._op("GatherND", value, value._op("Transpose", value._op("NonZero", mask)))


def _check_mask(value: Value, mask: Any, axis: int) -> None:
    """ONNX's ops take a mask that is too short, and would silently drop what lies beyond it."""
    shape = value._type["shape"] or []
    mask_shape = list(mask._type["shape"] or []) if isinstance(mask, Value) else list(mask.shape)
    lengths = shape[axis:][: len(mask_shape)]
    pairs = zip(lengths, mask_shape, strict=False)
    if len(lengths) < len(mask_shape) or any(
        None not in pair and pair[0] != pair[1] for pair in pairs
    ):
        raise OptionError(f"a mask of shape {mask_shape} does not fit a value of shape {shape}")


def _apply(value: Value, item: Any, axis: int) -> Value:
    integers = value._builder._integers
    if item is None:
        return value._op("Unsqueeze", value, integers([axis]))
    if _is_mask(item):
        _check_mask(value, item, axis)
        return value._op("Compress", value, item, axis=axis)
    if not isinstance(item, slice):
        return value._op("Gather", value, item, axis=axis)

    step = 1 if item.step is None else item.step
    if not isinstance(step, int | np.integer) or step == 0:
        raise OptionError(f"the step of a slice must be an int other than 0, found {step!r}")
    first, past_last = (0, _INT64.max) if step > 0 else (_INT64.max, _INT64.min)
    start = first if item.start is None else item.start
    stop = past_last if item.stop is None else item.stop
    bounds = [integers([bound]) for bound in (start, stop, axis, step)]
    return value._op("Slice", value, *bounds)
