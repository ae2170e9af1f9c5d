"""PyTorch training of the file's twin: channels-last, BatchNorm folded, fused AdamW."""

import os
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from bench import twin
from bench.engines.pytorch_gpu import Recorded, one_step_ahead
from bench.job import LEARNING_RATE, Batch, Job, Step, inputs_of


def train_eager(job: Job, batch: Batch) -> Step:
    """Train op by op."""
    return train(job, batch, twin.loss)


def train_recorded(job: Job, batch: Batch) -> Step:
    """Record the whole step, op by op, as one CUDA graph."""
    return train(job, batch, twin.loss, is_recorded=True)


def train_compiled(job: Job, batch: Batch) -> Step:
    """Compile the model together with its loss. On a GPU, also record the whole step."""
    return train(job, batch, torch.compile(twin.loss), is_recorded=job.device == "cuda")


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
    *,
    is_recorded: bool = False,
) -> Step:
    """Build the twin and its optimiser around a loss function."""
    torch.set_num_threads(job.threads)
    torch.backends.cuda.matmul.allow_tf32 = job.precision == "tf32"
    torch.backends.cudnn.allow_tf32 = job.precision == "tf32"
    torch.backends.cudnn.benchmark = True
    module = twin.build(job.workload, random_weights=job.random_weights)
    module = wrap(module.to(job.device, memory_format=torch.channels_last))
    optimizer = torch.optim.AdamW(
        module.parameters(), lr=LEARNING_RATE, fused=True, capturable=is_recorded
    )
    arrays = [*inputs_of(batch).values(), batch["labels"]]
    on_host = [channels_last(torch.from_numpy(array)) for array in arrays]
    if job.device == "cuda":
        on_host = [tensor.pin_memory() for tensor in on_host]
        # cuDNN differentiates a recurrent layer only in training mode. These have no dropout.
        for layer in module.modules():
            if isinstance(layer, torch.nn.RNNBase):
                layer.train()

    def step() -> torch.Tensor:
        *inputs, labels = [tensor.to(job.device, non_blocking=True) for tensor in on_host]
        optimizer.zero_grad()
        # A recording must hold the casts of the weights, so they cannot come from the cache.
        rounding = {"enabled": job.precision == "bf16", "cache_enabled": not is_recorded}
        with torch.autocast(job.device, torch.bfloat16, **rounding):
            loss = loss_of(module, inputs, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    if job.device == "cuda":
        return one_step_ahead(Recorded(step) if is_recorded else step)
    return lambda: float(step())


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """Lay out images as the convolutions' weights are."""
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
