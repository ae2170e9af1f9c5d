"""whaam, through its Python package with default options."""

import whaam

from bench.job import LEARNING_RATE, Batch, Job, Step, inputs_of


def train(job: Job, batch: Batch) -> Step:
    """Train the ONNX file as it is."""
    trainer = whaam.Trainer(
        job.model,
        loss=whaam.CrossEntropy("logits"),
        optimizer=whaam.AdamW(lr=LEARNING_RATE),
        threads=job.threads,
        precision=job.precision,
        distributed=job.distributed,
        device=job.device,
    )
    return lambda: trainer.step(batch)["loss"]


def infer(job: Job, batch: Batch) -> Step:
    """Run the ONNX file."""
    session = whaam.Session(job.model, threads=job.threads)
    feed = inputs_of(batch)
    return lambda: session.run(feed)["logits"]
