"""The domain ai.graphcore against NumPy, and its gradients against NumPy's finite differences."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
import popart_references as references
import pytest
import whaam
import whaam.popart as popart
from helpers import normal
from popart_helpers import GRADIENT, run, session_of, sum_loss
from popart_references import scatter_reduce, sigmoid, softmax, with_rows

SUM = popart.ReductionType.Sum
MEAN = popart.ReductionType.Mean
NO_REDUCTION = popart.ReductionType.NoReduction

X = normal(3, 4)
Y = normal(3, 4, seed=1)
CUBE = normal(2, 4, 5)
BITS = np.int32([5, -3, 0, 1 << 20])
OTHER_BITS = BITS[::-1] + 6
# For each element of X, a column of three.
COLUMNS = np.int32([[0, 2, 2, 0], [1, 1, 1, 1], [2, 0, 2, 2]])
PROBABILITIES = softmax(X)
LABELS = np.uint32([3, 0, 1])
# Log-probabilities for four frames, two sequences and three classes.
FRAMES = np.log(softmax(normal(4, 2, 3)))
# The frames, the targets, the number of frames of each sequence and the length of each target.
CTC_INPUTS = [FRAMES, np.uint32([[1, 1], [2, 0]]), np.uint32([4, 3]), np.uint32([2, 1])]
# The sequences, the weights, the biases and the first state.
LSTM_INPUTS = [normal(3, 2, 3), normal(4, 5, 2), normal(4, 2), normal(2, 2, 2)]
# A source and a target, and for each run of rows its length and its offset in both.
SEQUENCE_SLICE_INPUTS = [
    normal(5, 2),
    normal(6, 2),
    np.uint32([2, 0, 1]),
    np.uint32([3, 0, 0]),
    np.uint32([0, 5, 4]),
]
TWO_ROWS = {"axes": [0], "sizes": [2]}


class Case(NamedTuple):
    name: str
    # Takes a builder and the names of the inputs. Adds the op, and returns its output or a list.
    add_op: Callable
    inputs: list
    # Takes the inputs, and returns the expected output or a tuple of them.
    reference: Callable


def op(method, *settings, **named):
    """An ``add_op`` that calls one method of ``aiGraphcore`` on all inputs."""
    return lambda builder, inputs: getattr(builder.aiGraphcore, method)(inputs, *settings, **named)


def add_init(builder, inputs):
    return builder.aiGraphcore.init([2], popart.DataType.INT32, popart.InitType.Zero)


def add_two_convolutions(builder, inputs):
    return builder.aiGraphcore.multiconv(
        [inputs[:3], inputs[3:]],
        inDilations=[[1, 1], [2]],
        pads=[[1, 0, 0, 1], [0, 0]],
        outPads=[[0] * 4, [1, 2]],
        strides=[[2, 1], [1]],
    )


def add_softmax_and_nll(builder, inputs, **settings):
    logits, labels = inputs
    return builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([logits]), labels], **settings)


def add_two_calls(builder, inputs):
    """The callee gives ``sin(x) * y``, and reads ``y`` from the graph around it."""
    x, y = inputs
    callee = builder.createSubgraphBuilder()
    sine = callee.aiOnnx.sin([callee.addUntypedInputTensor()])
    callee.addOutputTensor(callee.aiOnnx.mul([sine, y]))
    once = builder.aiGraphcore.call([x], 1, callee)
    return builder.aiGraphcore.call(once, 1, callee)


def add_packed_block(builder, inputs):
    """Multiplies each sequence by its sum, and packs the results as the input is packed."""
    data, offsets, lengths = inputs
    callback = builder.createSubgraphBuilder()
    sequence = callback.addUntypedInputTensor()
    total = callback.aiOnnx.reducesum([sequence], [1])
    callback.addOutputTensor(callback.aiOnnx.mul([sequence, total]))
    return builder.aiGraphcore.packedDataBlock(
        [data, offsets, lengths, offsets, lengths], [3], 7, 1, callback
    )


def packed_block(data, offsets, lengths):
    result = np.zeros_like(data)
    for offset, length in zip(offsets, lengths, strict=True):
        rows = slice(offset, offset + length)
        result[rows] = data[rows] * data[rows].sum(0)
    return result


def elementwise_cases():
    yield Case("gelu", op("gelu"), [X], references.gelu_tanh)
    yield Case("geluerf", op("geluerf"), [X], references.gelu_erf)
    yield Case("swish", op("swish"), [X], lambda x: x * sigmoid(x))
    yield Case("expm1", op("expm1"), [X], np.expm1)
    yield Case("log1p", op("log1p"), [abs(X)], np.log1p)
    yield Case("round", op("round"), [X * 3], np.round)
    yield Case("nearbyint", op("nearbyint"), [X * 3], np.round)
    yield Case("atan2", op("atan2"), [X, Y[0]], np.arctan2)
    yield Case("fmod", op("fmod"), [X * 3, Y], np.fmod)
    yield Case("remainder", op("remainder"), [X * 3, Y], np.remainder)
    yield Case("integer remainder", op("remainder"), [BITS, np.int32([-3])], np.remainder)
    yield Case("not", op("bitwisenot"), [BITS.astype(np.uint32)], np.invert)
    yield Case("and", op("bitwiseand"), [BITS, OTHER_BITS], np.bitwise_and)
    yield Case("or", op("bitwiseor"), [BITS, OTHER_BITS], np.bitwise_or)
    yield Case("xor", op("bitwisexor"), [BITS, OTHER_BITS], np.bitwise_xor)
    yield Case("xnor", op("bitwisexnor"), [BITS, OTHER_BITS], lambda a, b: ~(a ^ b))
    yield Case("nop", op("nop"), [X], lambda x: x)
    yield Case("tensorremap", op("tensorremap"), [X], lambda x: x)
    yield Case("printtensor", op("printtensor"), [X], lambda x: x)
    yield Case("scale", op("scale", -2), [X], lambda x: -2 * x)
    yield Case("scaledadd", op("scaledadd", 2, 3), [X, Y], lambda a, b: 2 * a + 3 * b)
    yield Case(
        "scaledadd by inputs",
        op("scaledadd"),
        [X, Y, X[0, 0], Y[0, :1]],
        lambda a, b, scale_a, scale_b: scale_a * a + scale_b * b,
    )
    counters = np.uint32([0, 2, 4])
    yield Case("incrementmod", op("incrementmod", 3, 5), [counters], lambda x: (x + 3) % 5)
    yield Case("float incrementmod", op("incrementmod", 3, 2), [X], lambda x: np.fmod(x + 3, 2))


def movement_cases():
    yield Case("reshape", op("reshape", [2, -1]), [X], lambda x: x.reshape(2, 6))
    yield Case("slice", op("slice", [9], [1], [1]), [X], lambda x: x[:, 1:])
    yield Case("reverse", op("reverse", [2, 0]), [CUBE], lambda x: x[::-1, :, ::-1])
    yield Case("subsample", op("subsample", [1, 3, 2]), [CUBE], lambda x: x[:, ::3, ::2])
    yield Case(
        "depthtospace",
        op("depthtospace", 2, "CRD"),
        [normal(1, 8, 1, 1)],
        lambda x: x.reshape(1, 2, 2, 2),
    )
    yield Case("init", add_init, [], lambda: np.uint32([0, 0]))
    yield Case(
        "dynamicslice", op("dynamicslice", **TWO_ROWS), [X, np.uint32([1])], lambda x, _: x[1:]
    )
    yield Case(
        "dynamicupdate",
        op("dynamicupdate", **TWO_ROWS),
        [X, np.uint32([1]), Y[:2]],
        lambda x, _, update: with_rows(x, [1, 2], update),
    )
    # This window starts in the last row, and wraps around.
    yield Case(
        "dynamicadd",
        op("dynamicadd", **TWO_ROWS),
        [X, np.uint32([2]), Y[:2]],
        lambda x, _, update: with_rows(x, [2, 0], x[[2, 0]] + update),
    )
    yield Case(
        "dynamiczero",
        op("dynamiczero", **TWO_ROWS),
        [X, np.uint32([0])],
        lambda x, _: with_rows(x, [0, 1], 0),
    )
    yield Case(
        "sequenceslice",
        op("sequenceslice"),
        SEQUENCE_SLICE_INPUTS,
        lambda source, target, *_: with_rows(target, [0, 1, 4], source[[3, 4, 0]]),
    )
    yield Case(
        "sequenceslice into zeros",
        op("sequenceslice", 1),
        SEQUENCE_SLICE_INPUTS,
        lambda source, target, *_: with_rows(target * 0, [0, 1, 4], source[[3, 4, 0]]),
    )
    yield Case(
        "groupedgather",
        op("groupedgather", 2, 2),
        [CUBE, np.uint32([[4, 0, 4], [1, 2, 3]])],
        lambda x, indices: np.stack([x[0][:, indices[0]], x[1][:, indices[1]]]),
    )


def scatter_cases():
    reductions = {
        "Sum": partial(scatter_reduce, combine=np.add),
        "Max": partial(scatter_reduce, combine=max),
        "Min": partial(scatter_reduce, combine=min),
        "Mul": partial(scatter_reduce, combine=np.multiply, empty=1),
        "NoReduction": partial(scatter_reduce, combine=lambda old, new: new),
    }
    for name, reference in reductions.items():
        add_op = op("scatterreduce", 3, 1, popart.ScatterReduction[name])
        yield Case(f"scatterreduce {name}", add_op, [X, COLUMNS], reference)
        yield Case(f"scatterreduce {name} into", add_op, [X, COLUMNS, normal(3, 3)], reference)
    yield Case(
        "scatterreduce by rows",
        op("scatterreduce", 3, 1, popart.ScatterReduction.Max),
        [X, COLUMNS[0]],
        lambda x, columns: reductions["Max"](x, np.tile(columns, (3, 1))),
    )
    yield Case(
        "scatterreduce of a part",
        op("scatterreduce", 3, 1, enable_index_broadcast=0),
        [X, COLUMNS[:, :2]],
        reductions["Sum"],
    )
    yield Case(
        "groupedscatterreduce",
        op("groupedscatterreduce", 3, 1, group_size=3),
        [X[..., None], COLUMNS],
        lambda x, columns: reductions["Sum"](x[..., 0], columns)[..., None],
    )


def ordering_cases():
    yield Case(
        "reducemedian",
        op("reducemedian", [1], 0),
        [X],
        lambda x: (np.sort(x)[:, 1], np.argsort(x)[:, 1]),
    )
    yield Case(
        "reducemedian of all",
        op("reducemedian"),
        [X],
        lambda x: ([[np.sort(x, None)[5]]], [[np.argsort(x, None)[5]]]),
    )
    yield Case("sort", op("sort", 0, 1), [X], lambda x: (-np.sort(-x, 0), np.argsort(-x, 0)))
    for side in ("left", "right"):
        yield Case(
            f"bucketize {side}",
            op("bucketize", side == "right"),
            [COLUMNS - 1, np.int32([-1, 0, 0, 4, 5])],
            lambda x, boundaries, side=side: np.searchsorted(boundaries, x, side),
        )


def layer_cases():
    scale, bias = X[:2]
    yield Case(
        "batchnormalization",
        op("batchnormalization", 5),
        [CUBE, scale, bias, Y[0], abs(Y[1])],
        references.batch_norm,
    )
    yield Case(
        "groupnormalization",
        op("groupnormalization", 2),
        [CUBE, scale, bias],
        partial(references.group_norm, groups=2),
    )
    yield Case(
        "layer norm",
        op("groupnormalization", 1),
        [Y, scale, bias],
        partial(references.group_norm, groups=1),
    )
    yield Case(
        "normalize_image",
        op("normalize_image", 0.5),
        [normal(2, 2, 3), X[:, 0], Y[:, 0]],
        lambda x, offsets, scales: np.pad((x / 2 - offsets) * scales, [(0, 0), (0, 0), (0, 1)]),
    )
    yield Case(
        "multiconv",
        add_two_convolutions,
        [normal(1, 2, 3, 3), normal(3, 2, 2, 2), normal(3), normal(1, 1, 4), normal(1, 1, 3)],
        references.two_convolutions,
    )
    yield Case("lstm", op("lstm"), LSTM_INPUTS, references.lstm)
    yield Case("lstm with lengths", op("lstm"), [*LSTM_INPUTS, np.uint32([3, 1])], references.lstm)
    yield Case(
        "last of an lstm", op("lstm", 0), [*LSTM_INPUTS, np.uint32([2, 3])], references.last_of_lstm
    )
    for degree in (1, 2, 3):
        yield Case(
            f"splinebasis {degree}",
            op("splinebasis", degree),
            [sigmoid(normal(3, 2)), np.int32([5, 4]), np.uint8([1, 0])],
            partial(references.spline_basis, degree=degree),
        )
    yield Case(
        "splineweighting",
        op("splineweighting"),
        [normal(3, 2), normal(3, 2, 5), X, COLUMNS],
        lambda x, weights, basis, indices: np.einsum("ei,esio,es->eo", x, weights[indices], basis),
    )


def loss_cases():
    yield Case("l1loss", op("l1loss", 0.3), [X], lambda x: 0.3 * abs(x).mean())
    yield Case("l1loss of each", op("l1loss", 2, NO_REDUCTION), [X], lambda x: 2 * abs(x))
    yield Case("identityloss", op("identityloss", SUM), [X], np.sum)
    yield Case(
        "nllloss",
        op("nllloss", NO_REDUCTION),
        [PROBABILITIES, LABELS],
        lambda probabilities, labels: -np.log(probabilities[range(3), labels]),
    )
    yield Case(
        "nllloss of logarithms",
        op("nllloss", SUM, None, True),
        [X, LABELS],
        lambda x, labels: -x[range(3), labels].sum(),
    )
    # The second row has the label that is ignored.
    yield Case(
        "nllloss after a softmax",
        partial(add_softmax_and_nll, reduction=MEAN, ignoreIndex=0),
        [X, LABELS],
        lambda x, _: -np.log(softmax(x)[[0, 2], [3, 1]]).mean(),
    )
    yield Case("ctcloss", op("ctcloss", NO_REDUCTION), CTC_INPUTS, references.ctc_losses)
    yield Case("mean ctcloss", op("ctcloss"), CTC_INPUTS, references.mean_ctc_loss)
    # The first target is [1, 1], which needs a blank in between and so does not fit two frames.
    frames, targets, _, target_lengths = CTC_INPUTS
    yield Case(
        "impossible ctcloss",
        op("ctcloss", SUM, zeroInfinity=True),
        [frames, targets, np.uint32([2, 3]), target_lengths],
        references.ctc_loss_without_first,
    )
    yield Case(
        "ctcbeamsearchdecoder",
        op("ctcbeamsearchdecoder", top_paths=2),
        [FRAMES, np.uint32([4, 3])],
        references.two_likeliest_labellings,
    )


def subgraph_and_collective_cases():
    yield Case("call", add_two_calls, [X, Y], lambda x, y: np.sin(np.sin(x) * y) * y)
    yield Case(
        "packedDataBlock",
        add_packed_block,
        [normal(7, 2), np.uint32([0, 3]), np.uint32([2, 3])],
        packed_block,
    )
    yield Case("replicatedallreduce alone", op("replicatedallreduce"), [X], lambda x: x)
    yield Case("replicatedreducescatter alone", op("replicatedreducescatter"), [X], np.ravel)


CASES = [
    *elementwise_cases(),
    *movement_cases(),
    *scatter_cases(),
    *ordering_cases(),
    *layer_cases(),
    *loss_cases(),
    *subgraph_and_collective_cases(),
]
# The ops that have tests of their own below.
TESTED_APART = {"Abort", "CopyVarUpdate", "Detach", "ShapedDropout"}


def is_float(array):
    return array.dtype.kind == "f"


def has_gradient(case):
    return bool(case.inputs) and is_float(case.inputs[0]) and case.name != "ctcbeamsearchdecoder"


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


def build_model(add_op, inputs):
    """A builder with the op, a feed for its inputs ``x0``, ``x1`` and so on, and its outputs."""
    builder = popart.Builder(opsets={"ai.onnx": 11})
    feed = {}
    for position, array in enumerate(inputs):
        name = builder.addInputTensor(popart.TensorInfo(array), f"x{position}")
        feed[name] = np.asarray(array)
    outputs = add_op(builder, list(feed))
    if isinstance(outputs, str):
        outputs = [outputs]
    for name in outputs:
        builder.addOutputTensor(name)
    return builder, feed, outputs


def reference_outputs(case, inputs):
    """What a case's reference gives, in double precision."""
    widened = [array.astype(float) if is_float(array) else array for array in inputs]
    results = case.reference(*widened)
    if not isinstance(results, tuple):
        results = [results]
    return [np.asarray(result) for result in results]


