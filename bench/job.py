"""What the benchmark asks of one engine's process, and what comes back."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent

Array = NDArray[Any]
Batch = dict[str, Array]
Mode = Literal["training", "inference"]
Step = Callable[[], Any]
"""Does one step's work, and returns the loss in training or the logits in inference."""

# Low enough that repeating one batch lowers every model's loss smoothly, so that engines can be
# compared after several steps.
LEARNING_RATE = 1e-5
# The later steps read the optimiser's state, and weights that an earlier step changed.
FINGERPRINT_STEPS = 3


@dataclass(frozen=True)
class Job:
    """One workload at one size; every engine gets the same."""

    workload: str
    mode: Mode
    model: Path
    batch: Path
    threads: int
    seconds: float
    precision: str
    min_timed_steps: int = 3
    distributed: str | bool = False
    device: str = "cpu"
    random_weights: bool = False


@dataclass(frozen=True)
class Measurement:
    """How one engine did a job."""

    step_ms: float
    timed_steps: int
    first_step_s: float
    imports_mb: float
    peak_mb: float
    answer: Array
    """The losses of the first steps, or the logits."""


@dataclass(frozen=True)
class Fingerprint:
    """What a build of whaam computed in its first training steps."""

    losses: list[float]
    weights: dict[str, str]
    """A hash of each trained weight, by name."""


@dataclass(frozen=True)
class Match:
    """How close whaam's first training steps on the job's device are to those on the CPU."""

    gradient_error: float
    loss_error: float
    repeats: bool
    """Whether a second run ends with the same bits in every weight."""


@dataclass(frozen=True)
class PlannedKernel:
    """One launch of a training step."""

    name: str
    bytes: int
    flops: int


@dataclass(frozen=True)
class Failure:
    """Why an engine could not do a job."""

    reason: str


Outcome = Measurement | Failure


def inputs_of(batch: Batch) -> Batch:
    """Return the batch without its labels."""
    return {name: array for name, array in batch.items() if name != "labels"}
