"""The references that whaam is checked against are sound. None of this needs whaam."""

import numpy as np
import torch

from bench import twin
from bench.agreement import FORWARD_TOLERANCE, relative_error
from bench.checks.gradients import gradient_error
from bench.checks.matching import Layout
from bench.checks.outputs import onnxruntime_logits
from bench.job import inputs_of
from bench.workloads import make_batch


def test_twin_computes_what_the_file_does(workload, model):
    batch = make_batch(workload, 3, 9)
    with torch.no_grad():
        logits = twin.build(workload)(*map(torch.from_numpy, inputs_of(batch).values()))
    (expected,) = onnxruntime_logits(model, [batch])
    assert relative_error(logits.numpy(), expected) <= FORWARD_TOLERANCE


def test_only_a_zero_gradient_borrows_its_neighbours_scale():
    bias = Layout(("key.bias",), np.asarray)
    weight = {"key.weight": np.ones((4, 9))}
    zero = np.full(4, 1e-17)
    small = np.full(4, 1e-6)
    assert np.isclose(gradient_error(small, bias, weight | {"key.bias": zero}), 1e-6)
    assert np.isclose(gradient_error(zero, bias, weight | {"key.bias": small}), 1)
