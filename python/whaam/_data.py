"""Data sets: files, and tables or arrays in memory."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from whaam._arrays import Packed, pack
from whaam._errors import check_is_list
from whaam._model import StrPath
from whaam._tables import Frame, class_names, json_rows

Examples: TypeAlias = StrPath | Mapping[str, Any] | Iterable[Mapping[str, Any]] | Frame


@dataclass(frozen=True)
class Data:
    """Examples, and how to read them.

    ``path`` is a table (CSV, TSV, Excel, JSON Lines, Parquet), an ``.npz``, or a folder of images
    by class. It may also be a table in memory: a list of dicts, a dict of columns, a pandas or
    Polars frame, or a Hugging Face data set. A dict with an array of several axes is read as an
    ``.npz`` is.

    ``label`` names the column or array with the labels, or several columns. ``columns`` feed the
    model, in order: by default all but the labels. ``encoding`` is needed for a table that is not
    UTF-8 and has no byte-order mark.

    ``tokenizer`` and ``preprocess`` name Hugging Face's own files or their folder. ``max_length``
    is the most tokens in an example. ``flip`` and ``crop`` change the images that train at random.
    Whatever is not set is taken from the model, if whaam trained it.
    """

    path: Examples
    _: KW_ONLY
    label: str | Sequence[str] | None = None
    columns: Sequence[str] | None = None
    encoding: str | None = None
    tokenizer: StrPath | None = None
    max_length: int | None = None
    preprocess: StrPath | None = None
    flip: bool = False
    crop: bool = False


@dataclass(frozen=True)
class Rows:
    """A table in memory, with a JSON object for each row."""

    json_rows: list[str]
    class_names: dict[str, list[str]]
    """By column, what its numbers stand for."""


@dataclass(frozen=True)
class PreparedData:
    """A data set in a form that the native module reads."""

    source: StrPath | Rows | list[Packed]
    reading: Data
    """Only its options count."""


def as_data(data: Data | Examples) -> Data:
    """``data`` with the default options, unless it has its own."""
    return data if isinstance(data, Data) else Data(data)


def prepare(data: Data) -> PreparedData:
    """Convert whatever ``data`` holds."""
    check_is_list("columns", data.columns)
    examples = data.path
    if isinstance(examples, str | os.PathLike):
        return PreparedData(examples, data)
    if isinstance(examples, Mapping) and _has_several_axes(examples):
        return PreparedData(pack(examples), data)
    return PreparedData(Rows(json_rows(examples), class_names(examples)), data)


def prepare_arrays(arrays: Mapping[str, Any]) -> PreparedData:
    """Convert arrays that are named after a model's inputs, whatever their shapes."""
    return PreparedData(pack(arrays), Data(arrays))


def _has_several_axes(columns: Mapping[str, Any]) -> bool:
    return any(getattr(column, "ndim", 1) > 1 for column in columns.values())
