"""The engines, and how each is run in a process of its own.

An engine is a function ``(job, batch) -> step`` in one of this package's modules. Only the worker
imports those.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bench.job import ROOT, Failure, Job, Mode, Outcome

TIMEOUT_S = 1800


@dataclass(frozen=True)
class Engine:
    """Where an engine's function is, and the environment that can import it."""

    function: str
    venv: str = "peers"

    def run(self, job: Job) -> Outcome:
        """Do the job in a new process, whose output is shown only if it fails."""
        with tempfile.TemporaryDirectory() as scratch:
            job_file, result_file = Path(scratch, "job"), Path(scratch, "result")
            job_file.write_bytes(pickle.dumps(job))
            python = ROOT / "target" / "venvs" / self.venv / "bin" / "python"
            entry = f"{__name__}.{self.function}"
            try:
                subprocess.run(
                    [python, "-m", "bench.worker", entry, job_file, result_file],
                    cwd=ROOT,
                    env=os.environ | {"OMP_NUM_THREADS": str(job.threads)},
                    capture_output=True,
                    timeout=TIMEOUT_S,
                    check=True,
                )
            except subprocess.CalledProcessError as error:
                sys.stderr.buffer.write(error.stderr)
                return Failure(f"its process ended with status {error.returncode}")
            except (OSError, subprocess.TimeoutExpired) as error:
                return Failure(str(error))
            outcome: Outcome = pickle.loads(result_file.read_bytes())
            return outcome


# The first peer that succeeds is the reference for the others' answers.
ENGINES: dict[Mode, dict[str, Engine]] = {
    "training": {
        "whaam": Engine("whaam:train"),
        "pytorch": Engine("pytorch:train_eager"),
        "torch-compile": Engine("pytorch:train_compiled"),
        "ort-training": Engine("ort_training:train", venv="ort-training"),
    },
    "inference": {
        "whaam": Engine("whaam:infer"),
        "onnxruntime": Engine("onnxruntime:infer"),
        "openvino": Engine("openvino:infer"),
    },
}
VERSATILE_ENGINES = ("whaam", "pytorch", "torch-compile")
"""Those that train in every precision and on a GPU."""
