"""The names of the tensors that training adds.

Each is a prefix and then the name of the tensor that it belongs to: the gradient of ``w`` is
``Gradient___w``, and Adam's first moment is ``Accl1___w``. Programs use such names as anchors, and
saved models have the optimiser's state under them. ``request.rs`` in whaam-popart has them too.
"""

# What the names of the optimiser's state start with, in the order in which a saved model has them.
_STATE_PREFIXES = (
    "Accl___",
    "Accl1___",
    "Accl2___",
    "Accl3___",
    "Accum___",
    "Step___",
    "lossScaleUpdateFactor",
)


def is_optimizer_state(name: str) -> bool:
    """Whether a tensor belongs to the optimiser or to loss scaling, and not to the model."""
    return name.startswith(_STATE_PREFIXES)


def weight_of(name: str) -> str:
    """The weight that a tensor of the optimiser belongs to. Any other name stays as it is."""
    for prefix in _STATE_PREFIXES:
        if name.startswith(prefix):
            return name.removeprefix(prefix)
    return name


def in_saved_order(state_names: list[str]) -> list[str]:
    """The names of the optimiser's state, sorted by their prefixes and then by their weights."""
    return [
        name
        for prefix in _STATE_PREFIXES
        for name in sorted(state_names)
        if name.startswith(prefix)
    ]


def reservedGradientPrefix() -> str:
    """The prefix of a tensor's gradient."""
    return "Gradient___"


def reservedUpdatedVarPrefix() -> str:
    """The prefix of a weight after its update."""
    return "UpdatedVar___"


def reservedAccumPrefix() -> str:
    """The prefix of a weight's accumulated gradient."""
    return "Accum___"


def reservedAcclPrefix() -> str:
    """The prefix of SGD's combined velocity."""
    return "Accl___"


def reservedAccl1Prefix() -> str:
    """The prefix of an optimiser's first tensor."""
    return "Accl1___"


def reservedAccl2Prefix() -> str:
    """The prefix of an optimiser's second tensor."""
    return "Accl2___"


def reservedAccl3Prefix() -> str:
    """The prefix of an optimiser's third tensor."""
    return "Accl3___"


def reservedStepPrefix() -> str:
    """The prefix of Adam's count of steps."""
    return "Step___"
