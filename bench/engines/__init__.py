"""The engines, and how each is run in a process of its own.

An engine is a function ``(job, batch) -> step`` in one of this package's modules. Only the worker
imports those.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.job import ROOT, Failure, Job, Mode, Outcome

TIMEOUT_S = 1800

WHAAM = "whaam"
BASELINE = "baseline"
BUILDS = (WHAAM, BASELINE)
"""The names under which the current build of whaam and another one are reported."""


@dataclass(frozen=True)
class Engine:
    """Where an engine's function is, and the environment that can import it."""

    function: str
    venv: str | None = None
    """The name of its environment, unless that is the benchmark's."""
    packages: Path | None = None
    """A folder of packages that take the place of the environment's."""
    variables: dict[str, str] = field(default_factory=dict)
    """Further environment variables."""

    def measure(self, job: Job, label: str) -> Outcome:
        """Time the job, and show the progress under ``label``."""
        print(f"{job.mode} {job.workload} {label}: ", end="", file=sys.stderr, flush=True)
        outcome: Outcome = self._run_worker("measure", job)
        progress = "failed" if isinstance(outcome, Failure) else f"{outcome.step_ms:.3f} ms"
        print(progress, file=sys.stderr)
        return outcome

    def ask(self, job: Job) -> Any:
        """Return what the engine's function computes on the job, or a Failure. Nothing is timed."""
        return self._run_worker("ask", job)

    def _run_worker(self, task: str, job: Job) -> Any:
        """Do the task in a new process, whose output is shown only if it fails."""
        python = Path(sys.executable)
        if self.venv:
            python = ROOT / "target" / "venvs" / self.venv / "bin" / "python"
        entry = f"{__name__}.{self.function}"
        with tempfile.TemporaryDirectory() as scratch:
            job_file = Path(scratch, "job")
            result_file = Path(scratch, "result")
            job_file.write_bytes(pickle.dumps(job))
            try:
                subprocess.run(
                    [python, "-m", "bench.worker", task, entry, job_file, result_file],
                    cwd=ROOT,
                    env=self._environment(job, cache=Path(scratch, "cache")),
                    capture_output=True,
                    timeout=TIMEOUT_S,
                    check=True,
                )
            except subprocess.CalledProcessError as error:
                sys.stderr.buffer.write(error.stderr)
                return Failure(f"its process ended with status {error.returncode}")
            except (OSError, subprocess.TimeoutExpired) as error:
                return Failure(str(error))
            return pickle.loads(result_file.read_bytes())

    def _environment(self, job: Job, cache: Path) -> dict[str, str]:
        """Return the worker's environment variables."""
        # Kernels that another build or round compiled would hide the time to the first step.
        variables = os.environ | {"OMP_NUM_THREADS": str(job.threads), "WHAAM_CACHE": str(cache)}
        variables |= self.variables
        if self.packages:
            inherited = variables.get("PYTHONPATH", str(ROOT))
            variables["PYTHONPATH"] = f"{self.packages}{os.pathsep}{inherited}"
        return variables


# The first peer that succeeds is the reference for the others' answers.
ENGINES: dict[Mode, dict[str, Engine]] = {
    "training": {
        WHAAM: Engine("whaam:train"),
        "pytorch": Engine("pytorch:train_eager"),
        "torch-graph": Engine("pytorch:train_recorded"),
        "torch-compile": Engine("pytorch:train_compiled"),
        "ort-training": Engine("ort_training:train", venv="ort-training"),
    },
    "inference": {
        WHAAM: Engine("whaam:infer"),
        "onnxruntime": Engine("onnxruntime:infer"),
        "openvino": Engine("openvino:infer"),
    },
}
VERSATILE_ENGINES = (WHAAM, "pytorch", "torch-graph", "torch-compile")
"""Those that train in every precision and on a GPU."""
GPU_ONLY_ENGINES = ("torch-graph",)
