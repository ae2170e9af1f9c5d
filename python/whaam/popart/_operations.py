"""The list of the ops that a session runs, in the form in which PopART gives it."""

from dataclasses import dataclass

from onnx import defs

from whaam import _native
from whaam.popart._definitions import OpDefinition, definition_of, graphcore_definitions
from whaam.popart._graph import GRAPHCORE_DOMAIN, ONNX_DOMAIN


@dataclass(frozen=True)
class OperatorIdentifier:
    """One version of an op."""

    domain: str
    type: str
    version: int


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    """Each version of each op. None is internal, since gradients are made of the same ops."""
    # whaam lists an op once, with its first version. The later ones come from ONNX's schemas.
    versions = set(_native.supported())
    supported = {(domain, name) for domain, name, _ in versions}
    for schema in defs.get_all_schemas_with_history():
        if (schema.domain, schema.name) in supported:
            versions.add((schema.domain, schema.name, schema.since_version))
    return [
        OperatorIdentifier(domain or "ai.onnx", name, version)
        for domain, name, version in sorted(versions)
    ]


def getSupportedOperationsDefinition(
    includeInternal: bool = False,
) -> dict[OperatorIdentifier, OpDefinition]:
    """The inputs, outputs and attributes of each version of ONNX's and Graphcore's ops."""
    graphcore = graphcore_definitions()
    definitions = {}
    for op in getSupportedOperations(includeInternal):
        domain = ONNX_DOMAIN if op.domain == "ai.onnx" else op.domain
        if domain == GRAPHCORE_DOMAIN:
            definitions[op] = graphcore[op.type]
        # The package onnx has no schema for ONNX Runtime's ops, nor for ops newer than itself.
        elif defs.has(op.type, op.version, domain):
            definitions[op] = definition_of(defs.get_schema(op.type, op.version, domain))
    return definitions
