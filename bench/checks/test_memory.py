"""What the plans of real models promise of memory, and what the process then takes."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import whaam

MIB = 1 << 20


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def tokens(rows, length, seed=0, per_token=False):
    ids = np.random.default_rng(seed).integers(1, 9000, (rows, length))
    labels = ids if per_token else ids[:, 0] % 2
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}


def trainer_of(path, **options):
    optimizer = whaam.AdamW(lr=1e-5)
    return whaam.Trainer(path, loss=whaam.CrossEntropy("logits"), optimizer=optimizer, **options)


def train(path, limit):
    before, batch = resident("VmRSS"), tokens(16, 128)
    trainer, losses, seconds = trainer_of(path, memory_limit=limit), [], []
    for _ in range(6):
        start = time.perf_counter()
        losses.append(trainer.step(batch)["loss"])
        seconds.append(time.perf_counter() - start)
    plan = trainer.plan(batch) | {"kernels": None}
    return plan | {"losses": losses, "seconds": seconds, "taken": resident("VmHWM") - before}


def vary(path):
    trainer, rng, sizes = trainer_of(path), np.random.default_rng(0), []
    for step in range(2000):
        trainer.step(tokens(rng.integers(1, 4), rng.integers(2, 34), step))
        sizes.append(resident("VmRSS"))
    return [max(sizes[:500]), max(sizes[500:])]


def in_new_process(function, *arguments):
    """Peak memory means something only in a process that has done nothing else."""
    command = [sys.executable, __file__, function.__name__, json.dumps(arguments, default=str)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_a_tied_language_model_needs_one_gradient_of_its_table(model_file, show):
    path = model_file("distilgpt2")
    table = 4 * max(np.prod(parameter.shape) for parameter in whaam.load(path).parameters)
    workspace = trainer_of(path).plan(tokens(1, 16, per_token=True))["workspace_bytes"]
    show(f"the workspace is {workspace / table:.3f} times the table")
    assert workspace < 1.3 * table


def test_a_limit_holds_for_the_process(model_file, show):
    free = in_new_process(train, model_file("minilm"), None)
    limit = free["state_bytes"] + int(0.35 * free["workspace_bytes"])
    limited = in_new_process(train, model_file("minilm"), limit)
    for name, run in {"free": free, f"under {limit / MIB:.0f} MiB": limited}.items():
        run["planned"] = run["state_bytes"] + run["workspace_bytes"]
        sizes = f"planned {run['planned'] / MIB:.0f} MiB, took {run['taken'] / MIB:.0f} MiB"
        first, *later = run["seconds"]
        show(f"{name}: {sizes}, {np.median(later):.2f} s a step, the first {first:.2f} s")
        assert 0.9 < run["taken"] / run["planned"] < 1.1
    assert limited["planned"] <= limit
    np.testing.assert_allclose(limited["losses"], free["losses"], rtol=1e-5)


def test_memory_stays_flat_as_shapes_change(model_file, show):
    early, late = in_new_process(vary, model_file("minilm"))
    show(f"at most {early / MIB:.0f} MiB in the first 500 steps, and {late / MIB:.0f} MiB later")
    assert late < 1.02 * early


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
