"""PopART's enumerations.

Their members have PopART's numbers, because models store some of them in attributes and metadata.
Those that affect a session come first. The rest only configure an IPU, and have no effect here.
"""

from enum import IntEnum


class AdamMode(IntEnum):
    """Which member of the Adam family ``Adam`` is. Those with NoBias skip the bias correction."""

    Adam = 0
    AdamNoBias = 1
    AdaMax = 2
    Lamb = 3
    LambNoBias = 4


class AdaptiveMode(IntEnum):
    """Which formula ``Adaptive`` has."""

    AdaGrad = 0
    RMSProp = 1
    CenteredRMSProp = 2
    AdaDelta = 3


class AnchorReturnTypeId(IntEnum):
    """Which micro-batches' values of an anchor a run gives."""

    Final = 0
    EveryN = 1
    All = 2
    Sum = 3


class CollectiveOperator(IntEnum):
    """How a collective op combines the replicas' values."""

    Add = 0
    Mean = 1
    Mul = 2
    Min = 3
    Max = 4
    LogicalAnd = 5
    LogicalOr = 6
    SquareAdd = 7
    Local = 8


class CommGroupType(IntEnum):
    """Which replicas form a group: all, neighbours, evenly spaced ones, or each alone."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


class DataType(IntEnum):
    """The element types. Their numbers are PopART's, and not ONNX's."""

    UINT8 = 0
    INT8 = 1
    FLOAT8_143 = 2
    FLOAT8_152 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    UINT32 = 8
    UINT64 = 9
    BOOL = 10
    FLOAT = 11
    FLOAT16 = 12
    BFLOAT16 = 13
    DOUBLE = 14
    COMPLEX64 = 15
    COMPLEX128 = 16
    STRING = 17
    UNDEFINED = 18


class GradientTensorTrackingMethod(IntEnum):
    """Which gradients decide the automatic loss scale."""

    AllNonViewChangingGradientTensors = 0
    ConvAndMatmulGradients = 1
    GradientsOfUserSpecifiedTensors = 2


class MeanReductionStrategy(IntEnum):
    """Whether accumulation keeps the mean so far, or a sum that is divided at the end."""

    Running = 0
    Post = 1


class PatternsLevel(IntEnum):
    """Which patterns count as enabled, unless they are switched one by one."""

    NoPatterns = 0
    Minimal = 1
    Default = 2
    All = 3


class RecomputationType(IntEnum):
    """Which activations are computed again for the backward pass, to save memory."""

    NoRecompute = 0
    Standard = 1
    NormOnly = 2
    RecomputeAll = 3
    Pipeline = 4


class RecomputeType(IntEnum):
    """Whether one node's results are kept for the backward pass, or computed again."""

    Undefined = 0
    Checkpoint = 1
    Recompute = 2
    Recomputed = 3


class ReductionType(IntEnum):
    """How a loss, or the gradients of micro-batches and replicas, are reduced."""

    Sum = 0
    Mean = 1
    NoReduction = 2


class ReplicatedStreamMode(IntEnum):
    """Whether each replica gets data of its own for an input, or all get the same."""

    Replicate = 0
    Broadcast = 1


class SGDAccumulatorAndMomentum(IntEnum):
    """PopART's two forms of SGD. Here they differ only in the names of their state."""

    Combined = 0
    Separate = 1


class ScatterReduction(IntEnum):
    """How ``scatterreduce`` combines the elements that arrive at one place."""

    Sum = 0
    Max = 1
    Min = 2
    Mul = 3
    NoReduction = 4


class SyntheticDataMode(IntEnum):
    """Whether a session makes up its inputs, and from which distribution."""

    Off = 0
    Zeros = 1
    RandomNormal = 2
    RandomUniform = 3


class VariableRetrievalMode(IntEnum):
    """Whose values of a weight the host reads back."""

    OnePerGroup = 0
    AllReduceReplicas = 1
    AllReplicas = 2


