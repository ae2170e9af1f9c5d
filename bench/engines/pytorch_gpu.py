"""How PyTorch's steps are started on a GPU: recorded as a CUDA graph, and never waited for."""

from collections.abc import Callable

import numpy as np
import torch

from bench.job import Array, Step

# Lazy set-up, such as cuDNN's timing of its algorithms, must be over before a step is recorded.
UNRECORDED_STEPS = 3

DeviceStep = Callable[[], torch.Tensor]
"""Gives the GPU one step's work, and returns the loss on the device."""


class PendingLoss:
    """A loss on its way to the host. Only turning it into an array waits for it."""

    def __init__(self, loss: torch.Tensor) -> None:
        self.on_host = loss.to("cpu", non_blocking=True)
        self.arrived = torch.cuda.Event()
        self.arrived.record()

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Array:
        self.arrived.synchronize()
        return np.array(self.on_host.item())


def one_step_ahead(step: DeviceStep) -> Step:
    """Wait only for the step before, so that the GPU always has work and each call takes a step."""
    previous: PendingLoss | None = None

    def start_step() -> PendingLoss:
        nonlocal previous
        loss = PendingLoss(step())
        if previous:
            previous.arrived.synchronize()
        previous = loss
        return loss

    return start_step


class Recorded:
    """Runs a step a few times, and from then on replays it as one CUDA graph."""

    def __init__(self, step: DeviceStep) -> None:
        self.step = step
        self.calls = 0
        self.graph = torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream()

    def __call__(self) -> torch.Tensor:
        self.calls += 1
        if self.calls <= UNRECORDED_STEPS:
            # PyTorch requires the steps before a recording to run off the default stream.
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                self.loss = self.step()
            torch.cuda.synchronize()
            return self.loss
        if self.calls == UNRECORDED_STEPS + 1:
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.loss = self.step()
        self.graph.replay()
        return self.loss
