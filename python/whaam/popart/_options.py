"""The options of a session that have an effect. The others are in ``_placement``.

All have PopART's names and defaults. ``_request`` turns them into what the compiler is asked for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from whaam.popart import _enums as enums
from whaam.popart._errors import popart_exception
from whaam.popart._placement import Placement

# Each replica is a copy of the graph, so their number bounds the time to compile.
_MAX_REPLICAS = 256


@dataclass(slots=True)
class BatchSerializationSettings:
    """Runs a micro-batch in ``factor`` parts. The other settings have no effect."""

    factor: int = 0
    concatOnVirtualGraphChange: bool = True
    concatOnExecutionPhaseChange: bool = True
    concatOnPipelineStageChange: bool = True
    transformContext: enums.BatchSerializationTransformContext = (
        enums.BatchSerializationTransformContext.Fwd
    )
    method: enums.BatchSerializationMethod = enums.BatchSerializationMethod.UnrollDynamic
    batchSchedule: enums.BatchSerializationBatchSchedule = (
        enums.BatchSerializationBatchSchedule.Isomorphic
    )


@dataclass(slots=True)
class AutomaticLossScalingSettings:
    """Halves the loss scale when too many gradients near overflow, and otherwise doubles it."""

    enabled: bool = False
    toTrackTensors: Sequence[str] | None = None
    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: enums.GradientTensorTrackingMethod = (
        enums.GradientTensorTrackingMethod.AllNonViewChangingGradientTensors
    )


@dataclass(slots=True)
class SessionOptions(Placement):
    """A session reads them once, when it is made. Those that it inherits have no effect."""

    accumulationAndReplicationReductionType: enums.ReductionType = enums.ReductionType.Sum
    accumulationFactor: int = 1
    autoRecomputation: enums.RecomputationType = enums.RecomputationType.NoRecompute
    automaticLossScalingSettings: AutomaticLossScalingSettings = field(
        default_factory=AutomaticLossScalingSettings
    )
    batchSerializationSettings: BatchSerializationSettings = field(
        default_factory=BatchSerializationSettings
    )
    constantWeights: bool = True
    disableGradAccumulationTensorStreams: bool = False
    disableOptimizerStateTensorStreams: bool = False
    enableDistributedReplicatedGraphs: bool = False
    enableFloatingPointChecks: bool = False
    enableGradientAccumulation: bool = False
    enableReplicatedGraphs: bool = False
    enableStochasticRounding: bool = False
    groupNormStridedChannelGrouping: bool = False
    meanAccumulationAndReplicationReductionStrategy: enums.MeanReductionStrategy = (
        enums.MeanReductionStrategy.Post
    )
    replicatedGraphCount: int = 1
    syntheticDataMode: enums.SyntheticDataMode = enums.SyntheticDataMode.Off

    def enableExplicitIR(self, enable: bool) -> None:
        """Set three options, none of which has an effect."""
        self.enableExplicitMainLoops = enable
        self.explicitRecomputation = enable
        self.useHostCopyOps = enable

    def getGlobalReplicationFactor(self) -> int:
        """The number of replicas."""
        return int(self.replicatedGraphCount) if self.enableReplicatedGraphs else 1

    def _set_without_effect(self) -> list[str]:
        """The names of the options that differ from their defaults, but have no effect."""
        defaults = Placement()
        names = [option.name for option in fields(defaults)]
        return [name for name in names if getattr(self, name) != getattr(defaults, name)]

    def _check(self, *, trains: bool) -> None:
        """Raise unless a session can have these options."""
        if self.enableDistributedReplicatedGraphs:
            raise popart_exception("enableDistributedReplicatedGraphs is not supported")
        if self.enableGradientAccumulation and not trains:
            raise popart_exception("only a TrainingSession can accumulate gradients")
        if self.accumulationFactor > 1 and not self.enableGradientAccumulation:
            raise popart_exception("accumulationFactor needs enableGradientAccumulation")
        if self.accumulationFactor < 1:
            raise popart_exception("accumulationFactor must be at least 1")
        if not 1 <= self.getGlobalReplicationFactor() <= _MAX_REPLICAS:
            raise popart_exception(f"replicatedGraphCount must be from 1 to {_MAX_REPLICAS}")
        if self.accumulationAndReplicationReductionType == enums.ReductionType.NoReduction:
            raise popart_exception("gradients are reduced by Sum or Mean")
