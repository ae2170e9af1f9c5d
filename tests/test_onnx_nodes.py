"""ONNX's own node tests, as they are and in the older opsets of their ops."""

from collections import defaultdict
from functools import cache

import onnx
import pytest
import whaam
from excuses import as_parameters, excuse_marks, name_of, unused_excuses
from helpers import run_in_onnxruntime
from node_cases import all_cases, as_value, assert_same, expected_of, feed_of

CASES = {name_of(case): case for case in all_cases()}
EXCUSES = {
    r"bernoulli.*|training_dropout(_default)?(_mask)?": "It expects NumPy's own random stream.",
    r"logsoftmax_small_log_probability_.*_expanded(?!_ver29).*": (
        "It spells out log(1 + tiny) op by op, and still expects the tiny part to survive rounding."
    ),
    r"dft_inverse(_opset19)?": "It expects NumPy's rounding error of 2e-7 where the result is 0.",
    r"attention_4d_causal_fp16_expanded": (
        "It allows one unit in the last place of float16, after many steps that each round."
    ),
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "Its stored result pads both ends for ceil_mode. ONNX Runtime pads only the far one."
    ),
    r"image_decoder_decode_jpeg2k_rgb": "whaam does not decode JPEG 2000.",
}
NODE_TESTS = as_parameters(all_cases(), EXCUSES)


def check(case, device, expected):
    outputs = whaam.Session(case.model, device=device).run(feed_of(case))
    for name, want in expected.items():
        assert_same(outputs[name], want, case.rtol, case.atol)


@pytest.mark.parametrize("case", NODE_TESTS)
def test_on_the_cpu(case):
    check(case, "cpu", expected_of(case))


@pytest.mark.parametrize("case", NODE_TESTS)
def test_on_the_reference(case):
    check(case, "reference", expected_of(case))


def test_few_cases_are_excused():
    excused = [test for test in NODE_TESTS if test.marks]
    assert len(excused) <= 0.02 * len(NODE_TESTS)
    assert unused_excuses(NODE_TESTS, EXCUSES) == []


def test_pooling_with_ceil_mode_agrees_with_onnx_runtime():
    cases = [case for case in all_cases() if "averagepool_3d_dilations_large" in case.name]
    assert cases
    for case in cases:
        check(case, "cpu", run_in_onnxruntime(case.model, feed_of(case)))


def test_the_backend_runs_models_and_nodes():
    case = CASES["sub"]
    inputs, (want,) = case.data_sets[0]
    assert whaam.backend.supports_device("CPU")
    assert not whaam.backend.supports_device("TPU")
    assert whaam.backend.is_compatible(case.model)
    assert not whaam.backend.is_compatible(b"no model")
    assert (whaam.backend.prepare(case.model).run(inputs)["z"] == want).all()
    assert (whaam.backend.run_model(case.model, feed_of(case))[0] == want).all()
    assert (whaam.backend.run_node(case.model.graph.node[0], inputs)[0] == want).all()


# By the name of the case and the opset.
OLDER_EXCUSES = {
    r"training_dropout(_default)?(_mask)?-\d+": "ONNX Runtime has another random stream.",
    r"cast_(no_saturate_)?FLOAT(16)?_to_FLOAT8E4M3FN-\d+": "ONNX Runtime returns float8 as uint8.",
    r"averagepool_1d_dilations_same_(upper|lower)-19": (
        "ONNX Runtime leaves the dilation out of its SAME padding."
    ),
    r"mvn_zero_variance-\d+": "ONNX Runtime divides zero by zero.",
    r"onehot_(negative|out_of_range)_indices-9": "Opset 9 gives negative indices no meaning.",
    r"scatter(_elements|nd)_mean(_integer)?-\d+": (
        "These opsets have no mean reduction, and ONNX Runtime overwrites instead."
    ),
}


def in_opset(case, opset):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.opset_import[0].version = opset
    model.ir_version = min(model.ir_version, 10)
    return model


def is_valid(model):
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError:
        return False
    return True


def older_tests():
    """Each case of one node, in each earlier opset that changed its op and in which it is valid."""
    opsets = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        opsets[schema.name].append(schema.since_version)
    tests = []
    for name, case in CASES.items():
        nodes = case.model.graph.node
        # ONNX Runtime's ten unseeded draws of a Bernoulli case would sometimes equal whaam's.
        if len(nodes) > 1 or name.startswith("bernoulli"):
            continue
        for opset in sorted(opsets[nodes[0].op_type]):
            if opset < case.model.opset_import[0].version and is_valid(in_opset(case, opset)):
                test_id = f"{name}-{opset}"
                marks = excuse_marks(test_id, OLDER_EXCUSES)
                tests.append(pytest.param(name, opset, id=test_id, marks=marks))
    return tests


OLDER_TESTS = older_tests()


@cache
def onnxruntime_outputs(name, opset):
    """None if ONNX Runtime cannot run the case in this opset."""
    case = CASES[name]
    try:
        return run_in_onnxruntime(in_opset(case, opset), feed_of(case))
    except Exception:  # It has no one class of errors.
        return None


@pytest.mark.parametrize(("name", "opset"), OLDER_TESTS)
def test_an_older_opset_agrees_with_onnx_runtime(name, opset):
    expected = onnxruntime_outputs(name, opset)
    if expected is None:
        pytest.skip("ONNX Runtime lacks this version of the op, or this type.")
    case = CASES[name]
    outputs = whaam.Session(in_opset(case, opset)).run(feed_of(case))
    # ONNX Runtime's DFT is off by over 1e-4 where the result is exactly zero.
    atol = 1e-3 if name.startswith("dft") else 1e-5
    for output, want in expected.items():
        assert_same(outputs[output], as_value(want), 2e-3, atol)


def test_enough_older_opsets_are_compared():
    compared = 0
    for test in OLDER_TESTS:
        if not test.marks and onnxruntime_outputs(*test.values) is not None:
            compared += 1
    assert compared >= 1500
    assert unused_excuses(OLDER_TESTS, OLDER_EXCUSES) == []
