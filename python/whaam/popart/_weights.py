"""A session's copy of its weights on the host, and the model that holds them."""

import os
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto

from whaam import _native
from whaam._arrays import Array, pack_array, unpack_value
from whaam.popart import _files as files
from whaam.popart._enums import VariableRetrievalMode
from whaam.popart._errors import popart_exception
from whaam.popart._prefixes import STATE
from whaam.popart._replicas import VariableSettings
from whaam.popart._streams import conformed, destination, rows_of
from whaam.popart._tensors import TensorInfo, clear_data, store


def _owner(name: str) -> str:
    """The weight that a tensor of the optimiser goes with, or the name itself."""
    return next((name.removeprefix(prefix) for prefix in STATE if name.startswith(prefix)), name)


class HostWeights:
    """One with several groups of replicas has a first axis for them."""

    def __init__(self, source: files.ModelSource, replicas: int) -> None:
        self.model, self._folder = files.read_model(source)
        self._replicas = replicas
        self.arrays: dict[str, Array] = {}
        self.metadata = {entry.key: entry.value for entry in self.model.metadata_props}
        self._locations: dict[str, str] = {}
        # What the last download found on each replica, of the weights that ask for that.
        self._on_replicas: dict[str, Array] = {}
        for tensor in self.model.graph.initializer:
            self.arrays[tensor.name] = files.read_tensor(tensor, self._folder)
            if (place := files.location(tensor)) is not None:
                self._locations[tensor.name] = place
            clear_data(tensor)
        # A message holds on to the memory of fields that were cleared.
        self.model = ModelProto.FromString(self.model.SerializeToString())

    def _settings(self, name: str) -> VariableSettings:
        return VariableSettings._recorded(self.metadata, _owner(name))

    def groups(self, name: str) -> list[list[int]]:
        """The replicas that share each value."""
        return self._settings(name).groups(self._replicas)

    def values(self, name: str) -> list[Array]:
        """The value of each group."""
        array, count = self.arrays[name], len(self.groups(name))
        if count > 1 and array.shape[:1] != (count,):
            raise popart_exception(
                f"'{name}' needs a first axis for its {count} groups of replicas, "
                f"found {list(array.shape)}"
            )
        return [array[group, ...] for group in range(count)] if count > 1 else [array]

    def of_model(self) -> list[str]:
        """The names, but for an optimiser's."""
        return [name for name in self.arrays if not name.startswith(STATE)]

    def adopt(self, native: _native.PopartSession, names: list[str]) -> None:
        """Add the optimiser's state that the model did not bring. Each starts as one number."""
        for name in sorted(
            names, key=lambda own: ([own.startswith(prefix) for prefix in STATE].index(True), own)
        ):
            first, count = unpack_value(native.read(name, 0)), len(self.groups(name))
            shape = (count, *first.shape) if count > 1 else first.shape
            if name in self.arrays:
                self.arrays[name] = rows_of(
                    name, self.arrays[name].astype(first.dtype), TensorInfo(first.dtype, shape), 1
                )[0, ...]
            else:
                self.arrays[name] = np.broadcast_to(first.flat[0] if first.size else first, shape)

    def upload(self, native: _native.PopartSession, names: list[str]) -> None:
        """Copy to the device."""
        for name in names:
            native.write(
                [
                    (name, group, pack_array(value))
                    for group, value in zip(self.groups(name), self.values(name), strict=True)
                ]
            )

    def download(self, native: _native.PopartSession, names: list[str]) -> None:
        """Copy from the device."""
        for name in names:
            values = [unpack_value(native.read(name, group[0])) for group in self.groups(name)]
            self.arrays[name] = np.stack(values) if len(values) > 1 else values[0]
            if self._settings(name).getRetrievalMode() == VariableRetrievalMode.AllReplicas:
                self._on_replicas[name] = np.stack(
                    [unpack_value(native.read(name, own)) for own in range(self._replicas)]
                )

    def _known(self, name: str) -> Array:
        if name not in self.arrays:
            raise popart_exception(f"the session has no weight '{name}'")
        return self.arrays[name]

    def read_into(self, arrays: dict[str, Array]) -> None:
        """Fill the caller's arrays."""
        for name, array in arrays.items():
            value = self._on_replicas.get(name, self._known(name))
            np.copyto(destination(name, array, TensorInfo(value), 1), value)

    def replace(self, arrays: dict[str, Array]) -> None:
        """Take copies of all arrays, or after a failure of none."""
        infos = {name: TensorInfo(self._known(name)) for name in arrays}
        self.arrays |= {
            name: rows_of(name, conformed(name, arrays[name], info), info, 1)[0, ...].copy()
            for name, info in infos.items()
        }

    def move(self, old: str, new: str) -> None:
        """Keep the tensors of one external file in another from now on."""
        moved = [name for name, place in self._locations.items() if place == old]
        if not moved:
            raise popart_exception(f"no initializer of the model is saved in '{old}'")
        files.write_tensors(
            [TensorProto(name=name) for name in moved], self.arrays, new, Path.cwd()
        )
        self._locations |= dict.fromkeys(moved, new)

    def save(self, path: files.StrPath) -> None:
        """External data goes back to an absolute location, and otherwise beside the model."""
        model, folder = ModelProto(), Path(path).absolute().parent
        model.CopyFrom(self.model)
        graph, listed = model.graph, {info.name for info in model.graph.input}
        present = {tensor.name for tensor in graph.initializer}
        for name in (name for name in self.arrays if name not in present):
            info = TensorInfo(self.arrays[name])
            graph.initializer.add(name=name, dims=info.shape(), data_type=info._code)
            graph.input.extend([info._named(name)] if _owner(name) in listed else [])
        by_file: dict[str, list[TensorProto]] = {}
        for tensor in graph.initializer:
            if place := self._locations.get(tensor.name, self._locations.get(_owner(tensor.name))):
                by_file.setdefault(place, []).append(tensor)
            else:
                store(tensor, self.arrays[tensor.name])
        for place in by_file:
            if (
                files.checked_path(place, self._folder if os.path.isabs(place) else folder)
                == Path(path).resolve()
            ):
                raise popart_exception(f"'{path}' is where the model's external data goes")
        if not folder.is_dir():
            raise popart_exception(f"cannot write '{path}': its folder does not exist")
        for place, tensors in by_file.items():
            files.write_tensors(tensors, self.arrays, place, folder)
        files.write(path, [files.encoded(model)])
