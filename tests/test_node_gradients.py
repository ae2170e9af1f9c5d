"""The gradient of each of ONNX's node tests, against finite differences in float64."""

import numpy as np
import onnx
import pytest
from excuses import as_parameters, unused_excuses
from node_cases import all_cases, expected_of, feed_of
from onnx import helper, numpy_helper
from slopes import check_slopes, is_float

EXCUSES = {
    r"bernoulli.*|training_dropout.*": "Each run draws new numbers, so a difference is no slope.",
    r"dynamicquantizelinear(_max_adjusted|_min_adjusted|_zero_input)?": (
        "Its scale counts as a constant, by the rule that test_quantized.py checks."
    ),
    r"loop16_seq_none": (
        "Its items differ in rank, so no tensor can be taken out. test_control.py has its like."
    ),
}
# It divides by a deviation near zero, which magnifies the rounding of float32 past any slope.
SINGULAR = "mvn_zero_variance"
FEWEST_CHECKED = 1600


def declared(name, array):
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, code, array.shape)


def holds_floats(value):
    if isinstance(value, list):
        return any(is_float(item) for item in value)
    return is_float(value)


def has_gradients(case):
    takes_floats = any(holds_floats(value) for value in feed_of(case).values())
    return takes_floats and any(holds_floats(value) for value in expected_of(case).values())


def unpack_inputs(graph, feed):
    """Feeds the tensors of each sequence or optional singly, and puts it together in the graph."""
    for info in list(graph.input):
        value = feed[info.name]
        kind = info.type.WhichOneof("value")
        if kind == "tensor_type":
            continue
        if isinstance(value, list) and value:
            items = value
            ops = ["SequenceConstruct"]
        elif is_float(value):
            items = [value]
            ops = []
        else:
            continue
        if kind == "optional_type":
            ops.append("Optional")

        graph.input.remove(info)
        del feed[info.name]
        names = [f"{info.name}/{index}" for index in range(len(items))]
        for name, item in zip(names, items, strict=True):
            graph.input.append(declared(name, item))
            feed[name] = item
        for op in ops:
            graph.node.append(helper.make_node(op, names, [f"{info.name}/{op}"]))
            names = graph.node[-1].output
        graph.node.append(helper.make_node("Identity", names, [info.name]))


def unpack_outputs(graph, expected):
    """Makes the outputs the float tensors alone, taken out of their sequences and optionals."""
    tensors = {}
    for name, value in expected.items():
        if value is None or isinstance(value, dict):
            continue
        # OptionalGetElement passes on what is no optional.
        content = f"{name}/value"
        graph.node.append(helper.make_node("OptionalGetElement", [name], [content]))
        if not isinstance(value, list):
            tensors[content] = value
            continue
        for index, item in enumerate(value):
            position = f"{name}/position{index}"
            item_name = f"{name}/item{index}"
            graph.initializer.append(numpy_helper.from_array(np.array(index), position))
            graph.node.append(helper.make_node("SequenceAt", [content, position], [item_name]))
            tensors[item_name] = item
    del graph.output[:]
    for name, tensor in tensors.items():
        if is_float(tensor):
            graph.output.append(declared(name, tensor))


def store_settings(graph, feed):
    """Real files store axes and shapes, which these tests feed."""
    for info in list(graph.input):
        value = feed[info.name]
        if isinstance(value, np.ndarray) and value.dtype.kind in "iub":
            graph.input.remove(info)
            graph.initializer.append(numpy_helper.from_array(feed.pop(info.name), info.name))


GRADIENT_TESTS = as_parameters(filter(has_gradients, all_cases()), EXCUSES)


@pytest.mark.parametrize("case", GRADIENT_TESTS)
def test_gradients_match_finite_differences(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feed = feed_of(case)
    unpack_inputs(model.graph, feed)
    unpack_outputs(model.graph, expected_of(case))
    store_settings(model.graph, feed)
    dtype = np.float64 if SINGULAR in case.name else np.float32
    with np.errstate(all="ignore"):
        assert check_slopes(model, feed, dtype) > 0


def test_enough_gradients_are_checked():
    checked = [test for test in GRADIENT_TESTS if not test.marks]
    assert len(checked) >= FEWEST_CHECKED
    assert unused_excuses(GRADIENT_TESTS, EXCUSES) == []
