"""The builder's methods for standard ops, such as ``builder.aiOnnx.conv``.

PopART generates these from ONNX's schemas when it is built. Here they are made from the same
schemas when they are first asked for, with PopART's order of parameters. For example, opset 11 has
``softmax(args, axis=None, debugContext=None)``.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from inspect import Parameter, Signature
from typing import Any

import numpy as np
from onnx import AttributeProto, defs

from whaam._arrays import Array
from whaam.popart._checks import check_node
from whaam.popart._errors import popart_exception
from whaam.popart._graph import ONNX_DOMAIN, Graph, make_attribute
from whaam.popart._tensors import onnx_type_code, to_proto

# In lower case most of these are Python's keywords, so their methods start with "logical_".
_LOGICAL_OPS = ("And", "If", "Not", "Or", "Xor")
# A schema says that an op takes any number of inputs with a limit above this.
_UNBOUNDED = 1 << 20


@cache
def _op_types_by_method() -> dict[str, str]:
    op_types = {}
    for schema in defs.get_all_schemas_with_history():
        if schema.domain == ONNX_DOMAIN:
            prefix = "logical_" if schema.name in _LOGICAL_OPS else ""
            op_types[prefix + schema.name.lower()] = schema.name
    return op_types


def _signature(schema: defs.OpSchema) -> Signature:
    """The inputs, any number of outputs, the required attributes, the others, and the name."""
    required = []
    has_no_inputs = schema.name.startswith("Random") and schema.max_input == 0
    if not has_no_inputs:
        required.append("args")
    if schema.min_output != schema.max_output:
        required.append("num_outputs")

    optional = []
    keyword_only = ["name"] if schema.name == "If" else []
    for name, attribute in sorted(schema.attributes.items()):
        if name == "auto_pad":
            # PopART's methods lack it, so it must not shift the positions of the others.
            keyword_only.append(name)
        elif attribute.required:
            required.append(name)
        else:
            optional.append(name)
    optional.append("debugContext")

    return Signature(
        [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in required]
        + [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in optional]
        + [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in keyword_only]
    )


class _Op:
    """One version of a standard op. Raises ``SchemaError`` if the opset lacks it."""

    def __init__(self, op_type: str, opset: int) -> None:
        self.schema = defs.get_schema(op_type, opset)
        self.signature = _signature(self.schema)

    def add_to(self, graph: Graph, arguments: dict[str, Any]) -> str | list[str]:
        """Add a node. An op that can have several outputs returns a list of them."""
        schema = self.schema
        inputs: Sequence[str] = arguments.pop("args", [])
        self._check_input_count(len(inputs))
        output_count = arguments.pop("num_outputs", schema.min_output)
        if output_count > schema.max_output:
            raise popart_exception(
                f"{schema.name} has at most {schema.max_output} outputs, found {output_count}"
            )
        name = arguments.pop("debugContext", None) or arguments.pop("name", None) or ""
        attributes = self._attributes(arguments)
        check_node(graph, schema.name, inputs, attributes)
        outputs = graph.add_node(
            ONNX_DOMAIN, schema.name, inputs, attributes, output_count=output_count, name=name
        )
        return outputs if schema.max_output > 1 else outputs[0]

    def _check_input_count(self, count: int) -> None:
        schema = self.schema
        # PopART's MatMul may have a third input, which scales 8-bit floats.
        allowed = schema.max_input + 1 if schema.name == "MatMul" else schema.max_input
        if not schema.min_input <= count <= allowed:
            most = "" if schema.max_input > _UNBOUNDED else f" and at most {schema.max_input}"
            raise popart_exception(
                f"{schema.name} takes at least {schema.min_input}{most} inputs, found {count}"
            )

    def _attributes(self, arguments: Mapping[str, Any]) -> list[AttributeProto]:
        attributes = []
        for name, value in arguments.items():
            if value is None:
                continue
            # An empty list asks for the default. But a reduction over no axes reduces nothing.
            keeps_empty = self.schema.name.startswith("Reduce")
            if np.size(value) > 0 or self.schema.attributes[name].required or keeps_empty:
                attributes.append(self._attribute(name, value))
        return attributes

    def _attribute(self, name: str, value: Any) -> AttributeProto:
        attribute_type: int = self.schema.attributes[name].type.value  # type: ignore[attr-defined]
        if attribute_type == AttributeProto.TENSOR:
            value = to_proto(value)
        elif attribute_type == AttributeProto.GRAPH:
            # The value is the subgraph's builder.
            value = value._graph.proto
        elif name == "to":
            # Cast takes the name of a type.
            value = onnx_type_code(value)
        try:
            return make_attribute(name, value, attribute_type)
        except (TypeError, ValueError) as error:
            expected = AttributeProto.AttributeType.Name(attribute_type)
            raise TypeError(
                f"{name} of {self.schema.name} must be of the type {expected}, found {value!r}"
            ) from error


@cache
def _find_op(method: str, opset: int) -> _Op:
    try:
        return _Op(_op_types_by_method().get(method, ""), opset)
    except defs.SchemaError:
        raise AttributeError(f"opset {opset} has no op '{method}'") from None


class AiOnnx:
    """One method for each op of an opset, under its name in lower case."""

    def __init__(self, graph: Graph, version: int) -> None:
        self._graph = graph
        self.version = version

    def __str__(self) -> str:
        return f"AiOnnx{self.version}"

    def constant(
        self, value: Array, *names: Any, debugContext: str = "", is_value_sparse: bool = False
    ) -> str:
        """A constant. Its name may come second, or as in opset 11 after ``is_value_sparse``."""
        name = next((argument for argument in names if isinstance(argument, str)), debugContext)
        attributes = [make_attribute("value", to_proto(value))]
        return self._graph.add_node(ONNX_DOMAIN, "Constant", [], attributes, name=name)[0]

    def __getattr__(self, method: str) -> Callable[..., Any]:
        op = _find_op(method, self.version)

        def add(*positional: Any, **named: Any) -> str | list[str]:
            return op.add_to(self._graph, op.signature.bind(*positional, **named).arguments)

        add.__name__ = method
        add.__doc__ = f"{method}{op.signature}"
        return add
