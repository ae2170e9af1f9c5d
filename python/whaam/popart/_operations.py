"""The list of the ops that a session runs, in the form in which PopART gives it."""

from dataclasses import dataclass

from onnx import defs

from whaam import _native


@dataclass(frozen=True)
class OperatorIdentifier:
    """One version of an op."""

    domain: str
    type: str
    version: int


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    """Each version of each op."""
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
