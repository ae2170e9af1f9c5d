"""Race the current build of whaam against a baseline build.

Two builds differ by a few percent, and a shared machine's speed drifts by more than that within
minutes. So the builds take turns, each time in a new process, and a time is compared only with the
other build's in the same round.
"""

import sys
from dataclasses import dataclass, field, replace
from statistics import median

from bench.builds import Baseline
from bench.engines import BASELINE, ENGINES, WHAAM
from bench.job import Failure, Job, Measurement, Outcome


@dataclass(frozen=True)
class Race:
    """How the two builds did on one job."""

    outcomes: dict[str, Outcome]
    """Each build's medians over the rounds. If a build failed, only its failure."""
    ratios: list[float] = field(default_factory=list)
    """The baseline's time over the current build's, in each round."""


def run(job: Job, baseline: Baseline, rounds: int) -> Race:
    """Measure both builds once in each round, and stop at the first failure."""
    current = ENGINES[job.mode][WHAAM]
    engines = {WHAAM: current, BASELINE: replace(current, packages=baseline.folder)}
    measured: dict[str, list[Measurement]] = {WHAAM: [], BASELINE: []}
    ratios = []

    order = [WHAAM, BASELINE]
    for number in range(1, rounds + 1):
        for build in order:
            outcome = engines[build].measure(job, label=f"{build}, round {number}")
            if isinstance(outcome, Failure):
                return Race({build: outcome})
            measured[build].append(outcome)
        ratios.append(measured[BASELINE][-1].step_ms / measured[WHAAM][-1].step_ms)
        # A steady drift would otherwise always favour the same build.
        order.reverse()

    print(f"{job.mode} {job.workload} baseline over whaam: {median(ratios):.3f}", file=sys.stderr)
    return Race({build: medians(measured[build]) for build in engines}, ratios)


def medians(rounds: list[Measurement]) -> Measurement:
    """Combine one build's rounds."""
    return Measurement(
        step_ms=median(measurement.step_ms for measurement in rounds),
        timed_steps=sum(measurement.timed_steps for measurement in rounds),
        first_step_s=median(measurement.first_step_s for measurement in rounds),
        imports_mb=median(measurement.imports_mb for measurement in rounds),
        peak_mb=median(measurement.peak_mb for measurement in rounds),
        answer=rounds[0].answer,
    )
