"""PyTorch's gradients, and how far other gradients are from them."""

from collections.abc import Mapping

import numpy as np
import torch

from bench import twin
from bench.checks.matching import Layout
from bench.job import Array, Batch, inputs_of

# Far below f32's rounding error and far above f64's, so it tells zero from small.
ZERO_SHARE = 1e-10


def twin_gradients(module: torch.nn.Module, batch: Batch) -> dict[str, Array]:
    """Convert the module to f64 and differentiate it, so that the reference adds no error."""
    parameters = dict(module.double().named_parameters())
    tensors = [torch.from_numpy(array) for array in inputs_of(batch).values()]
    inputs = [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]
    loss = twin.loss(module, inputs, torch.from_numpy(batch["labels"]))
    gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    return {
        name: gradient.float().numpy()
        for name, gradient in zip(parameters, gradients, strict=True)
        if gradient is not None
    }


def gradient_error(found: Array, layout: Layout, gradients: Mapping[str, Array]) -> float:
    """Return the relative error of one initializer's gradient.

    Softmax cancels an attention key's bias, so its gradient is zero and f32 leaves only rounding
    error. A bias is the weight of an input that is always one, so such an error is taken relative
    to the gradient of the same layer's weights for a typical input.
    """
    expected = layout.of(gradients)
    if found.shape != expected.shape:
        return float("inf")
    scale = np.linalg.norm(expected)
    layer, _, kind = layout.parameters[0].rpartition(".")
    if kind == "bias":
        weight = gradients[f"{layer}.weight"]
        scale_per_input = np.linalg.norm(weight) * np.sqrt(expected.size / weight.size)
        if scale < ZERO_SHARE * scale_per_input:
            scale = scale_per_input
    return float(np.linalg.norm(found - expected) / scale)


def errors_beside_others(
    found: Mapping[str, Array], expected: Mapping[str, Array]
) -> dict[str, float]:
    """Return each relative error. A gradient that is only rounding is judged by the others."""
    norms = {name: np.linalg.norm(gradient) for name, gradient in expected.items()}
    floor = 1e-3 * np.median(list(norms.values()))
    return {
        name: float(np.linalg.norm(found[name] - gradient) / max(norms[name], floor))
        for name, gradient in expected.items()
    }
