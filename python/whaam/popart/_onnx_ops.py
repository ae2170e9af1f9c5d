"""The builder's methods for standard ops, whose signatures follow from ONNX's schemas."""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import Parameter, Signature
from typing import Any

import numpy as np
from onnx import AttributeProto, defs

from whaam._arrays import Array
from whaam.popart._errors import popart_exception
from whaam.popart._graph import Graph, attribute
from whaam.popart._tensors import stored, type_code

_KEYWORDS = ("And", "If", "Not", "Or", "Xor")


@cache
def _op_types() -> dict[str, str]:
    names = {schema.name for schema in defs.get_all_schemas_with_history() if not schema.domain}
    return {
        f"logical_{name.lower()}" if name in _KEYWORDS else name.lower(): name for name in names
    }


@cache
def _signature(op_type: str, version: int) -> tuple[defs.OpSchema, Signature]:
    """The inputs, any number of outputs, the required attributes, the others, and the name."""
    schema = defs.get_schema(op_type, version)
    attributes = sorted(schema.attributes.values(), key=lambda own: (not own.required, own.name))
    listed = [own for own in attributes if own.name != "auto_pad"]
    names = [
        "args",
        *(["num_outputs"] if schema.min_output != schema.max_output else []),
        *(own.name for own in listed if own.required),
    ]
    if op_type.startswith("Random") and not schema.max_input:
        names.remove("args")
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    optional = [*(own.name for own in listed if not own.required), "debugContext"]
    parameters += [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in optional
    ]
    by_name = (
        ["auto_pad"] if "auto_pad" in schema.attributes else ["name"] if op_type == "If" else []
    )
    return schema, Signature(
        parameters + [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in by_name]
    )


def _attribute(schema: defs.OpSchema, name: str, value: Any) -> AttributeProto:
    kind: int = schema.attributes[name].type.value  # type: ignore[attr-defined]
    if kind == AttributeProto.TENSOR:
        value = stored(value)
    elif kind == AttributeProto.GRAPH:
        value = value._graph
    elif name == "to":
        value = type_code(value)
    return attribute(name, value, kind)


class AiOnnx:
    """One method for each op of an opset, under its name in lower case."""

    def __init__(self, graph: Graph, version: int) -> None:
        self._graph, self.version = graph, version

    def __str__(self) -> str:
        return f"AiOnnx{self.version}"

    def constant(
        self, value: Array, *names: Any, debugContext: str = "", is_value_sparse: bool = False
    ) -> str:
        """A constant. In opset 11, ``is_value_sparse`` comes before the name."""
        name = next((own for own in names if isinstance(own, str)), debugContext)
        return self._graph.add_node(
            ("", "Constant"), [], 1, [attribute("value", stored(np.asarray(value)))], name
        )[0]

    def __getattr__(self, method: str) -> Callable[..., Any]:
        op_type = _op_types().get(method, "")
        try:
            schema, signature = _signature(op_type, self.version)
        except defs.SchemaError:
            raise AttributeError(f"opset {self.version} has no op '{method}'") from None

        # An empty list means the default, but for the axes of a reduction.
        reduces = op_type.startswith("Reduce")

        def add(*positional: Any, **named: Any) -> str | list[str]:
            given = signature.bind(*positional, **named).arguments
            inputs: Sequence[str] = given.pop("args", [])
            # A third input of MatMul scales 8-bit floats.
            if not schema.min_input <= len(inputs) <= schema.max_input + (op_type == "MatMul"):
                most = "" if schema.max_input > 1 << 20 else f" and at most {schema.max_input}"
                raise popart_exception(
                    f"{op_type} takes at least {schema.min_input}{most} inputs, found {len(inputs)}"
                )
            outputs = given.pop("num_outputs", schema.min_output)
            name = given.pop("debugContext", None) or given.pop("name", None) or ""
            is_set = {
                key: value is not None
                and (np.size(value) > 0 or schema.attributes[key].required or reduces)
                for key, value in given.items()
            }
            attributes = [
                _attribute(schema, key, value) for key, value in given.items() if is_set[key]
            ]
            names = self._graph.add_node(("", op_type), inputs, outputs, attributes, name)
            return names if schema.max_output > 1 else names[0]

        add.__name__, add.__doc__ = method, f"{method}{signature}"
        return add
