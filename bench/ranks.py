"""Measure training on several ranks of one thread, on this machine."""

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tabulate import tabulate

from bench import workloads
from bench.job import Array, Failure, Job, Measurement
from bench.workloads import Size

TIMED_STEPS = 5
# A machine's speed drifts between runs, so each row is the best of several.
ROUNDS = 2
WHAAM_ENTRY = "bench.engines.whaam:train"
PYTORCH_ENTRY = "bench.engines.pytorch:train_distributed"
ONE_PROCESS = "one process"
PYTORCH = "PyTorch's DistributedDataParallel"


@dataclass(frozen=True)
class Launch:
    """One row of the table: an engine's function, its job and the number of processes."""

    entry: str
    job: Job
    ranks: int

    def run(self) -> list[Measurement]:
        """Start the processes with MPICH's launcher, and return what each measured."""
        mpiexec = Path(sys.prefix, "bin", "mpiexec")
        # A shell is needed to put each process's rank into the name of its result file.
        worker = f'"$0" -m bench.worker measure {self.entry} "$1/job" "$1/$PMI_RANK"'
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "job").write_bytes(pickle.dumps(self.job))
            gloo = {"GLOO_SOCKET_IFNAME": "lo", "RENDEZVOUS_URL": f"file://{folder}/rendezvous"}
            subprocess.run(
                [mpiexec, "-n", str(self.ranks), "sh", "-c", worker, sys.executable, folder],
                env=os.environ | gloo,
                check=True,
            )
            result_files = [Path(folder, str(rank)) for rank in range(self.ranks)]
            outcomes = [pickle.loads(file.read_bytes()) for file in result_files]
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                raise RuntimeError(outcome.reason)
        return outcomes


def step_ms(ranks: list[Measurement]) -> float:
    """Return the time of the slowest rank."""
    return max(rank.step_ms for rank in ranks)


def mean_losses(ranks: list[Measurement]) -> Array:
    """Return the loss of each of the first steps, averaged over the ranks."""
    return np.asarray(np.mean([rank.answer for rank in ranks], axis=0))


def plan_launches(workload: str, share: Size, ranks: int, folder: Path) -> dict[str, Launch]:
    """Write the batches into ``folder``, and return each row's launch."""
    share_file = folder / "share.npz"
    whole_file = folder / "whole.npz"
    workloads.write_batch(share_file, workload, share)
    workloads.write_batch(whole_file, workload, replace(share, batch=share.batch * ranks))
    alone = Job(
        workload=workload,
        mode="training",
        model=workloads.model_file(workload),
        batch=share_file,
        threads=1,
        seconds=0,
        precision="f32",
        min_timed_steps=TIMED_STEPS,
    )
    together = replace(alone, batch=whole_file)
    return {
        ONE_PROCESS: Launch(WHAAM_ENTRY, alone, 1),
        "data": Launch(WHAAM_ENTRY, replace(together, distributed="data"), ranks),
        "unconnected processes": Launch(WHAAM_ENTRY, alone, ranks),
        "sharded": Launch(WHAAM_ENTRY, replace(together, distributed="sharded"), ranks),
        "pipeline": Launch(WHAAM_ENTRY, replace(together, distributed="pipeline"), ranks),
        PYTORCH: Launch(PYTORCH_ENTRY, together, ranks),
    }


def table(workload: str, share: Size, ranks: int) -> str:
    """Give each rank a batch of the size ``share``, and compare with one process that has one."""
    best: dict[str, list[Measurement]] = {}
    with tempfile.TemporaryDirectory() as folder:
        launches = plan_launches(workload, share, ranks, Path(folder))
        for _ in range(ROUNDS):
            for name, launch in launches.items():
                measured = launch.run()
                if name not in best or step_ms(measured) < step_ms(best[name]):
                    best[name] = measured

    expected_losses = mean_losses(best[PYTORCH])
    for name, launch in launches.items():
        if launch.job.distributed:
            np.testing.assert_allclose(
                mean_losses(best[name]), expected_losses, rtol=1e-2, err_msg="the losses disagree"
            )

    rows = []
    for name, measured in best.items():
        efficiency = step_ms(best[ONE_PROCESS]) / step_ms(measured)
        peaks = " ".join(f"{rank.peak_mb:.0f}" for rank in measured)
        rows.append([name, f"{step_ms(measured):.0f}", f"{efficiency:.0%}", peaks])
    title = f"{workload}, {share.batch} for each rank"
    return str(tabulate(rows, [title, "ms", "Efficiency", "Peak MB of each rank"], "github"))
