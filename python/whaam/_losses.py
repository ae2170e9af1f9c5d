"""What training minimises."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Loss:
    """Judges the tensor called ``output`` against a new input called ``labels``."""

    _kind: ClassVar[str]
    output: str
    _: KW_ONLY
    labels: str = "labels"


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Loss):
    """The mean cross-entropy of logits against integer labels, of which -100 is ignored.

    It looks through a final Softmax or LogSoftmax. The classes lie along ``axis``; ``weight`` and
    ``label_smoothing`` are as in PyTorch.
    """

    _kind = "CrossEntropy"
    axis: int = -1
    weight: Sequence[float] | None = None
    label_smoothing: float = 0.0


class BinaryCrossEntropy(Loss):
    """The mean cross-entropy of each logit against a label from 0 to 1.

    It looks through a final Sigmoid.
    """

    _kind = "BinaryCrossEntropy"


class MSE(Loss):
    """The mean squared error."""

    _kind = "MSE"
