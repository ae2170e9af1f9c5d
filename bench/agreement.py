"""Whether the engines computed the same thing; a fast wrong answer must not pass as a result."""

from collections.abc import Iterator, Mapping

import numpy as np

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


def comparisons(mode: Mode, found: Array, expected: Array) -> list[tuple[str, float, float]]:
    """Return what was compared, its error and its tolerance."""
    if mode == "inference":
        return [("output", relative_error(found, expected), FORWARD_TOLERANCE)]
    progress_error = relative_error(found[1:] - found[0], expected[1:] - expected[0])
    return [
        ("first loss", relative_error(found[:1], expected[:1]), FORWARD_TOLERANCE),
        ("change in loss", progress_error, PROGRESS_TOLERANCE),
    ]


def disagreements(mode: Mode, measured: Mapping[str, Measurement], precision: str) -> Iterator[str]:
    """Describe each way in which an engine differs from the first peer."""
    reference = next((engine for engine in measured if engine != "whaam"), None)
    if reference is None:
        return
    for engine, measurement in measured.items():
        for what, error, tight in comparisons(mode, measurement.answer, measured[reference].answer):
            limit = ROUNDED_TOLERANCES[what] if precision != "f32" else tight
            if not error <= limit:  # NaN disagrees too.
                yield f"{engine}'s {what} is {error:.1e} from {reference}'s (limit {limit:.0e})"
