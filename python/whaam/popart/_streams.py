"""The arrays and callbacks that a run reads and fills."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from whaam._arrays import Array
from whaam.popart._errors import popart_exception
from whaam.popart._tensors import TensorInfo


def conformed(name: str, given: Any, info: TensorInfo) -> Array:
    """An array in a tensor's type. Integers may come in any type that holds their values."""
    array = np.asarray(given)
    if array.dtype == info._dtype:
        return array
    if array.dtype.kind in "iu" and info._dtype.kind in "iu":
        converted = array.astype(info._dtype)
        if np.array_equal(converted, array):
            return converted
        raise popart_exception(f"'{name}' has values that do not fit {info._dtype}")
    raise popart_exception(f"'{name}' needs an array of {info._dtype}, found one of {array.dtype}")


def rows_of(name: str, array: Array, info: TensorInfo, count: int | None) -> Array:
    """An array as ``count`` tensors, or as any number. As in PopART, only its size matters."""
    size = info.nelms()
    rows = count if count is not None else max(array.size // max(size, 1), 1)
    if array.size != rows * size:
        raise popart_exception(
            f"'{name}' needs {rows} x {info.shape()}, which is {rows * size} elements; "
            f"found the shape {list(array.shape)}"
        )
    return array.reshape(rows, *info.shape())


def destination(name: str, array: Any, info: TensorInfo, count: int | None) -> Array:
    """Like ``rows_of``, for an array that is to be filled."""
    if not (isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.writeable):
        raise popart_exception(f"'{name}' needs a contiguous array that can be written")
    if array.dtype != info._dtype and not (
        array.dtype.kind == info._dtype.kind == "i" and array.itemsize == 8
    ):
        raise popart_exception(
            f"'{name}' needs an array of {info._dtype}, found one of {array.dtype}"
        )
    return rows_of(name, array, info, count)


class IStepIO:
    """Where a run finds its inputs and puts its anchors."""

    def _source(
        self, name: str, info: TensorInfo, count: int, replicas: int
    ) -> Callable[[int], Array]:
        """A function that gives all replicas' input for each of ``count`` micro-batches."""
        raise NotImplementedError

    def _sink(
        self, name: str, info: TensorInfo, count: int, replicas: int
    ) -> Callable[[int, Array], None]:
        """A function that takes all replicas' value for each of ``count`` rows of an anchor."""
        raise NotImplementedError

    def _input_names(self) -> list[str]:
        return []


class PyStepIO(IStepIO):
    """Arrays for a whole run, which are read and filled in place."""

    def __init__(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        self._inputs, self._outputs, self._checks = dict(inputs), dict(outputs), True

    def enableRuntimeAsserts(self, enabled: bool) -> None:
        """Without them, an array may hold any number of micro-batches, and is used in a circle."""
        self._checks = enabled

    def _input_names(self) -> list[str]:
        return list(self._inputs)

    def _source(
        self, name: str, info: TensorInfo, count: int, replicas: int
    ) -> Callable[[int], Array]:
        if name not in self._inputs:
            raise popart_exception(f"the input '{name}' is missing; there are {list(self._inputs)}")
        whole = TensorInfo(info._dtype, [replicas, *info.shape()]) if replicas > 1 else info
        rows = rows_of(
            name, conformed(name, self._inputs[name], info), whole, count if self._checks else None
        )
        return lambda index: rows[index % len(rows), ...]

    def _sink(
        self, name: str, info: TensorInfo, count: int, replicas: int
    ) -> Callable[[int, Array], None]:
        if name not in self._outputs:
            raise popart_exception(
                f"there is no array for the anchor '{name}'; initAnchorArrays makes them"
            )
        whole = TensorInfo(info._dtype, [replicas, *info.shape()]) if replicas > 1 else info
        rows = destination(name, self._outputs[name], whole, count if self._checks else None)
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
        self._input, self._input_complete = input_callback, input_complete_callback
        self._output, self._output_complete = output_callback, output_complete_callback

    def _source(
        self, name: str, info: TensorInfo, count: int, replicas: int
    ) -> Callable[[int], Array]:
        def take() -> Array:
            # The program may use its array again once it has been told.
            array = rows_of(name, conformed(name, self._input(name, False), info), info, 1).copy()
            self._input_complete(name)
            return array

        return lambda _: (
            np.concatenate([take() for _ in range(replicas)]) if replicas > 1 else take()[0, ...]
        )

    def _sink(
        self, name: str, info: TensorInfo, count: int, replicas: int
    ) -> Callable[[int, Array], None]:
        def give(_: int, value: Array) -> None:
            for own in rows_of(name, value, info, replicas):
                np.copyto(destination(name, self._output(name), info, 1), own)
                self._output_complete(name)

        return give


class PyWeightsIO:
    """Arrays by the names of weights, for ``readWeights`` and ``writeWeights``."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._weights = dict(weights)