def test_every_op_has_a_case():
    tested = set()
    for case in CASES:
        builder, _, _ = build_model(case.add_op, case.inputs)
        graph = onnx.load_from_string(builder.getModelProto()).graph
        tested |= {node.op_type for node in graph.node}
    supported = popart.getSupportedOperations()
    op_types = {operation.type for operation in supported if operation.domain == "ai.graphcore"}
    assert op_types - tested == TESTED_APART


def test_definitions_describe_the_nodes_of_all_cases():
    definitions = popart.getSupportedOperationsDefinition(False)
    for case in CASES:
        builder, _, _ = build_model(case.add_op, case.inputs)
        node = onnx.load_from_string(builder.getModelProto()).graph.node[-1]
        definition = definitions[popart.OperatorIdentifier(node.domain, node.op_type, 1)]
        assert {attribute.name for attribute in node.attribute} <= definition.attributes.keys()
        for names, operands in [(node.input, definition.inputs), (node.output, definition.outputs)]:
            for position, name in enumerate(filter(None, names)):
                operand = operands[min(position, len(operands) - 1)]
                info = popart.TensorInfo(np.dtype(builder.getTensorDtypeString(name)), [])
                assert info.dataType() in operand.supportedTensors, (case.name, operand.name)


def test_definitions_follow_the_versions_of_a_standard_op():
    definitions = popart.getSupportedOperationsDefinition(False)
    old = definitions[popart.OperatorIdentifier("ai.onnx", "Clip", 6)]
    new = definitions[popart.OperatorIdentifier("ai.onnx", "Clip", 12)]
    assert list(old.attributes) == ["max", "min"]
    assert [operand.name for operand in new.inputs] == ["input", "min", "max"]
    assert popart.DataType.INT32 not in old.inputs[0].supportedTensors
    assert popart.DataType.INT32 in new.inputs[0].supportedTensors


