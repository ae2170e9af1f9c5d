"""The options that only place work on an IPU, or tune its compiler. None has an effect.

They exist so that a program which sets them still runs, and have PopART's names and defaults. The
classes have slots, so a misspelt option raises an error as it does in PopART.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from whaam.popart import _enums as enums
from whaam.popart._replicas import CommGroup


def _given_or(settings: Sequence[object], default: object) -> Any:
    """The first of ``settings`` that has the type of ``default``, or else the default."""
    return next((setting for setting in settings if isinstance(setting, type(default))), default)


class TensorLocation:
    """Where a tensor is kept. It takes any of its attributes, in PopART's orders or by name."""

    def __init__(self, *settings: object, **named: object) -> None:
        self.storage = _given_or(settings, enums.TensorStorage.OnChip)
        self.loadTileSet = _given_or(settings, enums.TileSet.Compute)
        self.storageTileSet = self.loadTileSet
        self.replicatedTensorSharding = _given_or(settings, enums.ReplicatedTensorSharding.Off)
        self.shardingDomain = _given_or(settings, CommGroup())
        vars(self).update(named)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorLocation) and vars(self) == vars(other)


@dataclass(slots=True)
class TensorLocationSettings:
    """Where a kind of tensor is kept."""

    location: TensorLocation = field(default_factory=TensorLocation)
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192


@dataclass(slots=True)
class ExecutionPhaseSettings:
    """How phases stream their tensors."""

    phases: int = 0
    stages: int = 2
    weightIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    activationIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    optimizerStateIOSchedule: enums.ExecutionPhaseIOSchedule = (
        enums.ExecutionPhaseIOSchedule.OnDemand
    )
    accumulatorIOSchedule: enums.ExecutionPhaseIOSchedule = enums.ExecutionPhaseIOSchedule.Preload
    schedule: enums.ExecutionPhaseSchedule = enums.ExecutionPhaseSchedule.Interleaving


@dataclass(slots=True)
class AccumulateOuterFragmentSettings:
    """The order of the updates."""

    schedule: enums.AccumulateOuterFragmentSchedule = enums.AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: Collection[Any] = field(default_factory=list)


@dataclass(slots=True)
class ReplicatedCollectivesSettings:
    """Which collectives are merged."""

    prepareScheduleForMergingCollectives: bool = False
    mergeAllReduceCollectives: bool = False
    mergeReduceScatterCollectives: bool = False
    mergeAllGatherCollectives: bool = False


@dataclass(slots=True)
class AutodiffSettings:
    """How a subgraph's gradient finds its activations."""

    stitchStrategy: enums.AutodiffStitchStrategy = (
        enums.AutodiffStitchStrategy.RecomputeAllNonInputs
    )


@dataclass(slots=True)
class ExperimentalSettings:
    """PopART's experiments."""

    customTransformApplierSettings: dict[str, Any] = field(default_factory=dict)
    createHostTransferableTensorWithOffset: bool = False


