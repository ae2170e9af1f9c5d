"""The gradient of each of ONNX's node tests, against finite differences in float64."""

import re

import numpy as np
import onnx
import whaam
from node_cases import all_cases, expected_of, feed_of
from onnx import helper, numpy_helper
from slopes import check_slopes, is_float

RANDOM = r"bernoulli|training_dropout|random"
# test_quantized.py checks the rule of what rounds, and bits have no slope.
ROUNDING = r"(dynamic)?quantizelinear|bitcast"
# Its items differ in rank, so that no tensor can be taken out; test_control.py has its like.
RAGGED = r"loop16_seq_none"
# It divides by a deviation near zero, which magnifies the rounding of float32 past any slope.
SINGULAR = "mvn_zero_variance"
FEWEST_CHECKED = 1600


def declared(name, array):
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, code, array.shape)


def with_tensors_only(case):
    """The model and its feed, with each item of a sequence apart, and only float outputs."""
    model, feed, outputs = onnx.ModelProto(), feed_of(case), {}
    model.CopyFrom(case.model)
    graph = model.graph
    for info in list(graph.input):
        value, kind = feed[info.name], info.type.WhichOneof("value")
        if kind == "tensor_type" or not (is_float(value) or (isinstance(value, list) and value)):
            continue
        items = value if isinstance(value, list) else [value]
        names = [f"{info.name}/{at}" for at in range(len(items))]
        graph.input.remove(info)
        graph.input.extend(map(declared, names, items))
        del feed[info.name]
        feed |= zip(names, items, strict=True)
        steps = ["SequenceConstruct"] * isinstance(value, list) + ["Optional"] * (
            "optional" in kind
        )
        for step in steps:
            graph.node.append(helper.make_node(step, names, [f"{info.name}/{step}"]))
            names = graph.node[-1].output
        graph.node.append(helper.make_node("Identity", names, [info.name]))
    for name, value in expected_of(case).items():
        if value is not None and not isinstance(value, dict):
            graph.node.append(helper.make_node("OptionalGetElement", [name], [f"{name}/value"]))
        if isinstance(value, list):
            for at, item in enumerate(value):
                position, own = f"{name}/position{at}", f"{name}/item{at}"
                graph.initializer.append(numpy_helper.from_array(np.array(at), position))
                graph.node.append(
                    helper.make_node("SequenceAt", [f"{name}/value", position], [own])
                )
                outputs[own] = item
        else:
            outputs[f"{name}/value"] = value
    del graph.output[:]
    graph.output.extend(declared(*output) for output in outputs.items() if is_float(output[1]))
    return model, feed


def with_settings_stored(model, feed):
    """Real files store axes and shapes, which these tests feed."""
    for info in list(model.graph.input):
        value = feed[info.name]
        if isinstance(value, np.ndarray) and value.dtype.kind in "iub":
            model.graph.input.remove(info)
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(info.name), info.name))
    return model


def check(case):
    model, feed = with_tensors_only(case)
    if not (any(map(is_float, feed.values())) and model.graph.output):
        return 0
    dtype = np.float64 if SINGULAR in case.name else np.float32
    return check_slopes(with_settings_stored(model, feed), feed, dtype)


def test_gradients_match_finite_differences():
    checked, failures = 0, {}
    for case in all_cases():
        if re.match(f"test_({RANDOM}|{ROUNDING}|{RAGGED})", case.name):
            continue
        try:
            with np.errstate(all="ignore"):
                checked += check(case) > 0
        except (AssertionError, whaam.Error) as failure:
            failures[case.name] = str(failure).splitlines()[0]
    assert not failures
    assert checked >= FEWEST_CHECKED
