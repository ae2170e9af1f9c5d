"""The ops that a session runs."""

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
    known = {(domain, name): since for domain, name, since in _native.supported()}
    versions = {
        (own.domain, own.name, own.since_version)
        for own in defs.get_all_schemas_with_history()
        if (own.domain, own.name) in known
    }
    versions |= {(*op, since) for op, since in known.items()}
    return [
        OperatorIdentifier(domain or "ai.onnx", name, version)
        for domain, name, version in sorted(versions)
    ]
