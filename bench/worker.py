"""The process in which one engine does one job.

    python -m bench.worker measure|ask MODULE:FUNCTION JOB_FILE RESULT_FILE

Memory is that of the whole process, so this imports nothing large but NumPy and the engine.
"""

import pickle
import pkgutil
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from bench.job import Failure, Job, Measurement

# The first step compiles, and some engines lay out their memory in the second.
WARM_UP_STEPS = 2
COMPARED_STEPS = 5


def memory_mb(field: str) -> float:
    """Read Linux's own count; ``getrusage`` would include the parent's peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    kibibytes = next(line.split()[1] for line in lines if line.startswith(f"{field}:"))
    return int(kibibytes) * 1024 / 1e6


def measure(entry: str, job: Job) -> Measurement:
    """Warm up, then repeat the step on one batch until the job's time is spent."""
    start_engine = pkgutil.resolve_name(entry)
    imports_mb = memory_mb("VmRSS")
    batch = dict(np.load(job.batch))

    started = time.perf_counter()
    step = start_engine(job, batch)
    answers = [np.array(step())]
    first_step_s = time.perf_counter() - started

    def timed_step() -> float:
        before = time.perf_counter()
        answer = step()
        elapsed = time.perf_counter() - before
        if job.mode == "training" and len(answers) < COMPARED_STEPS:
            answers.append(np.array(answer))
        return elapsed

    for _ in range(WARM_UP_STEPS - 1):
        timed_step()
    times: list[float] = []
    deadline = time.perf_counter() + job.seconds
    while len(times) < job.min_timed_steps or time.perf_counter() < deadline:
        times.append(timed_step())

    return Measurement(
        step_ms=statistics.median(times) * 1e3,
        timed_steps=len(times),
        first_step_s=first_step_s,
        imports_mb=imports_mb,
        peak_mb=memory_mb("VmHWM"),
        answer=np.ravel(answers) if job.mode == "training" else answers[0],
    )


def ask(entry: str, job: Job) -> object:
    """Call a function that times nothing on the job and its batch."""
    return pkgutil.resolve_name(entry)(job, dict(np.load(job.batch)))


def main(task: str, entry: str, job_file: str, result_file: str) -> None:
    """Do the pickled job, and pickle its result or its failure."""
    do_task = {"measure": measure, "ask": ask}[task]
    try:
        outcome = do_task(entry, pickle.loads(Path(job_file).read_bytes()))
    except Exception as error:
        # The report gives each failure one line.
        outcome = Failure(" ".join(f"{type(error).__name__}: {error}".split()))
    Path(result_file).write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
