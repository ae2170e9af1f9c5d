"""Edits of whole models."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from onnx import GraphProto, TensorProto, helper

from whaam.popart import _files as files
from whaam.popart._errors import popart_exception
from whaam.popart._graph import Family, reads
from whaam.popart._tensors import array_of, store


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for own in node.attribute:
            yield from _graphs(own.g) if own.HasField("g") else ()


class GraphTransformer:
    """Edits a model, which is ONNX bytes or a path."""

    def __init__(self, modelProtoOrFilename: files.ModelSource) -> None:
        self._model = files.read_to_edit(modelProtoOrFilename)

    def getModelProto(self) -> bytes:
        """The model as ONNX bytes."""
        return files.encoded(self._model)

    def saveInitializersExternally(self, ids: Iterable[str], filename: files.StrPath) -> None:
        """Move the data of these initializers into a file."""
        files.save_externally(self._model, ids, filename)

    def _drop(self, names: set[str]) -> None:
        for entries in (self._model.graph.input, self._model.graph.initializer):
            for at in reversed(range(len(entries))):
                if entries[at].name in names:
                    del entries[at]

    def removeUnusedInputs(self) -> None:
        """Remove the inputs, weights among them, that nothing reads."""
        graph = self._model.graph
        used = {name for node in graph.node for name in reads(node)} | {
            info.name for info in graph.output
        }
        self._drop({info.name for info in graph.input} - used)

    def prepareNodesForTraining(self) -> None:
        """Give each BatchNormalization the outputs that make it train."""
        graph = self._model.graph
        names = Family(
            self._model, {name for node in graph.node for name in [*node.input, *node.output]}
        )
        for node in (node for node in graph.node if node.op_type == "BatchNormalization"):
            node.output.extend(
                [names.unique(f"{node.output[0]}:{at}") for at in range(len(node.output), 5)]
            )

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        """Turn these into Constant nodes, which do not train."""
        graph, names = self._model.graph, list(ids)
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        if unknown := [name for name in names if name not in tensors]:
            raise popart_exception(f"'{unknown[0]}' is not an initializer")
        for name in reversed(names):
            graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensors[name]))
        self._drop(set(names))

    def convertAllFixedPointInitializersToConstants(self) -> None:
        """The same for all of integers and truth values."""
        tensors = self._model.graph.initializer
        self.convertInitializersToConstants(
            [
                own.name
                for own in tensors
                if helper.tensor_dtype_to_np_dtype(own.data_type).kind in "iub"
            ]
        )

    def _convert(self, old: int, new: int, clips: bool = False) -> None:
        dtype, graphs = helper.tensor_dtype_to_np_dtype(new), list(_graphs(self._model.graph))
        attributes = [own for graph in graphs for node in graph.node for own in node.attribute]
        tensors = [own for graph in graphs for own in graph.initializer] + [
            own.t for own in attributes
        ]
        converted = []
        for tensor in (own for own in tensors if own.data_type == old):
            array = (
                array_of(tensor)
                if files.location(tensor) is None
                else files.read_tensor(tensor, Path.cwd())
            )
            if dtype.kind == "i":
                kept = np.clip(array.astype(np.int64), np.iinfo(dtype).min, np.iinfo(dtype).max)
                if not clips and not np.array_equal(kept, array):
                    raise popart_exception(
                        f"'{tensor.name}' has values that do not fit {dtype}; clip=True cuts them"
                    )
                array = kept
            converted.append((tensor, np.asarray(array).astype(dtype)))
        for tensor, array in converted:
            store(tensor, array)
        for own in attributes:
            if own.name in ("to", "dtype") and own.i == old:
                own.i = new
        for info in (
            own for graph in graphs for own in [*graph.input, *graph.output, *graph.value_info]
        ):
            if info.type.tensor_type.elem_type == old:
                info.type.tensor_type.elem_type = new

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        """Change the type of all such tensors. Values that do not fit fail, or are clipped."""
        self._convert(TensorProto.INT64, TensorProto.INT32, clip)

    def convertUINT8ToINT32(self) -> None:
        """Change the type of all such tensors."""
        self._convert(TensorProto.UINT8, TensorProto.INT32)

    def convertUINT16ToINT32(self) -> None:
        """Change the type of all such tensors."""
        self._convert(TensorProto.UINT16, TensorProto.INT32)

    def convertINT8ToINT32(self) -> None:
        """Change the type of all such tensors."""
        self._convert(TensorProto.INT8, TensorProto.INT32)

    def convertINT16ToINT32(self) -> None:
        """Change the type of all such tensors."""
        self._convert(TensorProto.INT16, TensorProto.INT32)

    def convertFloatsToHalfs(self) -> None:
        """Change the type of all such tensors."""
        self._convert(TensorProto.FLOAT, TensorProto.FLOAT16)

    def convertDoublesToFloats(self) -> None:
        """Change the type of all such tensors."""
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT)

    def convertDoublesToHalfs(self) -> None:
        """Change the type of all such tensors."""
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT16)

    def convertBFloats16ToFloat32(self) -> None:
        """Change the type of all such tensors."""
        self._convert(TensorProto.BFLOAT16, TensorProto.FLOAT)
