"""OpenVINO inference, tuned for latency."""

import openvino

from bench.job import Batch, Job, Step, inputs_of


def infer(job: Job, batch: Batch) -> Step:
    """Compile the ONNX file for the batch's shape."""
    feed = inputs_of(batch)
    core = openvino.Core()
    model = core.read_model(job.model)
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        # The default is bf16 wherever the processor has it.
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": job.threads,
        # Otherwise it uses one thread per physical core, however many were asked for.
        "ENABLE_HYPER_THREADING": True,
    }
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda: request.infer(feed)["logits"]
