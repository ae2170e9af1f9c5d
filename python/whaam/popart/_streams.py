"""Where a run finds its inputs and puts its anchors: in arrays, or through callbacks.

A session sees both forms alike. For each input it asks for a *source*, and for each anchor a
*sink*, which are functions that move one micro-batch of all replicas at a time.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from whaam._arrays import Array
from whaam.popart._errors import popart_exception
from whaam.popart._tensors import TensorInfo

# Gives the input of the micro-batch with an index. With several replicas, they are its first axis.
Source: TypeAlias = Callable[[int], Array]
# Takes a row's index and its value, which has the same first axis.
Sink: TypeAlias = Callable[[int, Array], None]


def as_dtype_of(name: str, given: Any, info: TensorInfo) -> Array:
    """An array in a tensor's type. Integers may come in any type that holds their values."""
    array = np.asarray(given)
    if array.dtype == info._dtype:
        return array
    if array.dtype.kind not in "iu" or info._dtype.kind not in "iu":
        raise _wrong_dtype(name, array, info)
    converted = array.astype(info._dtype)
    if not np.array_equal(converted, array):
        raise popart_exception(f"'{name}' has values that do not fit {info._dtype}")
    return converted


def as_rows(name: str, array: Array, info: TensorInfo, count: int | None) -> Array:
    """An array as ``count`` rows of a tensor's shape, or with None as any number of them.

    As in PopART, only the array's size matters and not its shape.
    """
    row_size = info.nelms()
    rows = count if count is not None else max(array.size // max(row_size, 1), 1)
    if array.size != rows * row_size:
        raise popart_exception(
            f"'{name}' needs {rows} x {info.shape()}, which is {rows * row_size} elements; "
            f"found the shape {list(array.shape)}"
        )
    return array.reshape(rows, *info.shape())


def as_tensor(name: str, array: Array, info: TensorInfo) -> Array:
    """An array in a tensor's shape."""
    # The dots keep a scalar an array.
    return as_rows(name, array, info, 1)[0, ...]


def as_writable_rows(name: str, array: Any, info: TensorInfo, count: int | None) -> Array:
    """Like ``as_rows``, for an array that is to be filled in place."""
    # Reshaping any other array might make a copy, which would then be filled in its place.
    if not (isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.writeable):
        raise popart_exception(f"'{name}' needs a contiguous array that can be written")
    holds_any_signed = array.dtype.kind == "i" and array.itemsize == 8
    if array.dtype != info._dtype and not (holds_any_signed and info._dtype.kind == "i"):
        raise _wrong_dtype(name, array, info)
    return as_rows(name, array, info, count)


def _wrong_dtype(name: str, array: Array, info: TensorInfo) -> popart_exception:
    return popart_exception(f"'{name}' needs an array of {info._dtype}, found one of {array.dtype}")


def _of_all_replicas(info: TensorInfo, replicas: int) -> TensorInfo:
    return TensorInfo(info._dtype, [replicas, *info.shape()]) if replicas > 1 else info


class IStepIO:
    """Where a run finds its inputs and puts its anchors."""

    def _source(self, name: str, info: TensorInfo, count: int, replicas: int) -> Source:
        """The source of an input that has ``info`` in each replica, for ``count`` micro-batches."""
        raise NotImplementedError

    def _sink(self, name: str, info: TensorInfo, count: int, replicas: int) -> Sink:
        """The sink of an anchor that has ``info`` in each replica, for ``count`` rows."""
        raise NotImplementedError

    def _input_names(self) -> list[str]:
        """The inputs that the program gives, as far as that is known before the run."""
        return []


class PyStepIO(IStepIO):
    """Arrays for a whole run, which are read and filled in place."""

    def __init__(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        self._inputs = dict(inputs)
        self._outputs = dict(outputs)
        self._checks_sizes = True

    def enableRuntimeAsserts(self, enabled: bool) -> None:
        """Without them, an array may hold any number of micro-batches, and is used in a circle."""
        self._checks_sizes = enabled

    def _input_names(self) -> list[str]:
        return list(self._inputs)

    def _source(self, name: str, info: TensorInfo, count: int, replicas: int) -> Source:
        if name not in self._inputs:
            raise popart_exception(f"the input '{name}' is missing; there are {list(self._inputs)}")
        array = as_dtype_of(name, self._inputs[name], info)
        expected_count = count if self._checks_sizes else None
        rows = as_rows(name, array, _of_all_replicas(info, replicas), expected_count)
        return lambda index: rows[index % len(rows), ...]

    def _sink(self, name: str, info: TensorInfo, count: int, replicas: int) -> Sink:
        if name not in self._outputs:
            raise popart_exception(
                f"there is no array for the anchor '{name}'; initAnchorArrays makes them"
            )
        array = self._outputs[name]
        expected_count = count if self._checks_sizes else None
        rows = as_writable_rows(name, array, _of_all_replicas(info, replicas), expected_count)
        return lambda index, value: np.copyto(rows[index % len(rows), ...], value)


class PyStepIOCallback(IStepIO):
    """Functions that give and take one replica's micro-batch at a time. Nothing is prefetched."""

    def __init__(
        self,
        input_callback: Callable[[str, bool], Array],
        input_complete_callback: Callable[[str], object],
        output_callback: Callable[[str], Array],
        output_complete_callback: Callable[[str], object],
    ) -> None:
        self._input = input_callback
        self._input_complete = input_complete_callback
        self._output = output_callback
        self._output_complete = output_complete_callback

    def _take_input(self, name: str, info: TensorInfo) -> Array:
        is_prefetch = False
        given = as_dtype_of(name, self._input(name, is_prefetch), info)
        # A copy, since the program may use its array again once it has been told.
        array = as_tensor(name, given, info).copy()
        self._input_complete(name)
        return array

    def _source(self, name: str, info: TensorInfo, count: int, replicas: int) -> Source:
        def take(_index: int) -> Array:
            arrays = [self._take_input(name, info) for _ in range(replicas)]
            return np.stack(arrays) if replicas > 1 else arrays[0]

        return take

    def _sink(self, name: str, info: TensorInfo, count: int, replicas: int) -> Sink:
        def give(_index: int, value: Array) -> None:
            for of_replica in as_rows(name, value, info, replicas):
                np.copyto(as_writable_rows(name, self._output(name), info, 1), of_replica)
                self._output_complete(name)

        return give


class PyWeightsIO:
    """Arrays by the names of weights, for ``readWeights`` and ``writeWeights``."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._weights = dict(weights)
