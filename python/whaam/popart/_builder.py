"""``Builder``, with which a program writes an ONNX model one op at a time.

Tensors are strings: each method takes the names of its inputs and returns those of its results. The
ops themselves are in ``_onnx_ops`` and ``_graphcore_ops``, and ``_graph`` holds what they build.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import ModelProto

from whaam._arrays import Array
from whaam.popart import _files as files
from whaam.popart._annotations import Annotator
from whaam.popart._dataflow import InputSettings, stream_mode_key
from whaam.popart._enums import CommGroupType
from whaam.popart._errors import popart_exception
from whaam.popart._graph import ONNX_DOMAIN, Graph, Known, SharedModel, Unknown, make_attribute
from whaam.popart._graphcore_ops import AiGraphcore
from whaam.popart._onnx_ops import AiOnnx
from whaam.popart._replicas import VariableSettings
from whaam.popart._tensors import TensorInfo

defaultAiOnnxOpset = 10
defaultAiGraphcoreOpset = 1

# The opsets that PopART's builder has. A model that is loaded may have any other.
_OPSETS = range(6, 12)
# The parameters of all of PopART's overloads of ``addInputTensor``, in their order.
_INPUT_PARAMETERS = ("tensorInfo", "dataType", "shape", "settings", "debugContext")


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
            model = files.read_model_to_edit(modelProtoOrFilename)
        self._attach(Graph(SharedModel(model)))
        self._graph.read_contents()
        if opsets and "ai.onnx" in opsets:
            self._use_opset(opsets["ai.onnx"])

    def _attach(self, graph: Graph) -> None:
        self._graph = graph
        self.aiGraphcore = AiGraphcore(graph)
        self.aiGraphcoreOpset1 = self.aiGraphcore

    def _use_opset(self, version: int) -> AiOnnx:
        """The standard ops of an opset, which the model must have or be free to choose."""
        chosen = self._graph.shared.opset(ONNX_DOMAIN)
        if chosen is None:
            if version not in _OPSETS:
                raise ValueError(f"there is no opset {version} here; expected 6 to 11")
            self._graph.shared.choose_opset(ONNX_DOMAIN, version)
        elif chosen != version:
            raise RuntimeError(f"cannot use opset {version} in a model of opset {chosen}")
        return AiOnnx(self._graph, version)

    @property
    def aiOnnx(self) -> AiOnnx:
        """The standard ops."""
        return self._use_opset(self._graph.shared.opset(ONNX_DOMAIN) or defaultAiOnnxOpset)

    def __getattr__(self, name: str) -> AiOnnx:
        if match := re.fullmatch(r"aiOnnxOpset(\d+)", name):
            return self._use_opset(int(match[1]))
        raise AttributeError(f"a Builder has no attribute '{name}'")

    def createSubgraphBuilder(self) -> "Builder":
        """A builder for a branch, a body or a callee, which can read this one's tensors."""
        # Without ``__init__``, which would start another model.
        builder = Builder.__new__(Builder)
        builder._attach(Graph(self._graph.shared, parent=self._graph))
        return builder

    def setGraphName(self, name: str) -> None:
        """Name the graph."""
        self._graph.proto.name = name

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        """Say how many replicas the shapes of collectives and grouped weights are inferred for."""
        self._graph.replicas = replicationFactor

    def addInputTensor(self, *arguments: Any, **named: Any) -> str:
        """Takes a ``TensorInfo``, or a type and a shape; then any ``InputSettings``, and a name."""
        given = [*arguments, *(named[key] for key in _INPUT_PARAMETERS if key in named)]
        has_info = bool(given) and isinstance(given[0], TensorInfo)
        if not named.keys() <= set(_INPUT_PARAMETERS) or not (has_info or len(given) >= 2):
            raise TypeError("addInputTensor takes a TensorInfo, or a type and a shape")
        if has_info:
            info, *rest = given
        else:
            dtype, shape, *rest = given
            info = TensorInfo(dtype, shape)

        # Both of the remaining arguments are optional, so they are told apart by their types.
        name = next((argument for argument in rest if isinstance(argument, str)), "")
        name = self._graph.add_input(name or "input", info)
        if any(isinstance(argument, InputSettings) and argument._is_broadcast for argument in rest):
            self._graph.shared.model.metadata_props.add(key=stream_mode_key(name), value="1")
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
        self._graph.proto.input.append(self._graph.parent.value_info(tensorId))

    def addInitializedInputTensor(
        self,
        initVal: Array,
        variableSettings: VariableSettings | str | None = None,
        debugContext: str = "",
    ) -> str:
        """A weight. The name may stand in place of the settings."""
        array = np.asarray(initVal)
        name = variableSettings if isinstance(variableSettings, str) else debugContext
        name = self._graph.add_initializer(name or "init_input", array)
        if isinstance(variableSettings, VariableSettings):
            variableSettings._write_metadata(self._graph.shared.model, name)
            if variableSettings.getSharedVariableDomain().type != CommGroupType.All:
                self._graph.tensors[name] = self._grouped_weight(array, variableSettings)
        return name

    def _grouped_weight(self, array: Array, settings: VariableSettings) -> Known | Unknown:
        """What the ops see of a weight whose array has a first axis for groups of replicas."""
        replicas = self._graph.replicas
        if replicas > 1 and settings.getGroupCount(replicas) > 1:
            return Known(TensorInfo(array.dtype, array.shape[1:]))
        return Unknown("its weight differs between replicas; call embedReplicationFactor first")

    def addOutputTensor(self, outputName: str) -> None:
        """Make a tensor an output of the graph."""
        self._graph.proto.output.append(self._graph.value_info(outputName))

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
        if domain == "ai.onnx":
            domain = ONNX_DOMAIN
        self._graph.shared.choose_opset(domain, opVersion)
        protos = [make_attribute(key, value) for key, value in attributes.items()]
        return self._graph.add_node(
            domain, opName, inputs, protos, output_count=numOutputs, name=name
        )

    @contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        """A block in which names start with this one and a slash."""
        self._graph.name_scopes.append(name)
        try:
            yield
        finally:
            self._graph.name_scopes.pop()

    def getNameScope(self, name: str = "") -> str:
        """What a name would become inside the open name scopes."""
        return self._graph.scoped(name)

    def _info(self, name: str) -> TensorInfo:
        tensor = self._graph.look_up(name)
        if isinstance(tensor, Unknown):
            raise popart_exception(f"the type of '{name}' is not known: {tensor.reason}")
        return tensor.info

    def getTensorShape(self, id: str) -> list[int]:
        """A tensor's shape."""
        return self._info(id).shape()

    def getTensorDtypeString(self, id: str) -> str:
        """NumPy's name for a tensor's type."""
        return self._info(id).data_type_lcase()

    def getInputTensorIds(self) -> list[str]:
        """The names of the inputs, weights among them."""
        return [value_info.name for value_info in self._graph.proto.input]

    def getOutputTensorIds(self) -> list[str]:
        """The names of the outputs."""
        return [value_info.name for value_info in self._graph.proto.output]

    def getValueTensorIds(self) -> list[str]:
        """The names of the nodes' results."""
        return list(self._graph.producers)

    def getTrainableTensorIds(self) -> list[str]:
        """The names of the initializers."""
        return [tensor.name for tensor in self._graph.proto.initializer]

    def isInitializer(self, id: str) -> bool:
        """Whether a tensor is an initializer."""
        return id in self.getTrainableTensorIds()

    def saveInitializersExternally(self, ids: Iterable[str], filename: files.StrPath) -> None:
        """Move the data of these initializers into a file."""
        files.save_externally(self._graph.shared.model, ids, filename)

    def getModelProto(self) -> bytes:
        """The model as ONNX bytes. A subgraph's builder gives a model of that subgraph."""
        model = self._graph.shared.model
        if self._graph.parent or self._graph.shared.opset(ONNX_DOMAIN) is None:
            # A valid model names an opset. A copy gets the default, so that the choice stays open.
            model = ModelProto(
                ir_version=model.ir_version,
                graph=self._graph.proto,
                opset_import=model.opset_import,
                metadata_props=model.metadata_props,
            )
            SharedModel(model).choose_opset(ONNX_DOMAIN, defaultAiOnnxOpset)
        return files.encode_model(model)

    def saveModelProto(self, filename: files.StrPath) -> None:
        """Write the model to a file."""
        files.write(filename, [self.getModelProto()])
