"""The builder's methods for the domain ``ai.graphcore``, such as ``builder.aiGraphcore.nllloss``.

ONNX has no schemas for these ops, so each method is written out, with PopART's signature. All it
does is turn its arguments into the attributes of one node. They go through ``int`` or ``float``
because an attribute takes its type from its value, and programs pass 1 for 1.0. What the ops
compute is in ``ops/graphcore`` of the crate whaam-onnx.
"""

from collections.abc import Callable, Sequence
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
from whaam.popart._graph import GRAPHCORE_DOMAIN, Graph, make_attribute
from whaam.popart._replicas import CommGroup
from whaam.popart._tensors import onnx_type_code

if TYPE_CHECKING:
    from whaam.popart._builder import Builder

Ids: TypeAlias = Sequence[str]
Ints: TypeAlias = Sequence[int]
# A node's attributes. One that is None is left out.
_Attributes: TypeAlias = dict[str, Any]


def _op_without_attributes(op_type: str) -> Callable[..., str]:
    def add(self: "AiGraphcore", args: Ids, debugContext: str = "") -> str:
        return self._add(op_type, args, {}, debugContext)

    add.__doc__ = f"{op_type}, which has no attributes."
    return add


def _ints(values: Ints) -> list[int]:
    return [int(value) for value in values]


def _reduction_name(reduction: ReductionType | ScatterReduction) -> str:
    return "None" if reduction.name == "NoReduction" else reduction.name


def _window_attributes(axes: Ints, sizes: Ints) -> _Attributes:
    return {"axes": _ints(axes), "sizes": _ints(sizes)}


def _collective_attributes(
    operator: CollectiveOperator | None, group: CommGroup | None
) -> _Attributes:
    attributes: _Attributes = {}
    if operator is not None:
        attributes["__collectiveOperator"] = int(operator)
    if group is not None:
        attributes["__collectiveCommGroup"] = [int(group.type), group.replicaGroupSize]
    return attributes