@each_of(CASES)
def test_values(case):
    builder, feed, outputs = build_model(case.add_op, case.inputs)
    results = [run(session_of(builder, outputs), **feed)]
    for device in ("cpu", "reference"):
        results.append(whaam.Session(builder.getModelProto(), device=device).run(feed))

    for name, expected in zip(outputs, reference_outputs(case, case.inputs), strict=True):
        for found in results:
            assert list(found[name].shape) == builder.getTensorShape(name) == list(expected.shape)
            np.testing.assert_allclose(found[name], expected, rtol=1e-5, atol=2e-6)


@each_of([case for case in CASES if has_gradient(case)])
def test_gradients(case):
    builder, feed, outputs = build_model(case.add_op, case.inputs)
    # The loss weighs each element of each float output by a random factor.
    factors = {}
    terms = []
    for name in outputs:
        if builder.getTensorDtypeString(name) == "float32":
            factors[name] = np.asarray(normal(*builder.getTensorShape(name), seed=7))
            weighted = builder.aiOnnx.mul([name, builder.aiOnnx.constant(factors[name])])
            terms.append(sum_loss(builder, weighted))
    loss = builder.aiOnnx.sum(terms)
    float_inputs = [name for name, array in feed.items() if is_float(array)]
    found = run(session_of(builder, [GRADIENT + name for name in float_inputs], loss), **feed)

    def loss_after_moving(name, index, change):
        moved = feed[name].astype(float)
        moved[index] += change
        inputs = (feed | {name: moved}).values()
        results = dict(zip(outputs, reference_outputs(case, inputs), strict=True))
        return sum((results[output] * factor).sum() for output, factor in factors.items())

    for name in float_inputs:
        slopes = []
        for index in np.ndindex(feed[name].shape):
            rise = loss_after_moving(name, index, 1e-6) - loss_after_moving(name, index, -1e-6)
            slopes.append(rise / 2e-6)
        np.testing.assert_allclose(found[GRADIENT + name].ravel(), slopes, rtol=1e-4, atol=1e-5)


