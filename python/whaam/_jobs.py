"""One function for each of the commands ``train``, ``eval`` and ``run``."""

import dataclasses
import difflib
import json
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from whaam import _native
from whaam._arrays import Packed, pack, unpack
from whaam._data import Data, Examples, PreparedData, as_data, prepare
from whaam._errors import OptionError, checking_options
from whaam._losses import Loss
from whaam._model import ModelLike, StrPath, load
from whaam._optimizers import Optimizer
from whaam._options import LoRA, distributed_mode, to_json
from whaam.schedule import Schedule

# The keywords that say how to read the data.
_READING_OPTIONS = [field.name for field in dataclasses.fields(Data) if field.kw_only]
# The keywords that take a dict with a value for each of several outputs.
_OPTIONS_BY_OUTPUT = ["output", "label", "loss", "loss_weight"]
# For the keywords to which a Trainer takes an object, an example of what a job takes.
_PLAIN_EXAMPLES = {"loss": "mse", "optimizer": "sgd", "schedule": "cosine", "lora": 8}


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the native module reads: plain options as JSON, and beside it what JSON cannot hold."""

    json: str
    data: PreparedData
    validation: PreparedData | None
    fixed: list[Packed]
    teacher: _native.Model | None


def train(
    model: ModelLike, data: Data | Examples, *, out: StrPath, **options: Any
) -> dict[str, Any]:
    """Train ``model`` on ``data`` and write it to ``out``, exactly as ``whaam train`` does.

    The keywords are that command's options with underscores, such as ``epochs=3``, ``head="auto"``
    or ``lora=8``. An option that may be repeated takes a list, and ``set`` a dict. ``data`` is a
    ``Data`` or whatever one takes, and ``validation`` is the same or a share of ``data``. For a
    model with several outputs, ``label``, ``loss`` and ``loss_weight`` take a dict by output.

    The result has the metrics of the exported weights, those from ``before`` training, ``epochs``,
    ``steps``, ``best_epoch`` with ``patience`` or ``best``, and the ``history`` of each epoch. What
    the command prints meanwhile goes to the logger ``whaam``. Ctrl-C saves a checkpoint, from which
    ``resume=True`` goes on.
    """
    with checking_options():
        job = _job("train", data, {"out": out, **options})
        result: dict[str, Any] = json.loads(_native.train([load(model)._native], job))
    return result


def evaluate(model: ModelLike, data: Data | Examples, **options: Any) -> dict[str, Any]:
    """Return the ``loss`` on ``data`` and the task's other metrics, as ``whaam eval`` does.

    The keywords are that command's options. A model that whaam trained needs none. A classifier's
    ``classes`` holds the ``precision``, ``recall`` and ``count`` of each class by its name.
    """
    with checking_options():
        job = _job("eval", data, options)
        evaluation = _native.evaluate([load(model)._native], job)
    result = dict(evaluation["metrics"])
    if classes := json.loads(evaluation["classes_json"]):
        result["classes"] = classes
    return result


def predict(model: ModelLike, data: Data | Examples, **options: Any) -> list[dict[str, Any]]:
    """Return a dict for each example, with the results that ``whaam run`` writes.

    Each output gives the example's row as an array, or as a number if it has only that. A
    classifier adds ``class``, and ``probability_NAME`` for each class. A language model gives
    only ``text``, which it generates from the row's prompt. The keywords are that command's
    options, so ``out`` also writes the file.
    """
    with checking_options():
        job = _job("run", data, options)
        rows = _native.predict([load(model)._native], job)
    return [
        {name: value.item() if value.ndim == 0 else value for name, value in unpack(row).items()}
        for row in rows
    ]


def _job(command: str, data: Data | Examples, keywords: dict[str, Any]) -> Job:
    _check_keywords(command, keywords)
    _check_values_are_plain(keywords)
    options = {name: value for name, value in keywords.items() if value is not None}
    for name in _OPTIONS_BY_OUTPUT:
        if isinstance(options.get(name), Mapping):
            options[name] = _assignments(options[name])
    reading = {name: options.pop(name) for name in _READING_OPTIONS if name in options}
    main_data = dataclasses.replace(as_data(data), **reading)

    validation = None
    if "validation" in options and not isinstance(options["validation"], numbers.Real):
        given = options.pop("validation")
        if isinstance(given, Data):
            validation = prepare(dataclasses.replace(given, **reading))
        else:
            validation = prepare(dataclasses.replace(main_data, path=given, flip=False, crop=False))

    fixed = pack(options.pop("set", {}))
    teacher = None
    if not isinstance(options.get("teacher"), str | os.PathLike | None):
        teacher = load(options.pop("teacher"))._native
    if "distributed" in options:
        options["distributed"] = distributed_mode(options["distributed"])
    return Job(
        json=to_json(**options),
        data=prepare(main_data),
        validation=validation,
        fixed=fixed,
        teacher=teacher,
    )


def _assignments(by_output: Mapping[str, Any]) -> list[str]:
    """The values as the command takes them: ``OUTPUT=VALUE``, for each item of a list."""
    return [
        f"{output}={value}"
        for output, values in by_output.items()
        for value in (values if isinstance(values, list | tuple) else [values])
    ]


def _check_values_are_plain(keywords: dict[str, Any]) -> None:
    for name, example in _PLAIN_EXAMPLES.items():
        value = keywords.get(name)
        if isinstance(value, Loss | Optimizer | Schedule | LoRA) or callable(value):
            raise OptionError(
                f"{name} takes what the command does, such as {name}={example!r}; "
                "only a Trainer takes an object or a function"
            )


def _check_keywords(command: str, keywords: dict[str, Any]) -> None:
    known = [name for name in _native.option_names(command) if name != "data"]
    for name in keywords:
        if name in known:
            continue
        similar = difflib.get_close_matches(name, known, n=1)
        advice = f"did you mean '{similar[0]}'?" if similar else f"expected {', '.join(known)}"
        raise OptionError(f"there is no option '{name}'; {advice}")