class WeightDecayMode(IntEnum):
    """Whether weight decay is applied to the weight, or added to the gradient."""

    Decay = 0
    L2Regularization = 1


# From here on, the values are accepted and have no effect.


class AccumulateOuterFragmentSchedule(IntEnum):
    """The order of the weights' updates."""

    Scheduler = 0
    Serial = 1
    OverlapCycleOptimized = 2
    OverlapMemoryOptimized = 3


class AutodiffStitchStrategy(IntEnum):
    """How a subgraph's gradient finds its activations."""

    RecomputeMinimal = 0
    RecomputeAllNonInputs = 1
    AddFwdOutputs = 2
    SafeAddFwdOutputs = 3


class BatchSerializationBatchSchedule(IntEnum):
    """The order of the parts of a serialised batch."""

    Scheduler = 0
    Isomorphic = 1
    OverlapOnIo = 2
    OverlapOnCompute = 3


class BatchSerializationMethod(IntEnum):
    """Whether those parts are unrolled or run in a loop."""

    UnrollDynamic = 0
    UnrollStatic = 1
    Loop = 2


class BatchSerializationTransformContext(IntEnum):
    """Whether a batch is serialised before autodiff or after it."""

    Fwd = 0
    Bwd = 1
    Forward = 0
    Backward = 1


class DeviceConnectionType(IntEnum):
    """When a session attaches to its device."""

    Always = 0
    OnDemand = 1
    Never = 2


class DeviceSelectionCriterion(IntEnum):
    """Which of the free devices is taken."""

    First = 0
    Random = 1


class DeviceType(IntEnum):
    """The kinds of device."""

    IpuModel = 0
    Cpu = 1
    Ipu = 2
    OfflineIpu = 3
    Sim = 4


class ExchangeStrategy(IntEnum):
    """How transfers from and to the host overlap with computing."""

    JustInTime = 0
    OverlapInnerLoop = 1
    OverlapLoops = 2
    OverlapStep = 3


class ExecutionPhaseIOSchedule(IntEnum):
    """When a phase loads its tensors."""

    Preload = 0
    OnDemand = 1


class ExecutionPhaseSchedule(IntEnum):
    """The order of a phase's updates and transfers."""

    Interleaving = 0
    Batch = 1
    BatchClusteredIO = 2


class InitType(IntEnum):
    """What ``init`` fills its tensor with. Here that is always zeros."""

    NoInit = 0
    Zero = 1


class Instrumentation(IntEnum):
    """Where an IPU counts its cycles."""

    Outer = 0
    Inner = 1


class MergeVarUpdateType(IntEnum):
    """Which weights' updates are merged into one."""

    Off = 0
    All = 1
    AutoLoose = 2
    AutoTight = 3


class ReplicatedTensorSharding(IntEnum):
    """Whether replicas each store a part of a tensor."""

    Off = 0
    On = 1


class SubgraphCopyingStrategy(IntEnum):
    """When a call copies its inputs and outputs."""

    OnEnterAndExit = 0
    JustInTime = 1


class SyncPattern(IntEnum):
    """How several IPUs synchronise."""

    Full = 0
    SinglePipeline = 1
    ReplicaAndLadder = 2


class TensorRemapType(IntEnum):
    """In which passes ``tensorremap`` moves a tensor to other tiles."""

    FwdBwdReverse = 0
    FwdBwd = 1
    Fwd = 2


class TensorStorage(IntEnum):
    """Whether a tensor is kept in an IPU's own memory."""

    OnChip = 0
    OffChip = 1


class TileSet(IntEnum):
    """Which of an IPU's tiles hold a tensor."""

    Compute = 0
    IO = 1


class VirtualGraphMode(IntEnum):
    """How a model is spread over several IPUs."""

    Off = 0
    Manual = 1
    Auto = 2
    ExecutionPhases = 3