def test_halves_round_away_from_zero_or_to_even():
    def add_both(builder, inputs):
        return [builder.aiGraphcore.round(inputs), builder.aiGraphcore.nearbyint(inputs)]

    x = np.float32([-2.5, -0.5, 0.49999997, 0.5, 1.5, 8388609])
    builder, feed, [away_from_zero, to_even] = build_model(add_both, [x])
    found = run(session_of(builder, [away_from_zero, to_even]), **feed)
    assert found[away_from_zero].tolist() == [-3, -1, 0, 1, 2, 8388609]
    assert found[to_even].tolist() == np.round(x).tolist()


def test_atan2_on_the_axes_and_at_infinity():
    special = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, 1e-30, np.nan])
    y, x = np.meshgrid(special, special)
    builder, feed, [angle] = build_model(op("atan2"), [y, x])
    found = run(session_of(builder, [angle]), **feed)
    np.testing.assert_allclose(found[angle], np.arctan2(y, x), rtol=1e-6)


def test_a_tiny_probability_bounds_the_loss_and_keeps_its_gradient():
    logits = np.float32([[0, -50]])
    builder, feed, [loss] = build_model(add_softmax_and_nll, [logits, np.uint32([1])])
    found = run(session_of(builder, [loss, GRADIENT + "x0"], loss), **feed)
    assert found[loss] == pytest.approx(-math.log(1e-7))
    assert found[GRADIENT + "x0"].tolist() == [[1, -1]]


