"""ONNX's own node tests: each gives the expected outputs, or is refused as unsupported."""

import re
import warnings

import numpy as np
import onnx
import pytest
import whaam
from helpers import run_in_onnxruntime, store_inputs
from onnx.backend.test.case.node import collect_testcases
from whaam._errors import UnsupportedError

# It keeps a change from passing by refusing more.
FEWEST_PASSING = 700
# Its stored result pads both ends for ceil_mode, so ONNX Runtime is the judge.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# These spell out log(1 + tiny) op by op, and still expect the tiny part to survive rounding.
IMPOSSIBLE = re.compile(r"test_logsoftmax_small_log_probability_.*_expanded")


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case, device):
    inputs, expected = ([as_array(value) for value in side] for side in case.data_sets[0])
    feed = dict(zip([value.name for value in case.model.graph.input], inputs, strict=True))
    if case.name == DISPUTED:
        expected = list(run_in_onnxruntime(case.model, feed).values())
    try:
        session = whaam.Session(case.model, device=device)
    except UnsupportedError as refusal:
        if "constant" not in str(refusal):
            raise
        # Real files store axes and steps, which these tests feed.
        settings = {name: feed.pop(name) for name in list(feed)[1:]}
        session = whaam.Session(store_inputs(case.model, settings), device=device)
    outputs = session.run(feed)
    for value, want in zip(case.model.graph.output, expected, strict=True):
        got = outputs[value.name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        is_bfloat16 = want.dtype.name == "bfloat16"
        if is_bfloat16:
            got, want = got.astype(np.float32), want.astype(np.float32)
        # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if is_bfloat16 else case.rtol
        np.testing.assert_allclose(got, want, rtol=rtol, atol=case.atol)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if not IMPOSSIBLE.match(case.name)]


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_node_tests(cases, device):
    passed, failures = 0, {}
    for case in cases:
        try:
            check(case, device)
            passed += 1
        except UnsupportedError:
            pass
        except (AssertionError, whaam.Error) as failure:
            failures[case.name] = " ".join(str(failure).split())[:300]
    assert not failures, "\n".join(f"{name}: {why}" for name, why in failures.items())
    assert passed >= FEWEST_PASSING
