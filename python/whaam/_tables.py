"""Turns a table in memory into rows of JSON, which are then read as a JSON Lines file is.

Frames and data sets are known by their methods, so that none of their packages is imported.
"""

import base64
import dataclasses
import datetime
import decimal
import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from typing import Any, Protocol, TypeGuard

import numpy as np

from whaam._errors import DataError


class Frame(Protocol):
    """A pandas or a Polars frame."""

    @property
    def columns(self) -> Any: ...


def is_frame(value: object) -> TypeGuard[Frame]:
    """Whether ``value`` is a pandas or a Polars frame."""
    return hasattr(value, "itertuples") or hasattr(value, "iter_rows")


def json_rows(table: Any) -> list[str]:
    """Each row of ``table`` as a JSON object."""
    encoded = []
    for number, row in enumerate(_rows(table), start=1):
        if isinstance(row, np.ndarray):
            raise DataError(
                "the data: arrays need names; put them in a dict under the names of the model's "
                "inputs, with any labels under 'labels'"
            )
        if not isinstance(row, Mapping):
            raise DataError(
                f"the data: record {number} is a {type(row).__name__}; "
                "expected a dict such as {'text': '...'}"
            )
        cells = {}
        for name, value in row.items():
            try:
                cell = _cell(value)
            except TypeError as error:
                raise DataError(f"the data: record {number}, column '{name}': {error}") from None
            # The reader of JSON would round such an integer, but takes its digits as they are.
            is_too_wide = isinstance(cell, int) and not -(2**63) <= cell < 2**64
            cells[str(name)] = str(cell) if is_too_wide else cell
        if len(cells) < len(row):
            _check_unique([str(name) for name in row])
        encoded.append(json.dumps(cells))
    return encoded


def class_names(table: Any) -> dict[str, list[str]]:
    """The names in each ``ClassLabel`` of a Hugging Face data set, by column."""
    if not hasattr(table, "cast_column"):
        return {}
    names = {}
    for column, feature in (table.features or {}).items():
        # A column of lists describes its items.
        item = getattr(feature, "feature", feature)
        if type(item).__name__ == "ClassLabel":
            names[column] = list(item.names)
    return names


def _rows(table: Any) -> Iterable[Any]:
    if hasattr(table, "itertuples"):
        return _pandas_rows(table)
    if hasattr(table, "iter_rows"):
        polars_rows: Iterable[Any] = table.iter_rows(named=True)
        return polars_rows
    if isinstance(table, Mapping):
        return _rows_of_columns(table)
    if hasattr(table, "cast_column"):
        table = _with_undecoded_pictures(table)
    # A Hugging Face data set gives dicts, as a list of them does.
    if isinstance(table, Iterable) and not isinstance(table, bytes):
        return table
    raise DataError(
        "expected a path, a list of dicts, a dict of columns, a frame or a data set, "
        f"found {type(table).__name__}"
    )


def _with_undecoded_pictures(data_set: Any) -> Any:
    """A Hugging Face data set that gives the files of its pictures, and not their pixels."""
    # A transform or a format expects decoded pictures.
    if getattr(data_set, "format", {}).get("type") is not None:
        return data_set
    for name, feature in (data_set.features or {}).items():
        if type(feature).__name__ == "Image" and feature.mode is None:
            data_set = data_set.cast_column(name, dataclasses.replace(feature, decode=False))
    return data_set


def _check_unique(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"the data: more than one column is called '{name}'")


def _pandas_rows(frame: Any) -> Iterator[dict[str, Any]]:
    names = [str(name) for name in frame.columns]
    _check_unique(names)
    # Pandas has several values for a missing cell, and only it knows them all.
    rows = frame.itertuples(index=False, name=None)
    for cells, are_missing in zip(rows, frame.isna().to_numpy(), strict=True):
        yield {
            name: None if is_missing else cell
            for name, cell, is_missing in zip(names, cells, are_missing, strict=True)
        }


def _rows_of_columns(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    lengths = {}
    for name, column in columns.items():
        # The values of a DatasetDict are whole data sets.
        if hasattr(column, "column_names"):
            raise DataError(f"the data has the splits {list(columns)}; give one of them")
        if isinstance(column, str | bytes | Mapping | Set) or not isinstance(column, Sized):
            raise DataError(
                f"the data: column '{name}' is a {type(column).__name__}; expected a list with a "
                "value for each example. For one example, put its dict in a list"
            )
        lengths[name] = len(column)
    if len(set(lengths.values())) > 1:
        raise DataError(f"the data: the columns have different lengths, {lengths}")
    indices = [column.index for column in columns.values() if hasattr(column, "iloc")]
    if not all(index.equals(indices[0]) for index in indices):
        raise DataError("the data: the columns have different indices; join them in a frame first")
    for cells in zip(*columns.values(), strict=True):
        yield dict(zip(columns, cells, strict=True))


def _cell(value: Any) -> Any:
    """``value`` in the types that JSON has."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    # NumPy would give a time in nanoseconds as an ordinary integer.
    if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m"):
        return None if str(value) == "NaT" else str(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        # NaN marks a missing cell. An infinity is spelled as in a CSV file.
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_cell(item) for item in value]
    if isinstance(value, bytes):
        return _file_cell(value, None)
    if isinstance(value, Mapping) and isinstance(value.get("bytes"), bytes):
        return _file_cell(value["bytes"], value.get("path"))
    if hasattr(value, "getexif"):
        return _file_cell(_as_png(value), None)
    if isinstance(value, Mapping):
        return {str(key): _cell(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    raise TypeError(
        f"found a {type(value).__name__}; expected a number, a text, a list, an image or its path"
    )


def _file_cell(contents: bytes, path: str | None) -> dict[str, str | None]:
    return {"bytes": base64.b64encode(contents).decode(), "path": path}


def _as_png(picture: Any) -> bytes:
    """A picture of Pillow's as a file, with the same pixels and orientation."""
    exif = picture.getexif()
    if picture.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        picture = picture.convert("RGB")
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1, exif=exif)
    return file.getvalue()
