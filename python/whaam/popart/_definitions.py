"""The inputs, outputs and attributes of each op, for ``getSupportedOperationsDefinition``.

Those of a standard op come from ONNX's schema. The domain ``ai.graphcore`` has no schemas, so its
ops are listed here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx import TensorProto, defs

from whaam.popart._enums import DataType
from whaam.popart._tensors import onnx_type_code

_Types: TypeAlias = Sequence[DataType]

_FLOATS = (DataType.FLOAT16, DataType.FLOAT)
_INTEGERS = (DataType.INT32, DataType.INT64, DataType.UINT32, DataType.UINT64)
_NUMBERS = _FLOATS + _INTEGERS
_SMALL_INTEGERS = (DataType.INT8, DataType.INT16, DataType.UINT8, DataType.UINT16)
_ANY = (*_NUMBERS, *_SMALL_INTEGERS, DataType.BOOL)

# The types that a session's tensors can have, as a schema spells them.
_TYPES_BY_SPELLING = {
    f"tensor({TensorProto.DataType.Name(onnx_type_code(data_type)).lower()})": data_type
    for data_type in (*_ANY, DataType.BFLOAT16, DataType.DOUBLE)
}


@dataclass(frozen=True)
class Operand:
    """An input or an output, and the types that it may have. No input has to be a constant."""

    name: str
    supportedTensors: list[DataType]
    constant: bool = False


@dataclass(frozen=True)
class Attribute:
    """An attribute. Its value is checked by a session, so the pattern here matches any."""

    supportedValuesRegex: str = ".*"


@dataclass(frozen=True)
class OpDefinition:
    """One version of an op. If it takes any number of inputs or outputs, the last one repeats."""

    inputs: list[Operand]
    outputs: list[Operand]
    attributes: dict[str, Attribute]


def definition_of(schema: defs.OpSchema) -> OpDefinition:
    """A standard op's definition."""

    def operand(parameter: defs.OpSchema.FormalParameter) -> Operand:
        spellings = parameter.types & _TYPES_BY_SPELLING.keys()
        return Operand(parameter.name, sorted(_TYPES_BY_SPELLING[name] for name in spellings))

    return OpDefinition(
        inputs=[operand(parameter) for parameter in schema.inputs],
        outputs=[operand(parameter) for parameter in schema.outputs],
        attributes={name: Attribute() for name in sorted(schema.attributes)},
    )


def _op(
    inputs: Mapping[str, _Types], outputs: Mapping[str, _Types], *attributes: str
) -> OpDefinition:
    return OpDefinition(
        inputs=[Operand(name, sorted(types)) for name, types in inputs.items()],
        outputs=[Operand(name, sorted(types)) for name, types in outputs.items()],
        attributes={name: Attribute() for name in attributes},
    )


def _all(types: _Types, *names: str) -> dict[str, _Types]:
    """Operands that may have the same types."""
    return dict.fromkeys(names, types)


def _unary(types: _Types, *attributes: str) -> OpDefinition:
    return _op({"x": types}, {"y": types}, *attributes)


def _binary(types: _Types) -> OpDefinition:
    return _op(_all(types, "a", "b"), {"y": types})


def graphcore_definitions() -> dict[str, OpDefinition]:
    """The definitions of the domain ``ai.graphcore``, by the ops' names."""
    return _arithmetic() | _movement() | _ordering() | _layers() | _losses() | _effects()


def _arithmetic() -> dict[str, OpDefinition]:
    return {
        "Gelu": _unary(_FLOATS),
        "GeluErf": _unary(_FLOATS),
        "Swish": _unary(_FLOATS),
        "Expm1": _unary(_FLOATS),
        "Log1p": _unary(_FLOATS),
        "Round": _unary(_FLOATS),
        "NearbyInt": _unary(_FLOATS),
        "Atan2": _binary(_FLOATS),
        "Fmod": _binary(_NUMBERS),
        "Remainder": _binary(_NUMBERS),
        "BitwiseNot": _unary(_INTEGERS),
        "BitwiseAnd": _binary(_INTEGERS),
        "BitwiseOr": _binary(_INTEGERS),
        "BitwiseXor": _binary(_INTEGERS),
        "BitwiseXnor": _binary(_INTEGERS),
        "Scale": _unary(_FLOATS, "scale"),
        "ScaledAdd": _op(
            _all(_FLOATS, "a", "b", "scale0", "scale1"), {"y": _FLOATS}, "scale0", "scale1"
        ),
        "IncrementMod": _unary(_NUMBERS, "increment", "modulus"),
        "NormalizeImage": _op(
            {"image": (*_FLOATS, DataType.UINT8)} | _all(_FLOATS, "offsets", "scales"),
            {"y": _FLOATS},
            "scale",
        ),
    }


