"""What a session asks of the Rust crate whaam-popart, as JSON for the types of its ``request.rs``.

Options are plain attributes that a program may have set to NumPy's scalars, which JSON does not
take. That is why each goes through ``int``, ``float`` or ``bool``.
"""

import secrets
from typing import Any, TypeAlias

from whaam.popart import _enums as enums
from whaam.popart._dataflow import DataFlow
from whaam.popart._options import AutomaticLossScalingSettings, SessionOptions
from whaam.popart._patterns import Patterns
from whaam.popart._weights import HostWeights

Json: TypeAlias = dict[str, Any]

# whaam recomputes norms anyway, so NormOnly asks for nothing more.
_KEEPS_ACTIVATIONS = (enums.RecomputationType.NoRecompute, enums.RecomputationType.NormOnly)


def session_request(
    flow: DataFlow,
    options: SessionOptions,
    patterns: Patterns,
    weights: HostWeights,
    training: Json | None,
) -> Json:
    """A ``Request``. For a training session, ``training`` has the loss and the optimiser."""
    anchors = [
        {"name": name, "is_summed": flow.art(name).id() == enums.AnchorReturnTypeId.Sum}
        for name in flow.anchors()
    ]
    return {
        "anchors": anchors,
        "training": None if training is None else training | _training_options(options),
        "replicas": options.getGlobalReplicationFactor(),
        "replica_groups": _replica_groups(weights),
        "has_constant_weights": training is None and bool(options.constantWeights),
        "checks_floats": bool(options.enableFloatingPointChecks),
        "strides_groups": bool(options.groupNormStridedChannelGrouping),
        "recomputes": options.autoRecomputation not in _KEEPS_ACTIVATIONS,
        "batch_parts": max(int(options.batchSerializationSettings.factor), 1),
        "disabled_patterns": patterns._disabled(),
        # As in PopART, each session draws other random numbers unless it is given a seed.
        "seed": secrets.randbits(63),
    }


def _replica_groups(weights: HostWeights) -> dict[str, list[int]]:
    """For each weight that differs between replicas, the group of each replica."""
    grouped = {}
    for name in weights.names_in_model():
        groups = weights.groups(name)
        if len(groups) > 1:
            group_of = {replica: index for index, group in enumerate(groups) for replica in group}
            grouped[name] = [group_of[replica] for replica in sorted(group_of)]
    return grouped


def _training_options(options: SessionOptions) -> Json:
    return {
        "accumulation": int(options.accumulationFactor),
        "reduction": _gradient_reduction(options),
        "automatic_scaling": _automatic_scaling(options.automaticLossScalingSettings),
        "rounds_stochastically": bool(options.enableStochasticRounding),
    }


def _gradient_reduction(options: SessionOptions) -> str:
    if options.accumulationAndReplicationReductionType == enums.ReductionType.Sum:
        return "Sum"
    strategy = options.meanAccumulationAndReplicationReductionStrategy
    return "RunningMean" if strategy == enums.MeanReductionStrategy.Running else "Mean"


def _automatic_scaling(settings: AutomaticLossScalingSettings) -> Json | None:
    if not settings.enabled:
        return None
    method = settings.gradientTensorTrackingMethod
    return {
        "edge": float(settings.binEdgeLocation),
        "threshold": float(settings.thresholdUpperCountProportion),
        "period": int(settings.updatePeriod),
        "tracked": list(settings.toTrackTensors or ()),
        "only_matmuls_and_convs": (
            method == enums.GradientTensorTrackingMethod.ConvAndMatmulGradients
        ),
    }
