"""A graph under construction: its names, its nodes, and what is known of its tensors."""

from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from whaam import _native
from whaam._arrays import Array, pack, unpack_value
from whaam._errors import Error
from whaam.popart._errors import popart_exception
from whaam.popart._files import location
from whaam.popart._tensors import TensorInfo, array_of

# A tensor of up to this many elements may decide a shape.
_SMALL = 64


@dataclass(frozen=True)
class Facts:
    """A tensor's type or why it has none, and its value if that is small and constant."""

    info: TensorInfo | str
    value: Array | None = None


@dataclass
class Family:
    """What a graph shares with its subgraphs."""

    model: ModelProto
    taken: set[str] = field(default_factory=set)
    repeats: Counter[str] = field(default_factory=Counter)

    def unique(self, name: str) -> str:
        """Take ``name``, or that with the first free number."""
        found = name
        while found in self.taken:
            self.repeats[name] += 1
            found = f"{name}/{self.repeats[name]}"
        self.taken.add(found)
        return found

    def version(self, domain: str) -> int | None:
        """That of a domain, once it is chosen."""
        names = ("", "ai.onnx") if domain == "" else (domain,)
        return next((own.version for own in self.model.opset_import if own.domain in names), None)

    def require(self, domain: str, version: int) -> None:
        """Choose one, unless there is one."""
        if self.version(domain) is None:
            self.model.opset_import.add(domain=domain, version=version)


def reads(node: NodeProto) -> Iterator[str]:
    """The node's inputs, and all that its subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in (own.g for own in node.attribute if own.HasField("g")):
        own = {name for inner in graph.node for name in inner.output}
        own |= {info.name for info in graph.initializer}
        own |= {info.name for info in graph.input if node.op_type != "If"}
        used = [name for inner in graph.node for name in reads(inner)] + [
            info.name for info in graph.output
        ]
        yield from (name for name in used if name not in own)


def attribute(name: str, value: Any, kind: int | None = None) -> AttributeProto:
    """An attribute of a stated type, or of the type that fits the value."""
    if isinstance(value, Graph):
        value = value.proto
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    convert: dict[int | None, Any] = {
        AttributeProto.FLOAT: float,
        AttributeProto.INT: int,
        AttributeProto.FLOATS: lambda values: list(map(float, values)),
        AttributeProto.INTS: lambda values: list(map(int, values)),
    }
    value = convert[kind](value) if kind in convert else value
    if (
        kind is None
        and isinstance(value, Sequence)
        and not isinstance(value, str | bytes)
        and not value
    ):
        kind = AttributeProto.INTS
    return helper.make_attribute(name, value, attr_type=kind)


class Graph:
    """The main graph or a subgraph."""

    def __init__(self, family: Family, parent: "Graph | None" = None) -> None:
        self.family, self.parent = family, parent
        self.proto: GraphProto = (
            GraphProto(name=family.unique("Subgraph")) if parent else family.model.graph
        )
        self.facts: ChainMap[str, Facts] = parent.facts.new_child() if parent else ChainMap()
        self.producers: dict[str, NodeProto] = {}
        self.scopes: list[str] = []
        # The attributes that each new node gets.
        self.annotations: dict[str, Any] = {}
        self.replicas: int = parent.replicas if parent else 1

    def read_contents(self) -> None:
        """Learn the tensors of a model that was loaded."""
        for info in self.proto.input:
            self.facts[info.name] = Facts(
                TensorInfo._declared(info) or "the model leaves its shape open"
            )
        for tensor in self.proto.initializer:
            own = TensorInfo(helper.tensor_dtype_to_np_dtype(tensor.data_type), tensor.dims)
            self.facts[tensor.name] = Facts(
                own,
                array_of(tensor) if own.nelms() <= _SMALL and location(tensor) is None else None,
            )
        for node in self.proto.node:
            self._learn(node)
        self.family.taken.update(self.facts)

    def scoped(self, name: str) -> str:
        """A name inside the open name scopes."""
        return "/".join([*self.scopes, name])

    def add_input(self, name: str, info: TensorInfo | None, value: Array | None = None) -> str:
        """Declare an input, and return its name."""
        name = self.family.unique(self.scoped(name))
        self.facts[name] = Facts(
            info or "it follows from an untyped input",
            value.copy() if value is not None and value.size <= _SMALL else None,
        )
        if value is None or self.parent is None:
            self.proto.input.append(self.described(name))
        return name

    def known(self, name: str) -> Facts:
        """What is known of a tensor, which must exist."""
        if name not in self.facts:
            raise popart_exception(f"there is no tensor '{name}' in this graph or around it")
        return self.facts[name]

    def described(self, name: str) -> ValueInfoProto:
        """A tensor's name, with its type if that is known."""
        info = self.known(name).info
        return info._named(name) if isinstance(info, TensorInfo) else ValueInfoProto(name=name)

    def add_node(
        self,
        op: tuple[str, str],
        inputs: Sequence[str],
        outputs: int,
        attributes: Sequence[AttributeProto],
        name: str,
    ) -> list[str]:
        """Add a node of an op, which is a domain and a type, and return its outputs."""
        if isinstance(inputs, str) or not all(isinstance(own, str) for own in inputs):
            raise TypeError(f"{op[1]} takes a list of tensors' names, found {inputs!r}")
        for own in filter(None, inputs):
            self.known(own)
        stem = self.scoped(name or op[1])
        names = [self.family.unique(f"{stem}:{at}") for at in range(outputs)]
        node = self.proto.node.add(op_type=op[1], input=inputs, output=names, attribute=attributes)
        given = {own.name for own in attributes}
        node.attribute.extend(
            attribute(*own) for own in self.annotations.items() if own[0] not in given
        )
        if op[0]:
            node.domain = op[0]
        if name or self.scopes:
            node.name = stem
        self._learn(node)
        self.proto.value_info.extend(
            info for info in map(self.described, names) if info.HasField("type")
        )
        return names

    def _learn(self, node: NodeProto) -> None:
        names = list(filter(None, node.output))
        self.producers |= dict.fromkeys(names, node)
        operands = {
            name: self.facts.get(name, Facts(f"nothing defines '{name}'")) for name in reads(node)
        }
        why = next((own.info for own in operands.values() if isinstance(own.info, str)), None)
        self.facts.update(
            dict.fromkeys(names, Facts(why)) if why else self._inferred(node, names, operands)
        )

    def _inferred(
        self, node: NodeProto, names: list[str], operands: Mapping[str, Facts]
    ) -> dict[str, Facts]:
        """A node that is invalid fails only if a session needs it, or if its shape is asked for."""
        values = {name: own.value for name, own in operands.items() if own.value is not None}
        inputs = [self.described(name) for name in operands if name not in values]
        graph = GraphProto(
            node=[node], input=inputs, output=[ValueInfoProto(name=name) for name in names]
        )
        model = ModelProto(ir_version=7, opset_import=self.family.model.opset_import, graph=graph)
        try:
            found = (
                _native.infer(model.SerializeToString(), pack(values), self.replicas)
                if names
                else []
            )
        except Error as error:
            return dict.fromkeys(names, Facts(str(error)))
        facts = {}
        for name, ((dtype, shape), value) in zip(names, found, strict=True):
            fixed = [length for length in shape if length is not None]
            if fixed != shape or dtype in ("string", "sequence", "optional", "map"):
                facts[name] = Facts(f"the shape of '{name}' depends on data or on its value")
            else:
                info = TensorInfo(np.dtype(dtype), fixed)
                facts[name] = Facts(
                    info, unpack_value(value) if value and info.nelms() <= _SMALL else None
                )
        return facts
