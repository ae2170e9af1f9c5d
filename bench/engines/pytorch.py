"""PyTorch training of the file's twin: channels-last, BatchNorm folded, fused AdamW."""

import os
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from bench import twin
from bench.job import LEARNING_RATE, Batch, Job, Step, inputs_of


def train_eager(job: Job, batch: Batch) -> Step:
    """Train op by op."""
    return train(job, batch, twin.loss)


def train_compiled(job: Job, batch: Batch) -> Step:
    """Compile the model together with its loss."""
    return train(job, batch, torch.compile(twin.loss))


def train_distributed(job: Job, batch: Batch) -> Step:
    """Train on this rank's share of the batch, in a job of MPICH's launcher."""
    rank = int(os.environ["PMI_RANK"])
    ranks = int(os.environ["PMI_SIZE"])
    rendezvous = os.environ["RENDEZVOUS_URL"]
    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=ranks)
    share = {name: np.split(array, ranks)[rank] for name, array in batch.items()}
    wrap = partial(torch.nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True)
    return train(job, share, twin.loss, wrap)


def train(
    job: Job,
    batch: Batch,
    loss_of: Callable[..., torch.Tensor],
    wrap: Callable[[torch.nn.Module], torch.nn.Module] = lambda module: module,
) -> Step:
    """Build the twin and its optimiser around a loss function."""
    torch.set_num_threads(job.threads)
    torch.backends.cuda.matmul.allow_tf32 = job.precision == "tf32"
    torch.backends.cudnn.allow_tf32 = job.precision == "tf32"
    torch.backends.cudnn.benchmark = True
    module = wrap(twin.build(job.workload).to(job.device, memory_format=torch.channels_last))
    optimizer = torch.optim.AdamW(module.parameters(), lr=LEARNING_RATE, fused=True)
    arrays = [*inputs_of(batch).values(), batch["labels"]]
    on_host = [channels_last(torch.from_numpy(array)) for array in arrays]
    if job.device == "cuda":
        on_host = [tensor.pin_memory() for tensor in on_host]

    def step() -> float:
        *inputs, labels = [tensor.to(job.device, non_blocking=True) for tensor in on_host]
        optimizer.zero_grad()
        with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16"):
            loss = loss_of(module, inputs, labels)
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """Lay out images as the convolutions' weights are."""
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
