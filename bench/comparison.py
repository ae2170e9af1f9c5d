"""Run several engines on one workload, one after another."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench import agreement, floor, race, workloads
from bench.arguments import Arguments
from bench.builds import Baseline
from bench.engines import BUILDS, ENGINES, WHAAM
from bench.job import Failure, Job, Measurement, Mode, Outcome


@dataclass(frozen=True)
class Comparison:
    """Every engine's outcome on one workload, beside the floor."""

    workload: str
    mode: Mode
    shape: str
    work: floor.Work | None
    """Counted only for the CPU, and not when two builds race alone."""
    peak: floor.Peak | None
    """Measured only for the CPU, as the floor is."""
    floor_ms: float | None
    measured: dict[str, Measurement]
    failed: dict[str, str]
    disagreements: list[str]
    round_ratios: list[float]
    """The baseline's time over whaam's, in each round of their race."""

    @property
    def peers(self) -> dict[str, Measurement]:
        """The measurements of the engines that are not builds of whaam."""
        return {name: result for name, result in self.measured.items() if name not in BUILDS}

    @property
    def passed(self) -> bool:
        """Whether each build of whaam ran, and all answers agree."""
        return not self.disagreements and not any(build in self.failed for build in BUILDS)


@contextmanager
def prepared_job(workload: str, mode: Mode, arguments: Arguments) -> Iterator[Job]:
    """Yield the workload's job, with its batch in a file that lasts as long as the context."""
    size = arguments.size_of(workload, mode)
    model_file = workloads.random_model_file if arguments.random_weights else workloads.model_file
    with tempfile.TemporaryDirectory() as scratch:
        batch_file = Path(scratch, "batch.npz")
        workloads.write_batch(batch_file, workload, size)
        yield Job(
            workload=workload,
            mode=mode,
            model=model_file(workload),
            batch=batch_file,
            threads=arguments.threads,
            seconds=arguments.seconds,
            precision=arguments.precision,
            device=arguments.device,
            random_weights=arguments.random_weights,
        )


def compare(
    workload: str, mode: Mode, baseline: Baseline | None, arguments: Arguments
) -> Comparison:
    """Give each engine the same file and the same batch."""
    engines = arguments.engines[mode]
    outcomes: dict[str, Outcome] = {}
    round_ratios = []
    work = None
    peak = None
    with prepared_job(workload, mode, arguments) as job:
        # The floor needs a release build of the kernels, and says nothing about two builds alone.
        if job.device == "cpu" and (baseline is None or engines != [WHAAM]):
            work = floor.count_work(job.model, dict(np.load(job.batch)))
            peak = floor.measure_peak(job.threads)

        for name in engines:
            if name == WHAAM and baseline:
                result = race.run(job, baseline, arguments.rounds)
                outcomes |= result.outcomes
                round_ratios = result.ratios
            else:
                outcomes[name] = ENGINES[mode][name].measure(job, label=name)

    measured = {}
    failed = {}
    for name, outcome in outcomes.items():
        if isinstance(outcome, Failure):
            failed[name] = outcome.reason
        else:
            measured[name] = outcome

    return Comparison(
        workload=workload,
        mode=mode,
        shape=arguments.shape_of(workload, mode),
        work=work,
        peak=peak,
        floor_ms=floor.floor_ms(mode, work, peak) if work and peak else None,
        measured=measured,
        failed=failed,
        disagreements=agreement.disagreements(mode, measured, arguments.precision),
        round_ratios=round_ratios,
    )
