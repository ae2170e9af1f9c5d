"""The checks that test_cuda.py runs on the stand-ins for a GPU.

The loader must know of the stand-ins when a process starts, so each check gets a new process:
``python cuda_program.py FUNCTION ARGUMENT...``.
"""

import os
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import whaam
from helpers import build, linear, make_model, normal, run_in_onnxruntime
from ranks_program import assert_close, branching, looked_up, points, sentences, transformer
from test_attention import DROPOUTS, attention, padded
from test_control import BODIES, feed_of, model_of

WORKLOADS = Path(__file__).parent / "workloads"
VOCABULARY_SIZE = 61


def count_events(work):
    """How often the stand-ins saw each event, such as "launch", during ``work``."""
    trace = Path(os.environ["STAND_IN_TRACE"])
    start = trace.stat().st_size
    work()
    # A line is an event's name, which may have spaces, and then a number.
    new_lines = trace.read_text()[start:].splitlines()
    return Counter(line.rpartition(" ")[0] for line in new_lines)


def count_bytes(work):
    """The bytes that went to the device and to the host during ``work``."""
    trace = Path(os.environ["STAND_IN_TRACE"])
    start = trace.stat().st_size
    work()
    moved = Counter()
    for line in trace.read_text()[start:].splitlines():
        event, _, number = line.rpartition(" ")
        if event.endswith("load"):
            moved["to the device" if event.endswith("upload") else "to the host"] += int(number)
    return moved


def make_trainer(model, device="cuda", **options):
    options.setdefault("loss", whaam.CrossEntropy("y"))
    return whaam.Trainer(model, device=device, **options)


def batch_for(model, count, length=9):
    """``count`` random examples for a workload: floats, or else sentences of ``length`` tokens."""
    rng = np.random.default_rng(count)
    main_input, *mask_inputs = model.inputs
    # There is a label for each example, or for each token.
    *label_axes, classes = model.outputs[0].shape
    label_shape = (count, length)[: len(label_axes)]
    batch = {"labels": rng.integers(0, classes, label_shape)}
    if main_input.dtype == np.float32:
        batch["x"] = normal(count, *main_input.shape[1:])
        return batch

    batch["x"] = rng.integers(0, VOCABULARY_SIZE, (count, length))
    # Every other sentence ends in padding.
    mask = np.ones((count, length), np.int64)
    mask[1::2, -3:] = 0
    for mask_input in mask_inputs:
        batch[mask_input.name] = mask
    return batch


def train_workload(name):
    model = whaam.load(WORKLOADS / f"{name}.onnx")
    options = {"loss": whaam.CrossEntropy("logits"), "optimizer": whaam.AdamW(lr=1e-3, eps=1e-4)}
    gpu = make_trainer(model, **options)
    reference = make_trainer(model, "reference", **options)
    batch = batch_for(model, 3)
    initial_weights = reference.weights()

    kernels = gpu.plan(batch)["kernels"]
    assert not [kernel for kernel in kernels if kernel["name"].startswith("cpu:")]
    assert_close(gpu.run(batch), reference.run(batch))
    assert_close(gpu.gradients(batch), reference.gradients(batch))
    for _ in range(3):
        assert_close(gpu.step(batch), reference.step(batch))
    assert_close(gpu.weights(), reference.weights())

    # The weights must have moved by more than the comparison's tolerance.
    changes = [weight - initial_weights[name] for name, weight in gpu.weights().items()]
    assert max(np.abs(change).max() for change in changes) > 2e-3


def track_workload_in_bf16(name):
    """The batch is large enough for activations to be stored in bf16."""
    model = whaam.load(WORKLOADS / f"{name}.onnx")
    options = {"loss": whaam.CrossEntropy("logits"), "optimizer": whaam.AdamW(lr=1e-3, eps=1e-4)}
    gpu = make_trainer(model, precision="bf16", **options)
    reference = make_trainer(model, "reference", **options)
    batch = batch_for(model, {"mlp": 96, "cnn": 32, "smollm2": 4}.get(name, 16), length=17)
    kernels = gpu.plan(batch)["kernels"]
    assert not [kernel for kernel in kernels if kernel["name"].startswith("cpu:")]

    found = np.concatenate([gradient.ravel() for gradient in gpu.gradients(batch).values()])
    exact = np.concatenate([gradient.ravel() for gradient in reference.gradients(batch).values()])
    # The lower bound shows that bf16 really was used.
    assert 1e-4 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 0.1
    for _ in range(2):
        assert gpu.step(batch)["loss"] == pytest.approx(reference.step(batch)["loss"], rel=2e-2)


def print_libraries():
    """Prints the path of each NVRTC and cuBLASLt that opening the GPU has loaded."""
    whaam.Session(linear(), device="cuda")
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    print(*(path for path in mapped if "libnvrtc" in path or "libcublasLt" in path))


