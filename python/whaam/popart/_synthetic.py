"""Synthetic data, with which a program measures a model's speed without feeding it.

As in PopART, each input is made up once, and serves every micro-batch and every replica. A run then
neither reads the program's inputs nor fills its anchors.
"""

import numpy as np

from whaam._arrays import Array
from whaam.popart._enums import SyntheticDataMode
from whaam.popart._errors import popart_exception
from whaam.popart._streams import IStepIO, Sink, Source
from whaam.popart._tensors import TensorInfo


def _normal(generator: np.random.Generator, info: TensorInfo) -> Array:
    """Standard normal numbers. Integers are rounded, and unsigned ones lose their sign."""
    numbers: Array = generator.standard_normal(info.shape())
    if info._dtype.kind in "iub":
        numbers = np.round(numbers)
    if info._dtype.kind == "u":
        numbers = np.abs(numbers)
    return numbers


def _uniform(generator: np.random.Generator, info: TensorInfo) -> Array:
    """Numbers from the whole range of the type. As in PopART, no type has over 32 bits of range."""
    dtype = info._dtype
    if dtype.kind == "b":
        return generator.integers(2, size=info.shape())
    if dtype.kind in "iu":
        limits = np.iinfo(f"{dtype.kind}{min(dtype.itemsize, 4)}")
        return generator.integers(limits.min, limits.max, info.shape(), endpoint=True)
    if not np.issubdtype(dtype, np.floating):
        raise popart_exception(f"RandomUniform cannot make up an input of {dtype}")
    largest = min(float(np.finfo(dtype).max), float(np.finfo(np.float32).max))
    return generator.uniform(-largest, largest, info.shape())


class SyntheticStepIO(IStepIO):
    """Takes the place of the ``PyStepIO`` that a program passes to a run."""

    def __init__(self, mode: SyntheticDataMode) -> None:
        self._mode = mode
        # The seed is fixed, so that every session of a model gets the same data.
        self._generator = np.random.default_rng(0)
        self._inputs: dict[str, Array] = {}

    def _make_up(self, info: TensorInfo) -> Array:
        if self._mode == SyntheticDataMode.RandomNormal:
            return _normal(self._generator, info)
        if self._mode == SyntheticDataMode.RandomUniform:
            return _uniform(self._generator, info)
        return np.zeros(info.shape())

    def _source(self, name: str, info: TensorInfo, count: int, replicas: int) -> Source:
        if name not in self._inputs:
            array = np.asarray(self._make_up(info)).astype(info._dtype)
            self._inputs[name] = np.stack([array] * replicas) if replicas > 1 else array
        return lambda index: self._inputs[name]

    def _sink(self, name: str, info: TensorInfo, count: int, replicas: int) -> Sink:
        return lambda index, value: None
