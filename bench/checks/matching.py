"""Find the twin's parameters among a file's initializers.

Exporters rename weights, so they are matched by value, in each layout that an exporter gives them.
A layout only moves values, so it also takes the twin's gradients to the file's.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from bench.job import Array
from bench.weights import weights_of

# The exporters and the twin round differently when they fold BatchNorm.
SAME_VALUE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Layout:
    """One way to make an initializer from some of the twin's parameters."""

    parameters: tuple[str, ...]
    arrange: Callable[..., Array]

    def of(self, arrays: Mapping[str, Array]) -> Array:
        """Arrange the parameters' values, or their gradients."""
        return self.arrange(*(arrays[name] for name in self.parameters))


def lstm_gates(*arrays: Array) -> Array:
    """Reorder gates from PyTorch's i, f, c, o to ONNX's i, o, f, c, and add the direction axis."""
    gates = []
    for array in arrays:
        input_gate, forget_gate, cell_gate, output_gate = np.split(array, 4)
        gates += [input_gate, output_gate, forget_gate, cell_gate]
    return np.concatenate(gates)[np.newaxis]


def layouts(parameters: Mapping[str, Array]) -> Iterator[Layout]:
    """Yield every layout that a file might hold."""
    for name, value in parameters.items():
        yield Layout((name,), np.asarray)
        if value.ndim == 2:
            yield Layout((name,), np.transpose)
        if "weight_ih" in name or "weight_hh" in name:
            yield Layout((name,), lstm_gates)
        if "bias_ih" in name:
            yield Layout((name, name.replace("bias_ih", "bias_hh")), lstm_gates)


def are_close(found: Array, expected: Array) -> bool:
    return bool(np.linalg.norm(found - expected) <= SAME_VALUE_TOLERANCE * np.linalg.norm(expected))


def same_values(stored: Array, candidate: Array) -> bool:
    """Compare a few values first, since nearly all candidates are wrong."""
    if stored.shape != candidate.shape:
        return False
    return are_close(stored.flat[:256], candidate.flat[:256]) and are_close(stored, candidate)


def stored_once(
    path: Path, parameters: Mapping[str, Array], *, strict: bool = True
) -> dict[str, Layout]:
    """Map each initializer that an exporter neither merged nor split to its layout.

    Unless ``strict``, the file may also hold buffers and folded constants.
    """
    candidates = [(layout, layout.of(parameters)) for layout in layouts(parameters)]
    matches: dict[str, list[Layout]] = {}
    for tensor in weights_of(onnx.load(path)):
        stored = numpy_helper.to_array(tensor)
        matching = [layout for layout, values in candidates if same_values(stored, values)]
        if strict and not matching:
            raise LookupError(f"{path}: no parameter of the twin equals {tensor.name}")
        matches[tensor.name] = matching

    copies: Counter[tuple[str, ...]] = Counter()
    for matching in matches.values():
        copies.update(layout.parameters for layout in matching)

    unique = {}
    for name, matching in matches.items():
        was_merged = len(matching) > 1
        was_split = any(copies[layout.parameters] > 1 for layout in matching)
        if matching and not was_merged and not was_split:
            unique[name] = matching[0]
    return unique
