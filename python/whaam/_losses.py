"""The built-in losses: what training minimises.

These classes only hold arguments. The native module finds the formula by ``_kind``, and then reads
each argument of that loss from the attribute of the same name.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from whaam._native import BuilderValue
from whaam._value import Value


def _native_operand(operand: str | Value) -> str | BuilderValue:
    return operand._native if isinstance(operand, Value) else operand


@dataclass(frozen=True)
class Loss:
    """Compares the tensor called ``output`` with a new input called ``labels``.

    In a ``Builder``, either may be a value.
    """

    _kind: ClassVar[str]
    output: str | Value
    _: KW_ONLY
    labels: str | Value = "labels"

    @property
    def _operands(self) -> tuple[str | BuilderValue, str | BuilderValue]:
        """The output and the labels, as the native module takes them."""
        return _native_operand(self.output), _native_operand(self.labels)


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


class L1(Loss):
    """The mean absolute error."""

    _kind = "L1"


@dataclass(frozen=True, kw_only=True)
class Huber(Loss):
    """The mean of half the squared error, which from ``delta`` on grows in a straight line."""

    _kind = "Huber"
    delta: float = 1.0


@dataclass(frozen=True, kw_only=True)
class KLDivergence(Loss):
    """The mean over rows of the divergence from the labels' softmax to the output's.

    Both are logits, and are divided by ``temperature``. The result is multiplied by its square.
    """

    _kind = "KLDivergence"
    temperature: float = 1.0


class NextToken(Loss):
    """The mean cross-entropy of each position's logits against the label at the next.

    A batch without labels learns all of ``input_ids`` that ``attention_mask`` keeps.
    """

    _kind = "NextToken"


@dataclass(frozen=True, kw_only=True)
class CTC(Loss):
    """Connectionist temporal classification of logits of ``[batch, frames, classes]``.

    The rows of labels are padded with -100, and each example's loss is divided by their number.
    ``lengths`` names a further input, with each example's number of frames.
    """

    _kind = "CTC"
    blank: int = 0
    lengths: str | None = None
