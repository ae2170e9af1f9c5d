"""Whether the engines computed the same thing; a fast wrong answer must not pass as a result."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bench.engines import BASELINE, BUILDS
from bench.job import Array, Measurement, Mode

FORWARD_TOLERANCE = 1e-4
# A share of how far the reference's loss moved, so an engine that does not learn fails. Exporters
# delete or merge some parameters, and then a file and its twin do not learn quite alike.
PROGRESS_TOLERANCE = 0.05
# bf16 keeps 8 bits and TF32 11, and engines round at different places.
ROUNDED_TOLERANCES = {"first loss": 2e-2, "change in loss": 0.25}


def relative_error(found: Array, expected: Array) -> float:
    """Return the norm of the difference, as a share of the expected norm."""
    if found.shape != expected.shape:
        return float("inf")
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


@dataclass(frozen=True)
class Deviation:
    """How far one quantity is from the reference's, and how far it may be in f32."""

    quantity: str
    error: float
    tolerance: float


def deviations(mode: Mode, found: Array, expected: Array) -> list[Deviation]:
    """Compare two engines' logits, or their losses over the first steps."""
    if mode == "inference":
        return [Deviation("output", relative_error(found, expected), FORWARD_TOLERANCE)]
    progress_error = relative_error(found[1:] - found[0], expected[1:] - expected[0])
    return [
        Deviation("first loss", relative_error(found[:1], expected[:1]), FORWARD_TOLERANCE),
        Deviation("change in loss", progress_error, PROGRESS_TOLERANCE),
    ]


def disagreements(mode: Mode, measured: Mapping[str, Measurement], precision: str) -> list[str]:
    """Describe each way in which an engine differs from the first peer, or else the baseline."""
    peers = [engine for engine in measured if engine not in BUILDS]
    reference = peers[0] if peers else BASELINE
    if reference not in measured:
        return []

    found = []
    for engine, measurement in measured.items():
        for deviation in deviations(mode, measurement.answer, measured[reference].answer):
            limit = deviation.tolerance
            if precision != "f32":
                limit = ROUNDED_TOLERANCES[deviation.quantity]
            if not deviation.error <= limit:  # NaN disagrees too.
                found.append(
                    f"{engine}'s {deviation.quantity} is {deviation.error:.1e}"
                    f" from {reference}'s (limit {limit:.0e})"
                )
    return found
