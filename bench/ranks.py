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

TIMED_STEPS = 8
WHAAM, PYTORCH = "bench.engines.whaam:train", "bench.engines.pytorch:train_distributed"


def launch(entry: str, job: Job, ranks: int) -> list[Measurement]:
    """Return what each rank measured."""
    with tempfile.TemporaryDirectory(dir=job.batch.parent) as folder:
        (Path(folder) / "job").write_bytes(pickle.dumps(job))
        worker = f'"$0" -m bench.worker {entry} "$1/job" "$1/$PMI_RANK"'
        command = [Path(sys.prefix) / "bin" / "mpiexec", "-n", ranks, "sh", "-c", worker]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*map(str, command), sys.executable, folder], env=environment, check=True)
        outcomes = [pickle.loads((Path(folder) / str(at)).read_bytes()) for at in range(ranks)]
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            raise RuntimeError(outcome.reason)
    return outcomes


def table(workload: str, size: int, sequence: int, ranks: int) -> str:
    """Give each rank `size` examples, and compare with one process that has as many."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"{name}.npz" for name in ("share", "whole")]
        for path, count in zip(files, (size, size * ranks), strict=True):
            np.savez(path, allow_pickle=False, **workloads.make_batch(workload, count, sequence))
        model = workloads.model_file(workload)
        alone = Job(workload, "training", model, files[0], 1, 0, "f32", steps=TIMED_STEPS)
        together = replace(alone, batch=files[1])
        measured = {
            "one process": launch(WHAAM, alone, 1),
            "unconnected processes": launch(WHAAM, alone, ranks),
            **{
                mode: launch(WHAAM, replace(together, distributed=mode), ranks)
                for mode in ("data", "sharded", "pipeline")
            },
            "PyTorch's DistributedDataParallel": launch(PYTORCH, together, ranks),
        }
    losses = [np.mean([rank.answer for rank in own], axis=0) for own in measured.values()][2:]
    for own in losses:
        np.testing.assert_allclose(own, losses[-1], rtol=1e-2, err_msg="the losses disagree")
    rows = []
    for name, own in measured.items():
        step_ms, peaks = max(rank.step_ms for rank in own), [rank.peak_mb for rank in own]
        efficiency = measured["one process"][0].step_ms / step_ms
        rows.append(
            [name, f"{step_ms:.0f}", f"{efficiency:.0%}", " ".join(f"{mb:.0f}" for mb in peaks)]
        )
    headers = [f"{workload}, {size} for each rank", "ms", "Efficiency", "Peak MB of each rank"]
    return str(tabulate(rows, headers, tablefmt="github"))