def test_detach_stops_the_gradient():
    def add_square(builder, inputs):
        detached = builder.aiGraphcore.detach(inputs)
        return sum_loss(builder, builder.aiOnnx.mul([inputs[0], detached]))

    builder, feed, [loss] = build_model(add_square, [X])
    found = run(session_of(builder, [loss, GRADIENT + "x0"], loss), **feed)
    assert found[loss] == pytest.approx((X * X).sum())
    np.testing.assert_array_equal(found[GRADIENT + "x0"], X)


def test_shaped_dropout_shares_its_mask_and_is_off_in_inference():
    x = normal(400, 3)
    builder, feed, [y] = build_model(op("shapeddropout", [400, 1], 0.25), [x])
    session = session_of(builder, [y, GRADIENT + "x0"], sum_loss(builder, y))
    session.setRandomSeed(0)
    found = run(session, **feed)
    is_kept = np.broadcast_to(found[y][:, :1] != 0, x.shape)
    assert is_kept.mean() == pytest.approx(0.75, abs=0.08)
    np.testing.assert_allclose(found[y], x * is_kept / 0.75, rtol=1e-6)
    np.testing.assert_allclose(found[GRADIENT + "x0"], is_kept / 0.75, rtol=1e-6)
    np.testing.assert_array_equal(run(session_of(builder, [y]), **feed)[y], x)