def a_step_is_one_launch():
    trainer = make_trainer(linear())
    # The first step also compiles and records.
    trainer.step(points(5))
    seen = count_events(lambda: trainer.step(points(5)))
    assert seen == {"pinned upload": 1, "launch": 1}, seen


def check_traffic(body, feed, iterations):
    """Checks a model from x to y, in which only those and a few numbers may travel."""
    graph = f"(float[n, 32] x, int64 count) => (float[a, 32] y) {{ {body} }}"
    numbers = {"axis": [0], "zero": np.float32(0), "two": 2, "go": True}
    model = make_model(graph, w=normal(32, 32) / 6, **numbers)
    session = whaam.Session(model, device="cuda")
    expected = run_in_onnxruntime(model, feed)
    # The first run also uploads the constants, and the second uses memory again.
    for _ in range(2):
        assert_close(session.run(feed), expected)
    moved = count_bytes(lambda: session.run(feed))
    small_change = 2048 * (iterations + 3)
    assert moved["to the device"] < feed["x"].nbytes + small_change, moved
    assert moved["to the host"] < expected["y"].nbytes + small_change, moved
    return count_events(lambda: session.run(feed))


def values_stay_on_the_device_between_stages():
    feed = {"x": normal(1024, 32), "count": np.array(18)}
    branch = """
        h = MatMul(x, w) top = ReduceMax<keepdims=0>(h) is_high = Greater(top, zero)
        k = If(is_high) <then_branch = t () => (p) { p = Tanh(h) },
                         else_branch = e () => (q) { q = Neg(h) }>
        y = Add(k, h)"""
    check_traffic(branch, feed, 0)

    # The body reads a large input in each iteration, carries a value and stacks another.
    counted = """
        start = Mul(w, w)
        last, all = Loop(count, , start) <body = b (int64 i, bool c, s) => (bool d, t, u) {
            d = Identity(c) u = MatMul(x, s) p = MatMul(s, w) t = Tanh(p) }>
        total = ReduceSum<keepdims=0>(all, axis) y = MatMul(total, last)"""
    seen = check_traffic(counted, feed, 18)
    assert seen["record"] <= 3, seen

    # The stack does not know its length, and has to grow.
    stopped_by_data = """
        start = Tanh(x)
        last, all = Loop(, go, start) <body = b (int64 i, bool c, s) => (bool d, t, u) {
            d = Less(i, count) p = MatMul(s, w) t = Tanh(p) u = Mul(t, s) }>
        total = ReduceSum<keepdims=0>(all, axis) y = Add(total, last)"""
    check_traffic(stopped_by_data, feed, 19)

    measured = """
        h = MatMul(x, w) column = Gather<axis=1>(h, two) is_kept = Greater(column, zero)
        y = Compress<axis=0>(h, is_kept)"""
    check_traffic(measured, feed, 8)


def control_flow_agrees_with_the_cpu():
    for name in BODIES:
        gpu = whaam.Session(model_of(name), device="cuda")
        cpu = whaam.Session(model_of(name))
        for feed in [feed_of(4, 3), feed_of(2, 0), feed_of(4, 2)]:
            assert_close(gpu.run(feed), cpu.run(feed))


def options_agree_with_the_cpu():
    """Random numbers, accumulation, clipping, adapters, a branch, and changing shapes."""
    tokens = {"loss": whaam.NextToken("logits")}
    lamb = {"optimizer": whaam.Lamb(lr=0.01, eps=1e-4), "clip_norm": 0.1, "accumulate": 2}
    momentum = {"optimizer": whaam.SGD(lr=0.1, momentum=0.9)}
    for model, batch_of, options in [
        (transformer(1), sentences, tokens | lamb),
        (transformer(1), sentences, tokens | momentum | {"lora": whaam.LoRA(rank=2)}),
        (branching(), points, momentum),
    ]:
        gpu = make_trainer(model, "cuda", **options)
        cpu = make_trainer(model, "cpu", **options)
        for count in (3, 6, 3, 6):
            assert_close(gpu.step(batch_of(count)), cpu.step(batch_of(count)))
        assert_close(gpu.weights(), cpu.weights())


def attention_skips_only_masked_tiles():
    """Masks as exporters write them, with dropout, on enough keys for several tiles."""
    batch = padded(200) | {"labels": normal(3, 2, 200, 4, seed=1)}
    options = {"loss": whaam.MSE("y"), "train": ["wq", "wk"], "seed": 5}
    for form in ["window", "segments", "padding"]:
        model = attention(form, ending=DROPOUTS["constant"])
        gpu = make_trainer(model, "cuda", **options)
        assert "AttentionLiveTiles" in [kernel["name"] for kernel in gpu.plan(batch)["kernels"]]
        assert_close(
            gpu.gradients(batch), make_trainer(model, "reference", **options).gradients(batch)
        )


