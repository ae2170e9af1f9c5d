"""ONNX's own node tests, as feeds and expected values."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases


@cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_value(item) for item in value]
    return value if value is None or isinstance(value, dict) else np.asarray(value)


def named(infos, values):
    return {info.name: as_value(value) for info, value in zip(infos, values, strict=True)}


def feed_of(case):
    return named(case.model.graph.input, case.data_sets[0][0])


def expected_of(case):
    return named(case.model.graph.output, case.data_sets[0][1])


def assert_same(got, want, rtol, atol):
    """Compare as ONNX's own runner does."""
    if want is None:
        assert got is None
    elif isinstance(want, dict):
        assert sorted(got) == sorted(want)
        np.testing.assert_allclose([got[key] for key in want], list(want.values()), rtol, atol)
    elif isinstance(want, list):
        assert isinstance(got, list)
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item, rtol, atol)
    elif want.dtype.kind in "OU":
        assert (got.dtype, got.tolist()) == (object, want.tolist())
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.name == "bfloat16":
            rtol = max(rtol, 2**-6)
        if want.dtype.kind not in "biufc" or "float8" in want.dtype.name:
            got = got.astype(np.float32)
            want = want.astype(np.float32)
        np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)