def test_a_variable_is_overwritten_in_each_micro_batch():
    builder = popart.Builder()
    counter = builder.addInitializedInputTensor(np.uint32([0]))
    incremented = builder.aiGraphcore.incrementmod([counter], 1, 3)
    builder.aiGraphcore.copyvarupdate([counter, incremented])
    found = run(session_of(builder, [counter], steps=4))
    assert found[counter].ravel().tolist() == [1, 2, 0, 1]


@pytest.mark.parametrize("is_in_branch", [False, True])
def test_abort_stops_a_run_though_nothing_reads_it(is_in_branch):
    builder, _, [y] = build_model(op("nop"), [X])
    stops = builder.addInputTensor("BOOL", [], "stops")
    if is_in_branch:
        else_branch = builder.createSubgraphBuilder()
        then_branch = builder.createSubgraphBuilder()
        then_branch.aiGraphcore.abort()
        for branch in (else_branch, then_branch):
            branch.addInputTensorFromParentGraph(y)
            branch.addOutputTensor(branch.aiOnnx.identity([y]))
        [y] = builder.aiOnnx.logical_if([stops], 1, else_branch, then_branch)
    else:
        builder.aiGraphcore.abort([stops])

    session = session_of(builder, [y])
    np.testing.assert_array_equal(run(session, x0=X, stops=np.array(False))[y], X)
    with pytest.raises(popart.popart_exception, match="aborted"):
        run(session, x0=X, stops=np.array(True))


