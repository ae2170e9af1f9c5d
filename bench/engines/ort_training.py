"""ONNX Runtime Training, through its on-device API.

Its gradient graph is built ahead of time by design, so that happens in another process: it counts
towards the time to the first step, but not towards peak memory.
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType

from bench.engines.ort_training_graph import make_trainable
from bench.job import LEARNING_RATE, Batch, Job, Step, inputs_of
from bench.weights import weights_of

# These two serve only PyTorch models, and would add all of PyTorch to this engine's memory.
for unused in ("onnxruntime.training.amp", "onnxruntime.training.optim"):
    sys.modules[unused] = ModuleType(unused)

import onnx  # noqa: E402
import onnxruntime  # noqa: E402
from onnxruntime.training import api, artifacts, onnxblock  # noqa: E402


def write_artifacts(path: Path, folder: Path) -> None:
    """Write the gradient graph, the optimiser's graph and the first checkpoint."""
    model = onnx.load(path)
    make_trainable(model)
    artifacts.generate_artifacts(
        model,
        requires_grad=[tensor.name for tensor in weights_of(model)],
        loss=artifacts.LossType.CrossEntropyLoss,
        # PyTorch's defaults, which are whaam's too.
        optimizer=onnxblock.optim.AdamW(eps=1e-8, weight_decay=1e-2),
        artifact_directory=folder,
    )


def train(job: Job, batch: Batch) -> Step:
    """Train an edited copy of the ONNX file."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write_artifacts, job.model, folder).result()
        state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
        module = api.Module(folder / "training_model.onnx", state, session_options=options)
        optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(LEARNING_RATE)
    arrays = [*inputs_of(batch).values(), batch["labels"].ravel()]

    def step() -> float:
        loss = module(*arrays)
        optimizer.step()
        module.lazy_reset_grad()
        return float(loss)

    return step
