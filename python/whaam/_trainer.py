"""Training."""

import dataclasses
import logging
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, TypeAlias, TypeGuard, cast

import numpy as np

from whaam import _native
from whaam._arrays import Array, Feed, pack, unpack
from whaam._builder import Builder, trace
from whaam._custom import CustomOp
from whaam._data import Data, PreparedData, as_data, prepare, prepare_arrays
from whaam._errors import OptionError, checking_options
from whaam._generator import Prompt, Reply, generate_with
from whaam._losses import Loss
from whaam._model import ModelLike, StrPath, container_types, load
from whaam._optimizers import AdamW, Optimizer
from whaam._options import (
    FitOptions,
    LoRA,
    Options,
    Passes,
    Patterns,
    distributed_mode,
    pattern_list,
    public_plan,
    to_json,
)
from whaam._tables import Frame, is_frame
from whaam._value import Value
from whaam.schedule import Schedule

DataSet: TypeAlias = Feed | StrPath | Data | Frame
Callback: TypeAlias = Callable[[dict[str, float]], bool | None]


def _metrics(scores: Iterable[tuple[str, float]], prefix: str = "") -> dict[str, float]:
    # NumPy's float64 is a Python float that also acts as an array.
    return {prefix + name: np.float64(value) for name, value in scores}


def _is_read_as_data(data: object) -> TypeGuard[StrPath | Data | Frame]:
    """Whether ``data`` is a data set. A dict is a batch of arrays, and a list holds batches."""
    return isinstance(data, str | os.PathLike | Data) or is_frame(data)


def _length(batches: Iterable[Feed]) -> int | None:
    """The number of batches, if it is known."""
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:
        # PyTorch's DataLoader has a length only if its data set has.
        return None


def _prepare(data: Any) -> PreparedData:
    return prepare(as_data(data)) if _is_read_as_data(data) else prepare_arrays(data)