def test_tensors_and_gradients_are_printed(capfd):
    x = np.float32([[1, 2], [3, 4]])
    builder, feed, [y] = build_model(op("printtensor", title="seen", digits=1), [x])
    unread = builder.aiOnnx.constant(np.arange(9))
    builder.aiGraphcore.printtensor(
        [unread], title="unread", summariseThreshold=4, edgeItems=2, separator=","
    )
    run(session_of(builder, [GRADIENT + "x0"], sum_loss(builder, y)), **feed)
    printed = capfd.readouterr().err
    assert "seen: [[1.0 2.0] \n[3.0 4.0]]" in printed
    assert "seen_gradient: [[1.0 1.0]" in printed
    assert "unread: [0,1,...,7,8]" in printed


def add_resize_with_scales_and_sizes(sizes):
    def add_op(builder, inputs):
        settings = [np.float32([]), np.float32([1, 2]), np.int64(sizes)]
        return builder.aiOnnx.resize([*inputs, *map(builder.aiOnnx.constant, settings)])

    return add_op


def test_a_resize_may_have_scales_and_sizes_that_agree():
    builder, feed, [y] = build_model(add_resize_with_scales_and_sizes([3, 8]), [X])
    np.testing.assert_array_equal(run(session_of(builder, [y]), **feed)[y], X.repeat(2, 1))


def test_the_gradient_of_a_saturated_lstm_gate_is_precise():
    # The gates are i, o, f and c. Only o reads x, and the biases make the cell 1.
    x = np.linspace(4, 12, 1000, dtype=np.float32).reshape(1, -1, 1)
    weights = np.float32([0, 1, 0, 0]).reshape(1, 4, 1)
    biases = np.float32([[30, 0, 0, 30, 0, 0, 0, 0]])
    inputs = [x, weights, weights * 0, biases]
    builder, feed, [y] = build_model(lambda builder, names: builder.aiOnnx.lstm(names, 1), inputs)
    [found] = run(session_of(builder, [GRADIENT + "x0"], sum_loss(builder, y)), **feed).values()
    gate = sigmoid(x.astype(float))
    # Half the gap between the floats below 1 is 3e-8.
    np.testing.assert_allclose(found, np.tanh(1) * gate * (1 - gate), rtol=0, atol=3e-8)


