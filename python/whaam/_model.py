"""ONNX models."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from whaam import _native
from whaam._arrays import Containers, numpy_dtype
from whaam._errors import OptionError, check_is_list, checking_options
from whaam._losses import Loss

StrPath: TypeAlias = str | os.PathLike[str]


class ModelProto(Protocol):
    """What is used of ``onnx.ModelProto``, so that ``onnx`` need not be installed."""

    def SerializeToString(self) -> bytes: ...


@dataclass(frozen=True)
class TensorInfo:
    """An input or output, as the model declares it.

    A symbolic dimension is a string, and one without a name is ``None``. So is the whole shape if
    the rank is open, and the type if whaam does not support it.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Parameter:
    """A float tensor or a quantised weight that a model stores, and why it does or does not train.

    ``origin`` is its dotted name in the source model, where the file shows it.
    """

    name: str
    origin: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    trainable: bool
    reason: str


def _tensor_info(fields: "_native.TensorInfo") -> TensorInfo:
    dtype = fields["dtype"]
    shape = fields["shape"]
    return TensorInfo(
        name=fields["name"],
        dtype=None if dtype is None else numpy_dtype(dtype),
        shape=None if shape is None else tuple(shape),
    )


def _parameter(fields: "_native.Parameter") -> Parameter:
    return Parameter(
        name=fields["name"],
        origin=fields["origin"],
        shape=tuple(fields["shape"]),
        dtype=numpy_dtype(fields["dtype"]),
        trainable=fields["trainable"],
        reason=fields["reason"],
    )


def container_types(model: _native.Model) -> Containers:
    """For each input that is a sequence, an optional or a map, its type and those inside it."""
    return {
        fields["name"]: [fields["dtype"], *fields["holds"]]
        for fields in model.inputs()
        if fields["dtype"] and fields["holds"]
    }


class Model:
    """An ONNX model, held in memory so that its file may be overwritten. ``load`` makes one."""

    def __init__(self, native: _native.Model, /) -> None:
        self._native = native

    @property
    def inputs(self) -> list[TensorInfo]:
        """The inputs that a run needs."""
        return [_tensor_info(fields) for fields in self._native.inputs()]

    @property
    def outputs(self) -> list[TensorInfo]:
        """The outputs."""
        return [_tensor_info(fields) for fields in self._native.outputs()]

    @property
    def parameters(self) -> list[Parameter]:
        """Every stored float tensor and quantised weight, after the attested repairs."""
        return [_parameter(fields) for fields in self._native.parameters()]

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes in the order of the output, if it has named ones."""
        return self._native.classes()

    def with_head(
        self,
        tensor: str = "auto",
        *,
        classes: int | Sequence[str] | None = None,
        pool: str = "mean",
        mask: str | None = None,
    ) -> "Model":
        """Return this model with a new linear layer on ``tensor``, whose output is ``logits``.

        ``"auto"`` replaces the final linear layer, or else uses the first output. ``classes`` is a
        count or names; without it the output is the pooled ``embedding``. ``pool`` is "mean",
        "first" or "last", over ``mask``, which is by default ``attention_mask`` if there is one.
        """
        if not isinstance(tensor, str):
            raise OptionError(
                f"expected 'auto' or a tensor's name, found {tensor!r}; the classes go in classes="
            )
        check_is_list("classes", classes)
        with checking_options():
            return Model(self._native.with_head(tensor, classes, pool, mask))

    def save(self, path: StrPath) -> None:
        """Write the model atomically. Weights over 2 GB go to a second file beside it."""
        with checking_options():
            self._native.save(path)

    def to_bytes(self) -> bytes:
        """The model as the bytes of one file."""
        return self._native.to_bytes()

    def __repr__(self) -> str:
        inputs = [info.name for info in self.inputs]
        outputs = [info.name for info in self.outputs]
        return f"<whaam.Model from {inputs} to {outputs}>"


ModelLike: TypeAlias = Model | StrPath | bytes | bytearray | memoryview | ModelProto


def load(model: ModelLike) -> Model:
    """Read a model from a path, from bytes or from an ``onnx.ModelProto``."""
    if isinstance(model, Model):
        return model
    if isinstance(model, str | os.PathLike):
        return Model(_native.Model.load(model))
    if isinstance(model, bytes | bytearray | memoryview):
        return Model(_native.Model.from_bytes(bytes(model)))
    if hasattr(model, "SerializeToString"):
        return load(model.SerializeToString())
    raise OptionError(f"expected a path, bytes or an onnx.ModelProto, found {type(model).__name__}")


def grad(
    model: ModelLike, *, of: Loss | str, wrt: Sequence[str], cotangent: str | None = None
) -> Model:
    """Return ``model`` with an output ``grad/x`` for each float tensor ``x`` in ``wrt``.

    That is the gradient of a loss, or of a named tensor's sum. With ``cotangent``, a new input
    of that name weights it. Where ``grad/x`` is taken, the output is ``grad/grad/x``.

    The result is saved in standard ops. Where those cannot compute it, there is a warning, and the
    file has the Gradient op of ``ai.onnx.preview.training``, which needs ``of`` to be a name.
    """
    if not isinstance(of, Loss | str):
        raise OptionError(f"expected a loss or the name of a tensor, found {of!r}")
    check_is_list("wrt", wrt)
    with checking_options():
        return Model(load(model)._native.grad(of, wrt, cotangent))


def jacobian(model: ModelLike, *, of: Loss | str, wrt: Sequence[str]) -> Model:
    """Return ``model`` with an output ``jacobian/x`` for each float tensor ``x`` in ``wrt``.

    For ``of`` of ``[n, 3]`` and an input of ``[n, 2]`` it is ``[n, 3, 2]``: how each example's
    output changes with its own input. For a parameter of ``[4, 5]`` it is ``[n, 3, 4, 5]``. A loss
    is taken on each example alone, so it gives ``[n, 4, 5]``. The result is saved in standard ops.
    """
    if not isinstance(of, Loss | str):
        raise OptionError(f"expected a loss or the name of a tensor, found {of!r}")
    check_is_list("wrt", wrt)
    with checking_options():
        return Model(load(model)._native.jacobian(of, wrt))
