"""The PyTorch twin of an exported file: the same function of the same parameters."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bench import random_models, zoo


def build(workload: str, *, random_weights: bool = False) -> nn.Module:
    """Return the module as the exporters see it: dropout off, and BatchNorm folded."""
    module = (random_models.MODELS if random_weights else zoo.MODELS)[workload].build()
    for parent in list(module.modules()):
        # In these models each BatchNorm is declared right after the convolution that feeds it.
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return module.requires_grad_()


def loss(module: nn.Module, inputs: Sequence[Tensor], labels: Tensor) -> Tensor:
    """Return the mean cross-entropy over every label."""
    logits = module(*inputs)
    return nn.functional.cross_entropy(logits.flatten(end_dim=-2), labels.flatten())