def sequence_slice_inputs(source_offsets, target_offsets):
    source, target, lengths, _, _ = SEQUENCE_SLICE_INPUTS
    return [source, target, lengths, np.uint32(source_offsets), np.uint32(target_offsets)]


@pytest.mark.parametrize(
    ("add_op", "inputs", "message"),
    [
        (op("nllloss"), [PROBABILITIES, np.uint32([0, 4, 1])], "index 4 is out of range"),
        (op("scatterreduce", 2), [X, COLUMNS], "index 2 is out of range"),
        (op("sequenceslice"), sequence_slice_inputs([4, 0, 0], [0, 5, 4]), "outside the rows"),
        (op("sequenceslice"), sequence_slice_inputs([3, 0, 0], [0, 5, 1]), "overlap"),
        (add_packed_block, [normal(7, 2), np.uint32([0, 3]), np.uint32([2, 4])], "longer than"),
        (add_resize_with_scales_and_sizes([3, 4]), [X], "scales and the sizes disagree"),
        (op("subsample", [0, 1]), [X], "stride above 0"),
        (op("lstm"), [LSTM_INPUTS[0], normal(4, 4, 2)], "needs the shape"),
    ],
)
def test_bad_input_is_named(add_op, inputs, message):
    builder, feed, outputs = build_model(add_op, inputs)
    with pytest.raises(popart.popart_exception, match=message):
        run(session_of(builder, outputs), **feed)


def test_departures_from_the_standard_hold_only_in_these_sessions():
    def add_ops(builder, inputs):
        x, signal, kernel = inputs
        body = builder.createSubgraphBuilder()
        body.addOutputTensor(body.aiOnnx.neg([body.addUntypedInputTensor()]))
        [scanned] = builder.aiOnnx.scan([x], 1, body, 1, scan_output_axes=[1])
        summed_over_no_axes = builder.aiOnnx.reducesum([x], [], 0)
        with_odd_pad = builder.aiOnnx.convtranspose([signal, kernel], output_shape=[2])
        return [summed_over_no_axes, scanned, with_odd_pad]

    inputs = [X, np.float32([[[1, 2]]]), np.float32([[[1, 10]]])]
    builder, feed, outputs = build_model(add_ops, inputs)

    def assert_outputs(found, expected):
        for name, value in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(found[name], np.float32(value), rtol=1e-6, strict=True)

    in_popart = run(session_of(builder, outputs), **feed)
    assert_outputs(in_popart, [X, -X.reshape(1, 12), [[[1, 12]]]])
    in_the_standard = whaam.Session(builder.getModelProto()).run(feed)
    assert_outputs(in_the_standard, [X.sum(), -X.T, [[[12, 20]]]])


def test_mixed_types_that_popart_takes():
    def add_ops(builder, inputs):
        logits, int32_labels, halves, float32_scale = inputs
        int64_predictions = builder.aiOnnx.argmax([logits], 1, 0)
        is_correct = builder.aiOnnx.equal([int64_predictions, int32_labels])
        return [is_correct, builder.aiOnnx.mul([halves, float32_scale])]

    # The scale is too large for half precision, and the products are not.
    inputs = [X, X.argmax(1).astype(np.int32), np.float16([0.01, 0.02]), np.float32(1e5)]
    builder, feed, outputs = build_model(add_ops, inputs)
    is_correct, scaled = run(session_of(builder, outputs), **feed).values()
    assert is_correct.all()
    np.testing.assert_allclose(scaled, np.float16([1000, 2000]), rtol=1e-3, strict=True)
