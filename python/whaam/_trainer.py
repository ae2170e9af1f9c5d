"""Training."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np

from whaam import _native
from whaam._arrays import Array, Feed, Packed, pack, unpack
from whaam._custom import CustomOp
from whaam._data import Data
from whaam._errors import DataError, OptionError, checking_options
from whaam._losses import Loss
from whaam._model import ModelLike, StrPath, load
from whaam._optimizers import AdamW, Optimizer
from whaam._options import Options, Passes, public_plan

DataSet: TypeAlias = Feed | StrPath | Data
Callback: TypeAlias = Callable[[dict[str, float]], bool | None]


def _metrics(loss: float, accuracy: float | None, prefix: str = "") -> dict[str, float]:
    # NumPy's float64 is a Python float that also acts as an array.
    values = {"loss": loss, "accuracy": accuracy}
    return {prefix + key: np.float64(value) for key, value in values.items() if value is not None}


def _epoch(
    number: int, loss: float, validation: tuple[float, float | None] | None
) -> dict[str, float]:
    held_out = _metrics(*validation, prefix="validation_") if validation else {}
    return {"epoch": number, "loss": loss, **held_out}


def _native_data(data: DataSet) -> Data | list[Packed]:
    if isinstance(data, str | os.PathLike):
        return Data(data)
    return data if isinstance(data, Data) else pack(data)


def _stops(callback: Callback | None, epoch: int, step: int, loss: float) -> bool:
    answer = callback({"epoch": epoch, "step": step, "loss": loss}) if callback else None
    return isinstance(answer, bool | np.bool_) and not answer


class Trainer:
    """A model compiled for training, with its current weights and its optimiser's state.

    ``loss`` is a loss object, or the name of a tensor to sum. ``seed`` also decides how ``fit``
    shuffles. With ``accumulate=n``, every nth step updates as one large batch would. ``clip_norm``
    bounds the joint norm of the gradients. ``recompute`` keeps only each block's input for the
    backward pass. The other options are those of ``Session``.

    A batch holds the model's inputs and the loss's labels. A step that fails changes nothing.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        loss: Loss | str,
        optimizer: Optimizer | None = None,
        outputs: Sequence[str] | None = None,
        device: str = "cpu",
        threads: int | None = None,
        precision: str = "f32",
        passes: Passes = True,
        memory_limit: int | None = None,
        ops: Sequence[CustomOp] = (),
        seed: int = 0,
        accumulate: int = 1,
        clip_norm: float | None = None,
        recompute: bool = False,
    ) -> None:
        optimizer = AdamW() if optimizer is None else optimizer
        if not isinstance(loss, Loss | str):
            raise OptionError(f"expected a loss such as CrossEntropy('logits'), found {loss!r}")
        if not isinstance(optimizer, Optimizer):
            raise OptionError(f"expected an optimizer such as AdamW(), found {optimizer!r}")
        options = Options(
            device,
            precision,
            threads,
            passes,
            outputs,
            memory_limit,
            ops,
            seed,
            accumulate,
            clip_norm,
            recompute,
        )
        native = load(model)._native
        self._containers = dict(native.containers())
        with checking_options():
            self._native = _native.Trainer(native, loss, optimizer, options)

    @property
    def lr(self) -> float:
        """The learning rate, which may be set between steps."""
        return self._native.lr()

    @lr.setter
    def lr(self, lr: float) -> None:
        with checking_options():
            self._native.set_lr(lr)

    def step(self, batch: Feed) -> dict[str, float]:
        """Update the weights, or accumulate towards that, and return the ``loss`` from before."""
        return _metrics(*self._native.step(pack(batch, self._containers)))

    def evaluate(self, batch: Feed) -> dict[str, float]:
        """Return the ``loss``, and for classes the ``accuracy``, without an update."""
        return _metrics(*self._native.evaluate(pack(batch, self._containers)))

    def run(self, feed: Feed) -> dict[str, Any]:
        """Compute the model's outputs with the current weights. Labels are ignored."""
        return unpack(self._native.run(pack(feed, self._containers)))

    def gradients(self, batch: Feed) -> dict[str, Array]:
        """Return the gradient for each parameter that affects the loss, without an update."""
        return unpack(self._native.gradients(pack(batch, self._containers)))

    def plan(self, batch: Feed) -> dict[str, Any]:
        """Describe a step without taking it, as ``Session.plan`` does a run."""
        return public_plan(self._native.plan(pack(batch, self._containers)))

    def weights(self) -> dict[str, Array]:
        """Return a copy of each trainable parameter."""
        return unpack(self._native.weights())

    def set_weights(self, arrays: Feed) -> None:
        """Overwrite the named parameters, and leave the optimiser's state as it is."""
        self._native.set_weights(pack(arrays))

    def export(self, path: StrPath) -> None:
        """Atomically write the user's own graph with the current weights."""
        with checking_options():
            self._native.export(path)

    def fit(
        self,
        data: DataSet | Iterable[Feed],
        *,
        epochs: int = 3,
        batch_size: int = 32,
        validation: DataSet | None = None,
        shuffle: bool = True,
        callback: Callback | None = None,
    ) -> list[dict[str, float]]:
        """Train on a dict of arrays, a path, a ``Data``, or an iterable of ready batches.

        ``callback`` gets the ``epoch``, ``step`` and ``loss`` of each step, and stops the run by
        returning ``False``. The result has each epoch's ``epoch`` and mean ``loss``, and with
        ``validation`` its ``validation_loss`` and, for classes, ``validation_accuracy``.
        """
        held_out = None if validation is None else _native_data(validation)
        if not isinstance(data, Mapping | str | os.PathLike | Data):
            return self._fit_batches(data, epochs, batch_size, held_out, callback)
        with checking_options():
            fitting = _native.Fitting(
                self._native, _native_data(data), epochs, batch_size, shuffle, held_out
            )
        while progress := fitting.advance(self._native):
            if _stops(callback, *progress):
                break
        history = enumerate(fitting.finish(self._native), start=1)
        return [_epoch(number, *scores) for number, scores in history]

    def _fit_batches(
        self,
        batches: Iterable[Feed],
        epochs: int,
        batch_size: int,
        held_out: Data | list[Packed] | None,
        callback: Callback | None,
    ) -> list[dict[str, float]]:
        if not isinstance(batches, Iterable):
            raise OptionError(f"expected arrays, a path or batches, found {type(batches).__name__}")
        history, step, stopped = [], 0, False
        for epoch in range(1, epochs + 1):
            losses = []
            for batch in batches:
                losses.append(self.step(batch)["loss"])
                step += 1
                if stopped := _stops(callback, epoch, step, losses[-1]):
                    break
            if not losses:
                raise DataError(f"epoch {epoch} got no batches; a generator gives only one epoch")
            scores = self._native.evaluate_data(held_out, batch_size) if held_out else None
            history.append(_epoch(epoch, fmean(losses), scores))
            if stopped:
                break
        return history
