"""The part of the builder that reads and changes the attributes of nodes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from onnx import AttributeProto, NodeProto

from whaam.popart._enums import RecomputeType
from whaam.popart._errors import popart_exception
from whaam.popart._graph import Graph, attribute

# A node is known by one of its outputs, or by all.
Outputs: TypeAlias = str | Iterable[str]

_VIRTUAL_GRAPH, _STAGE, _PHASE = "__ipu_number", "__pipeline_stage", "__execution_phase"
_RECOMPUTE, _PARTIALS = "__recompute_output_in_backward_pass", "__partials_type"


class Annotator:
    """Methods such as ``virtualGraph`` take a node's outputs and a value, or a value alone for a
    ``with`` block that annotates each node that is added in it."""

    _graph: Graph

    def _node(self, outputs: Outputs) -> NodeProto:
        names = {outputs} if isinstance(outputs, str) else set(outputs)
        node = self._graph.producers.get(min(names, default=""))
        if node is None or not names <= set(node.output):
            raise popart_exception(f"no node has the outputs {sorted(names)}")
        return node

    def _attribute(self, name: str, outputs: Outputs, kind: int | None = None) -> AttributeProto:
        found: AttributeProto | None = next(
            (own for own in self._node(outputs).attribute if own.name == name), None
        )
        if found is None:
            raise popart_exception(f"the node has no attribute '{name}'")
        if kind not in (None, found.type):
            own_type = AttributeProto.AttributeType.Name(found.type)
            raise popart_exception(f"the attribute '{name}' is of the type {own_type}")
        return found

    def _set(self, name: str, value: Any, outputs: Outputs) -> None:
        if self.nodeHasAttribute(name, outputs):
            self.removeNodeAttribute(name, outputs)
        self.addNodeAttribute(name, value, outputs)

    @contextmanager
    def _within(self, name: str | None, value: Any = None) -> Iterator[None]:
        outer = self._graph.annotations
        self._graph.annotations = outer | ({name: value} if name else {})
        try:
            yield
        finally:
            self._graph.annotations = outer

    def _annotate(self, name: str, target: Outputs | int | None, value: int) -> Any:
        if isinstance(target, str | Iterable):
            return self._set(name, int(value), target)
        return self._within(name, int(value if target is None else target))

    def _current(self, name: str) -> int:
        if name not in self._graph.annotations:
            raise popart_exception(f"no block that sets {name} is open")
        return int(self._graph.annotations[name])

    def addNodeAttribute(
        self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs
    ) -> None:
        """Add a number, a string, or a list of those."""
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"the node already has an attribute '{attributeName}'")
        self._node(nodeOutputNames).attribute.append(attribute(attributeName, attributeValue))

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        """Remove one, which must be there."""
        self._node(nodeOutputNames).attribute.remove(
            self._attribute(attributeName, nodeOutputNames)
        )

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        """Their names."""
        return [own.name for own in self._node(nodeOutputNames).attribute]

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        """Whether one is there."""
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def getInt64NodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> int:
        """The value of an attribute of that type."""
        return self._attribute(attributeName, nodeOutputNames, AttributeProto.INT).i

    def getInt64VectorNodeAttribute(
        self, attributeName: str, nodeOutputNames: Outputs
    ) -> list[int]:
        """The value of an attribute of that type."""
        return list(self._attribute(attributeName, nodeOutputNames, AttributeProto.INTS).ints)

    def getFloatNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> float:
        """The value of an attribute of that type."""
        return self._attribute(attributeName, nodeOutputNames, AttributeProto.FLOAT).f

    def getFloatVectorNodeAttribute(
        self, attributeName: str, nodeOutputNames: Outputs
    ) -> list[float]:
        """The value of an attribute of that type."""
        return list(self._attribute(attributeName, nodeOutputNames, AttributeProto.FLOATS).floats)

    def getStringNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> str:
        """The value of an attribute of that type."""
        return self._attribute(attributeName, nodeOutputNames, AttributeProto.STRING).s.decode()

    def getStringVectorNodeAttribute(
        self, attributeName: str, nodeOutputNames: Outputs
    ) -> list[str]:
        """The value of an attribute of that type."""
        return [
            own.decode()
            for own in self._attribute(
                attributeName, nodeOutputNames, AttributeProto.STRINGS
            ).strings
        ]

    def recomputeOutput(
        self,
        nodeOutputNames: Outputs | RecomputeType | None = None,
        value: RecomputeType = RecomputeType.Undefined,
    ) -> Any:
        """Compute results again for the backward pass, or keep them."""
        return self._annotate(_RECOMPUTE, nodeOutputNames, value)

    def recomputeOutputInBackwardPass(
        self, nodeOutputName: Outputs, value: RecomputeType = RecomputeType.Recompute
    ) -> None:
        """The same for one node."""
        self._set(_RECOMPUTE, int(value), nodeOutputName)

    def getRecomputeOutputInBackwardPass(self, nodeOutputName: Outputs) -> bool:
        """Whether that was asked for."""
        return self.getInt64NodeAttribute(_RECOMPUTE, nodeOutputName) == RecomputeType.Recompute

    def checkpointOutput(self, nodeOutputNames: Iterable[str]) -> list[str]:
        """Copies of these tensors that are kept for the backward pass."""
        self._graph.family.require("ai.graphcore", 1)
        kept = [attribute(_RECOMPUTE, int(RecomputeType.Checkpoint))]
        names = list(nodeOutputNames)
        for name in (name for name in names if name in self._graph.producers):
            self._set(_RECOMPUTE, int(RecomputeType.Checkpoint), name)
        return [
            self._graph.add_node(("ai.graphcore", "Nop"), [name], 1, kept, "")[0] for name in names
        ]

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        """Cut a product along its "input_channels", "reducing_dim" or "output_channels"."""
        settings = {"mode": mode, "factor": int(factor), "precision": int(keep_precision)}
        for name, value in settings.items():
            self._set(f"__serialize_matmul_{name}", value, nodeOutputName)

    def setPartialsType(self, nodeOutputName: Outputs, partialsType: str) -> None:
        """Sum a product of halves in "FLOAT" or in "HALF"."""
        self._set(_PARTIALS, partialsType, nodeOutputName)

    def getPartialsType(self, nodeOutputName: Outputs) -> str:
        """What was asked for."""
        is_set = self.nodeHasAttribute(_PARTIALS, nodeOutputName)
        return self.getStringNodeAttribute(_PARTIALS, nodeOutputName) if is_set else "FLOAT"

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Iterable[str]) -> None:
        """Keep these patterns, PopART's or whaam's, away from a node."""
        self._set("__exclude_patterns", list(patternNames), nodeOutputName)

    def schedulePriority(self, value: float) -> Any:
        """A block whose nodes run before those of a lower priority, where they can."""
        return self._within("__schedule_priority", float(value))

    def commGroup(self, type: int = 0, groupSize: int = 0) -> Any:
        """A block whose collectives work in these groups."""
        return self._within("__collectiveCommGroup", [int(type), int(groupSize)])

    def virtualGraph(self, nodeOutputNames: Outputs | int | None = None, value: int = 0) -> Any:
        """Record an IPU, with no effect."""
        return self._annotate(_VIRTUAL_GRAPH, nodeOutputNames, value)

    def pipelineStage(self, nodeOutputNames: Outputs | int | None = None, value: int = 0) -> Any:
        """Record a stage, with no effect within one process."""
        return self._annotate(_STAGE, nodeOutputNames, value)

    def executionPhase(self, nodeOutputNames: Outputs | int | None = None, value: int = 0) -> Any:
        """Record a phase, with no effect."""
        return self._annotate(_PHASE, nodeOutputNames, value)

    def getVirtualGraph(self, nodeOutputNames: Outputs | None = None) -> int:
        """That of a node, or of the open block."""
        if nodeOutputNames is None:
            return self._current(_VIRTUAL_GRAPH)
        return self.getInt64NodeAttribute(_VIRTUAL_GRAPH, nodeOutputNames)

    def getPipelineStage(self) -> int:
        """That of the open block."""
        return self._current(_STAGE)

    def getExecutionPhase(self) -> int:
        """That of the open block."""
        return self._current(_PHASE)

    def hasVirtualGraph(self) -> bool:
        """Whether such a block is open."""
        return _VIRTUAL_GRAPH in self._graph.annotations

    def hasPipelineStage(self) -> bool:
        """Whether such a block is open."""
        return _STAGE in self._graph.annotations

    def hasExecutionPhase(self) -> bool:
        """Whether such a block is open."""
        return _PHASE in self._graph.annotations

    def setAvailableMemoryProportion(
        self, nodeOutputName: Outputs, availableMemoryProportion: float
    ) -> None:
        """Record it, with no effect."""
        self._set("__available_memory", float(availableMemoryProportion), nodeOutputName)

    def setEnableConvDithering(self, nodeOutputName: Outputs, enableConvDithering: int) -> None:
        """Record it, with no effect."""
        self._set("__enable_conv_dithering", int(enableConvDithering), nodeOutputName)

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: Mapping[str, float]) -> None:
        """Record them, with no effect: whaam decides what runs in place."""
        self._set("__inplace_op_names", list(prefs), nodeOutputName)
        self._set("__inplace_op_priorities", [float(own) for own in prefs.values()], nodeOutputName)

    def outputTensorLocation(self, nodeOutputNames: object = None, value: object = None) -> Any:
        """It has no effect."""
        return self._within(None)

    def outlineAttributes(self, attributes: Mapping[str, str]) -> Any:
        """It has no effect."""
        return self._within(None)
