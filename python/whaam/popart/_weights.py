"""A session's copy of its weights on the host, and the model that they came in.

PopART keeps two copies of each weight: one on the device, which trains, and one on the host, which
a program reads and writes. Only ``weightsToHost`` and ``weightsFromHost`` copy between them. Here
the "device" is the native session. The optimiser's state is kept and saved like the weights.
"""

import os
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from whaam import _native
from whaam._arrays import Array, pack_array, unpack_value
from whaam.popart import _files as files
from whaam.popart._enums import VariableRetrievalMode
from whaam.popart._errors import popart_exception
from whaam.popart._prefixes import in_saved_order, is_optimizer_state, weight_of
from whaam.popart._replicas import VariableSettings
from whaam.popart._streams import as_dtype_of, as_tensor, as_writable_rows
from whaam.popart._tensors import TensorInfo, clear_data, store_array


class HostWeights:
    """The arrays of a model's initializers.

    That of a weight which differs between groups of replicas has a first axis for the groups.
    """

    def __init__(self, source: files.ModelSource, replicas: int) -> None:
        model = files.read_model(source)
        self._folder = files.folder_of(source)
        self._replicas = replicas
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.arrays: dict[str, Array] = {}
        # The file of each initializer that has external data.
        self._locations: dict[str, str] = {}
        # For weights that are read back from all replicas, what the last download found on each.
        self._of_each_replica: dict[str, Array] = {}

        for tensor in model.graph.initializer:
            self.arrays[tensor.name] = files.read_tensor(tensor, self._folder)
            location = files.location_of(tensor)
            if location is not None:
                self._locations[tensor.name] = location
            clear_data(tensor)
        # The model without its data. A message holds on to the memory of cleared fields, and a
        # fresh copy does not.
        self.model = ModelProto.FromString(model.SerializeToString())

    def names_in_model(self) -> list[str]:
        """The names of all arrays but the optimiser's."""
        return [name for name in self.arrays if not is_optimizer_state(name)]

    def _settings(self, name: str) -> VariableSettings:
        return VariableSettings._from_metadata(self.metadata, weight_of(name))

    def groups(self, name: str) -> list[list[int]]:
        """The replicas that share each value of a tensor."""
        return self._settings(name).groups(self._replicas)

    def values_by_group(self, name: str) -> list[Array]:
        """The value that a tensor has in each of its ``groups``."""
        array = self.arrays[name]
        count = len(self.groups(name))
        if count == 1:
            return [array]
        if array.shape[:1] != (count,):
            raise popart_exception(
                f"'{name}' needs a first axis for its {count} groups of replicas, "
                f"found {list(array.shape)}"
            )
        return [array[group, ...] for group in range(count)]

    def add_optimizer_state(self, device: _native.PopartSession, names: list[str]) -> None:
        """Give the host a copy of these tensors of a new session.

        A saved model may have brought one, which then takes the session's type and shape.
        """
        for name in in_saved_order(names):
            initial = unpack_value(device.read(name, 0))
            group_count = len(self.groups(name))
            shape = (group_count, *initial.shape) if group_count > 1 else initial.shape
            if name in self.arrays:
                saved = self.arrays[name].astype(initial.dtype)
                self.arrays[name] = as_tensor(name, saved, TensorInfo(initial.dtype, shape))
            else:
                # All elements start equal, so a broadcast view stands for them without memory.
                element = initial.flat[0] if initial.size else initial
                self.arrays[name] = np.broadcast_to(element, shape)

    def upload(self, device: _native.PopartSession, names: list[str]) -> None:
        """Copy these tensors to the device."""
        for name in names:
            pairs = zip(self.groups(name), self.values_by_group(name), strict=True)
            device.write([(name, replicas, pack_array(value)) for replicas, value in pairs])

    def download(self, device: _native.PopartSession, names: list[str]) -> None:
        """Copy these tensors from the device."""
        for name in names:
            values = [unpack_value(device.read(name, group[0])) for group in self.groups(name)]
            self.arrays[name] = np.stack(values) if len(values) > 1 else values[0]
            if self._settings(name).getRetrievalMode() == VariableRetrievalMode.AllReplicas:
                replicas = range(self._replicas)
                values = [unpack_value(device.read(name, replica)) for replica in replicas]
                self._of_each_replica[name] = np.stack(values)

    def _array(self, name: str) -> Array:
        if name not in self.arrays:
            raise popart_exception(f"the session has no weight '{name}'")
        return self.arrays[name]

    def read_into(self, arrays: dict[str, Array]) -> None:
        """Fill the caller's arrays."""
        for name, array in arrays.items():
            value = self._of_each_replica.get(name, self._array(name))
            np.copyto(as_writable_rows(name, array, TensorInfo(value), 1), value)

    def replace(self, arrays: dict[str, Array]) -> None:
        """Take copies of all of the caller's arrays, or after a failure of none."""
        infos = {name: TensorInfo(self._array(name)) for name in arrays}
        copies = {}
        for name, info in infos.items():
            copies[name] = as_tensor(name, as_dtype_of(name, arrays[name], info), info).copy()
        self.arrays |= copies

    def move_external_data(self, old_location: str, new_location: str) -> None:
        """Write the tensors of one external file to another, and keep them there from now on."""
        names = [name for name, location in self._locations.items() if location == old_location]
        if not names:
            raise popart_exception(f"no initializer of the model is saved in '{old_location}'")
        tensors = [TensorProto(name=name) for name in names]
        files.write_external_data(tensors, self.arrays, new_location, Path.cwd())
        self._locations |= dict.fromkeys(names, new_location)

    def save(self, path: files.StrPath) -> None:
        """Write the model with the host's arrays.

        External data goes back to its location if that is absolute, and otherwise beside the model.
        """
        model = ModelProto()
        model.CopyFrom(self.model)
        self._declare_optimizer_state(model.graph)

        tensors_by_location: dict[str, list[TensorProto]] = {}
        for tensor in model.graph.initializer:
            # The optimiser's state goes into the file of its weight.
            location = self._locations.get(tensor.name, self._locations.get(weight_of(tensor.name)))
            if location:
                tensors_by_location.setdefault(location, []).append(tensor)
            else:
                store_array(tensor, self.arrays[tensor.name])

        # All paths are checked before any file is written.
        folder = Path(path).absolute().parent
        for location in tensors_by_location:
            allowed_folder = self._folder if os.path.isabs(location) else folder
            if files.checked_path(location, allowed_folder) == Path(path).resolve():
                raise popart_exception(f"'{path}' is where the model's external data goes")
        if not folder.is_dir():
            raise popart_exception(f"cannot write '{path}': its folder does not exist")

        for location, tensors in tensors_by_location.items():
            files.write_external_data(tensors, self.arrays, location, folder)
        files.write(path, [files.encode_model(model)])

    def _declare_optimizer_state(self, graph: GraphProto) -> None:
        """Add an initializer without data for each array that the model did not bring."""
        inputs = {value_info.name for value_info in graph.input}
        initializers = {tensor.name for tensor in graph.initializer}
        for name, array in self.arrays.items():
            if name in initializers:
                continue
            info = TensorInfo(array)
            graph.initializer.add(name=name, dims=info.shape(), data_type=info._onnx_code)
            # Old models must list each initializer as an input, so the state follows its weight.
            if weight_of(name) in inputs:
                graph.input.append(info._to_value_info(name))
