"""Files that others exported and published, against ONNX Runtime."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest
import whaam
from huggingface_hub import hf_hub_download

from bench.agreement import FORWARD_TOLERANCE, relative_error


@dataclass(frozen=True)
class Cut:
    """The first input or output of each node of one type, at which a model is cut open.

    Some ops magnify any rounding, so that ONNX Runtime's optimisations alone change the output by
    percents. Each such tensor is compared, and then both engines go on from ONNX Runtime's value.
    """

    op_type: str
    side: str

    def tensors_of(self, model):
        nodes = [node for node in model.graph.node if node.op_type == self.op_type]
        return {getattr(node, self.side)[0] for node in nodes}


@dataclass(frozen=True)
class Published:
    """A file on Hugging Face, and inputs for it."""

    repository: str
    file: str
    feed: dict
    cut: Cut | None = None

    def download(self):
        return hf_hub_download(self.repository, self.file)


RNG = np.random.default_rng(0)
SENTENCE = {
    "input_ids": RNG.integers(1000, 20_000, (1, 128)),
    "attention_mask": np.ones((1, 128), np.int64),
    "token_type_ids": np.zeros((1, 128), np.int64),
}
FILES = {
    "minilm": Published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", SENTENCE),
    "minilm_quantized": Published(
        "Xenova/all-MiniLM-L6-v2",
        "onnx/model_quantized.onnx",
        SENTENCE,
        # A quantiser rounds to the next code.
        Cut("DynamicQuantizeLinear", "input"),
    ),
    "piper": Published(
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        {
            "input": RNG.integers(3, 60, (1, 60)),
            "input_lengths": np.array([60]),
            "scales": np.array([0, 1, 0], np.float32),
        },
    ),
    "kokoro": Published(
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        "onnx/model.onnx",
        {
            "input_ids": np.pad(RNG.integers(40, 70, (1, 20)), [(0, 0), (1, 1)]),
            "style": RNG.standard_normal((1, 256), np.float32) / 10,
            "speed": np.ones(1, np.float32),
        },
        # A phase is taken of bins that hold only rounding error.
        Cut("STFT", "output"),
    ),
}
# Kokoro's source takes the sine of thousands of radians, which float32 holds to about 1e-3.
CUT_TOLERANCE = 2e-3


def add_outputs(model, names):
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)


def replace_with_inputs(model, tensors):
    """Let the readers of each tensor take a new input in its place, and return those inputs."""
    for node in model.graph.node:
        node.input[:] = [f"given/{name}" if name in tensors else name for name in node.input]
    feed = {f"given/{name}": value for name, value in tensors.items()}
    for name, value in feed.items():
        declared = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, value.shape)
        model.graph.input.append(declared)
    return feed


def onnxruntime_outputs(model, feed):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [output.name for output in model.graph.output]
    return dict(zip(names, session.run(None, feed), strict=True))


def time_repeatedly(run):
    """Return the milliseconds that each call took, over 0.7 seconds."""
    # The other engine's threads spin for a while.
    time.sleep(0.3)
    times = []
    end = time.perf_counter() + 0.7
    while (start := time.perf_counter()) < end:
        run()
        times.append((time.perf_counter() - start) * 1e3)
    return times


@pytest.mark.parametrize("published", FILES.values(), ids=FILES)
def test_outputs_match_onnxruntime(published, show):
    model = onnx.load(published.download())
    uncut_outputs = whaam.Session(model).run(published.feed)
    assert all(np.isfinite(output).all() for output in uncut_outputs.values())

    cuts = published.cut.tensors_of(model) if published.cut else set()
    add_outputs(model, cuts)
    expected = onnxruntime_outputs(model, published.feed)
    given = replace_with_inputs(model, {name: expected[name] for name in cuts})
    found = whaam.Session(model).run(published.feed | given)

    errors = {name: relative_error(found[name], value) for name, value in expected.items()}
    output_error = max(error for name, error in errors.items() if name not in cuts)
    cut_errors = [errors[name] for name in cuts]
    show(f"{output_error:.1e}, and {max(cut_errors, default=0):.1e} at {len(cuts)} cuts")
    assert output_error <= FORWARD_TOLERANCE
    assert all(error <= CUT_TOLERANCE for error in cut_errors)


@pytest.mark.parametrize("published", FILES.values(), ids=FILES)
def test_repeated_runs_agree_and_are_timed(published, show):
    path = published.download()
    session = whaam.Session(path)
    peer = onnxruntime.InferenceSession(path)
    first = session.run(published.feed)

    whaam_times = []
    peer_times = []
    for _ in range(3):
        whaam_times += time_repeatedly(lambda: session.run(published.feed))
        peer_times += time_repeatedly(lambda: peer.run(None, published.feed))
    whaam_ms = statistics.median(whaam_times)
    peer_ms = statistics.median(peer_times)
    show(f"{whaam_ms:.1f} ms, against {peer_ms:.1f} ms for ONNX Runtime")

    last = session.run(published.feed)
    assert all((value == first[name]).all() for name, value in last.items())
