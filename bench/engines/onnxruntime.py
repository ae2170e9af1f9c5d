"""ONNX Runtime inference, with its default optimisations."""

import onnxruntime

from bench.job import Batch, Job, Step, inputs_of


def infer(job: Job, batch: Batch) -> Step:
    """Run the ONNX file."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = onnxruntime.InferenceSession(job.model, options, ["CPUExecutionProvider"])
    feed = inputs_of(batch)
    return lambda: session.run(["logits"], feed)[0]