def _movement() -> dict[str, OpDefinition]:
    window = {"x": _NUMBERS, "starts": _INTEGERS}
    update = {"update": _NUMBERS}
    result = {"y": _NUMBERS}
    runs = _all(_INTEGERS, "lengths", "source_offsets", "target_offsets")
    scatter_attributes = ("axis", "axis_size", "reduction", "group_size", "enable_index_broadcast")
    return {
        "Nop": _unary(_ANY),
        "Detach": _unary(_ANY),
        "TensorRemap": _unary(_ANY, "remap_type"),
        "Init": _op({}, result, "shape", "data_type", "tensor_type", "init_type", "batch_axis"),
        "Reshape": _unary(_ANY, "shape"),
        "Reverse": _unary(_ANY, "dimensions"),
        "Slice": _unary(_ANY, "starts", "ends", "axes"),
        "Subsample": _unary(_ANY, "strides"),
        "DepthToSpace": _unary(_ANY, "blocksize", "mode"),
        "DynamicSlice": _op(window, result, "axes", "sizes", "noOverlap"),
        "DynamicUpdate": _op(window | update, result, "axes", "sizes", "noOverlap"),
        "DynamicAdd": _op(window | update, result, "axes", "sizes"),
        "DynamicZero": _op(window, result, "axes", "sizes"),
        "SequenceSlice": _op(_all(_NUMBERS, "source", "target") | runs, result, "zeroUnused"),
        "GroupedGather": _op({"x": _NUMBERS, "indices": _INTEGERS}, result, "axis", "group_size"),
        "ScatterReduce": _op(
            {"source": _FLOATS, "indices": _INTEGERS, "initial": _FLOATS},
            {"y": _FLOATS},
            *scatter_attributes,
        ),
    }


def _ordering() -> dict[str, OpDefinition]:
    values_and_indices = {"values": _NUMBERS, "indices": _INTEGERS}
    return {
        "ReduceMedian": _op({"x": _NUMBERS}, values_and_indices, "axes", "keepdims"),
        "Sort": _op({"x": _NUMBERS}, values_and_indices, "axis", "descending", "stable"),
        "Bucketize": _op(_all(_NUMBERS, "x", "boundaries"), {"indices": _INTEGERS}, "right"),
    }


def _layers() -> dict[str, OpDefinition]:
    basis = {"basis": _FLOATS, "weight_indices": _INTEGERS}
    conv_attributes = ("numConvs", "strides", "pads", "outPads", "dilations", "inDilations")
    return {
        "BatchNormalization": _op(
            _all(_FLOATS, "x", "scale", "bias", "mean", "variance"),
            _all(_FLOATS, "y", "mean", "variance", "saved_mean", "saved_variance"),
            "epsilon",
            "momentum",
        ),
        "GroupNormalization": _op(
            _all(_FLOATS, "x", "scale", "bias"),
            _all(_FLOATS, "y", "mean", "inverse_deviation"),
            "num_groups",
            "epsilon",
        ),
        "ShapedDropout": _unary(_FLOATS, "shape", "ratio"),
        "LSTM": _op(
            _all(_FLOATS, "x", "weights", "biases", "state") | {"lengths": _INTEGERS},
            _all(_FLOATS, "y", "cell"),
            "output_full_sequence",
        ),
        "MultiConv": _op({"inputs": _FLOATS}, {"outputs": _FLOATS}, *conv_attributes),
        "SplineBasis": _op(
            {"pseudo": _FLOATS, "kernel_size": _INTEGERS, "is_open": (DataType.UINT8,)},
            basis,
            "degree",
        ),
        "SplineWeighting": _op(_all(_FLOATS, "x", "weights") | basis, {"y": _FLOATS}),
    }


def _losses() -> dict[str, OpDefinition]:
    loss = {"loss": _FLOATS}
    frames = {"log_probabilities": _FLOATS}
    return {
        "IdentityLoss": _unary(_FLOATS, "reduction"),
        "L1": _unary(_FLOATS, "lambda", "reduction"),
        "Nll": _op(
            {"probabilities": _FLOATS, "labels": _INTEGERS},
            loss,
            "reduction",
            "ignoreIndex",
            "inputIsLogProbability",
        ),
        "Ctc": _op(
            frames | _all(_INTEGERS, "targets", "lengths", "target_lengths"),
            loss,
            "reduction",
            "blank",
            "outDataType",
            "zeroInfinity",
        ),
        "CtcBeamSearchDecoder": _op(
            frames | {"lengths": _INTEGERS},
            frames | _all(_INTEGERS, "lengths", "labels"),
            "blank",
            "beam_width",
            "top_paths",
        ),
    }


def _effects() -> dict[str, OpDefinition]:
    collective = ("__collectiveOperator", "__collectiveCommGroup")
    layout = ("summariseThreshold", "edgeItems", "maxLineWidth", "digits", "floatFormat")
    punctuation = ("separator", "openBracket", "closeBracket")
    packing = ("maxSequenceLengths", "resultSize", "callbackBatchSize")
    return {
        "Abort": _op({"condition": _ANY}, {}),
        "CopyVarUpdate": _op(_all(_FLOATS, "variable", "updater"), {"y": _FLOATS}),
        "PrintTensor": _unary(_ANY, "print_gradient", "title", *layout, *punctuation),
        "ReplicatedAllReduce": _unary(_NUMBERS, *collective),
        "ReplicatedReduceScatter": _unary(_NUMBERS, *collective),
        "Call": _op({"inputs": _ANY}, {"outputs": _ANY}, "callee", "num_outputs"),
        "PackedDataBlock": _op({"inputs": _NUMBERS}, {"y": _NUMBERS}, "callback", *packing),
    }
