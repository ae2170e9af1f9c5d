"""Training."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np

from whaam import _native
from whaam._arrays import Array, Feed, Packed, pack, unpack
from whaam._builder import Builder, trace
from whaam._custom import CustomOp
from whaam._data import Data
from whaam._errors import DataError, OptionError, checking_options
from whaam._losses import Loss
from whaam._model import ModelLike, StrPath, load
from whaam._optimizers import AdamW, Optimizer
from whaam._options import LoRA, Options, Passes, Patterns, TrainingOptions, listed, public_plan
from whaam._value import Value
from whaam.schedule import Schedule

DataSet: TypeAlias = Feed | StrPath | Data
Callback: TypeAlias = Callable[[dict[str, float]], bool | None]


Scores: TypeAlias = list[tuple[str, float]]


def _metrics(scores: Scores, prefix: str = "") -> dict[str, float]:
    # NumPy's float64 is a Python float that also acts as an array.
    return {prefix + name: np.float64(value) for name, value in scores}


def _epoch(number: int, loss: float, validation: Scores | None) -> dict[str, float]:
    return {"epoch": number, "loss": loss, **_metrics(validation or [], "validation_")}


def _native_data(data: DataSet) -> Data | list[Packed]:
    if isinstance(data, str | os.PathLike):
        return Data(data)
    return data if isinstance(data, Data) else pack(data)


def _stops(callback: Callback | None, epoch: int, step: int, loss: float) -> bool:
    answer = callback({"epoch": epoch, "step": step, "loss": loss}) if callback else None
    return isinstance(answer, bool | np.bool_) and not answer


class Trainer:
    """A model compiled for training, with its current weights and its optimiser's state.

    ``loss`` is a loss object, the name of a tensor to sum, or a function of a ``Builder``.

    ``train`` and ``freeze`` are globs on the parameters' names or origins, and ``freeze`` wins.
    ``lora`` trains adapters instead. ``repair`` is "proven", "all" or "none"; each repair goes to
    the logger ``whaam``. ``batch_norm`` is "file", "update" or "freeze". ``fixed`` has the values
    of inputs that batches lack. A decoder's cache and positions need none.

    ``seed`` also decides how ``fit`` shuffles. With ``accumulate=n``, every nth step updates as one
    large batch would. ``clip_norm`` bounds the joint norm of the gradients. ``recompute`` keeps
    only each block's input for the backward pass. The other options are those of ``Session``.

    ``distributed`` shares the work among the processes of ``mpiexec`` or ``srun``: True or "data",
    "sharded" or "pipeline". Each makes the same calls with the same, whole batches.

    A batch holds the model's inputs and the loss's labels. A step that fails changes nothing.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        loss: Loss | str | Callable[[Builder], Value | Loss],
        optimizer: Optimizer | None = None,
        schedule: Schedule | None = None,
        train: Patterns = None,
        freeze: Patterns = None,
        lora: LoRA | None = None,
        repair: str = "proven",
        batch_norm: str = "file",
        fixed: Feed | None = None,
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
        distributed: bool | str = False,
    ) -> None:
        optimizer = AdamW() if optimizer is None else optimizer
        if isinstance(loss, type) or not (isinstance(loss, Loss | str) or callable(loss)):
            raise OptionError(f"expected a loss such as CrossEntropy('logits'), found {loss!r}")
        if not isinstance(optimizer, Optimizer):
            raise OptionError(f"expected an optimizer such as AdamW(), found {optimizer!r}")
        if not isinstance(schedule, Schedule | None) or not isinstance(lora, LoRA | None):
            raise OptionError("expected a schedule from whaam.schedule, and a whaam.LoRA as lora")
        loaded = load(model)
        self._containers = dict(loaded._native.containers())
        traced = trace(loss, model, loaded) if callable(loss) else loss
        options = Options(device, precision, threads, passes, outputs, memory_limit, ops, seed)
        with checking_options():
            training = TrainingOptions(
                train=listed(train),
                freeze=listed(freeze or None),
                lora=lora,
                repair=repair,
                batch_norm=batch_norm,
                fixed=pack({} if fixed is None else fixed, self._containers),
                schedule=schedule,
                accumulate=accumulate,
                clip_norm=clip_norm,
                recompute=recompute,
                distributed="data" if distributed is True else distributed or None,
            )
            self._native = _native.Trainer(loaded._native, traced, optimizer, options, training)
        for line in self._native.repairs():
            logging.getLogger("whaam").info("Repair: %s", line)
        self._warn()

    def _warn(self) -> None:
        for warning in self._native.take_warnings():
            warnings.warn(warning, stacklevel=3)

    @property
    def rank(self) -> int:
        """This process's position among those that train together, from 0."""
        return self._native.rank()

    @property
    def lr(self) -> float:
        """The learning rate before any schedule. If it is set, groups keep their ratio to it."""
        return self._native.lr()

    @lr.setter
    def lr(self, lr: float) -> None:
        with checking_options():
            self._native.set_lr(lr)

    def step(self, batch: Feed) -> dict[str, float]:
        """Update the weights, or accumulate towards that, and return the ``loss`` from before."""
        return _metrics([("loss", self._native.step(pack(batch, self._containers), None))])

    def evaluate(self, batch: Feed) -> dict[str, float]:
        """Return the ``loss``, and where they apply ``accuracy``, ``f1`` and ``perplexity``."""
        return _metrics(self._native.evaluate(pack(batch, self._containers)))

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

    def save_checkpoint(self, path: StrPath) -> None:
        """Atomically write all that is needed to go on, the position in the data included."""
        with checking_options():
            self._native.save_checkpoint(path)

    def load_checkpoint(self, path: StrPath) -> None:
        """Restore a checkpoint. If it is from the middle of a ``fit``, the same call goes on."""
        with checking_options():
            self._native.load_checkpoint(path)

    def save_adapter(self, path: StrPath) -> None:
        """Atomically write all that a run with LoRA has trained, a new head included."""
        with checking_options():
            self._native.save_adapter(path)

    def load_adapter(self, path: StrPath) -> None:
        """Restore an adapter for the same model, head and LoRA."""
        with checking_options():
            self._native.load_adapter(path)

    def save_weights(self, path: StrPath) -> None:
        """Atomically write the weights and running statistics that change, as safetensors."""
        with checking_options():
            self._native.save_weights(path)

    def load_weights(self, path: StrPath) -> None:
        """Overwrite the parameters that a safetensors file names."""
        with checking_options():
            self._native.load_weights(path)

    def fit(
        self,
        data: DataSet | Iterable[Feed],
        *,
        epochs: int = 3,
        batch_size: int = 32,
        validation: DataSet | None = None,
        shuffle: bool = True,
        patience: int | None = None,
        callback: Callback | None = None,
    ) -> list[dict[str, float]]:
        """Train on a dict of arrays, a path, a ``Data``, or an iterable of ready batches.

        ``callback`` gets the ``epoch``, ``step`` and ``loss`` of each step, and stops the run by
        returning ``False``. The result has each epoch's ``epoch`` and mean ``loss``, and with
        ``validation`` what ``evaluate`` gives, as ``validation_loss`` and so on. With ``patience``
        it stops after that many epochs without a lower one, and ends with the best weights.
        """
        held_out = None if validation is None else _native_data(validation)
        if not isinstance(data, Mapping | str | os.PathLike | Data):
            if patience is not None:
                raise OptionError("patience needs arrays, a path or a Data, and not ready batches")
            return self._fit_batches(data, epochs, batch_size, held_out, callback)
        with checking_options():
            fitting = _native.Fitting(
                self._native, _native_data(data), epochs, batch_size, shuffle, held_out, patience
            )
        self._warn()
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
        with checking_options():
            run = self._native.run_of(len(batches) * epochs) if isinstance(batches, Sized) else None
        for epoch in range(1, epochs + 1):
            losses = []
            for batch in batches:
                losses.append(self._native.step(pack(batch, self._containers), run))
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
