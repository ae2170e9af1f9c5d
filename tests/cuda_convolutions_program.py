"""Checks of convolutions, which test_cuda.py runs on the stand-ins as it does cuda_program.py."""

import json
import sys
import warnings

import numpy as np
import pytest
import whaam
from cuda_program import WORKLOADS, batch_for, make_trainer
from helpers import build, make_model, normal, run_in_onnxruntime
from ranks_program import assert_close


def print_kernels(workload, precision, *switched_off):
    """Prints the name and the bytes of each kernel of a workload's step, on 256 examples."""
    model = whaam.load(WORKLOADS / f"{workload}.onnx")
    options = {"precision": precision, "passes": dict.fromkeys(switched_off, False)}
    trainer = make_trainer(model, loss=whaam.CrossEntropy("logits"), **options)
    kernels = trainer.plan(batch_for(model, 256))["kernels"]
    print(json.dumps([[kernel["name"], kernel["bytes"]] for kernel in kernels]))


def awkward_layers_agree_with_the_reference():
    """Groups, dilation, uneven padding, a line, a volume and a transposed convolution."""
    body = """
        a = Conv<group=2, dilations=[2, 1], strides=[1, 2], pads=[0, 1, 2, 0]>(x, wa, ba)
        r = Relu(a)
        t = ConvTranspose<strides=[2, 2], pads=[1, 0, 0, 1]>(r, wt, bt)
        line = Reshape(t, line_shape) l = Conv<pads=[1, 2]>(line, wl)
        volume = Reshape(t, volume_shape) v = Conv<pads=[1, 0, 0, 0, 1, 1]>(volume, wv)
        flat_l = Flatten(l) flat_v = Flatten(v) y = Concat<axis=1>(flat_l, flat_v)"""
    shapes = {"wa": (8, 2, 3, 2), "ba": (8,), "wt": (8, 4, 3, 3), "bt": (4,)}
    shapes |= {"wl": (3, 4, 3), "wv": (2, 4, 2, 2, 2)}
    weights = {name: normal(*shape) / 3 for name, shape in shapes.items()}
    feed = {"x": normal(2, 4, 6, 7)}
    model = build(body, feed, line_shape=[2, 4, -1], volume_shape=[2, 4, 2, 4, -1], **weights)
    expected = run_in_onnxruntime(model, feed)
    assert_close(whaam.Session(model, device="cuda").run(feed), expected)

    batch = feed | {"labels": normal(*expected["y"].shape)}
    gpu = make_trainer(model, loss=whaam.MSE("y"))
    reference = make_trainer(model, "reference", loss=whaam.MSE("y"))
    assert_close(gpu.gradients(batch), reference.gradients(batch))
    print(*(kernel["name"] for kernel in gpu.plan(batch)["kernels"]), sep="\n")


def convolutions_round_only_on_request():
    feed = {"x": normal(2, 32, 6, 6)}
    model = build("y = Conv(x, w)", feed, w=normal(32, 32, 3, 3))
    exact = whaam.Session(model, device="reference").run(feed)["y"]
    # The lower bounds show that a narrow precision really was used.
    for precision, least, most in [("f32", 0, 1e-6), ("tf32", 1e-5, 1e-3), ("bf16", 1e-3, 1e-2)]:
        found = whaam.Session(model, device="cuda", precision=precision).run(feed)["y"]
        assert least <= np.linalg.norm(found - exact) / np.linalg.norm(exact) < most


def a_weight_s_gradient_is_rounded_once():
    """All operands are exact in bf16, so the gradient must be the exact sum's nearest bf16."""
    rng = np.random.default_rng(0)
    feed = {"x": rng.integers(-8, 9, (8, 8, 18, 18)).astype(np.float32)}
    model = build("y = Conv(x, w)", feed, w=np.zeros((8, 8, 3, 3), np.float32))
    batch = feed | {"labels": rng.integers(-8, 9, (8, 8, 16, 16)).astype(np.float32)}
    found = make_trainer(model, loss=whaam.MSE("y"), precision="bf16").gradients(batch)["w"]
    exact = make_trainer(model, "reference", loss=whaam.MSE("y")).gradients(batch)["w"]
    np.testing.assert_allclose(found, exact, rtol=2**-8)


def a_failed_step_leaves_the_filters():
    """With accumulation, a convolution's gradient is on its way into state when the check fails."""
    graph = """(float[n, 4, 5, 5] x) => (float[n, 3] y) {
        c = Conv(x, w, b) r = Relu(c) d = Conv(r, v) y = Flatten(d) }"""
    model = make_model(graph, w=normal(4, 4, 3, 3) / 6, b=normal(4), v=normal(3, 4, 3, 3) / 6)
    good = {"x": normal(2, 4, 5, 5), "labels": np.array([0, 2])}
    options = {"optimizer": whaam.SGD(lr=0.1), "accumulate": 2}
    gpu = make_trainer(model, **options)
    cpu = make_trainer(model, "cpu", **options)
    for _ in range(2):
        with pytest.raises(whaam.Error, match="NaN or infinite"):
            gpu.step(good | {"x": good["x"] * np.nan})
        assert_close(gpu.step(good), cpu.step(good))
    assert_close(gpu.weights(), cpu.weights())


if __name__ == "__main__":
    warnings.simplefilter("error")
    _, function, *arguments = sys.argv
    globals()[function](*arguments)
