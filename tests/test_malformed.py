"""A damaged model gives a result or an error that blames it. It never makes whaam panic.

ONNX's node tests and the tests of Microsoft's ops are damaged in seeded ways, so that a lowering
meets a failure halfway through its formula. For a longer search, raise WHAAM_DAMAGE_ROUNDS.
"""

import os
import random
from collections import defaultdict
from functools import cache

import numpy as np
import onnx
import pytest
import test_microsoft
import test_quantizers
import whaam
from helpers import build, run_in_onnxruntime
from node_cases import all_cases, feed_of
from onnx import AttributeProto, helper, numpy_helper
from whaam._errors import InternalError

ROUNDS = int(os.environ.get("WHAAM_DAMAGE_ROUNDS", "1"))
MODELS_PER_OP = 30
# The sizes are small, or else too large to allocate. A size in between would only be slow.
ODD_INTEGERS = [0, 1, -1, 2, 3, -2, 5, -7, 2**62, 2**63 - 1, -(2**63)]
ODD_FLOATS = [0.0, -1.0, 0.5, 3.0, float("inf"), float("nan")]
DTYPES = [np.float32, np.float64, np.float16, np.int64, np.int32, np.uint8, np.bool_]
LARGEST_INPUT = 5000


@cache
def cases_by_op():
    """The models that are one node with small inputs, each with its feed."""
    cases = [(case.model, feed_of(case)) for case in all_cases()]
    cases += [test_microsoft.model_of(node) for node in test_microsoft.NODES]
    cases += [test_quantizers.model_of(node) for node in test_quantizers.NODES]
    by_op = defaultdict(list)
    for model, feed in cases:
        arrays = [value for value in feed.values() if isinstance(value, np.ndarray)]
        if len(model.graph.node) == 1 and all(array.size <= LARGEST_INPUT for array in arrays):
            node = model.graph.node[0]
            by_op[f"{node.domain}.{node.op_type}".lstrip(".")].append((model, feed))
    return by_op


class DamagedCase:
    """A copy of a case's model and feed, with a method for each kind of damage."""

    def __init__(self, model, feed, rng):
        self.rng = rng
        self.model = onnx.ModelProto()
        self.model.CopyFrom(model)
        self.node = self.model.graph.node[0]
        self.feed = dict(feed)

    def change_an_input(self, change):
        """Apply `change` to one array of the feed, and declare the input to match."""
        inputs = [x for x in self.model.graph.input if isinstance(self.feed[x.name], np.ndarray)]
        if inputs:
            info = self.rng.choice(inputs)
            array = self.feed[info.name] = np.asarray(change(self.feed[info.name]))
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            info.CopyFrom(helper.make_tensor_value_info(info.name, dtype, array.shape))

    def wrong_rank(self):
        shape = [self.rng.randint(1, 3) for _ in range(self.rng.randint(0, 5))]
        self.change_an_input(lambda array: np.resize(array, shape))

    def wrong_length(self):
        def change(array):
            shape = list(array.shape) or [1]
            shape[self.rng.randrange(len(shape))] = self.rng.choice([0, 1, 2, 7])
            return np.resize(array, shape)

        self.change_an_input(change)

    def wrong_type(self):
        dtype = self.rng.choice(DTYPES)
        self.change_an_input(lambda array: np.ones(array.shape, dtype))

    def strings_for_numbers(self):
        self.change_an_input(lambda array: np.full(array.shape, "a", object))

    def wrong_element(self):
        def change(array):
            array = array.copy()
            if array.size and array.dtype.kind in "if":
                odd = self.rng.choice(ODD_INTEGERS if array.dtype.kind == "i" else ODD_FLOATS)
                array.flat[self.rng.randrange(array.size)] = np.array(odd).astype(array.dtype)
            return array

        self.change_an_input(change)

    def missing_input(self):
        if self.node.input:
            self.node.input[self.rng.randrange(len(self.node.input))] = ""

    def extra_input(self):
        if self.node.input:
            self.node.input.append(self.rng.choice(self.node.input))

    def swapped_inputs(self):
        self.node.input[:] = self.rng.sample(list(self.node.input), len(self.node.input))

    def extra_output(self):
        self.node.output.append(f"extra{len(self.node.output)}")
        self.model.graph.output.append(helper.make_empty_tensor_value_info(self.node.output[-1]))

    def missing_attribute(self):
        if self.node.attribute:
            del self.node.attribute[self.rng.randrange(len(self.node.attribute))]

    def wrong_attribute(self):
        """Give an odd value to an attribute that the op has, whether or not the node states it."""
        kinds = {attribute.name: attribute.type for attribute in self.node.attribute}
        if onnx.defs.has(self.node.op_type, self.node.domain):
            schema = onnx.defs.get_schema(self.node.op_type, domain=self.node.domain)
            kinds |= {name: int(attribute.type) for name, attribute in schema.attributes.items()}
        if not kinds:
            return
        name, kind = self.rng.choice(sorted(kinds.items()))
        if kind == AttributeProto.INT:
            value = self.rng.choice(ODD_INTEGERS)
        elif kind == AttributeProto.FLOAT:
            value = self.rng.choice(ODD_FLOATS)
        elif kind == AttributeProto.INTS:
            value = self.rng.choices(ODD_INTEGERS, k=self.rng.randint(0, 4))
        else:
            return
        others = [attribute for attribute in self.node.attribute if attribute.name != name]
        del self.node.attribute[:]
        self.node.attribute.extend([*others, helper.make_attribute(name, value, attr_type=kind)])

    def older_opset(self):
        opset = self.model.opset_import[0]
        opset.version = self.rng.randint(1, opset.version)

    def store_inputs(self):
        """Make the small numeric inputs constants, which the importer reads and folds."""
        for info in list(self.model.graph.input):
            value = self.feed[info.name]
            if isinstance(value, np.ndarray) and value.size <= 8 and value.dtype != object:
                self.model.graph.input.remove(info)
                stored = numpy_helper.from_array(self.feed.pop(info.name), info.name)
                self.model.graph.initializer.append(stored)


