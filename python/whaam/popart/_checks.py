"""The mistakes that the builder reports as soon as a node is added.

They are those that PopART's builder reports: lists of the wrong length and windows that do not fit,
in convolutions, poolings and Pad. Any other invalid node fails only when a session needs it, since
a program may still mend it, for example by converting the model's types.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from onnx import AttributeProto

from whaam.popart._errors import popart_exception
from whaam.popart._graph import Graph, Known

# A node's attributes that are lists of integers.
_Lists: TypeAlias = Mapping[str, list[int]]

# How many values each attribute has for one axis.
_VALUES_PER_AXIS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "pads": 2}


def check_node(
    graph: Graph, op_type: str, inputs: Sequence[str], attributes: Sequence[AttributeProto]
) -> None:
    """Raise if a standard node's attributes do not fit what is known of its inputs."""
    if op_type not in ("Conv", "AveragePool", "MaxPool", "Pad"):
        return
    shape = _known_shape(graph, inputs[0])
    if shape is None:
        return
    lists = {attribute.name: list(attribute.ints) for attribute in attributes if attribute.ints}
    if op_type == "Pad":
        _check_lengths(op_type, lists, len(shape))
        return

    # The first two axes are the batch and the channels.
    image = shape[2:]
    if not image:
        raise popart_exception(f"{op_type} needs at least 3 axes, but '{inputs[0]}' is {shape}")
    if op_type == "Conv" and (weights := _known_shape(graph, inputs[1])) is not None:
        kernel = weights[2:]
        if lists.setdefault("kernel_shape", kernel) != kernel:
            raise popart_exception(
                f"kernel_shape is {lists['kernel_shape']}, "
                f"but '{inputs[1]}' has kernels of {kernel}"
            )
    _check_lengths(op_type, lists, len(image))
    # With auto_pad, the pads follow from the window.
    states_pads = all(attribute.name != "auto_pad" for attribute in attributes)
    if states_pads and "kernel_shape" in lists:
        _check_window(op_type, lists, image)


def _known_shape(graph: Graph, name: str) -> list[int] | None:
    tensor = graph.tensors.get(name)
    return tensor.info.shape() if isinstance(tensor, Known) else None


def _check_lengths(op_type: str, lists: _Lists, axis_count: int) -> None:
    for name, values_per_axis in _VALUES_PER_AXIS.items():
        expected = axis_count * values_per_axis
        if name in lists and len(lists[name]) != expected:
            raise popart_exception(
                f"{op_type} needs {expected} values in {name}, {values_per_axis} for each axis, "
                f"found {lists[name]}"
            )


def _check_window(op_type: str, lists: _Lists, image: list[int]) -> None:
    rank = len(image)
    pads = lists.get("pads", [0] * 2 * rank)
    dilations = lists.get("dilations", [1] * rank)
    strides = lists.get("strides", [1] * rank)
    for axis, length in enumerate(image):
        padded = pads[axis] + length + pads[rank + axis]
        window = (lists["kernel_shape"][axis] - 1) * dilations[axis] + 1
        # PopART lets a smaller excess pass, since its output has a length of at least 0.
        if window - padded >= 2 * strides[axis] > 0:
            raise popart_exception(
                f"the window of {op_type} spans {window} positions of axis {axis + 2}, "
                f"which has {padded} with its pads"
            )
