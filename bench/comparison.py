"""Run several engines on one workload, one after another."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench import agreement, floor, workloads
from bench.engines import ENGINES
from bench.job import Failure, Job, Measurement, Mode


@dataclass(frozen=True)
class Comparison:
    """Every engine's outcome on one workload, beside the floor."""

    workload: str
    mode: Mode
    shape: str
    work: floor.Work
    peak: floor.Peak | None
    """Measured only for the CPU, as the floor is."""
    floor_ms: float | None
    measured: dict[str, Measurement]
    failed: dict[str, str]
    disagreements: list[str]


def compare(
    workload: str,
    mode: Mode,
    engines: list[str],
    *,
    size: int,
    sequence: int,
    threads: int,
    seconds: float,
    precision: str,
    device: str,
) -> Comparison:
    """Give each engine the same file and the same batch."""
    model = workloads.model_file(workload)
    batch = workloads.make_batch(workload, size, sequence)
    work = floor.count_work(model, batch)
    peak = floor.measure_peak(threads) if device == "cpu" else None
    measured, failed = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "batch.npz")
        job = Job(workload, mode, model, file, threads, seconds, precision, device=device)
        np.savez(job.batch, allow_pickle=False, **batch)
        for engine in engines:
            print(f"{mode} {workload} {engine}: ", end="", file=sys.stderr, flush=True)
            outcome = ENGINES[mode][engine].run(job)
            if isinstance(outcome, Failure):
                failed[engine] = outcome.reason
                print("failed", file=sys.stderr)
            else:
                measured[engine] = outcome
                print(f"{outcome.step_ms:.3f} ms", file=sys.stderr)
    return Comparison(
        workload=workload,
        mode=mode,
        shape=f"{size} x {sequence}" if "input_ids" in batch else str(size),
        work=work,
        peak=peak,
        floor_ms=floor.floor_ms(mode, work, peak) if peak else None,
        measured=measured,
        failed=failed,
        disagreements=list(agreement.disagreements(mode, measured, precision)),
    )