def _asks_to_stop(callback: Callback | None, progress: dict[str, float]) -> bool:
    """Only ``False`` stops a run, and not the ``None`` of a callback that returns nothing."""
    if callback is None:
        return False
    answer = callback(progress)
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
        if not isinstance(schedule, Schedule | None):
            raise OptionError(f"expected a schedule such as schedule.cosine(), found {schedule!r}")
        if not isinstance(lora, LoRA | None):
            raise OptionError(f"expected adapters such as LoRA(rank=8), found {lora!r}")
        loaded = load(model)
        self._containers = container_types(loaded._native)
        with checking_options():
            plain_options = to_json(
                train=pattern_list(train),
                freeze=pattern_list(freeze or None),
                repair=repair,
                batch_norm=batch_norm,
                outputs=outputs,
                device=device,
                threads=threads,
                precision=precision,
                passes=passes,
                memory_limit=memory_limit,
                seed=seed,
                accumulate=accumulate,
                clip_norm=clip_norm,
                recompute=recompute,
                distributed=distributed_mode(distributed),
            )
            fixed_inputs = pack({} if fixed is None else fixed, self._containers)
            options = Options(
                json=plain_options, ops=ops, lora=lora, schedule=schedule, fixed=fixed_inputs
            )
        traced = trace(loss, model, loaded, options) if callable(loss) else loss
        with checking_options():
            self._native = _native.Trainer(loaded._native, traced, optimizer, options)
        for line in self._native.repairs():
            logging.getLogger("whaam").info("Repair: %s", line)
        self._report()

    def _report(self) -> None:
        for note in self._native.take_notes():
            logging.getLogger("whaam").info("%s", note)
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
        return _metrics([("loss", self._native.step(pack(batch, self._containers)))])

    def evaluate(self, batch: DataSet) -> dict[str, float]:
        """Return the ``loss``, and the metrics that apply, such as ``accuracy`` or ``mae``.

        A dict of arrays is one batch. A path, a ``Data`` or a frame is read a batch at a time.
        """
        if _is_read_as_data(batch):
            with checking_options():
                scores = self._native.evaluate_data(prepare(as_data(batch)))
            self._report()
            return _metrics(scores)
        return _metrics(self._native.evaluate(pack(cast(Feed, batch), self._containers)))

    def run(self, feed: Feed) -> dict[str, Any]:
        """Compute the model's outputs with the current weights. Labels are ignored."""
        return unpack(self._native.run(pack(feed, self._containers)))

    def generate(
        self, prompt: Prompt | Sequence[Prompt], *, tokenizer: StrPath | None = None, **options: Any
    ) -> Reply | list[Reply]:
        """Generate with the current weights, as ``Generator.generate`` does.

        Each call compiles them anew, so give several prompts as one list.
        """
        with checking_options():
            generator = _native.Generator.of_trainer(self._native, tokenizer)
        return generate_with(generator, prompt, options)

    def gradients(self, batch: Feed) -> dict[str, Array]:
        """Return the gradient for each parameter that affects the loss, without an update."""
        return unpack(self._native.gradients(pack(batch, self._containers)))

    def plan(self, batch: Feed) -> dict[str, Any]:
        """Describe a step without taking it, as ``Session.plan`` does a run."""
        return public_plan(self._native.plan(pack(batch, self._containers)))

    def weights(self, *, buffers: bool = False) -> dict[str, Array]:
        """Return a copy of each trainable parameter, and with ``buffers`` of running statistics."""
        return unpack(self._native.weights_with_buffers() if buffers else self._native.weights())

    def set_weights(self, arrays: Feed) -> None:
        """Overwrite the named parameters and statistics, and keep the optimiser's state."""
        self._native.set_weights(pack(arrays))

    def export(self, path: StrPath) -> None:
        """Atomically write the user's own graph with the current weights."""
        with checking_options():
            self._native.export(path)
        self._report()

    def save_checkpoint(self, path: StrPath) -> None:
        """Atomically write all that is needed to go on, the position in the data included."""
        with checking_options():
            self._native.save_checkpoint(path)

    def load_checkpoint(self, path: StrPath) -> None:
        """Restore a checkpoint. If it is from the middle of a ``fit``, the same call goes on."""
        with checking_options():
            self._native.load_checkpoint(path)
        self._report()

    def save_adapter(self, path: StrPath, *, format: str = "whaam") -> None:
        """Atomically write all that a run with LoRA has trained, a new head included.

        With ``format="peft"``, write the adapters as a folder that the PEFT library loads.
        """
        with checking_options():
            if format == "whaam":
                self._native.save_adapter(path)
            elif format == "peft":
                self._native.save_peft_adapter(path)
            else:
                raise OptionError(f"there is no format {format!r}; expected 'whaam' or 'peft'")

    def load_adapter(self, path: StrPath) -> None:
        """Restore an adapter for the same model, head and LoRA, or one from a folder of PEFT's."""
        with checking_options():
            self._native.load_adapter(path)
        self._report()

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
        validation: DataSet | float | None = None,
        shuffle: bool = True,
        patience: int | None = None,
        callback: Callback | None = None,
    ) -> list[dict[str, float]]:
        """Train on a dict of arrays, a path, a ``Data``, a frame, or an iterable of ready batches.

        ``callback`` gets the ``epoch``, ``step`` and ``loss`` of each step, and stops the run by
        returning ``False``. The result has each epoch's ``epoch`` and mean ``loss``, and with
        ``validation`` what ``evaluate`` gives, as ``validation_loss`` and so on. With ``patience``
        it stops after that many epochs without a lower one, and ends with the best weights.
        A number as ``validation`` holds that share of ``data`` out.
        """
        share = float(validation) if isinstance(validation, numbers.Real) else None
        options = FitOptions(
            epochs=epochs,
            batch_size=batch_size,
            shuffle=shuffle,
            validation=None if validation is None or share is not None else _prepare(validation),
            validation_share=share,
            patience=patience,
        )
        if isinstance(data, Mapping) or _is_read_as_data(data):
            with checking_options():
                loop = _native.FitLoop(self._native, _prepare(data), options)
            self._report()
            while progress := loop.step(self._native):
                if _asks_to_stop(callback, progress):
                    break
        elif isinstance(data, Iterable) and not isinstance(data, str):
            # Ready batches have their size and order, so those arguments may be anything.
            options = dataclasses.replace(options, shuffle=False)
            if validation is None or (isinstance(validation, Mapping) and not validation):
                options = dataclasses.replace(options, validation=None, batch_size=1)
            with checking_options():
                loop = _native.FitLoop.over_batches(self._native, _length(data), options)
            self._report()
            self._step_on_batches(loop, data, epochs, callback)
        else:
            raise OptionError(f"expected arrays, a path or batches, found {type(data).__name__}")

        history = []
        for epoch in loop.finish(self._native):
            validation_metrics = _metrics(epoch["validation"], prefix="validation_")
            history.append({"epoch": epoch["epoch"], "loss": epoch["loss"], **validation_metrics})
        return history

    def _step_on_batches(
        self, loop: _native.FitLoop, batches: Iterable[Feed], epochs: int, callback: Callback | None
    ) -> None:
        for _ in range(epochs):
            for batch in batches:
                progress = loop.step_on(self._native, pack(batch, self._containers))
                if _asks_to_stop(callback, progress):
                    return
            loop.end_epoch(self._native)