class AiGraphcore:
    """Each method takes a list of tensors' names, and returns the name of its result or a list."""

    version = 1

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def _add_with_outputs(
        self, op_type: str, args: Ids, attributes: _Attributes, name: str, *, count: int
    ) -> list[str]:
        """Add a node with ``count`` outputs."""
        self._graph.shared.choose_opset(GRAPHCORE_DOMAIN, self.version)
        protos = [
            make_attribute(key, value) for key, value in attributes.items() if value is not None
        ]
        return self._graph.add_node(
            GRAPHCORE_DOMAIN, op_type, args, protos, output_count=count, name=name
        )

    def _add(self, op_type: str, args: Ids, attributes: _Attributes, name: str) -> str:
        """Add a node with one output."""
        return self._add_with_outputs(op_type, args, attributes, name, count=1)[0]

    gelu = _op_without_attributes("Gelu")
    geluerf = _op_without_attributes("GeluErf")
    swish = _op_without_attributes("Swish")
    expm1 = _op_without_attributes("Expm1")
    log1p = _op_without_attributes("Log1p")
    round = _op_without_attributes("Round")
    nearbyint = _op_without_attributes("NearbyInt")
    atan2 = _op_without_attributes("Atan2")
    fmod = _op_without_attributes("Fmod")
    remainder = _op_without_attributes("Remainder")
    bitwisenot = _op_without_attributes("BitwiseNot")
    bitwiseand = _op_without_attributes("BitwiseAnd")
    bitwiseor = _op_without_attributes("BitwiseOr")
    bitwisexor = _op_without_attributes("BitwiseXor")
    bitwisexnor = _op_without_attributes("BitwiseXnor")
    nop = _op_without_attributes("Nop")
    detach = _op_without_attributes("Detach")
    copyvarupdate = _op_without_attributes("CopyVarUpdate")
    splineweighting = _op_without_attributes("SplineWeighting")

    # Arithmetic.

    def scale(self, args: Ids, scale: float, debugContext: str = "") -> str:
        """``x * scale``."""
        return self._add("Scale", args, {"scale": float(scale)}, debugContext)

    def scaledadd(
        self, args: Ids, scale0: float = 1.0, scale1: float = 1.0, debugContext: str = ""
    ) -> str:
        """``scale0 * a + scale1 * b``. Further inputs replace the scales."""
        attributes = {"scale0": float(scale0), "scale1": float(scale1)}
        return self._add("ScaledAdd", args, attributes, debugContext)

    def incrementmod(
        self, args: Ids, increment: float, modulus: float, debugContext: str = ""
    ) -> str:
        """``(x + increment) % modulus``."""
        attributes = {"increment": float(increment), "modulus": float(modulus)}
        return self._add("IncrementMod", args, attributes, debugContext)

    def normalize_image(self, args: Ids, scale: float = 1.0, debugContext: str = "") -> str:
        """``(image * scale - offsets) * scales``, with a fourth channel of zeros."""
        return self._add("NormalizeImage", args, {"scale": float(scale)}, debugContext)

    # Making and moving elements.

    def init(
        self,
        shape: Ints,
        data_type: DataType,
        init_type: InitType,
        batch_axis: int | str = -1,
        debugContext: str = "",
    ) -> str:
        """A tensor of zeros. The name may stand in place of ``batch_axis``."""
        if isinstance(batch_axis, str):
            debugContext = batch_axis
            batch_axis = -1
        attributes = {
            "shape": _ints(shape),
            "data_type": int(data_type),
            "tensor_type": 0,
            "init_type": int(init_type),
            "batch_axis": int(batch_axis),
        }
        return self._add("Init", [], attributes, debugContext)

    def reshape(self, args: str, shape: Ints, debugContext: str = "") -> str:
        """A tensor in a fixed shape. Unlike the other methods, it takes one name and no list."""
        inputs = [args] if isinstance(args, str) else args
        return self._add("Reshape", inputs, {"shape": _ints(shape)}, debugContext)

    def tensorremap(
        self, args: Ids, remap_type: int = TensorRemapType.FwdBwdReverse, debugPrefix: str = ""
    ) -> str:
        """The input as it is. On an IPU it would move to other tiles."""
        return self._add("TensorRemap", args, {"remap_type": int(remap_type)}, debugPrefix)

    def reverse(self, args: Ids, dimensions: Ints, debugContext: str = "") -> str:
        """The input with these axes flipped."""
        return self._add("Reverse", args, {"dimensions": _ints(dimensions)}, debugContext)

    def slice(
        self, args: Ids, ends: Ints, starts: Ints, axes: Ints = (), debugContext: str = ""
    ) -> str:
        """A slice at fixed places. Without ``axes``, it is of the leading ones."""
        attributes = {"ends": _ints(ends), "starts": _ints(starts), "axes": _ints(axes) or None}
        return self._add("Slice", args, attributes, debugContext)

    def subsample(self, args: Ids, strides: Ints, debugContext: str = "") -> str:
        """Every nth position of each axis."""
        return self._add("Subsample", args, {"strides": _ints(strides)}, debugContext)

    def depthtospace(
        self, args: Ids, blocksize: int, mode: str = "DCR", debugContext: str = ""
    ) -> str:
        """DepthToSpace as in ONNX's opset 11."""
        attributes = {"blocksize": int(blocksize), "mode": mode}
        return self._add("DepthToSpace", args, attributes, debugContext)

    def dynamicslice(
        self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: str = ""
    ) -> str:
        """Of ``[x, starts]``, the window of ``x`` that has these sizes on these axes."""
        attributes = _window_attributes(axes, sizes) | {"noOverlap": int(noOverlap)}
        return self._add("DynamicSlice", args, attributes, debugContext)

    def dynamicupdate(
        self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: str = ""
    ) -> str:
        """Of ``[x, starts, update]``, ``x`` with such a window replaced by the update."""
        attributes = _window_attributes(axes, sizes) | {"noOverlap": int(noOverlap)}
        return self._add("DynamicUpdate", args, attributes, debugContext)

    def dynamicadd(self, args: Ids, axes: Ints, sizes: Ints, debugContext: str = "") -> str:
        """Of ``[x, starts, update]``, ``x`` with the update added to such a window."""
        return self._add("DynamicAdd", args, _window_attributes(axes, sizes), debugContext)

    def dynamiczero(self, args: Ids, axes: Ints, sizes: Ints, debugContext: str = "") -> str:
        """Of ``[x, starts]``, ``x`` with zeros in such a window."""
        return self._add("DynamicZero", args, _window_attributes(axes, sizes), debugContext)

    def sequenceslice(self, args: Ids, zeroUnused: int = 0, debugContext: str = "") -> str:
        """Copy runs of rows: ``[source, target, lengths, source offsets, target offsets]``."""
        return self._add("SequenceSlice", args, {"zeroUnused": int(zeroUnused)}, debugContext)

    def groupedgather(
        self, args: Ids, axis: int = 0, group_size: int = 1, debugContext: str = ""
    ) -> str:
        """A gather for each position of the first axis."""
        attributes = {"axis": int(axis), "group_size": int(group_size)}
        return self._add("GroupedGather", args, attributes, debugContext)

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
        attributes = {
            "axis_size": int(axis_size),
            "axis": int(axis),
            "reduction": _reduction_name(reduction).lower(),
            "group_size": int(group_size),
            "enable_index_broadcast": int(enable_index_broadcast),
        }
        return self._add("ScatterReduce", args, attributes, debugContext)

    def scatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        enable_index_broadcast: int = 1,
        debugContext: str = "",
    ) -> str:
        """Of ``[source, indices]``, combine the elements that are sent to the same place."""
        return self.groupedscatterreduce(
            args,
            axis_size,
            axis,
            reduction,
            group_size=1,
            enable_index_broadcast=enable_index_broadcast,
            debugContext=debugContext,
        )

    # Ordering.

    def reducemedian(
        self, args: Ids, axes: Ints | None = None, keepdims: int = 1, debugContext: str = ""
    ) -> list[str]:
        """The lower median and its index."""
        attributes = {"axes": None if axes is None else _ints(axes), "keepdims": int(keepdims)}
        return self._add_with_outputs("ReduceMedian", args, attributes, debugContext, count=2)

    def sort(
        self,
        args: Ids,
        axis: int = -1,
        descending: int = 0,
        stable: int = 0,
        debugContext: str = "",
    ) -> list[str]:
        """The sorted values and their indices."""
        attributes = {"axis": int(axis), "descending": int(descending), "stable": int(stable)}
        return self._add_with_outputs("Sort", args, attributes, debugContext, count=2)

    def bucketize(self, args: Ids, right: int = 0, debugContext: str = "") -> str:
        """Of ``[x, boundaries]``, each element's place among the ascending boundaries."""
        return self._add("Bucketize", args, {"right": int(right)}, debugContext)

    # Layers.

    def splinebasis(self, args: Ids, degree: int, debugContext: str = "") -> list[str]:
        """A B-spline basis and the indices of its weights."""
        attributes = {"degree": int(degree)}
        return self._add_with_outputs("SplineBasis", args, attributes, debugContext, count=2)

    def batchnormalization(
        self,
        args: Ids,
        num_outputs: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        debugContext: str = "",
    ) -> list[str]:
        """BatchNormalization as in ONNX, but the running variance is unbiased."""
        attributes = {"epsilon": float(epsilon), "momentum": float(momentum)}
        return self._add_with_outputs(
            "BatchNormalization", args, attributes, debugContext, count=num_outputs
        )

    def groupnormalization(
        self, args: Ids, num_groups: int, epsilon: float = 1e-5, debugContext: str = ""
    ) -> list[str]:
        """Of ``[x, scale, bias]``, the result and the groups' means and inverse deviations."""
        attributes = {"num_groups": int(num_groups), "epsilon": float(epsilon)}
        return self._add_with_outputs("GroupNormalization", args, attributes, debugContext, count=3)

    def shapeddropout(
        self, args: Ids, shape: Ints, ratio: float = 0.5, debugContext: str = ""
    ) -> str:
        """Dropout with a mask of this shape, which is broadcast."""
        attributes = {"shape": _ints(shape), "ratio": float(ratio)}
        return self._add("ShapedDropout", args, attributes, debugContext)

    def lstm(self, args: Ids, outputFullSequence: int = 1, debugContext: str = "") -> list[str]:
        """The output and the last cell state of one LSTM layer."""
        attributes = {"output_full_sequence": int(outputFullSequence)}
        return self._add_with_outputs("LSTM", args, attributes, debugContext, count=2)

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
        if not args or any(len(operands) not in (2, 3) for operands in args):
            raise popart_exception(
                "each convolution needs an input and a weight, and may have a bias"
            )
        # Each convolution gets three of the node's inputs. An empty name leaves the bias out.
        inputs = []
        for operands in args:
            inputs += [*operands, ""] if len(operands) == 2 else list(operands)

        # Each attribute has the lists of all convolutions, one after the other.
        settings = {
            "dilations": dilations,
            "inDilations": inDilations,
            "pads": pads,
            "outPads": outPads,
            "strides": strides,
        }
        attributes: _Attributes = {"numConvs": len(args)}
        for name, lists in settings.items():
            if len(lists) not in (0, len(args)):
                raise popart_exception(
                    f"{name} needs a list for each of {len(args)} convolutions, found {len(lists)}"
                )
            attributes[name] = [int(value) for values in lists for value in values] or None
        return self._add_with_outputs(
            "MultiConv", inputs, attributes, debugContext, count=len(args)
        )

    # Losses and decoding.

    def identityloss(
        self, args: Ids, reduction: ReductionType = ReductionType.Mean, debugContext: str = ""
    ) -> str:
        """The input as a loss."""
        attributes = {"reduction": _reduction_name(reduction)}
        return self._add("IdentityLoss", args, attributes, debugContext)

    def l1loss(
        self,
        args: Ids,
        scale: float,
        reduction: ReductionType = ReductionType.Mean,
        debugContext: str = "",
    ) -> str:
        """``scale * abs(x)`` as a loss."""
        attributes = {"lambda": float(scale), "reduction": _reduction_name(reduction)}
        return self._add("L1", args, attributes, debugContext)

    def nllloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: str = "",
    ) -> str:
        """Of ``[probabilities, labels]``, the negative logarithm of each label's probability."""
        attributes = {
            "reduction": _reduction_name(reduction),
            "ignoreIndex": ignoreIndex,
            "inputIsLogProbability": int(inputIsLogProbability),
        }
        return self._add("Nll", args, attributes, debugContext)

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
        attributes = {
            "reduction": _reduction_name(reduction),
            "blank": int(blank),
            "outDataType": onnx_type_code(outDataType),
            "zeroInfinity": int(zeroInfinity),
        }
        return self._add("Ctc", args, attributes, debugContext)

    def ctcbeamsearchdecoder(
        self,
        args: Ids,
        blank: int = 0,
        beam_width: int = 100,
        top_paths: int = 1,
        debug_context: str = "",
    ) -> list[str]:
        """The likeliest labellings: their log-probabilities, lengths and labels."""
        attributes = {
            "blank": int(blank),
            "beam_width": int(beam_width),
            "top_paths": int(top_paths),
        }
        return self._add_with_outputs(
            "CtcBeamSearchDecoder", args, attributes, debug_context, count=3
        )

    # Collectives.

    def replicatedallreduce(
        self,
        args: Ids,
        collectiveOperator: CollectiveOperator | None = None,
        commGroup: CommGroup | None = None,
        debugContext: str = "",
    ) -> str:
        """A reduction across replicas, by default the sum of all."""
        attributes = _collective_attributes(collectiveOperator, commGroup)
        return self._add("ReplicatedAllReduce", args, attributes, debugContext)

    def replicatedreducescatter(
        self,
        args: Ids,
        collectiveOperator: CollectiveOperator | None = None,
        commGroup: CommGroup | None = None,
        debugContext: str = "",
    ) -> str:
        """Each replica's share of a flattened reduction across replicas."""
        attributes = _collective_attributes(collectiveOperator, commGroup)
        return self._add("ReplicatedReduceScatter", args, attributes, debugContext)

    # Effects and subgraphs.

    def abort(self, args: Ids = (), debugContext: str = "") -> None:
        """Fail the run, or with an input only where that is not zero."""
        self._add_with_outputs("Abort", args, {}, debugContext, count=0)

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
        attributes = {
            "print_gradient": int(print_gradient),
            "title": title,
            "floatFormat": int(floatFormat),
            "summariseThreshold": summariseThreshold,
            "edgeItems": edgeItems,
            "maxLineWidth": maxLineWidth,
            "digits": digits,
            "separator": ord(separator),
            "openBracket": ord(openBracket),
            "closeBracket": ord(closeBracket),
        }
        return self._add("PrintTensor", args, attributes, debugContext)

    def call(
        self, args: Ids, num_outputs: int, callee: "Builder", debugName: str = ""
    ) -> list[str]:
        """Run a subgraph."""
        graph = callee._graph.proto
        if len(args) != len(graph.input) or num_outputs != len(graph.output):
            raise popart_exception(
                f"the subgraph has {len(graph.input)} inputs and {len(graph.output)} outputs, "
                f"but the call {len(args)} and {num_outputs}"
            )
        attributes = {"num_outputs": num_outputs, "callee": graph}
        return self._add_with_outputs("Call", args, attributes, debugName, count=num_outputs)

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
        attributes = {
            "maxSequenceLengths": _ints(maxSequenceLengths),
            "callback": callback._graph.proto,
            "resultSize": int(resultSize),
            "callbackBatchSize": int(callbackBatchSize),
        }
        return self._add("PackedDataBlock", args, attributes, debugName)
