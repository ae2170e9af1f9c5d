"""Runs a job in a process of its own, and measures its time and its peak memory.

Two environment variables size the checks: ``BENCH_SCALE`` multiplies the numbers of examples, and
``BENCH_THREADS`` is what each side may use, by default all cores.
"""

import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from bench.job import ROOT

SCALE = float(os.environ.get("BENCH_SCALE", "1"))
THREADS = int(os.environ.get("BENCH_THREADS", len(os.sched_getaffinity(0))))

# A child starts with its parent's peak, so a small process stands between pytest and the job.
MEASURE = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
printed = subprocess.check_output(sys.argv[1:], text=True)
seconds = time.perf_counter() - start
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps({
    "printed": json.loads(printed.splitlines()[-1]),
    "seconds": seconds,
    "cpu_seconds": usage.ru_utime + usage.ru_stime,
    "peak_mb": usage.ru_maxrss * 1024 / 1e6,
}))
"""


@dataclass(frozen=True)
class Finished:
    """A job that has run. Its time and memory include its imports and writing its result."""

    printed: dict[str, Any]
    """The JSON on the last line of its output."""
    seconds: float
    cpu_seconds: float
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU) and {self.peak_mb:.0f} MB"


def scaled(count: int) -> int:
    """Return the number of examples that stands for ``count`` at this ``BENCH_SCALE``."""
    return math.ceil(count * SCALE)


def measure(*command: object) -> Finished:
    """Run a command whose last line of output is JSON."""
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS), "HF_HUB_DISABLE_TELEMETRY": "1"}
    launcher = [sys.executable, "-c", MEASURE, *map(str, command)]
    return Finished(**json.loads(subprocess.check_output(launcher, cwd=ROOT, env=environment)))


def run_whaam(*arguments: object) -> Finished:
    """Run whaam's command, such as ``run_whaam("train", model, "--data", table, "--out", out)``."""
    return measure(sys.executable, "-m", "whaam", *arguments, "--threads", THREADS, "--json")


def run_recipe(task: str, *arguments: object) -> Finished:
    """Run the PyTorch recipe in the module ``bench.tasks.TASK``."""
    return measure(sys.executable, "-m", f"bench.tasks.{task}", *arguments)


def compare(ours: Finished, peer: Finished, metric: str) -> str:
    """Describe a race in one line. Both sides have printed ``metric``."""
    return (
        f"{metric} {ours.printed[metric]:.4f} in {ours};"
        f" PyTorch {peer.printed[metric]:.4f} in {peer};"
        f" {peer.seconds / ours.seconds:.2f} times as fast"
    )
