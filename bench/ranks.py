"""Measure training on several ranks of one thread, on this machine."""

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from tabulate import tabulate

from bench import workloads
from bench.job import Failure, Job, Measurement

TIMED_STEPS = 5
# A machine's speed drifts between runs, so each row is the best of several.
ROUNDS = 2
WHAAM, PYTORCH = "bench.engines.whaam:train", "bench.engines.pytorch:train_distributed"


def launch(entry: str, job: Job, ranks: int) -> list[Measurement]:
    """Return what each rank measured."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "job").write_bytes(pickle.dumps(job))
        worker = f'"$0" -m bench.worker {entry} "$1/job" "$1/$PMI_RANK"'
        command = [Path(sys.prefix) / "bin" / "mpiexec", "-n", ranks, "sh", "-c", worker]
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo",
            "MEETING_FILE": f"file://{folder}/meeting",
        }
        subprocess.run([*map(str, command), sys.executable, folder], env=environment, check=True)
        outcomes = [pickle.loads((Path(folder) / str(at)).read_bytes()) for at in range(ranks)]
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            raise RuntimeError(outcome.reason)
    return outcomes


def step_ms(ranks: list[Measurement]) -> float:
    """Return the time of the slowest."""
    return max(rank.step_ms for rank in ranks)


def table(workload: str, size: int, sequence: int, ranks: int) -> str:
    """Give each rank `size` examples, and compare with one process that has as many."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"{name}.npz" for name in ("share", "whole")]
        for path, count in zip(files, (size, size * ranks), strict=True):
            np.savez(path, allow_pickle=False, **workloads.make_batch(workload, count, sequence))
        model = workloads.model_file(workload)
        alone = Job(workload, "training", model, files[0], 1, 0, "f32", steps=TIMED_STEPS)
        together = replace(alone, batch=files[1])
        runs = {
            "one process": (WHAAM, alone, 1),
            "data": (WHAAM, replace(together, distributed="data"), ranks),
            "unconnected processes": (WHAAM, alone, ranks),
            "sharded": (WHAAM, replace(together, distributed="sharded"), ranks),
            "pipeline": (WHAAM, replace(together, distributed="pipeline"), ranks),
            "PyTorch's DistributedDataParallel": (PYTORCH, together, ranks),
        }
        rounds = [{name: launch(*run) for name, run in runs.items()} for _ in range(ROUNDS)]
    measured = {name: min((own[name] for own in rounds), key=step_ms) for name in runs}
    shared = [measured[name] for name, run in runs.items() if run[1] is not alone]
    losses = [np.mean([rank.answer for rank in own], axis=0) for own in shared]
    for own in losses:
        np.testing.assert_allclose(own, losses[-1], rtol=1e-2, err_msg="the losses disagree")
    rows = []
    for name, own in measured.items():
        efficiency = step_ms(measured["one process"]) / step_ms(own)
        peaks = " ".join(f"{rank.peak_mb:.0f}" for rank in own)
        rows.append([name, f"{step_ms(own):.0f}", f"{efficiency:.0%}", peaks])
    headers = [f"{workload}, {size} for each rank", "ms", "Efficiency", "Peak MB of each rank"]
    return str(tabulate(rows, headers, tablefmt="github"))