DAMAGES = [
    DamagedCase.wrong_rank,
    DamagedCase.wrong_length,
    DamagedCase.wrong_type,
    DamagedCase.strings_for_numbers,
    DamagedCase.wrong_element,
    DamagedCase.missing_input,
    DamagedCase.extra_input,
    DamagedCase.swapped_inputs,
    DamagedCase.extra_output,
    DamagedCase.missing_attribute,
    DamagedCase.wrong_attribute,
    DamagedCase.older_opset,
]


def internal_error(model, feed):
    """The message, if running the model shows a bug in whaam. A panic is reported as one."""
    try:
        whaam.Session(model).run(feed)
    except InternalError as error:
        return str(error)
    except whaam.Error:
        pass
    return None


@pytest.mark.parametrize("op", sorted(cases_by_op()))
def test_a_damaged_node_gives_a_result_or_an_ordinary_error(op):
    bugs = []
    for seed in range(MODELS_PER_OP * ROUNDS):
        rng = random.Random(f"{op} {seed}")
        case = DamagedCase(*rng.choice(cases_by_op()[op]), rng)
        for damage in rng.choices(DAMAGES, k=rng.randint(1, 3)):
            damage(case)
        if rng.random() < 0.5:
            case.store_inputs()
        if message := internal_error(case.model, case.feed):
            bugs.append(f"seed {seed}: {message}\n{helper.printable_graph(case.model.graph)}")
    assert not bugs, "\n".join(bugs)


def test_a_quantised_matmul_of_scalars_is_refused():
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, []) for name in "ab"]
    node = helper.make_node("MatMulInteger", ["a", "b"], ["y"])
    graph = helper.make_graph([node], "g", inputs, [helper.make_empty_tensor_value_info("y")])
    with pytest.raises(whaam.Error, match="cannot multiply a scalar"):
        whaam.Session(helper.make_model(graph)).run({"a": np.uint8(1), "b": np.uint8(2)})


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = ReduceSum(x, axes)", 11, "an input only since opset 13"),
        ("y = Squeeze(x, axes)", 11, "an input only since opset 13"),
        ("y = Softmax <axis = 0, axis = 1> (x)", 20, "'axis' is given twice"),
        ("y = Constant <value_int = 1, value_float = 2.0> ()", 20, "one value"),
        ("y = com.microsoft.FastGelu(x, , x)", 20, "input 2, 'x', is not supported"),
        (
            "y = com.microsoft.Attention <num_heads = 1, qkv_hidden_sizes = [2, 2]> (x, w)",
            20,
            "qkv_hidden_sizes needs 3",
        ),
        (
            """y = ai.onnx.ml.Imputer
                   <imputed_value_floats = [1.0], imputed_value_int64s = [2]> (x)""",
            20,
            "only one of the attributes",
        ),
        (
            """y = ai.onnx.ml.SVMRegressor <n_supports = 1, support_vectors = [1.0, 1.0],
                   kernel_type = "POLY", kernel_params = [1.0], coefficients = [1.0],
                   rho = [0.0]> (rows)""",
            20,
            "kernel_params needs 3",
        ),
    ],
)
def test_what_could_change_a_result_is_never_passed_over(body, opset, message):
    feed = {"x": np.ones((1, 3, 2), np.float32), "rows": np.ones((3, 2), np.float32)}
    model = build(body, feed, opset=opset, axes=np.array([0]), w=np.ones((2, 6), np.float32))
    with pytest.raises(whaam.Error, match=message):
        whaam.Session(model).run(feed)


def test_the_mode_of_padding_means_the_same_in_any_letter_case():
    feed = {"x": np.float32([[[1, 2, 3]]])}
    body = 'y = ConvTranspose <auto_pad = "{}", strides = [2]> (x, w)'
    w = np.float32([[[1, 10, 100]]])
    expected = run_in_onnxruntime(build(body.format("SAME_UPPER"), feed, w=w), feed)["y"]
    found = whaam.Session(build(body.format("same_upper"), feed, w=w)).run(feed)["y"]
    np.testing.assert_array_equal(found, expected)


def test_an_old_batch_norm_in_test_mode_has_no_statistics_to_give():
    feed = {"x": np.float32([[1, 2], [3, 6]])}
    body = "y, mean, var = BatchNormalization <is_test = 1> (x, ones, ones, ones, ones)"
    with pytest.raises(whaam.Error, match="output 1"):
        whaam.Session(build(body, feed, opset=6, ones=np.ones(2, np.float32)))
