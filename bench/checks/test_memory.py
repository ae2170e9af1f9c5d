"""What the plans of real models promise of memory, and what the process then takes."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import whaam

MIB = 1 << 20


def resident_bytes(field):
    status = Path("/proc/self/status").read_text()
    kibibytes = re.search(rf"{field}:\s*(\d+)", status)[1]
    return int(kibibytes) * 1024


def tokens(rows, length, seed=0, per_token=False):
    ids = np.random.default_rng(seed).integers(1, 9000, (rows, length))
    labels = ids if per_token else ids[:, 0] % 2
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}


def trainer_of(path, **options):
    optimizer = whaam.AdamW(lr=1e-5)
    return whaam.Trainer(path, loss=whaam.CrossEntropy("logits"), optimizer=optimizer, **options)


def train_under_limit(path, limit):
    bytes_before = resident_bytes("VmRSS")
    batch = tokens(16, 128)
    trainer = trainer_of(path, memory_limit=limit)
    losses = []
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        losses.append(trainer.step(batch)["loss"])
        seconds.append(time.perf_counter() - start)
    plan = trainer.plan(batch)
    return {
        "state_bytes": plan["state_bytes"],
        "workspace_bytes": plan["workspace_bytes"],
        "planned_bytes": plan["state_bytes"] + plan["workspace_bytes"],
        "taken_bytes": resident_bytes("VmHWM") - bytes_before,
        "losses": losses,
        "seconds": seconds,
    }


def train_on_changing_shapes(path):
    trainer = trainer_of(path)
    rng = np.random.default_rng(0)
    sizes = []
    for step in range(2000):
        trainer.step(tokens(rows=rng.integers(1, 4), length=rng.integers(2, 34), seed=step))
        sizes.append(resident_bytes("VmRSS"))
    return sizes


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


@pytest.mark.filterwarnings("ignore:precision bf16")
def test_bf16_storage_shrinks_the_workspace(model_file, show):
    # This imports PyTorch, which must stay out of the processes that are measured.
    from bench.workloads import SIZES, make_batch

    shares = []
    for name in ["resnet18", "mobilenet_v2", "minilm", "distilbert", "distilgpt2", "vit"]:
        batch = make_batch(name, SIZES[name].batch, SIZES[name].sequence)
        wide, narrow = (
            trainer_of(model_file(name), **options).plan(batch)["workspace_bytes"]
            for options in [{}, {"precision": "bf16", "passes": {"bf16-storage": True}}]
        )
        shares.append(narrow / wide)
        show(f"{name}: {wide / 1e6:.0f} MB in f32, {narrow / 1e6:.0f} MB in bf16")
    show(f"the mean share is {np.mean(shares):.3f}")
    assert np.mean(shares) <= 0.6


def test_a_limit_holds_for_the_process(model_file, show):
    free = in_new_process(train_under_limit, model_file("minilm"), None)
    limit = free["state_bytes"] + int(0.35 * free["workspace_bytes"])
    limited = in_new_process(train_under_limit, model_file("minilm"), limit)
    for name, run in {"free": free, f"under {limit / MIB:.0f} MiB": limited}.items():
        planned = run["planned_bytes"]
        taken = run["taken_bytes"]
        first, *later = run["seconds"]
        sizes = f"planned {planned / MIB:.0f} MiB, took {taken / MIB:.0f} MiB"
        show(f"{name}: {sizes}, {np.median(later):.2f} s a step, the first {first:.2f} s")
        assert 0.9 < taken / planned < 1.1
    assert limited["planned_bytes"] <= limit
    np.testing.assert_allclose(limited["losses"], free["losses"], rtol=1e-5)


def test_memory_stays_flat_as_shapes_change(model_file, show):
    sizes = in_new_process(train_on_changing_shapes, model_file("minilm"))
    early = max(sizes[:500])
    late = max(sizes[500:])
    show(f"at most {early / MIB:.0f} MiB in the first 500 steps, and {late / MIB:.0f} MiB later")
    assert late < 1.02 * early


# The other side of in_new_process.
if __name__ == "__main__":
    function = globals()[sys.argv[1]]
    arguments = json.loads(sys.argv[2])
    print(json.dumps(function(*arguments)))
