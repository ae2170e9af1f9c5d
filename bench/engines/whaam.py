"""whaam, through its Python package with default options."""

import whaam

from bench.job import FINGERPRINT_STEPS, LEARNING_RATE, Batch, Fingerprint, Job, Step, inputs_of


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


def infer(job: Job, batch: Batch) -> Step:
    """Run the ONNX file."""
    session = whaam.Session(job.model, threads=job.threads)
    feed = inputs_of(batch)
    return lambda: session.run(feed)["logits"]
