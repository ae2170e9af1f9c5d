"""The part of the builder that reads and changes the attributes of nodes.

An *annotation* is an attribute whose name starts with two underscores. It says how or where a node
runs, and never what it computes. All are stored under PopART's names, even those that have no
effect here, so that a saved model means the same to PopART.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from onnx import AttributeProto, NodeProto

from whaam.popart._enums import RecomputeType
from whaam.popart._errors import popart_exception
from whaam.popart._graph import GRAPHCORE_DOMAIN, Graph, make_attribute

# A node is known by one of its outputs, or by all.
Outputs: TypeAlias = str | Iterable[str]

_VIRTUAL_GRAPH = "__ipu_number"
_PIPELINE_STAGE = "__pipeline_stage"
_EXECUTION_PHASE = "__execution_phase"
_RECOMPUTE = "__recompute_output_in_backward_pass"
_PARTIALS_TYPE = "__partials_type"


class Annotator:
    """The base of ``Builder``.

    Methods such as ``virtualGraph`` have two forms. ``virtualGraph(output, 1)`` annotates one node,
    and ``with virtualGraph(1):`` annotates each node that is added in the block.
    """

    _graph: Graph

    def _node(self, outputs: Outputs) -> NodeProto:
        names = {outputs} if isinstance(outputs, str) else set(outputs)
        # Any one of the names finds the node, which must then have them all.
        node = self._graph.producers.get(min(names, default=""))
        if node is None or not names <= set(node.output):
            raise popart_exception(f"no node has the outputs {sorted(names)}")
        return node

    def _attribute(self, name: str, outputs: Outputs) -> AttributeProto:
        attribute: AttributeProto
        for attribute in self._node(outputs).attribute:
            if attribute.name == name:
                return attribute
        raise popart_exception(f"the node has no attribute '{name}'")

    def _typed_attribute(self, name: str, outputs: Outputs, expected_type: int) -> AttributeProto:
        attribute = self._attribute(name, outputs)
        if attribute.type != expected_type:
            type_name = AttributeProto.AttributeType.Name(attribute.type)
            raise popart_exception(f"the attribute '{name}' is of the type {type_name}")
        return attribute

    def _set_attribute(self, name: str, value: Any, outputs: Outputs) -> None:
        if self.nodeHasAttribute(name, outputs):
            self.removeNodeAttribute(name, outputs)
        self.addNodeAttribute(name, value, outputs)

    @contextmanager
    def _block(self, annotations: dict[str, Any]) -> Iterator[None]:
        """A block in which each new node gets these annotations."""
        outer = self._graph.annotations
        self._graph.annotations = outer | annotations
        try:
            yield
        finally:
            self._graph.annotations = outer

    def _annotate_node_or_block(self, name: str, first: Outputs | int | None, value: int) -> Any:
        """Both forms of a method. In that of a block, its first argument may be the value."""
        if isinstance(first, str | Iterable):
            self._set_attribute(name, int(value), first)
            return None
        return self._block({name: int(value if first is None else first)})

    def _value_of_block(self, name: str) -> int:
        if name not in self._graph.annotations:
            raise popart_exception(f"no block that sets {name} is open")
        return int(self._graph.annotations[name])

    # Attributes of any kind.

    def addNodeAttribute(
        self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs
    ) -> None:
        """Give a node a new attribute: a number, a string, or a list of those."""
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"the node already has an attribute '{attributeName}'")
        self._node(nodeOutputNames).attribute.append(make_attribute(attributeName, attributeValue))

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        """Remove an attribute, which must be there."""
        attribute = self._attribute(attributeName, nodeOutputNames)
        self._node(nodeOutputNames).attribute.remove(attribute)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        """The names of a node's attributes."""
        return [attribute.name for attribute in self._node(nodeOutputNames).attribute]

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        """Whether a node has an attribute."""
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def getInt64NodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> int:
        """The value of an attribute that is an integer."""
        return self._typed_attribute(attributeName, nodeOutputNames, AttributeProto.INT).i

    def getInt64VectorNodeAttribute(
        self, attributeName: str, nodeOutputNames: Outputs
    ) -> list[int]:
        """The value of an attribute that is a list of integers."""
        attribute = self._typed_attribute(attributeName, nodeOutputNames, AttributeProto.INTS)
        return list(attribute.ints)

    def getFloatNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> float:
        """The value of an attribute that is a float."""
        return self._typed_attribute(attributeName, nodeOutputNames, AttributeProto.FLOAT).f

    def getFloatVectorNodeAttribute(
        self, attributeName: str, nodeOutputNames: Outputs
    ) -> list[float]:
        """The value of an attribute that is a list of floats."""
        attribute = self._typed_attribute(attributeName, nodeOutputNames, AttributeProto.FLOATS)
        return list(attribute.floats)

    def getStringNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> str:
        """The value of an attribute that is a string."""
        attribute = self._typed_attribute(attributeName, nodeOutputNames, AttributeProto.STRING)
        return attribute.s.decode()

    def getStringVectorNodeAttribute(
        self, attributeName: str, nodeOutputNames: Outputs
    ) -> list[str]:
        """The value of an attribute that is a list of strings."""
        attribute = self._typed_attribute(attributeName, nodeOutputNames, AttributeProto.STRINGS)
        return [string.decode() for string in attribute.strings]

    # The annotations that whaam follows.

    def recomputeOutput(
        self,
        nodeOutputNames: Outputs | RecomputeType | None = None,
        value: RecomputeType = RecomputeType.Undefined,
    ) -> Any:
        """Compute the results of a node or a block again for the backward pass, or keep them."""
        return self._annotate_node_or_block(_RECOMPUTE, nodeOutputNames, value)

    def recomputeOutputInBackwardPass(
        self, nodeOutputName: Outputs, value: RecomputeType = RecomputeType.Recompute
    ) -> None:
        """Compute a node's results again for the backward pass, or keep them."""
        self._set_attribute(_RECOMPUTE, int(value), nodeOutputName)

    def getRecomputeOutputInBackwardPass(self, nodeOutputName: Outputs) -> bool:
        """Whether a node that has this annotation is computed again."""
        return self.getInt64NodeAttribute(_RECOMPUTE, nodeOutputName) == RecomputeType.Recompute

    def checkpointOutput(self, nodeOutputNames: Iterable[str]) -> list[str]:
        """Copies of these tensors that are kept for the backward pass."""
        self._graph.shared.choose_opset(GRAPHCORE_DOMAIN, 1)
        checkpoint = int(RecomputeType.Checkpoint)
        names = list(nodeOutputNames)
        # The copy is a Nop, which the importer drops, so the node before it is annotated too.
        for name in names:
            if name in self._graph.producers:
                self._set_attribute(_RECOMPUTE, checkpoint, name)
        attributes = [make_attribute(_RECOMPUTE, checkpoint)]
        return [
            self._graph.add_node(GRAPHCORE_DOMAIN, "Nop", [name], attributes)[0] for name in names
        ]

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        """Split a matmul along its "input_channels", "reducing_dim" or "output_channels"."""
        settings = {"mode": mode, "factor": int(factor), "precision": int(keep_precision)}
        for name, value in settings.items():
            self._set_attribute(f"__serialize_matmul_{name}", value, nodeOutputName)

    def setPartialsType(self, nodeOutputName: Outputs, partialsType: str) -> None:
        """Keep the partial sums of a matmul of halves in "FLOAT" or in "HALF"."""
        self._set_attribute(_PARTIALS_TYPE, partialsType, nodeOutputName)

    def getPartialsType(self, nodeOutputName: Outputs) -> str:
        """The type of a node's partial sums."""
        if not self.nodeHasAttribute(_PARTIALS_TYPE, nodeOutputName):
            return "FLOAT"
        return self.getStringNodeAttribute(_PARTIALS_TYPE, nodeOutputName)

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Iterable[str]) -> None:
        """Keep these patterns, PopART's or whaam's, away from a node."""
        self._set_attribute("__exclude_patterns", list(patternNames), nodeOutputName)

    def schedulePriority(self, value: float) -> Any:
        """A block whose nodes run before those of a lower priority, where they can."""
        return self._block({"__schedule_priority": float(value)})

    def commGroup(self, type: int = 0, groupSize: int = 0) -> Any:
        """A block whose collectives work in these groups of replicas."""
        return self._block({"__collectiveCommGroup": [int(type), int(groupSize)]})

    # The annotations that only place work on IPUs.

    def virtualGraph(self, nodeOutputNames: Outputs | int | None = None, value: int = 0) -> Any:
        """Record the IPU of a node or a block, with no effect."""
        return self._annotate_node_or_block(_VIRTUAL_GRAPH, nodeOutputNames, value)

    def pipelineStage(self, nodeOutputNames: Outputs | int | None = None, value: int = 0) -> Any:
        """Record the pipeline stage of a node or a block, with no effect within one process."""
        return self._annotate_node_or_block(_PIPELINE_STAGE, nodeOutputNames, value)

    def executionPhase(self, nodeOutputNames: Outputs | int | None = None, value: int = 0) -> Any:
        """Record the execution phase of a node or a block, with no effect."""
        return self._annotate_node_or_block(_EXECUTION_PHASE, nodeOutputNames, value)

    def getVirtualGraph(self, nodeOutputNames: Outputs | None = None) -> int:
        """The IPU of a node, or of the open block."""
        if nodeOutputNames is None:
            return self._value_of_block(_VIRTUAL_GRAPH)
        return self.getInt64NodeAttribute(_VIRTUAL_GRAPH, nodeOutputNames)

    def getPipelineStage(self) -> int:
        """The pipeline stage of the open block."""
        return self._value_of_block(_PIPELINE_STAGE)

    def getExecutionPhase(self) -> int:
        """The execution phase of the open block."""
        return self._value_of_block(_EXECUTION_PHASE)

    def hasVirtualGraph(self) -> bool:
        """Whether a ``virtualGraph`` block is open."""
        return _VIRTUAL_GRAPH in self._graph.annotations

    def hasPipelineStage(self) -> bool:
        """Whether a ``pipelineStage`` block is open."""
        return _PIPELINE_STAGE in self._graph.annotations

    def hasExecutionPhase(self) -> bool:
        """Whether an ``executionPhase`` block is open."""
        return _EXECUTION_PHASE in self._graph.annotations

    def setAvailableMemoryProportion(
        self, nodeOutputName: Outputs, availableMemoryProportion: float
    ) -> None:
        """Record the share of an IPU's memory that a node may use, with no effect."""
        self._set_attribute("__available_memory", float(availableMemoryProportion), nodeOutputName)

    def setEnableConvDithering(self, nodeOutputName: Outputs, enableConvDithering: int) -> None:
        """Record whether a convolution starts on varying tiles, with no effect."""
        self._set_attribute("__enable_conv_dithering", int(enableConvDithering), nodeOutputName)

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: Mapping[str, float]) -> None:
        """Record the priorities of a node's in-place forms, with no effect: whaam chooses them."""
        self._set_attribute("__inplace_op_names", list(prefs), nodeOutputName)
        priorities = [float(priority) for priority in prefs.values()]
        self._set_attribute("__inplace_op_priorities", priorities, nodeOutputName)

    def outputTensorLocation(self, nodeOutputNames: object = None, value: object = None) -> Any:
        """A block that has no effect."""
        return self._block({})

    def outlineAttributes(self, attributes: Mapping[str, str]) -> Any:
        """A block that has no effect."""
        return self._block({})
