"""A graph under construction: its names, its nodes, and what is known of its tensors.

PopART's builder knows each tensor's shape as soon as its node is added. So each new node is put in
a model of its own and given to whaam's importer, which is also what a session will use.
"""

from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from whaam import _native
from whaam._arrays import Array, pack, unpack_value
from whaam._errors import Error
from whaam.popart._errors import popart_exception
from whaam.popart._files import location_of
from whaam.popart._tensors import TensorInfo, fixed_shape, store_array, to_array

if TYPE_CHECKING:
    from whaam._native import _TensorType

ONNX_DOMAIN = ""
GRAPHCORE_DOMAIN = "ai.graphcore"

# The value of a constant with up to this many elements is kept, since it may decide a shape.
_LARGEST_KEPT_CONSTANT = 64


@dataclass(frozen=True)
class Known:
    """A tensor whose type and shape are known, with its value if that is a small constant."""

    info: TensorInfo
    value: Array | None = None


@dataclass(frozen=True)
class Unknown:
    """A tensor whose type is not known. That is an error only if somebody asks for it."""

    reason: str


@dataclass
class SharedModel:
    """What a graph shares with its subgraphs: the model's opsets, and the names that are in use."""

    model: ModelProto
    taken_names: set[str] = field(default_factory=set)
    # The last number that each name has been given, so that the search for a free one is short.
    last_suffixes: Counter[str] = field(default_factory=Counter)

    def unique_name(self, name: str) -> str:
        """Take ``name``, or else the first that is free of "name/1", "name/2" and so on."""
        candidate = name
        while candidate in self.taken_names:
            self.last_suffixes[name] += 1
            candidate = f"{name}/{self.last_suffixes[name]}"
        self.taken_names.add(candidate)
        return candidate

    def opset(self, domain: str) -> int | None:
        """The model's version of a domain, or None if it has not been chosen."""
        spellings = (ONNX_DOMAIN, "ai.onnx") if domain == ONNX_DOMAIN else (domain,)
        imports = self.model.opset_import
        return next((entry.version for entry in imports if entry.domain in spellings), None)

    def choose_opset(self, domain: str, version: int) -> None:
        """Choose the version of a domain, unless the model has one."""
        if self.opset(domain) is None:
            self.model.opset_import.add(domain=domain, version=version)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """The graphs in a node's attributes."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def names_read_by(node: NodeProto) -> Iterator[str]:
    """The node's inputs, and all that its subgraphs take from outside."""
    yield from (name for name in node.input if name)
    for graph in subgraphs(node):
        defined = {name for inner in graph.node for name in inner.output}
        defined |= {tensor.name for tensor in graph.initializer}
        # PopART lists what a branch reads from outside as its inputs.
        if node.op_type != "If":
            defined |= {value_info.name for value_info in graph.input}
        used = [name for inner in graph.node for name in names_read_by(inner)]
        used += [value_info.name for value_info in graph.output]
        yield from (name for name in used if name not in defined)


