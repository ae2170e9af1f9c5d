"""Files that others exported and published, against ONNX Runtime."""

import statistics
import time

import numpy as np
import onnx
import onnxruntime
import pytest
import whaam
from huggingface_hub import hf_hub_download

from bench.agreement import FORWARD_TOLERANCE, relative_error

RNG = np.random.default_rng(0)
SENTENCE = {
    "input_ids": RNG.integers(1000, 20_000, (1, 128)),
    "attention_mask": np.ones((1, 128), np.int64),
    "token_type_ids": np.zeros((1, 128), np.int64),
}
FILES = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", SENTENCE),
    "minilm_quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", SENTENCE),
    "piper": (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        {
            "input": RNG.integers(3, 60, (1, 60)),
            "input_lengths": np.array([60]),
            "scales": np.array([0, 1, 0], np.float32),
        },
    ),
    "kokoro": (
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        "onnx/model.onnx",
        {
            "input_ids": np.pad(RNG.integers(40, 70, (1, 20)), [(0, 0), (1, 1)]),
            "style": RNG.standard_normal((1, 256), np.float32) / 10,
            "speed": np.ones(1, np.float32),
        },
    ),
}
# These magnify any rounding, so ONNX Runtime's own optimisations change the output by percents:
# a quantiser rounds to the next code, and a phase is taken of bins that hold only rounding error.
# Each such tensor is compared, and then both engines go on from ONNX Runtime's value.
CUTS = {"minilm_quantized": ("DynamicQuantizeLinear", "input"), "kokoro": ("STFT", "output")}
# Kokoro's source takes the sine of thousands of radians, which float32 holds to about 1e-3.
CUT_TOLERANCE = 2e-3


def cut_open(model, op_type, side):
    """Make each tensor on that side of such a node an output, and let its readers take an input."""
    names = {getattr(node, side)[0] for node in model.graph.node if node.op_type == op_type}
    observed = onnx.ModelProto.FromString(model.SerializeToString())
    for copy in (observed, model):
        copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for node in model.graph.node:
        node.input[:] = [f"given/{name}" if name in names else name for name in node.input]
    return observed, names


def outputs_of(model, feed):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(
        zip([info.name for info in model.graph.output], session.run(None, feed), strict=True)
    )


@pytest.mark.parametrize("name", FILES)
def test_outputs_match_onnxruntime(name, show):
    model, feed, cuts = onnx.load(hf_hub_download(*FILES[name][:2])), FILES[name][2], set()
    assert all(np.isfinite(y).all() for y in whaam.Session(model).run(feed).values())
    observed, cuts = cut_open(model, *CUTS[name]) if name in CUTS else (model, cuts)
    expected = outputs_of(observed, feed)
    given = {f"given/{cut}": expected[cut] for cut in cuts}
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(key, onnx.TensorProto.FLOAT, value.shape)
        for key, value in given.items()
    )
    found = whaam.Session(model).run(feed | given)
    errors = {key: relative_error(found[key], value) for key, value in expected.items()}
    at_cuts = [errors.pop(cut) for cut in cuts]
    show(f"{max(errors.values()):.1e}, and {max(at_cuts, default=0):.1e} at {len(cuts)} cuts")
    assert max(errors.values()) <= FORWARD_TOLERANCE
    assert all(error <= CUT_TOLERANCE for error in at_cuts)


@pytest.mark.parametrize("name", FILES)
def test_repeated_runs_agree_and_are_timed(name, show):
    path, feed = hf_hub_download(*FILES[name][:2]), FILES[name][2]
    own, peer = whaam.Session(path), onnxruntime.InferenceSession(path)
    first, times = own.run(feed), [[], []]
    for _ in range(3):
        for run, taken in zip([own.run, lambda feed: peer.run(None, feed)], times, strict=True):
            # The other engine's threads spin for a while.
            time.sleep(0.3)
            end = time.perf_counter() + 0.7
            while (start := time.perf_counter()) < end:
                run(feed)
                taken.append(time.perf_counter() - start)
    ours, theirs = (statistics.median(taken) * 1e3 for taken in times)
    show(f"{ours:.1f} ms, against {theirs:.1f} ms for ONNX Runtime")
    assert all((value == first[key]).all() for key, value in own.run(feed).items())