def a_failed_step_changes_nothing():
    gpu = make_trainer(linear())
    cpu = make_trainer(linear(), "cpu")
    for name, value, message in [("labels", 7, "7"), ("x", np.nan, "NaN or infinite")]:
        batch = points(5)
        batch[name][2] = value
        with pytest.raises(whaam.Error, match=message):
            gpu.step(batch)
        assert_close(gpu.step(points(5)), cpu.step(points(5)))
    assert_close(gpu.weights(), cpu.weights())


def checkpoints_move(folder):
    """A run that changes device at each step equals one that stays on the CPU."""
    model = whaam.load(WORKLOADS / "cnn.onnx")
    path = Path(folder) / "checkpoint"
    options = {"loss": whaam.CrossEntropy("logits"), "optimizer": whaam.AdamW(lr=1e-3, eps=1e-4)}
    batch = batch_for(model, 3)
    uninterrupted = make_trainer(model, "cpu", **options)
    for device in ("cpu", "cuda", "cpu"):
        trainer = make_trainer(model, device, **options)
        if path.exists():
            trainer.load_checkpoint(path)
        assert_close(trainer.step(batch), uninterrupted.step(batch))
        trainer.save_checkpoint(path)
    assert_close(trainer.weights(), uninterrupted.weights())


def matmuls_round_only_on_request():
    feed = {"x": normal(32, 64)}
    w = normal(64, 48)
    model = build("y = MatMul(x, w)", feed, w=w)
    exact = feed["x"].astype(float) @ w
    # The lower bounds show that a narrow precision really was used.
    for precision, least, most in [("f32", 0, 1e-6), ("tf32", 1e-5, 1e-3), ("bf16", 1e-3, 1e-2)]:
        found = whaam.Session(model, device="cuda", precision=precision).run(feed)["y"]
        relative_error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
        assert least <= relative_error < most


def perceptron():
    graph = """(float[n, 32] x) => (float[n, 40] y) {
        a = Gemm(x, w1, b1)  h = Tanh(a)  b = Gemm(h, w2, b2)  g = Tanh(b)  y = MatMul(g, w3)
    }"""
    weights = {"w1": normal(32, 64) / 6, "w2": normal(64, 64) / 8, "w3": normal(64, 40) / 8}
    return make_model(graph, b1=normal(64), b2=normal(64), **weights)


def kept_copies_and_shared_launches_change_no_bit():
    batch = {"x": normal(128, 32), "labels": np.arange(128) % 40}

    def history(**options):
        trainer = make_trainer(perceptron(), precision="bf16", **options)
        losses = [trainer.step(batch)["loss"] for _ in range(4)]
        with pytest.raises(whaam.Error):
            trainer.step(batch | {"labels": batch["labels"] + 1})
        trainer.set_weights({"w2": trainer.weights()["w2"].T})
        losses += [trainer.step(batch)["loss"] for _ in range(2)]
        return [*losses, trainer.run(batch)["y"].tobytes()]

    plain = {"keep-rounded-weights": False, "merge-launches": False}
    # With accumulation, the update is another plan than the one that reads the copies.
    for accumulate in [1, 2]:
        options = {"optimizer": whaam.AdamW(lr=0.01), "accumulate": accumulate}
        found = history(**options)
        assert found == history(passes=plain, **options)
        assert found[2] < 0.99 * found[0]


def a_step_casts_only_its_input_and_updates_in_few_launches():
    batch = {"x": normal(128, 32), "labels": np.arange(128) % 40}
    trainer = make_trainer(perceptron(), precision="bf16", optimizer=whaam.AdamW())
    kernels = trainer.plan(batch)["kernels"]
    copies = [kernel["bytes"] for kernel in kernels if kernel["name"] in ["Cast", "Pack"]]
    assert copies == [batch["x"].size * (4 + 2)]
    # Adam reads four floats and writes three, and also the weight's copy in bf16.
    updates = [kernel["bytes"] for kernel in kernels if kernel["name"].startswith("Adam")]
    assert len(updates) == 2
    parameters = sum(weight.size for weight in trainer.weights().values())
    assert sum(updates) == pytest.approx(parameters * (7 * 4 + 2), rel=0.01)


