"""whaam, through its Python package with default options."""

from dataclasses import dataclass, replace

import numpy as np
import whaam

from bench.job import (
    FINGERPRINT_STEPS,
    LEARNING_RATE,
    Batch,
    Fingerprint,
    Job,
    Match,
    PlannedKernel,
    Step,
    inputs_of,
)


def make_trainer(job: Job) -> whaam.Trainer:
    """Open the ONNX file as it is. Baseline builds run this too, so it uses released names only."""
    return whaam.Trainer(
        job.model,
        loss=whaam.CrossEntropy("logits"),
        optimizer=whaam.AdamW(lr=LEARNING_RATE),
        threads=job.threads,
        precision=job.precision,
        distributed=job.distributed,
        device=job.device,
    )


def train(job: Job, batch: Batch) -> Step:
    """Train the ONNX file."""
    trainer = make_trainer(job)
    return lambda: trainer.step(batch)["loss"]


def fingerprint(job: Job, batch: Batch) -> Fingerprint:
    """Train for a few steps, and hash the weights so that they need not leave the process."""
    # At the top of the file, this would add OpenSSL to the memory that is measured.
    import hashlib

    trainer = make_trainer(job)
    losses = [float(trainer.step(batch)["loss"]) for _ in range(FINGERPRINT_STEPS)]
    hashes = {}
    for name, weight in trainer.weights().items():
        digest = hashlib.sha256(weight.tobytes()).hexdigest()
        hashes[name] = f"{weight.dtype}{weight.shape} {digest}"
    return Fingerprint(losses, hashes)


@dataclass(frozen=True)
class BriefRun:
    """The first gradients, the first losses, and the weights after them."""

    gradients: Batch
    losses: Batch
    weights: Batch


def run_briefly(job: Job, batch: Batch) -> BriefRun:
    """Train for a few steps."""
    trainer = make_trainer(job)
    gradients = trainer.gradients(batch)
    losses = np.array([trainer.step(batch)["loss"] for _ in range(FINGERPRINT_STEPS)])
    return BriefRun(gradients, {"losses": losses}, trainer.weights())


def distance(found: Batch, expected: Batch) -> float:
    """Return the norm of all differences together, as a share of the expected norm."""
    error = sum(np.square(found[name] - expected[name], dtype=float).sum() for name in expected)
    norm = sum(np.square(array, dtype=float).sum() for array in expected.values())
    return float(np.sqrt(error / norm))


def match(job: Job, batch: Batch) -> Match:
    """Compare the job's device and precision with the CPU in f32, and with a second run."""
    expected = run_briefly(replace(job, device="cpu", precision="f32"), batch)
    found = run_briefly(job, batch)
    again = run_briefly(job, batch).weights
    return Match(
        gradient_error=distance(found.gradients, expected.gradients),
        loss_error=distance(found.losses, expected.losses),
        repeats=all(found.weights[name].tobytes() == again[name].tobytes() for name in again),
    )


def plan(job: Job, batch: Batch) -> list[PlannedKernel]:
    """List the kernels of a training step, without running any."""
    kernels = make_trainer(job).plan(batch)["kernels"]
    return [PlannedKernel(kernel["name"], kernel["bytes"], kernel["flops"]) for kernel in kernels]


def infer(job: Job, batch: Batch) -> Step:
    """Run the ONNX file."""
    session = whaam.Session(job.model, threads=job.threads)
    feed = inputs_of(batch)
    return lambda: session.run(feed)["logits"]
