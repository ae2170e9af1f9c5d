"""The options of a session that have an effect."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from whaam.popart import _enums as enums
from whaam.popart._errors import popart_exception
from whaam.popart._placement import Placement

# Each is a copy of the graph.
_MOST_REPLICAS = 256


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
        self.enableExplicitMainLoops = self.explicitRecomputation = self.useHostCopyOps = enable

    def getGlobalReplicationFactor(self) -> int:
        """The number of replicas."""
        return int(self.replicatedGraphCount) if self.enableReplicatedGraphs else 1

    def _without_effect(self) -> list[str]:
        usual = Placement()
        return [
            own.name for own in fields(usual) if getattr(self, own.name) != getattr(usual, own.name)
        ]

    def _check(self, trains: bool) -> None:
        reduction = self.accumulationAndReplicationReductionType
        is_distributed = self.enableDistributedReplicatedGraphs
        faults = {
            "enableDistributedReplicatedGraphs is not supported": is_distributed,
            "syntheticDataMode is not supported": self.syntheticDataMode
            != enums.SyntheticDataMode.Off,
            "only a TrainingSession can accumulate gradients": self.enableGradientAccumulation
            and not trains,
            "accumulationFactor needs enableGradientAccumulation": self.accumulationFactor > 1
            and not self.enableGradientAccumulation,
            "accumulationFactor must be at least 1": self.accumulationFactor < 1,
            f"replicatedGraphCount must be from 1 to {_MOST_REPLICAS}": not 1
            <= self.getGlobalReplicationFactor()
            <= _MOST_REPLICAS,
            "gradients are reduced by Sum or Mean": reduction == enums.ReductionType.NoReduction,
        }
        for message, is_true in faults.items():
            if is_true:
                raise popart_exception(message)

    def _training(self) -> dict[str, Any]:
        scaling, methods = self.automaticLossScalingSettings, enums.GradientTensorTrackingMethod
        is_running = (
            self.meanAccumulationAndReplicationReductionStrategy
            == enums.MeanReductionStrategy.Running
        )
        is_sum = self.accumulationAndReplicationReductionType == enums.ReductionType.Sum
        automatic = {
            "edge": float(scaling.binEdgeLocation),
            "threshold": float(scaling.thresholdUpperCountProportion),
            "period": int(scaling.updatePeriod),
            "only_products": scaling.gradientTensorTrackingMethod == methods.ConvAndMatmulGradients,
        }
        return {
            "accumulation": int(self.accumulationFactor),
            "combination": "Sum" if is_sum else "RunningMean" if is_running else "Mean",
            "automatic_scaling": automatic if scaling.enabled else None,
            "tracked": list(scaling.toTrackTensors or ()) if scaling.enabled else [],
            "rounds_stochastically": bool(self.enableStochasticRounding),
        }
