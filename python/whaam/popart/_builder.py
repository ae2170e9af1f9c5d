"""Builds ONNX models."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import ModelProto

from whaam._arrays import Array
from whaam.popart import _files as files
from whaam.popart._annotations import Annotator
from whaam.popart._dataflow import STREAM_MODE, InputSettings
from whaam.popart._errors import popart_exception
from whaam.popart._graph import Facts, Family, Graph, attribute
from whaam.popart._graphcore_ops import AiGraphcore
from whaam.popart._onnx_ops import AiOnnx
from whaam.popart._replicas import VariableSettings
from whaam.popart._tensors import TensorInfo, store

defaultAiOnnxOpset, defaultAiGraphcoreOpset = 10, 1
_OPSETS = range(6, 12)


class DebugContext(str):
    """A name for a tensor or a node."""

    __slots__ = ()


class Builder(Annotator):
    """Starts empty, or from ONNX bytes or a path. Shapes are inferred as ops are added.

    ``aiOnnx`` has the standard ops. The first use of it or of ``aiOnnxOpset6`` to ``aiOnnxOpset11``
    decides the opset, unless ``opsets`` or the model has.
    """

    def __init__(
        self,
        modelProtoOrFilename: files.ModelSource | None = None,
        opsets: Mapping[str, int] | None = None,
    ) -> None:
        if modelProtoOrFilename is None:
            model = ModelProto(ir_version=6)
            model.graph.name = "BuilderGraph"
        else:
            model = files.read_to_edit(modelProtoOrFilename)
        self._attach(Graph(Family(model)))
        self._graph.read_contents()
        if opsets and "ai.onnx" in opsets:
            self._opset(opsets["ai.onnx"])

    def _attach(self, graph: Graph) -> None:
        self._graph = graph
        self.aiGraphcore = self.aiGraphcoreOpset1 = AiGraphcore(graph)

    def _opset(self, version: int) -> AiOnnx:
        family = self._graph.family
        if family.version("") is None and version not in _OPSETS:
            raise ValueError(f"there is no opset {version} here; expected 6 to 11")
        family.require("", version)
        if family.version("") != version:
            raise RuntimeError(
                f"cannot use opset {version} in a model of opset {family.version('')}"
            )
        return AiOnnx(self._graph, version)

    @property
    def aiOnnx(self) -> AiOnnx:
        """The standard ops."""
        return self._opset(self._graph.family.version("") or defaultAiOnnxOpset)

    def __getattr__(self, name: str) -> AiOnnx:
        if found := re.fullmatch(r"aiOnnxOpset(\d+)", name):
            return self._opset(int(found[1]))
        raise AttributeError(f"a Builder has no attribute '{name}'")

    def createSubgraphBuilder(self) -> "Builder":
        """A builder for a branch, a body or a callee, which can read this one's tensors."""
        builder = Builder.__new__(Builder)
        builder._attach(Graph(self._graph.family, self._graph))
        return builder

    def setGraphName(self, name: str) -> None:
        """Name the graph."""
        self._graph.proto.name = name

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        """Say how many replicas the shapes of collectives and grouped weights are inferred for."""
        self._graph.replicas = replicationFactor

    def addInputTensor(self, *arguments: Any, **named: Any) -> str:
        """Takes a ``TensorInfo``, or a type and a shape; then any ``InputSettings``, and a name."""
        order = ("tensorInfo", "dataType", "shape", "settings", "debugContext")
        given = [*arguments, *(named.pop(key) for key in order if key in named)]
        if named or not given or (len(given) < 2 and not isinstance(given[0], TensorInfo)):
            raise TypeError("addInputTensor takes a TensorInfo, or a type and a shape")
        info = (
            given.pop(0)
            if isinstance(given[0], TensorInfo)
            else TensorInfo(given.pop(0), given.pop(0))
        )
        name = self._graph.add_input(
            next((own for own in given if isinstance(own, str)), "") or "input", info
        )
        if any(isinstance(own, InputSettings) and own._is_broadcast for own in given):
            self._graph.family.model.metadata_props.add(key=f"{STREAM_MODE}/{name}", value="1")
        return name

    def addUntypedInputTensor(self, debugContext: str = "") -> str:
        """An input of a subgraph that takes its type from each call."""
        if self._graph.parent is None:
            raise popart_exception("only a subgraph can have an untyped input")
        return self._graph.add_input(debugContext or "input", None)

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        """Make a tensor of a graph around this one an input, under its own name."""
        if self._graph.parent is None:
            raise popart_exception("only a subgraph has a parent")
        self._graph.proto.input.append(self._graph.parent.described(tensorId))

    def addInitializedInputTensor(
        self,
        initVal: Array,
        variableSettings: VariableSettings | str | None = None,
        debugContext: str = "",
    ) -> str:
        """A weight. The name may stand in place of the settings."""
        array, graph = np.asarray(initVal), self._graph
        name = variableSettings if isinstance(variableSettings, str) else debugContext
        name = graph.add_input(name or "init_input", TensorInfo(array), array)
        store(graph.proto.initializer.add(name=name), array)
        if isinstance(variableSettings, VariableSettings):
            variableSettings._record(graph.family.model, name)
            if variableSettings.getSharedVariableDomain().type:
                is_grouped = (
                    graph.replicas > 1 and variableSettings.getGroupCount(graph.replicas) > 1
                )
                unknown = "its weight differs between replicas; call embedReplicationFactor first"
                graph.facts[name] = Facts(
                    TensorInfo(array.dtype, array.shape[1:]) if is_grouped else unknown
                )
        return name

    def addOutputTensor(self, outputName: str) -> None:
        """Make a tensor an output of the graph."""
        self._graph.proto.output.append(self._graph.described(outputName))

    def reshape_const(
        self, aiOnnx: AiOnnx, args: Sequence[str], shape: Iterable[int], debugContext: str = ""
    ) -> str:
        """Reshape to a constant shape."""
        sizes = aiOnnx.constant(np.array(list(shape), np.int64), f"{debugContext}_const")
        name: str = aiOnnx.reshape([args[0], sizes], debugContext)
        return name

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: str = "",
    ) -> list[str]:
        """A node of any op. A session runs it if whaam has that op."""
        domain = "" if domain == "ai.onnx" else domain
        self._graph.family.require(domain, opVersion)
        return self._graph.add_node(
            (domain, opName),
            inputs,
            numOutputs,
            [attribute(*own) for own in attributes.items()],
            name,
        )

    @contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        """A block in which names start with this one and a slash."""
        self._graph.scopes.append(name)
        try:
            yield
        finally:
            self._graph.scopes.pop()

    def getNameScope(self, name: str = "") -> str:
        """What a name would become here."""
        return self._graph.scoped(name)

    def _info(self, id: str) -> TensorInfo:
        if isinstance(info := self._graph.known(id).info, str):
            raise popart_exception(f"the type of '{id}' is not known: {info}")
        return info

    def getTensorShape(self, id: str) -> list[int]:
        """A tensor's shape."""
        return self._info(id).shape()

    def getTensorDtypeString(self, id: str) -> str:
        """NumPy's name for its type."""
        return self._info(id).data_type_lcase()

    def getInputTensorIds(self) -> list[str]:
        """The inputs, weights among them."""
        return [info.name for info in self._graph.proto.input]

    def getOutputTensorIds(self) -> list[str]:
        """The outputs."""
        return [info.name for info in self._graph.proto.output]

    def getValueTensorIds(self) -> list[str]:
        """The results of nodes."""
        return list(self._graph.producers)

    def getTrainableTensorIds(self) -> list[str]:
        """The initializers."""
        return [tensor.name for tensor in self._graph.proto.initializer]

    def isInitializer(self, id: str) -> bool:
        """Whether a tensor is one."""
        return id in self.getTrainableTensorIds()

    def saveInitializersExternally(self, ids: Iterable[str], filename: files.StrPath) -> None:
        """Move the data of these initializers into a file."""
        files.save_externally(self._graph.family.model, ids, filename)

    def getModelProto(self) -> bytes:
        """The model as ONNX bytes."""
        model = self._graph.family.model
        if self._graph.parent or self._graph.family.version("") is None:
            opsets = [*model.opset_import]
            model = ModelProto(
                ir_version=model.ir_version,
                graph=self._graph.proto,
                opset_import=opsets,
                metadata_props=model.metadata_props,
            )
            Family(model).require("", defaultAiOnnxOpset)
        return files.encoded(model)

    def saveModelProto(self, filename: files.StrPath) -> None:
        """Write it to a file."""
        files.write(filename, [self.getModelProto()])
