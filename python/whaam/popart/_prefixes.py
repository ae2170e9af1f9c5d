"""The prefixes of the tensors that training adds."""

# In the order in which a saved model has them.
STATE = (
    "Accl___",
    "Accl1___",
    "Accl2___",
    "Accl3___",
    "Accum___",
    "Step___",
    "lossScaleUpdateFactor",
)


def reservedGradientPrefix() -> str:
    """That of a tensor's gradient."""
    return "Gradient___"


def reservedUpdatedVarPrefix() -> str:
    """That of a weight after its update."""
    return "UpdatedVar___"


def reservedAccumPrefix() -> str:
    """That of a weight's accumulated gradient."""
    return "Accum___"


def reservedAcclPrefix() -> str:
    """That of SGD's combined velocity."""
    return "Accl___"


def reservedAccl1Prefix() -> str:
    """That of an optimiser's first tensor."""
    return "Accl1___"


def reservedAccl2Prefix() -> str:
    """That of an optimiser's second tensor."""
    return "Accl2___"


def reservedAccl3Prefix() -> str:
    """That of an optimiser's third tensor."""
    return "Accl3___"


def reservedStepPrefix() -> str:
    """That of Adam's count of steps."""
    return "Step___"
