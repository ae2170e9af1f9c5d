"""What speed must not cost, and how long the compiler makes a user wait."""

import hashlib
import statistics
import time

import whaam

from bench.workloads import make_batch


def trainer_of(path, **options):
    return whaam.Trainer(path, loss=whaam.CrossEntropy("logits"), **options)


def test_weights_have_the_same_bits_at_any_thread_count(workload, model_file):
    def digest(threads):
        trainer = trainer_of(model_file(workload), threads=threads)
        for shape in [(2, 50), (3, 33)]:
            trainer.step(make_batch(workload, *shape))
        return [hashlib.sha256(weight).digest() for weight in trainer.weights().values()]

    assert digest(1) == digest(2) == digest(3)


def test_a_new_shape_keeps_the_kernels_tuned(workload, model_file, show):
    trainer = trainer_of(model_file(workload))
    times = []
    for size in range(2, 9):
        batch = make_batch(workload, size, 20 + size)
        before = time.perf_counter()
        kernels = trainer.plan(batch)["kernels"]
        times.append(time.perf_counter() - before)
        assert not any(kernel["name"].startswith("reference:") for kernel in kernels)
    show(f"a new shape takes {statistics.median(times[1:]) * 1e3:.1f} ms")
