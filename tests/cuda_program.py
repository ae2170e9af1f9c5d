"""What test_cuda.py runs on the stand-ins: ``python cuda_program.py FUNCTION ARGUMENT...``."""

import os
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import whaam
from helpers import build, linear, make_model, normal
from ranks_program import assert_close, branching, looked_up, points, sentences, transformer

WORKLOADS = Path(__file__).parent / "workloads"


def traced(work):
    """How often the stand-ins saw each thing during ``work``."""
    path = Path(os.environ["STAND_IN_TRACE"])
    start = path.stat().st_size
    work()
    return Counter(line.rpartition(" ")[0] for line in path.read_text()[start:].splitlines())


def classifier(model, device="cuda", **options):
    options.setdefault("loss", whaam.CrossEntropy("y"))
    return whaam.Trainer(model, device=device, **options)


def batch_for(model, count, length=9):
    rng, (first, *others) = np.random.default_rng(count), model.inputs
    *per_label, classes = model.outputs[0].shape
    batch = {"labels": rng.integers(0, classes, (count, length)[: len(per_label)])}
    if first.dtype == np.float32:
        return batch | {"x": normal(count, *first.shape[1:])}
    mask = np.ones((count, length), np.int64)
    mask[1::2, -3:] = 0
    return batch | {"x": rng.integers(0, 61, mask.shape)} | {own.name: mask for own in others}


def train_workload(name):
    model = whaam.load(WORKLOADS / f"{name}.onnx")
    options = {"loss": whaam.CrossEntropy("logits"), "optimizer": whaam.AdamW(lr=1e-3, eps=1e-4)}
    gpu, reference = classifier(model, **options), classifier(model, "reference", **options)
    batch, before = batch_for(model, 3), reference.weights()
    assert not [own for own in gpu.plan(batch)["kernels"] if own["name"].startswith("cpu:")]
    assert_close(gpu.run(batch), reference.run(batch))
    assert_close(gpu.gradients(batch), reference.gradients(batch))
    for _ in range(3):
        assert_close(gpu.step(batch), reference.step(batch))
    assert_close(gpu.weights(), reference.weights())
    assert max(np.abs(own - before[name]).max() for name, own in gpu.weights().items()) > 2e-3


def a_step_is_one_launch():
    trainer = classifier(linear())
    trainer.step(points(5))
    seen = traced(lambda: trainer.step(points(5)))
    assert seen == {"pinned upload": 1, "launch": 1}, seen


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
        gpu, cpu = (classifier(model, device, **options) for device in ("cuda", "cpu"))
        for count in (3, 6, 3, 6):
            assert_close(gpu.step(batch_of(count)), cpu.step(batch_of(count)))
        assert_close(gpu.weights(), cpu.weights())


def a_failed_step_changes_nothing():
    gpu, cpu = classifier(linear()), classifier(linear(), "cpu")
    for name, value, message in [("labels", 7, "7"), ("x", np.nan, "NaN or infinite")]:
        batch = points(5)
        batch[name][2] = value
        with pytest.raises(whaam.Error, match=message):
            gpu.step(batch)
        assert_close(gpu.step(points(5)), cpu.step(points(5)))
    assert_close(gpu.weights(), cpu.weights())


def checkpoints_move(folder):
    model, path = whaam.load(WORKLOADS / "cnn.onnx"), Path(folder) / "checkpoint"
    options = {"loss": whaam.CrossEntropy("logits"), "optimizer": whaam.AdamW(lr=1e-3, eps=1e-4)}
    batch, straight = batch_for(model, 3), classifier(model, "cpu", **options)
    for device in ("cpu", "cuda", "cpu"):
        trainer = classifier(model, device, **options)
        if path.exists():
            trainer.load_checkpoint(path)
        assert_close(trainer.step(batch), straight.step(batch))
        trainer.save_checkpoint(path)
    assert_close(trainer.weights(), straight.weights())


def products_round_only_on_request():
    feed, w = {"x": normal(32, 64)}, normal(64, 48)
    model, exact = build("y = MatMul(x, w)", feed, w=w), feed["x"].astype(float) @ w
    for precision, least, most in [("f32", 0, 1e-6), ("tf32", 1e-5, 1e-3), ("bf16", 1e-3, 1e-2)]:
        found = whaam.Session(model, device="cuda", precision=precision).run(feed)["y"]
        assert least <= np.linalg.norm(found - exact) / np.linalg.norm(exact) < most


def the_onnx_backend_has_the_gpu():
    assert whaam.backend.supports_device("CUDA")
    model, x = linear(), normal(2, 4)
    assert traced(lambda: whaam.backend.run_model(model, x, "CUDA"))["launch"] == 1


def an_old_card_warns():
    with pytest.warns(UserWarning, match="compute capability 8.0"):
        whaam.Session(linear(), device="cuda", precision="bf16")


def save_model_without_kernel(path):
    graph = "(float[n, 4] x) => (float[n, 2] y) { h = Tanh(x)  t, at = TopK(h, k)  y = Exp(t) }"
    onnx.save(model := make_model(graph, k=[2]), path)
    feed = {"x": normal(3, 4)}
    assert_close(*(whaam.Session(model, device=own).run(feed) for own in ("cuda", "cpu")))


def a_fork_is_refused():
    session = whaam.Session(linear(), device="cuda")
    session.run(feed := {"x": normal(2, 4)})
    warnings.simplefilter("ignore", DeprecationWarning)
    if (child := os.fork()) == 0:
        with pytest.raises(whaam.Error, match="spawn"):
            session.run(feed)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    session.run(feed)


def train_on_ranks(*modes):
    options = {"loss": whaam.NextToken("logits"), "optimizer": whaam.SGD(lr=0.1, momentum=0.9)}
    for mode in modes:
        alone = classifier(looked_up(), "cpu", **options)
        together = classifier(looked_up(), distributed=mode, **options)
        for _ in range(2):
            assert_close(together.step(sentences(8)), alone.step(sentences(8)))
        assert_close(together.weights(), alone.weights())


if __name__ == "__main__":
    warnings.simplefilter("error")
    globals()[sys.argv[1]](*sys.argv[2:])
