"""Check that two builds of whaam train alike, bit for bit.

A tolerance would hide a sum whose order changed. After a refactoring, no bit may differ.
"""

import sys
from dataclasses import dataclass, replace

from bench.arguments import Arguments
from bench.builds import Baseline
from bench.comparison import prepared_job
from bench.engines import BASELINE, WHAAM, Engine
from bench.job import Failure, Fingerprint


@dataclass(frozen=True)
class Verdict:
    """What the check found on one workload."""

    workload: str
    compared_weights: int
    problems: list[str]
    """Each difference or failure; empty if the bits are the same."""


def check(workload: str, baseline: Baseline, arguments: Arguments) -> Verdict:
    """Train the workload for a few steps on each build, and compare what they end with."""
    current = Engine("whaam:fingerprint")
    engines = {WHAAM: current, BASELINE: replace(current, packages=baseline.folder)}
    fingerprints = {}
    problems = []
    with prepared_job(workload, "training", arguments) as job:
        for build, engine in engines.items():
            outcome = engine.ask(job)
            if isinstance(outcome, Failure):
                problems.append(f"{build} failed: {outcome.reason}")
            else:
                fingerprints[build] = outcome

    compared_weights = 0
    if not problems:
        problems = differences(fingerprints[WHAAM], fingerprints[BASELINE])
        compared_weights = len(fingerprints[WHAAM].weights)
    print(f"same bits {workload}: {'; '.join(problems) or 'yes'}", file=sys.stderr)
    return Verdict(workload, compared_weights, problems)


def differences(current: Fingerprint, baseline: Fingerprint) -> list[str]:
    """Describe the first loss that differs, and the weights that do."""
    found = []
    losses = zip(current.losses, baseline.losses, strict=True)
    for step, (loss, baseline_loss) in enumerate(losses, start=1):
        # Unlike ==, this tells 0 from -0.
        if loss.hex() != baseline_loss.hex():
            found.append(f"the loss of step {step} is {loss!r}, the baseline's {baseline_loss!r}")
            break

    # A weight that only one build trains counts as different.
    names = list(current.weights | baseline.weights)
    changed = [name for name in names if current.weights.get(name) != baseline.weights.get(name)]
    if changed:
        found.append(f"{len(changed)} of {len(names)} weights differ, the first being {changed[0]}")
    return found