def activations_join_their_matmul_unless_that_hides_nan():
    graph = """(float[n, 32] x) => (float[n, 40] y) {
        a = Gemm(x, w1, b)  h = Relu(a)
        c = Gemm(h, w2, b)  g = Gelu <approximate = "tanh"> (c)  y = MatMul(g, w3)
    }"""
    weights = {"w1": normal(32, 512) / 6, "w2": normal(512, 512) / 20, "w3": normal(512, 40) / 20}
    model = make_model(graph, b=normal(512), **weights)
    batch = {"x": normal(32, 32), "labels": np.arange(32)}
    trainer = make_trainer(model, precision="bf16")

    names = " ".join(kernel["name"] for kernel in trainer.plan(batch)["kernels"])
    assert "x512+GeluTanh" in names
    assert ("x512+Relu" in names) == ("STAND_IN_RELU_DROPS_NAN" not in os.environ)
    assert_tracks(trainer.gradients(batch), make_trainer(model, "cpu").gradients(batch), 5e-2)
    batch["x"][3, 4] = np.nan
    with pytest.raises(whaam.Error, match="NaN"):
        trainer.step(batch)


def assert_tracks(found, expected, tolerance):
    for name, gradient in expected.items():
        assert np.linalg.norm(found[name] - gradient) < tolerance * np.linalg.norm(gradient), name


def a_large_vocabulary_is_fused_with_its_loss():
    graph = """(int64[n] x) => (float[n, 4099] y) {
        e = Gather(table, x)  h = MatMul(e, w)  tied = Transpose(table)  y = MatMul(h, tied)
    }"""
    model = make_model(graph, table=normal(4099, 32) / 3, w=normal(32, 32) / 6)
    batch = {"x": np.arange(40) * 100, "labels": 4098 - np.arange(40) * 7}
    batch["labels"][5] = -100
    expected = make_trainer(model, "reference").gradients(batch)
    for precision, tolerance in [("f32", 1e-5), ("bf16", 2e-2)]:
        trainer = make_trainer(model, precision=precision)
        names = [kernel["name"] for kernel in trainer.plan(batch)["kernels"]]
        assert "CrossEntropy+CrossEntropyGrad" in names
        assert_tracks(trainer.gradients(batch), expected, tolerance)


def a_sum_over_a_batch_of_one_overwrites_no_operand():
    graph = """(float[n, 3, 4] x) => (float[n, 3, 4] y, float[1, 3, 4] total) {
        a = MatMul(x, v)  b = MatMul(x, w)  c = Mul(a, b)  s = ReduceSum(c, axes)
        y = MatMul(c, w)  total = MatMul(s, w)
    }"""
    model = make_model(graph, v=normal(4, 4), w=normal(4, 4).T, axes=[0])
    session = whaam.Session(model, device="cuda")
    for count in [1, 2]:
        feed = {"x": normal(count, 3, 4)}
        assert_close(session.run(feed), run_in_onnxruntime(model, feed))


def sum_millions_of_columns():
    model = make_model("(float[2, n] x) => (float[1, n] y) { y = ReduceSum(x, axes) }", axes=[0])
    x = np.zeros((2, 2_100_001), np.float32)
    assert whaam.Session(model, device="cuda").run({"x": x})["y"].shape == (1, 2_100_001)


def the_onnx_backend_has_the_gpu():
    assert whaam.backend.supports_device("CUDA")
    model = linear()
    x = normal(2, 4)
    assert count_events(lambda: whaam.backend.run_model(model, x, "CUDA"))["launch"] == 1


def an_old_card_warns():
    with pytest.warns(UserWarning, match="compute capability 8.0"):
        whaam.Session(linear(), device="cuda", precision="bf16")


def save_model_without_kernel(path):
    """Saves a model in which TopK runs on the host, and checks its result."""
    graph = "(float[n, 4] x) => (float[n, 2] y) { h = Tanh(x)  t, at = TopK(h, k)  y = Exp(t) }"
    model = make_model(graph, k=[2])
    onnx.save(model, path)
    feed = {"x": normal(3, 4)}
    on_gpu = whaam.Session(model, device="cuda").run(feed)
    on_cpu = whaam.Session(model, device="cpu").run(feed)
    assert_close(on_gpu, on_cpu)


def a_fork_is_refused():
    session = whaam.Session(linear(), device="cuda")
    feed = {"x": normal(2, 4)}
    session.run(feed)

    # Python warns about a fork in a process that has threads.
    warnings.simplefilter("ignore", DeprecationWarning)
    child = os.fork()
    if child == 0:
        with pytest.raises(whaam.Error, match="spawn"):
            session.run(feed)
        os._exit(0)
    _, status = os.waitpid(child, 0)
    assert status == 0
    # The parent can go on.
    session.run(feed)


def train_on_ranks(*modes):
    options = {"loss": whaam.NextToken("logits"), "optimizer": whaam.SGD(lr=0.1, momentum=0.9)}
    for mode in modes:
        alone = make_trainer(looked_up(), "cpu", **options)
        together = make_trainer(looked_up(), distributed=mode, **options)
        for _ in range(2):
            assert_close(together.step(sentences(8)), alone.step(sentences(8)))
        assert_close(together.weights(), alone.weights())


if __name__ == "__main__":
    warnings.simplefilter("error")
    _, function, *arguments = sys.argv
    globals()[function](*arguments)
