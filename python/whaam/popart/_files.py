"""Reads and writes models, and their external data.

An initializer may keep its data in another file, whose path is its *location*. PopART takes any
path there. A model is not trusted, so here the file must lie in the model's folder, unless this
process has written it.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, TensorProto

from whaam import _native
from whaam._arrays import Array
from whaam.popart._errors import as_popart_errors, popart_exception
from whaam.popart._tensors import clear_data, store_array, to_array, with_raw_data

StrPath: TypeAlias = str | os.PathLike[str]
ModelSource: TypeAlias = bytes | StrPath

# The files of external data that this process has written, which any model may point to.
_written_files: set[Path] = set()


def read_model(source: ModelSource) -> ModelProto:
    """The model in ONNX bytes or in a file. Its external data is not read."""
    with as_popart_errors():
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
    try:
        model: ModelProto = ModelProto.FromString(data)
    except DecodeError as error:
        raise popart_exception(f"not an ONNX model: {error}") from error
    if not model.HasField("graph"):
        raise popart_exception("not an ONNX model: it has no graph")
    return model


def folder_of(source: ModelSource) -> Path:
    """The folder that a model's locations are relative to."""
    return Path.cwd() if isinstance(source, bytes) else Path(source).absolute().parent


def read_model_to_edit(source: ModelSource) -> ModelProto:
    """A model that no longer needs its folder, since its external data has been read into it."""
    model = read_model(source)
    for tensor in model.graph.initializer:
        location = location_of(tensor)
        if location is None:
            continue
        # Such a location stays valid wherever the model goes.
        can_stay = os.path.isabs(location) and Path(location).resolve() in _written_files
        if not can_stay:
            store_array(tensor, read_tensor(tensor, folder_of(source)))
    return model


def encode_model(model: ModelProto) -> bytes:
    """The model as ONNX bytes."""
    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise popart_exception("the model is over 2 GiB; use saveInitializersExternally") from error


def write(path: StrPath, parts: list[bytes]) -> None:
    """Write a file that appears whole or not at all."""
    with as_popart_errors():
        _native.write_atomically(path, parts)


def location_of(tensor: TensorProto) -> str | None:
    """The file that holds a tensor's data, or None if the model holds it."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


def checked_path(location: str, folder: Path) -> Path:
    """Where a location points. Raises unless a model in ``folder`` may point there."""
    path = (folder / location).resolve()
    if path not in _written_files and not path.is_relative_to(folder.resolve()):
        raise popart_exception(
            f"the external data '{location}' lies outside the model's folder, {folder}"
        )
    return path


def read_tensor(tensor: TensorProto, folder: Path) -> Array:
    """The data of a tensor of a model in ``folder``, whether it is external or not."""
    with as_popart_errors():
        location = location_of(tensor)
        if location is None:
            return to_array(tensor)
        data = _read_external_data(tensor, checked_path(location, folder))
        return to_array(with_raw_data(tensor, data))


def _read_external_data(tensor: TensorProto, path: Path) -> bytes:
    if not path.is_file():
        raise popart_exception(f"the external data of '{tensor.name}', {path}, is not a file")
    file_size = path.stat().st_size
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset = entries.get("offset", "0")
    length = entries.get("length", str(file_size))
    if not (offset.isdecimal() and length.isdecimal()):
        raise popart_exception(f"the offset and length of '{tensor.name}' must be whole numbers")
    # Bounded by the file, so that a model cannot ask for a huge buffer.
    with path.open("rb") as file:
        file.seek(min(int(offset), file_size))
        return file.read(min(int(length), file_size))


def write_external_data(
    tensors: Sequence[TensorProto], arrays: Mapping[str, Array], location: str, folder: Path
) -> None:
    """Write the arrays of these tensors into one file, and make the tensors point there."""
    path = (folder / location).resolve()
    parts = [arrays[tensor.name].tobytes() for tensor in tensors]
    write(path, parts)
    _written_files.add(path)

    offset = 0
    for tensor, part in zip(tensors, parts, strict=True):
        clear_data(tensor)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
        tensor.external_data.add(key="length", value=str(len(part)))
        tensor.external_data.add(key="offset", value=str(offset))
        offset += len(part)


def save_externally(model: ModelProto, ids: Iterable[str], filename: StrPath) -> None:
    """Move the data of these initializers into a file that no other initializer uses."""
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    location = os.fspath(filename)
    moving = []
    for name in dict.fromkeys(ids):
        if name not in initializers:
            raise popart_exception(f"'{name}' is not an initializer")
        old_location = location_of(initializers[name])
        if old_location is not None:
            raise popart_exception(f"'{name}' is already saved externally, in '{old_location}'")
        moving.append(initializers[name])
    if any(location_of(tensor) == location for tensor in initializers.values()):
        raise popart_exception(f"'{location}' already holds other initializers of this model")
    arrays = {tensor.name: to_array(tensor) for tensor in moving}
    write_external_data(moving, arrays, location, Path.cwd())
