"""ONNX's own node tests."""

import contextlib
import re
from collections import defaultdict

import onnx
import pytest
import whaam
from helpers import run_in_onnxruntime
from node_cases import all_cases, as_value, assert_same, expected_of, feed_of

EXCEPTIONS = {
    r"bernoulli.*|training_dropout(_default)?(_mask)?": "It expects NumPy's own random stream.",
    r"logsoftmax_small_log_probability_.*_expanded.*": (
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
# These are random, use what the older opsets leave undefined, or fail in ONNX Runtime as they are.
UNSETTLED = (
    r"bernoulli|training_dropout|random|FLOAT8|scatter.*_mean|onehot_(negative|out_of)"
    r"|dft_|mvn_zero|averagepool_1d_dilations_same"
)
VERSIONS = defaultdict(list)
for schema in onnx.defs.get_all_schemas_with_history():
    VERSIONS[schema.name].append(schema.since_version)


def check(case, device, expected):
    outputs = whaam.Session(case.model, device=device).run(feed_of(case))
    for name, want in expected.items():
        assert_same(outputs[name], want, case.rtol, case.atol)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_all_pass_but_the_listed_exceptions(device):
    failures = {}
    for case in all_cases():
        try:
            check(case, device, expected_of(case))
        except (AssertionError, whaam.Error) as failure:
            failures[case.name.removeprefix("test_")] = " ".join(str(failure).split())[:300]
    assert len(failures) <= 0.02 * len(all_cases())
    excused = re.compile("|".join(EXCEPTIONS))
    assert not {name: why for name, why in failures.items() if not excused.fullmatch(name)}


def test_pooling_with_ceil_mode_agrees_with_onnx_runtime():
    cases = [case for case in all_cases() if "averagepool_3d_dilations_large" in case.name]
    assert cases
    for case in cases:
        check(case, "cpu", run_in_onnxruntime(case.model, feed_of(case)))


def test_the_backend_runs_models_and_nodes():
    case = next(case for case in all_cases() if case.name == "test_sub")
    inputs, (want,) = case.data_sets[0]
    assert whaam.backend.supports_device("CPU")
    assert not whaam.backend.supports_device("TPU")
    assert whaam.backend.is_compatible(case.model) and not whaam.backend.is_compatible(b"no model")
    assert (whaam.backend.prepare(case.model).run(inputs)["z"] == want).all()
    assert (whaam.backend.run_model(case.model, feed_of(case))[0] == want).all()
    assert (whaam.backend.run_node(case.model.graph.node[0], inputs)[0] == want).all()


def older_forms(case):
    """The model in each earlier opset in which its op was different, and is still valid."""
    (node,), newest = case.model.graph.node, case.model.opset_import[0].version
    for version in VERSIONS[node.op_type]:
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        model.opset_import[0].version, model.ir_version = version, min(model.ir_version, 10)
        with contextlib.suppress(onnx.checker.ValidationError):
            onnx.checker.check_model(model)
            yield from [model] * (version < newest)


def test_older_opsets_agree_with_onnx_runtime():
    compared, failures = 0, {}
    for case in all_cases():
        if len(case.model.graph.node) > 1 or re.search(UNSETTLED, case.name):
            continue
        for model in older_forms(case):
            try:
                expected = run_in_onnxruntime(model, feed_of(case))
            except Exception:  # It lacks this version or type, and has no one class of errors.
                continue
            try:
                outputs = whaam.Session(model).run(feed_of(case))
                for name, want in expected.items():
                    assert_same(outputs[name], as_value(want), 2e-3, 1e-5)
                compared += 1
            except (AssertionError, whaam.Error) as failure:
                failures[case.name, model.opset_import[0].version] = " ".join(str(failure).split())
    assert not failures
    assert compared >= 1500
