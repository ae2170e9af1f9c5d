"""The benchmark's entry point: installs the builds of whaam, measures, and prints the results.

``scripts/bench`` runs it, in an environment that holds the peers.
"""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench import builds, match, ranks, report, same_bits
from bench.arguments import Arguments, parse_arguments
from bench.comparison import Comparison, compare
from bench.engines import WHAAM


def processor_name() -> str:
    """Return what the processor calls itself."""
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def gpu_name() -> str:
    """Return the name of the first visible GPU, and leave no context on it."""
    command = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"PyTorch cannot use a GPU: {done.stderr.splitlines()[-1]}")
    return done.stdout.strip()


def install_builds(arguments: Arguments) -> builds.Baseline | None:
    """Install the builds of whaam that the run needs, and return the baseline if it has one."""
    baseline = None
    if arguments.baseline is not None:
        baseline = builds.install_baseline(arguments.baseline)
    if arguments.ranks or any(WHAAM in engines for engines in arguments.engines.values()):
        builds.install_current(arguments.wheel)
    return baseline


def as_json(comparison: Comparison) -> dict[str, Any]:
    """Return all that was measured, with the losses but without the logits."""
    result = asdict(comparison)
    result["ratios"] = report.ratios(comparison)
    for measurement in result["measured"].values():
        answer = measurement.pop("answer")
        if comparison.mode == "training":
            measurement["losses"] = answer.tolist()
    return result


def main() -> int:
    """Run the benchmark and return the exit status."""
    arguments = parse_arguments()
    if arguments.estimate:
        # Only this mode needs the tests' stand-ins.
        from bench import estimate

        install_builds(arguments)
        return 0 if estimate.run(arguments, arguments.estimate) else 1

    processor = gpu_name() if arguments.device == "cuda" else processor_name()
    baseline = install_builds(arguments)

    if arguments.match:
        print(f"{processor}, {arguments.precision}\n")
        return 0 if match.run(arguments) else 1

    if arguments.ranks:
        print(processor)
        for workload in arguments.workloads:
            size = arguments.size_of(workload, "training")
            print("\n" + ranks.table(workload, size, arguments.ranks))
        return 0

    verdicts = []
    if baseline and arguments.same_bits:
        verdicts = [same_bits.check(name, baseline, arguments) for name in arguments.workloads]

    comparisons: list[Comparison] = []
    sections = []
    with tempfile.TemporaryDirectory() as cache:
        # Code that an earlier run compiled would hide the time to the first step.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for mode, engines in arguments.engines.items():
            rows = [compare(name, mode, baseline, arguments) for name in arguments.workloads]
            sections.append(report.section(mode, engines, rows, with_baseline=bool(baseline)))
            comparisons += rows
    if verdicts:
        sections.append(report.same_bits_section(verdicts))

    peak = comparisons[0].peak
    isa = f" ({peak.isa})" if peak else ""
    machine = f"{processor}{isa}, threads: {arguments.threads}, {arguments.precision}"
    print(machine)
    if baseline:
        print(f"whaam: {arguments.wheel or 'the working tree'}; baseline: {baseline.name}")
    for section in sections:
        print("\n" + section)

    if arguments.json:
        document = {
            "processor": processor,
            "threads": arguments.threads,
            "baseline": baseline.name if baseline else None,
            "results": [as_json(comparison) for comparison in comparisons],
            "same_bits": [asdict(verdict) for verdict in verdicts],
        }
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    if arguments.chart:
        # Only a chart needs Matplotlib.
        from bench import chart

        chart.draw(arguments.chart, machine, comparisons)

    answers_agree = all(comparison.passed for comparison in comparisons)
    bits_agree = not any(verdict.problems for verdict in verdicts)
    return 0 if answers_agree and bits_agree else 1


if __name__ == "__main__":
    sys.exit(main())