def make_attribute(name: str, value: Any, attribute_type: int | None = None) -> AttributeProto:
    """An attribute of a stated type, or of the type that fits the value."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()

    if attribute_type == AttributeProto.FLOAT:
        value = float(value)
    elif attribute_type == AttributeProto.INT:
        value = int(value)
    elif attribute_type == AttributeProto.FLOATS:
        value = [float(item) for item in value]
    elif attribute_type == AttributeProto.INTS:
        value = [int(item) for item in value]

    # An empty list has no items to tell its type.
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    if attribute_type is None and is_list and not value:
        attribute_type = AttributeProto.INTS
    return helper.make_attribute(name, value, attr_type=attribute_type)


class Graph:
    """The main graph, or a subgraph, which can read the tensors of the graphs around it."""

    def __init__(self, shared: SharedModel, parent: "Graph | None" = None) -> None:
        self.shared = shared
        self.parent = parent
        self.proto: GraphProto
        self.tensors: ChainMap[str, Known | Unknown]
        # The number of replicas that shapes are inferred for.
        self.replicas: int
        if parent is None:
            self.proto = shared.model.graph
            self.tensors = ChainMap()
            self.replicas = 1
        else:
            self.proto = GraphProto(name=shared.unique_name("Subgraph"))
            self.tensors = parent.tensors.new_child()
            self.replicas = parent.replicas
        # The node that gives each tensor.
        self.producers: dict[str, NodeProto] = {}
        # The name scopes that are open, outermost first.
        self.name_scopes: list[str] = []
        # The attributes that each new node gets, from the ``with`` blocks that are open.
        self.annotations: dict[str, Any] = {}

    def read_contents(self) -> None:
        """Learn the tensors of a model that was loaded."""
        for value_info in self.proto.input:
            info = TensorInfo._from_value_info(value_info)
            is_open = Unknown("the model leaves its shape open")
            self.tensors[value_info.name] = is_open if info is None else Known(info)
        for tensor in self.proto.initializer:
            info = TensorInfo(helper.tensor_dtype_to_np_dtype(tensor.data_type), tensor.dims)
            keeps_value = info.nelms() <= _LARGEST_KEPT_CONSTANT and location_of(tensor) is None
            self.tensors[tensor.name] = Known(info, to_array(tensor) if keeps_value else None)
        for node in self.proto.node:
            self._learn_outputs(node)
        self.shared.taken_names.update(self.tensors)

    def scoped(self, name: str) -> str:
        """A name inside the open name scopes."""
        return "/".join([*self.name_scopes, name])

    def look_up(self, name: str) -> Known | Unknown:
        """What is known of a tensor, which must exist."""
        if name not in self.tensors:
            raise popart_exception(f"there is no tensor '{name}' in this graph or around it")
        return self.tensors[name]

    def value_info(self, name: str) -> ValueInfoProto:
        """A message with a tensor's name, and its type if that is known."""
        tensor = self.look_up(name)
        if isinstance(tensor, Unknown):
            return ValueInfoProto(name=name)
        return tensor.info._to_value_info(name)

    def add_input(self, name: str, info: TensorInfo | None) -> str:
        """Declare an input, and return the name that it gets."""
        name = self.shared.unique_name(self.scoped(name))
        is_untyped = Unknown("it follows from an untyped input")
        self.tensors[name] = is_untyped if info is None else Known(info)
        self.proto.input.append(self.value_info(name))
        return name

    def add_initializer(self, name: str, array: Array) -> str:
        """Store a weight, and return the name that it gets."""
        info = TensorInfo(array)
        name = self.shared.unique_name(self.scoped(name))
        keeps_value = array.size <= _LARGEST_KEPT_CONSTANT
        self.tensors[name] = Known(info, array.copy() if keeps_value else None)
        # PopART also lists weights as inputs. In a subgraph they would count as its arguments.
        if self.parent is None:
            self.proto.input.append(self.value_info(name))
        store_array(self.proto.initializer.add(name=name), array)
        return name

    def add_node(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[str],
        attributes: Sequence[AttributeProto],
        *,
        output_count: int = 1,
        name: str = "",
    ) -> list[str]:
        """Add a node, and return its outputs, which are called "name:0", "name:1" and so on."""
        if isinstance(inputs, str) or not all(isinstance(item, str) for item in inputs):
            raise TypeError(f"{op_type} takes a list of tensors' names, found {inputs!r}")
        # An empty name is an optional input that is left out. Any other must exist.
        for input_name in inputs:
            if input_name:
                self.look_up(input_name)

        stem = self.scoped(name or op_type)
        outputs = [self.shared.unique_name(f"{stem}:{index}") for index in range(output_count)]
        node = self.proto.node.add(
            op_type=op_type, input=inputs, output=outputs, attribute=attributes
        )
        if domain != ONNX_DOMAIN:
            node.domain = domain
        if name or self.name_scopes:
            node.name = stem
        stated = {attribute.name for attribute in attributes}
        for key, value in self.annotations.items():
            if key not in stated:
                node.attribute.append(make_attribute(key, value))

        self._learn_outputs(node)
        for output in outputs:
            if isinstance(self.tensors[output], Known):
                self.proto.value_info.append(self.value_info(output))
        return outputs

    def _learn_outputs(self, node: NodeProto) -> None:
        outputs = [name for name in node.output if name]
        self.producers |= dict.fromkeys(outputs, node)

        operands = {}
        for name in names_read_by(node):
            operand = self.tensors.get(name, Unknown(f"nothing defines '{name}'"))
            if isinstance(operand, Unknown):
                self.tensors.update(dict.fromkeys(outputs, operand))
                return
            operands[name] = operand
        if outputs:
            self.tensors.update(self._infer(node, outputs, operands))

    def _infer(
        self, node: NodeProto, outputs: list[str], operands: Mapping[str, Known]
    ) -> dict[str, Known | Unknown]:
        """Ask the importer what a node gives."""
        constants = {}
        graph = GraphProto(node=[node], output=[ValueInfoProto(name=name) for name in outputs])
        for name, operand in operands.items():
            if operand.value is None:
                graph.input.append(self.value_info(name))
            else:
                constants[name] = operand.value
        model = ModelProto(ir_version=7, opset_import=self.shared.model.opset_import, graph=graph)

        try:
            inferred = _native.infer(model.SerializeToString(), pack(constants), self.replicas)
        except Error as error:
            # An invalid node fails only if a session needs it, or if its shape is asked for.
            return dict.fromkeys(outputs, Unknown(str(error)))
        return {
            name: _from_native(name, tensor_type, value)
            for name, (tensor_type, value) in zip(outputs, inferred, strict=True)
        }


def _from_native(
    name: str, tensor_type: "_TensorType", value: _native.Tensor | None
) -> Known | Unknown:
    shape = fixed_shape(tensor_type)
    if shape is None or tensor_type["dtype"] in ("string", "sequence", "optional", "map"):
        return Unknown(f"the shape of '{name}' depends on data or on its value")
    info = TensorInfo(np.dtype(tensor_type["dtype"]), shape)
    if value is None or info.nelms() > _LARGEST_KEPT_CONSTANT:
        return Known(info)
    return Known(info, unpack_value(value))
