"""The builder's methods for the domain ``ai.graphcore``."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias

from whaam.popart._enums import (
    CollectiveOperator,
    DataType,
    InitType,
    ReductionType,
    ScatterReduction,
    TensorRemapType,
)
from whaam.popart._errors import popart_exception
from whaam.popart._graph import Graph, attribute
from whaam.popart._replicas import CommGroup
from whaam.popart._tensors import type_code

if TYPE_CHECKING:
    from whaam.popart._builder import Builder

Ids: TypeAlias = Sequence[str]
Ints: TypeAlias = Sequence[int]
DOMAIN = "ai.graphcore"


def _plain(op_type: str) -> Callable[..., str]:
    def add(self: "AiGraphcore", args: Ids, debugContext: str = "") -> str:
        return self._add(op_type, args, debugContext)[0]

    add.__doc__ = f"{op_type}, which has no attributes."
    return add


def _ints(values: Ints) -> list[int]:
    return [int(value) for value in values]


def _named(reduction: ReductionType | ScatterReduction) -> str:
    return "None" if reduction.name == "NoReduction" else reduction.name


def _collective(operator: CollectiveOperator | None, group: CommGroup | None) -> dict[str, Any]:
    return {
        "__collectiveOperator": None if operator is None else int(operator),
        "__collectiveCommGroup": group and [int(group.type), group.replicaGroupSize],
    }


class AiGraphcore:
    """Each method takes a list of tensors' names, and returns the name of its result or a list."""

    version = 1

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def _add(
        self, op_type: str, args: Ids, name: str, outputs: int = 1, /, **attributes: Any
    ) -> list[str]:
        self._graph.family.require(DOMAIN, self.version)
        given = [attribute(key, value) for key, value in attributes.items() if value is not None]
        return self._graph.add_node((DOMAIN, op_type), args, outputs, given, name)

    gelu = _plain("Gelu")
    geluerf = _plain("GeluErf")
    swish = _plain("Swish")
    expm1 = _plain("Expm1")
    log1p = _plain("Log1p")
    round = _plain("Round")
    nearbyint = _plain("NearbyInt")
    atan2 = _plain("Atan2")
    fmod = _plain("Fmod")
    remainder = _plain("Remainder")
    bitwisenot = _plain("BitwiseNot")
    bitwiseand = _plain("BitwiseAnd")
    bitwiseor = _plain("BitwiseOr")
    bitwisexor = _plain("BitwiseXor")
    bitwisexnor = _plain("BitwiseXnor")
    nop = _plain("Nop")
    detach = _plain("Detach")
    copyvarupdate = _plain("CopyVarUpdate")
    splineweighting = _plain("SplineWeighting")

    def scale(self, args: Ids, scale: float, debugContext: str = "") -> str:
        """``x * scale``."""
        return self._add("Scale", args, debugContext, scale=float(scale))[0]

    def scaledadd(
        self, args: Ids, scale0: float = 1.0, scale1: float = 1.0, debugContext: str = ""
    ) -> str:
        """``scale0 * a + scale1 * b``. Further inputs replace the scales."""
        return self._add(
            "ScaledAdd", args, debugContext, scale0=float(scale0), scale1=float(scale1)
        )[0]

    def incrementmod(
        self, args: Ids, increment: float, modulus: float, debugContext: str = ""
    ) -> str:
        """``(x + increment) % modulus``."""
        return self._add(
            "IncrementMod", args, debugContext, increment=float(increment), modulus=float(modulus)
        )[0]

    def normalize_image(self, args: Ids, scale: float = 1.0, debugContext: str = "") -> str:
        """``(x * scale - offsets) * scales``, with a fourth channel of zeros."""
        return self._add("NormalizeImage", args, debugContext, scale=float(scale))[0]

    def reverse(self, args: Ids, dimensions: Ints, debugContext: str = "") -> str:
        """Flip these axes."""
        return self._add("Reverse", args, debugContext, dimensions=_ints(dimensions))[0]

    def slice(
        self, args: Ids, ends: Ints, starts: Ints, axes: Ints = (), debugContext: str = ""
    ) -> str:
        """A slice at fixed places."""
        return self._add(
            "Slice",
            args,
            debugContext,
            ends=_ints(ends),
            starts=_ints(starts),
            axes=_ints(axes) or None,
        )[0]

    def subsample(self, args: Ids, strides: Ints, debugContext: str = "") -> str:
        """Every nth position of each axis."""
        return self._add("Subsample", args, debugContext, strides=_ints(strides))[0]

    def depthtospace(
        self, args: Ids, blocksize: int, mode: str = "DCR", debugContext: str = ""
    ) -> str:
        """As in ONNX's opset 11."""
        return self._add("DepthToSpace", args, debugContext, blocksize=int(blocksize), mode=mode)[0]

    def dynamicslice(
        self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: str = ""
    ) -> str:
        """The window of ``x`` that starts at an index."""
        return self._add(
            "DynamicSlice",
            args,
            debugContext,
            axes=_ints(axes),
            sizes=_ints(sizes),
            noOverlap=int(noOverlap),
        )[0]

    def dynamicupdate(
        self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: str = ""
    ) -> str:
        """``x`` with that window replaced."""
        return self._add(
            "DynamicUpdate",
            args,
            debugContext,
            axes=_ints(axes),
            sizes=_ints(sizes),
            noOverlap=int(noOverlap),
        )[0]

    def dynamicadd(self, args: Ids, axes: Ints, sizes: Ints, debugContext: str = "") -> str:
        """``x`` with a tensor added to that window."""
        return self._add("DynamicAdd", args, debugContext, axes=_ints(axes), sizes=_ints(sizes))[0]

    def dynamiczero(self, args: Ids, axes: Ints, sizes: Ints, debugContext: str = "") -> str:
        """``x`` with zeros in that window."""
        return self._add("DynamicZero", args, debugContext, axes=_ints(axes), sizes=_ints(sizes))[0]

    def sequenceslice(self, args: Ids, zeroUnused: int = 0, debugContext: str = "") -> str:
        """Copy runs of rows from a source into a destination."""
        return self._add("SequenceSlice", args, debugContext, zeroUnused=int(zeroUnused))[0]

    def groupedgather(
        self, args: Ids, axis: int = 0, group_size: int = 1, debugContext: str = ""
    ) -> str:
        """A gather for each position of the first axis."""
        return self._add(
            "GroupedGather", args, debugContext, axis=int(axis), group_size=int(group_size)
        )[0]

    def groupedscatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        group_size: int = 1,
        enable_index_broadcast: int = 1,
        debugContext: str = "",
    ) -> str:
        """``scatterreduce`` for each position of the first axis."""
        return self._add(
            "ScatterReduce",
            args,
            debugContext,
            axis_size=int(axis_size),
            axis=int(axis),
            reduction=_named(reduction).lower(),
            group_size=int(group_size),
            enable_index_broadcast=int(enable_index_broadcast),
        )[0]

    def scatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        enable_index_broadcast: int = 1,
        debugContext: str = "",
    ) -> str:
        """Combine the elements that an index sends to the same place."""
        return self.groupedscatterreduce(
            args, axis_size, axis, reduction, 1, enable_index_broadcast, debugContext
        )

    def reducemedian(
        self, args: Ids, axes: Ints | None = None, keepdims: int = 1, debugContext: str = ""
    ) -> list[str]:
        """The lower median and its index."""
        return self._add(
            "ReduceMedian",
            args,
            debugContext,
            2,
            axes=None if axes is None else _ints(axes),
            keepdims=int(keepdims),
        )

    def sort(
        self,
        args: Ids,
        axis: int = -1,
        descending: int = 0,
        stable: int = 0,
        debugContext: str = "",
    ) -> list[str]:
        """The sorted values and their indices."""
        return self._add(
            "Sort",
            args,
            debugContext,
            2,
            axis=int(axis),
            descending=int(descending),
            stable=int(stable),
        )

    def bucketize(self, args: Ids, right: int = 0, debugContext: str = "") -> str:
        """Each element's place among ascending boundaries."""
        return self._add("Bucketize", args, debugContext, right=int(right))[0]

    def splinebasis(self, args: Ids, degree: int, debugContext: str = "") -> list[str]:
        """A B-spline basis and the indices of its weights."""
        return self._add("SplineBasis", args, debugContext, 2, degree=int(degree))

    def batchnormalization(
        self,
        args: Ids,
        num_outputs: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        debugContext: str = "",
    ) -> list[str]:
        """As in ONNX, but the running variance is unbiased."""
        return self._add(
            "BatchNormalization",
            args,
            debugContext,
            num_outputs,
            epsilon=float(epsilon),
            momentum=float(momentum),
        )

    def groupnormalization(
        self, args: Ids, num_groups: int, epsilon: float = 1e-5, debugContext: str = ""
    ) -> list[str]:
        """The result, the means and the inverse deviations."""
        return self._add(
            "GroupNormalization",
            args,
            debugContext,
            3,
            num_groups=int(num_groups),
            epsilon=float(epsilon),
        )

    def shapeddropout(
        self, args: Ids, shape: Ints, ratio: float = 0.5, debugContext: str = ""
    ) -> str:
        """Dropout with a mask that broadcasts."""
        return self._add(
            "ShapedDropout", args, debugContext, shape=_ints(shape), ratio=float(ratio)
        )[0]

    def lstm(self, args: Ids, outputFullSequence: int = 1, debugContext: str = "") -> list[str]:
        """The output and the last cell state."""
        return self._add(
            "LSTM", args, debugContext, 2, output_full_sequence=int(outputFullSequence)
        )

    def identityloss(
        self, args: Ids, reduction: ReductionType = ReductionType.Mean, debugContext: str = ""
    ) -> str:
        """The input as a loss."""
        return self._add("IdentityLoss", args, debugContext, reduction=_named(reduction))[0]

    def l1loss(
        self,
        args: Ids,
        scale: float,
        reduction: ReductionType = ReductionType.Mean,
        debugContext: str = "",
    ) -> str:
        """``scale * abs(x)``."""
        return self._add(
            "L1", args, debugContext, **{"lambda": float(scale)}, reduction=_named(reduction)
        )[0]

    def nllloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: str = "",
    ) -> str:
        """The negative logarithm of each label's probability."""
        return self._add(
            "Nll",
            args,
            debugContext,
            reduction=_named(reduction),
            ignoreIndex=ignoreIndex,
            inputIsLogProbability=int(inputIsLogProbability),
        )[0]

    def ctcloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        blank: int = 0,
        outDataType: str = "UNDEFINED",
        zeroInfinity: bool = False,
        debugContext: str = "",
    ) -> str:
        """The CTC loss of log-probabilities, targets and both their lengths."""
        return self._add(
            "Ctc",
            args,
            debugContext,
            reduction=_named(reduction),
            blank=int(blank),
            outDataType=type_code(outDataType),
            zeroInfinity=int(zeroInfinity),
        )[0]

    def replicatedallreduce(
        self,
        args: Ids,
        collectiveOperator: CollectiveOperator | None = None,
        commGroup: CommGroup | None = None,
        debugContext: str = "",
    ) -> str:
        """A reduction across replicas, by default the sum of all."""
        return self._add(
            "ReplicatedAllReduce", args, debugContext, **_collective(collectiveOperator, commGroup)
        )[0]

    def replicatedreducescatter(
        self,
        args: Ids,
        collectiveOperator: CollectiveOperator | None = None,
        commGroup: CommGroup | None = None,
        debugContext: str = "",
    ) -> str:
        """Each replica's share of that."""
        return self._add(
            "ReplicatedReduceScatter",
            args,
            debugContext,
            **_collective(collectiveOperator, commGroup),
        )[0]

    def ctcbeamsearchdecoder(
        self,
        args: Ids,
        blank: int = 0,
        beam_width: int = 100,
        top_paths: int = 1,
        debug_context: str = "",
    ) -> list[str]:
        """The likeliest labellings: their log-probabilities, lengths and labels."""
        return self._add(
            "CtcBeamSearchDecoder",
            args,
            debug_context,
            3,
            blank=int(blank),
            beam_width=int(beam_width),
            top_paths=int(top_paths),
        )

    def tensorremap(
        self, args: Ids, remap_type: int = TensorRemapType.FwdBwdReverse, debugPrefix: str = ""
    ) -> str:
        """The input."""
        return self._add("TensorRemap", args, debugPrefix, remap_type=int(remap_type))[0]

    def reshape(self, args: str, shape: Ints, debugContext: str = "") -> str:
        """One tensor under a fixed shape."""
        return self._add(
            "Reshape", [args] if isinstance(args, str) else args, debugContext, shape=_ints(shape)
        )[0]

    def init(
        self,
        shape: Ints,
        data_type: DataType,
        init_type: InitType,
        batch_axis: int | str = -1,
        debugContext: str = "",
    ) -> str:
        """Zeros. The name may stand in place of ``batch_axis``."""
        axis, name = (-1, batch_axis) if isinstance(batch_axis, str) else (batch_axis, debugContext)
        return self._add(
            "Init",
            [],
            name,
            shape=_ints(shape),
            data_type=int(data_type),
            tensor_type=0,
            init_type=int(init_type),
            batch_axis=int(axis),
        )[0]

    def abort(self, args: Ids = (), debugContext: str = "") -> None:
        """Fail the run, or with an input only where that is not zero."""
        self._add("Abort", args, debugContext, 0)

    def printtensor(
        self,
        args: Ids,
        print_gradient: int = 1,
        debugContext: str = "",
        title: str = "",
        summariseThreshold: int = 1000,
        edgeItems: int = 3,
        maxLineWidth: int = 75,
        digits: int = 8,
        floatFormat: int = 0,
        separator: str = " ",
        openBracket: str = "[",
        closeBracket: str = "]",
    ) -> str:
        """The input, which is written to standard error."""
        sizes = {
            "summariseThreshold": summariseThreshold,
            "edgeItems": edgeItems,
            "maxLineWidth": maxLineWidth,
            "digits": digits,
        }
        marks = {
            "separator": ord(separator),
            "openBracket": ord(openBracket),
            "closeBracket": ord(closeBracket),
        }
        return self._add(
            "PrintTensor",
            args,
            debugContext,
            print_gradient=int(print_gradient),
            title=title,
            floatFormat=int(floatFormat),
            **sizes,
            **marks,
        )[0]

    def multiconv(
        self,
        args: Sequence[Ids],
        dilations: Sequence[Ints] = (),
        inDilations: Sequence[Ints] = (),
        pads: Sequence[Ints] = (),
        outPads: Sequence[Ints] = (),
        strides: Sequence[Ints] = (),
        availableMemoryProportions: Sequence[float] = (),
        partialsTypes: Sequence[str] = (),
        planType: str | None = None,
        perConvReservedTiles: int | None = None,
        cycleBackOff: float | None = None,
        enableConvDithering: Ints = (),
        debugContext: str = "",
    ) -> list[str]:
        """Independent convolutions. The settings after ``strides`` have no effect."""
        lists = {
            "dilations": dilations,
            "inDilations": inDilations,
            "pads": pads,
            "outPads": outPads,
            "strides": strides,
        }
        if not args or any(len(own) not in (2, 3) for own in args):
            raise popart_exception(
                "each convolution needs an input and a weight, and may have a bias"
            )
        for name, own in lists.items():
            if len(own) not in (0, len(args)):
                raise popart_exception(
                    f"{name} needs a list for each of {len(args)} convolutions, found {len(own)}"
                )
        flat = {name: _ints(list(chain(*own))) or None for name, own in lists.items()}
        inputs = [name for own in args for name in [*own, ""][:3]]
        return self._add("MultiConv", inputs, debugContext, len(args), numConvs=len(args), **flat)

    def call(
        self, args: Ids, num_outputs: int, callee: "Builder", debugName: str = ""
    ) -> list[str]:
        """Run a subgraph."""
        graph = callee._graph.proto
        if (len(args), num_outputs) != (len(graph.input), len(graph.output)):
            raise popart_exception(
                f"the subgraph has {len(graph.input)} inputs and {len(graph.output)} outputs, "
                f"but the call {len(args)} and {num_outputs}"
            )
        return self._add(
            "Call", args, debugName, num_outputs, num_outputs=num_outputs, callee=graph
        )

    def packedDataBlock(
        self,
        args: Ids,
        maxSequenceLengths: Ints,
        resultSize: int,
        callbackBatchSize: int,
        callback: "Builder",
        debugName: str = "",
    ) -> str:
        """Run a subgraph on batches of packed sequences, and pack its results."""
        sizes = {"resultSize": int(resultSize), "callbackBatchSize": int(callbackBatchSize)}
        return self._add(
            "PackedDataBlock",
            args,
            debugName,
            maxSequenceLengths=_ints(maxSequenceLengths),
            callback=callback._graph,
            **sizes,
        )[0]
