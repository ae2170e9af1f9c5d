"""``GraphTransformer``, which edits a whole model before a session gets it.

PopART's programs use it to fit an exported model to the IPU, above all by changing its types.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper

from whaam._arrays import Array
from whaam.popart import _files as files
from whaam.popart._errors import popart_exception
from whaam.popart._graph import SharedModel, names_read_by, subgraphs
from whaam.popart._tensors import store_array, to_array

# Before opset 14, a BatchNormalization trains if it has all of its outputs.
_BATCH_NORM_OUTPUTS = 5


def _with_subgraphs(graph: GraphProto) -> Iterator[GraphProto]:
    """A graph, and all graphs inside it."""
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from _with_subgraphs(subgraph)


def _converted(tensor: TensorProto, dtype: np.dtype[Any], *, clip: bool) -> Array:
    """A tensor's data in another type. Integers that do not fit are an error, or are clipped."""
    is_external = files.location_of(tensor) is not None
    array = files.read_tensor(tensor, Path.cwd()) if is_external else to_array(tensor)
    if dtype.kind == "i":
        limits = np.iinfo(dtype)
        clipped = np.clip(array.astype(np.int64), limits.min, limits.max)
        if not clip and not np.array_equal(clipped, array):
            raise popart_exception(
                f"'{tensor.name}' has values that do not fit {dtype}; clip=True cuts them"
            )
        array = clipped
    return np.asarray(array).astype(dtype)


class GraphTransformer:
    """Edits a model, which is ONNX bytes or a path."""

    def __init__(self, modelProtoOrFilename: files.ModelSource) -> None:
        self._model = files.read_model_to_edit(modelProtoOrFilename)

    def getModelProto(self) -> bytes:
        """The model as ONNX bytes."""
        return files.encode_model(self._model)

    def saveInitializersExternally(self, ids: Iterable[str], filename: files.StrPath) -> None:
        """Move the data of these initializers into a file."""
        files.save_externally(self._model, ids, filename)

    def _remove_inputs_and_initializers(self, names: set[str]) -> None:
        for entries in (self._model.graph.input, self._model.graph.initializer):
            for index in reversed(range(len(entries))):
                if entries[index].name in names:
                    del entries[index]

    def removeUnusedInputs(self) -> None:
        """Remove the inputs, weights among them, that nothing reads."""
        graph = self._model.graph
        used = {name for node in graph.node for name in names_read_by(node)}
        used |= {value_info.name for value_info in graph.output}
        self._remove_inputs_and_initializers({value_info.name for value_info in graph.input} - used)

    def prepareNodesForTraining(self) -> None:
        """Give each BatchNormalization the outputs that make it train."""
        nodes = self._model.graph.node
        taken_names = {name for node in nodes for name in [*node.input, *node.output]}
        shared = SharedModel(self._model, taken_names)
        for node in nodes:
            if node.op_type == "BatchNormalization":
                for index in range(len(node.output), _BATCH_NORM_OUTPUTS):
                    node.output.append(shared.unique_name(f"{node.output[0]}:{index}"))

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        """Turn these initializers into Constant nodes, which do not train."""
        graph = self._model.graph
        names = list(ids)
        initializers = {tensor.name: tensor for tensor in graph.initializer}
        for name in names:
            if name not in initializers:
                raise popart_exception(f"'{name}' is not an initializer")
        for name in reversed(names):
            graph.node.insert(0, helper.make_node("Constant", [], [name], value=initializers[name]))
        self._remove_inputs_and_initializers(set(names))

    def convertAllFixedPointInitializersToConstants(self) -> None:
        """Turn all initializers of integers and booleans into Constant nodes."""
        names = [
            tensor.name
            for tensor in self._model.graph.initializer
            if helper.tensor_dtype_to_np_dtype(tensor.data_type).kind in "iub"
        ]
        self.convertInitializersToConstants(names)

    def _convert(self, old_type: int, new_type: int, *, clip: bool = False) -> None:
        """Replace one of ONNX's element types by another, wherever the model names it."""
        graphs = list(_with_subgraphs(self._model.graph))
        nodes = [node for graph in graphs for node in graph.node]
        attributes = [attribute for node in nodes for attribute in node.attribute]
        tensors = [tensor for graph in graphs for tensor in graph.initializer]
        tensors += [attribute.t for attribute in attributes]
        tensors = [tensor for tensor in tensors if tensor.data_type == old_type]

        # All are converted before any is stored, so that a failure leaves the model as it was.
        dtype = helper.tensor_dtype_to_np_dtype(new_type)
        arrays = [_converted(tensor, dtype, clip=clip) for tensor in tensors]
        for tensor, array in zip(tensors, arrays, strict=True):
            store_array(tensor, array)

        # These attributes hold the type of a result, in Cast and in ops such as RandomNormal.
        for attribute in attributes:
            if attribute.name in ("to", "dtype") and attribute.i == old_type:
                attribute.i = new_type
        for graph in graphs:
            for value_info in [*graph.input, *graph.output, *graph.value_info]:
                if value_info.type.tensor_type.elem_type == old_type:
                    value_info.type.tensor_type.elem_type = new_type

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        """Turn all int64 tensors into int32. Values that do not fit fail, or are clipped."""
        self._convert(TensorProto.INT64, TensorProto.INT32, clip=clip)

    def convertUINT8ToINT32(self) -> None:
        """Turn all uint8 tensors into int32."""
        self._convert(TensorProto.UINT8, TensorProto.INT32)

    def convertUINT16ToINT32(self) -> None:
        """Turn all uint16 tensors into int32."""
        self._convert(TensorProto.UINT16, TensorProto.INT32)

    def convertINT8ToINT32(self) -> None:
        """Turn all int8 tensors into int32."""
        self._convert(TensorProto.INT8, TensorProto.INT32)

    def convertINT16ToINT32(self) -> None:
        """Turn all int16 tensors into int32."""
        self._convert(TensorProto.INT16, TensorProto.INT32)

    def convertFloatsToHalfs(self) -> None:
        """Turn all float32 tensors into float16."""
        self._convert(TensorProto.FLOAT, TensorProto.FLOAT16)

    def convertDoublesToFloats(self) -> None:
        """Turn all float64 tensors into float32."""
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT)

    def convertDoublesToHalfs(self) -> None:
        """Turn all float64 tensors into float16."""
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT16)

    def convertBFloats16ToFloat32(self) -> None:
        """Turn all bfloat16 tensors into float32."""
        self._convert(TensorProto.BFLOAT16, TensorProto.FLOAT)
