"""Models in files, and their external data.

PopART takes any path for external data. A model is untrusted, so here it must lie in the model's
folder, unless this process has put it there.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, TensorProto

from whaam import _native
from whaam._arrays import Array
from whaam.popart._errors import popart_exception, translated
from whaam.popart._tensors import array_of, clear_data, store

StrPath: TypeAlias = str | os.PathLike[str]
ModelSource: TypeAlias = bytes | StrPath

_written: set[Path] = set()


def read_model(source: ModelSource) -> tuple[ModelProto, Path]:
    """A model without its external data, and the folder of that."""
    with translated():
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
    try:
        model = ModelProto.FromString(data)
    except DecodeError as error:
        raise popart_exception(f"not an ONNX model: {error}") from error
    if not model.HasField("graph"):
        raise popart_exception("not an ONNX model: it has no graph")
    return model, Path.cwd() if isinstance(source, bytes) else Path(source).absolute().parent


def encoded(model: ModelProto) -> bytes:
    """The bytes of one file."""
    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise popart_exception("the model is over 2 GiB; use saveInitializersExternally") from error


def write(path: StrPath, parts: list[bytes]) -> None:
    """Write a file that appears whole or not at all."""
    with translated():
        _native.write_atomically(path, parts)


def location(tensor: TensorProto) -> str | None:
    """The file that holds a tensor's data, if the model does not."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


def checked_path(place: str, folder: Path) -> Path:
    """Where a location points, if a model in ``folder`` may point there."""
    path = (folder / place).resolve()
    if path not in _written and not path.is_relative_to(folder.resolve()):
        raise popart_exception(
            f"the external data '{place}' lies outside the model's folder, {folder}"
        )
    return path


def read_tensor(tensor: TensorProto, folder: Path) -> Array:
    """A tensor's data, wherever it is."""
    with translated():
        if (place := location(tensor)) is None:
            return array_of(tensor)
        path, entries = (
            checked_path(place, folder),
            {own.key: own.value for own in tensor.external_data},
        )
        if not path.is_file():
            raise popart_exception(f"the external data of '{tensor.name}', {path}, is not a file")
        offset, length = entries.get("offset", "0"), entries.get("length", str(path.stat().st_size))
        if not (offset.isdecimal() and length.isdecimal()):
            raise popart_exception(
                f"the offset and length of '{tensor.name}' must be whole numbers"
            )
        with path.open("rb") as file:
            file.seek(min(int(offset), path.stat().st_size))
            data = file.read(min(int(length), path.stat().st_size))
        return array_of(
            TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
            )
        )


def write_tensors(
    tensors: Iterable[TensorProto], arrays: Mapping[str, Array], place: str, folder: Path
) -> None:
    """Write the arrays of these tensors into one file, and make the tensors point there."""
    tensors, path, offset = list(tensors), (folder / place).resolve(), 0
    parts = [arrays[tensor.name].tobytes() for tensor in tensors]
    write(path, parts)
    _written.add(path)
    for tensor, part in zip(tensors, parts, strict=True):
        clear_data(tensor)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": place, "length": len(part), "offset": offset}.items():
            tensor.external_data.add(key=key, value=str(value))
        offset += len(part)


def save_externally(model: ModelProto, ids: Iterable[str], filename: StrPath) -> None:
    """Move the data of these initializers into a file."""
    tensors, place = (
        {tensor.name: tensor for tensor in model.graph.initializer},
        os.fspath(filename),
    )
    names = list(dict.fromkeys(ids))
    for name in names:
        if name not in tensors:
            raise popart_exception(f"'{name}' is not an initializer")
        if (own := location(tensors[name])) is not None:
            raise popart_exception(f"'{name}' is already saved externally, in '{own}'")
    if any(location(tensor) == place for tensor in tensors.values()):
        raise popart_exception(f"'{place}' already holds other initializers of this model")
    arrays = {name: array_of(tensors[name]) for name in names}
    write_tensors((tensors[name] for name in names), arrays, place, Path.cwd())


def read_to_edit(source: ModelSource) -> ModelProto:
    """A model that no longer needs its folder."""
    model, folder = read_model(source)
    for tensor in model.graph.initializer:
        place = location(tensor)
        if place is not None and not (os.path.isabs(place) and Path(place).resolve() in _written):
            store(tensor, read_tensor(tensor, folder))
    return model