@dataclass(slots=True)
class Placement:
    """The part of ``SessionOptions`` that has no effect."""

    accumulateOuterFragmentSettings: AccumulateOuterFragmentSettings = field(
        default_factory=AccumulateOuterFragmentSettings
    )
    accumulatorTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    activationTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    aliasZeroCopy: bool = False
    autodiffSettings: AutodiffSettings = field(default_factory=AutodiffSettings)
    bufferingDepthMap: dict[str, Any] = field(default_factory=dict)
    cachePath: str = "session_cache"
    compileEngine: bool = True
    convolutionOptions: dict[str, Any] = field(default_factory=dict)
    createImplicitPipeliningFwdOnlyProgram: bool = False
    customCodeletCompileFlags: str = ""
    customCodelets: Collection[Any] = field(default_factory=list)
    decomposeGradSum: bool = False
    defaultBufferingDepth: int = 1
    defaultPrefetchBufferingDepth: int = 1
    delayVarUpdates: bool = True
    dotChecks: Collection[Any] = field(default_factory=set)
    dotOpNames: bool = False
    enableConstantFoldingOfMultipleConsumers: bool = True
    enableEfficientOverlapIOTopoCons: bool = False
    enableEngineCaching: bool = False
    enableExplicitMainLoops: bool = False
    enableFullyConnectedPass: bool = True
    enableInplaceAmbiguityChecking: bool = False
    enableLoadAndOffloadRNGState: bool = False
    enableMergeExchange: bool = True
    enableNonStableSoftmax: bool = False
    enableOutlining: bool = True
    enableOutliningCopyCostPruning: bool = True
    enablePipelining: bool = False
    enablePrefetchDatastreams: bool = True
    enableStableNorm: bool = False
    enableSupportedDataTypeCasting: bool = True
    enableVariablesCaching: bool = True
    engineOptions: dict[str, Any] = field(default_factory=dict)
    ensureFp32LossScaleTensor: bool = False
    executionPhaseSettings: ExecutionPhaseSettings = field(default_factory=ExecutionPhaseSettings)
    experimentalSettings: ExperimentalSettings = field(default_factory=ExperimentalSettings)
    explicitRecomputation: bool = False
    exportPoplarComputationGraph: bool = False
    exportPoplarVertexGraph: bool = False
    finalDotOp: int = 10000
    firstDotOp: int = 0
    gclOptions: dict[str, Any] = field(default_factory=dict)
    globalReplicaOffset: int = 0
    globalReplicationFactor: int = 1
    groupHostSync: bool = False
    hardwareInstrumentations: Collection[Any] = field(default_factory=set)
    instrumentWithHardwareCycleCounter: bool = False
    kahnTieBreaker: str = "greedy"
    logDir: str = ""
    lstmOptions: dict[str, Any] = field(default_factory=dict)
    matmulOptions: dict[str, Any] = field(default_factory=dict)
    mergeVarUpdate: enums.MergeVarUpdateType = enums.MergeVarUpdateType.Off
    mergeVarUpdateMemThreshold: int = 1000000
    numIOTiles: int = 0
    optimizerStateTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    opxAliasChecking: bool = False
    opxModifyChecking: bool = False
    outlineSequenceBreakCost: float = 10000.0
    outlineThreshold: float = 1.0
    partialsTypeMatMuls: str = ""
    prefetchBufferingDepthMap: dict[str, Any] = field(default_factory=dict)
    rearrangeAnchorsOnHost: bool = True
    rearrangeStreamsOnHost: bool = False
    replicatedCollectivesSettings: ReplicatedCollectivesSettings = field(
        default_factory=ReplicatedCollectivesSettings
    )
    reportOptions: dict[str, Any] = field(default_factory=dict)
    scheduleNonWeightUpdateGradientConsumersEarly: bool = False
    separateCallOpPdfs: bool = True
    serializedPoprithmsShiftGraphsDir: str = ""
    stashAllTensorsInferencePipeline: bool = False
    strictOpVersions: bool = True
    subgraphCopyingStrategy: enums.SubgraphCopyingStrategy = (
        enums.SubgraphCopyingStrategy.OnEnterAndExit
    )
    swapLimitScheduler: int = 1000000000
    tensorLocationSettingsOverride: dict[str, Any] = field(default_factory=dict)
    throwIfLog2ScaleTensorNotInRange: bool = True
    timeLimitScheduler: float = 1e9
    transitiveClosureOptimizationThreshold: int = 100000
    updatableNamedBuffers: Collection[Any] = field(default_factory=list)
    useHostCopyOps: bool = False
    useLoopCandidateCreator: bool = False
    virtualGraphMode: enums.VirtualGraphMode = enums.VirtualGraphMode.Off
    virtualGraphSplitRatios: Collection[Any] = field(default_factory=list)
    weightTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
