"""Types and shapes, and arrays in ONNX's messages."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

import whaam
from whaam._arrays import Array
from whaam.popart._enums import DataType
from whaam.popart._errors import popart_exception

_RENAMED = {"FLOAT8_143": "FLOAT8E4M3FNUZ", "FLOAT8_152": "FLOAT8E5M2FNUZ"}
_CODES = {own: TensorProto.DataType.Value(_RENAMED.get(own.name, own.name)) for own in DataType}
_TYPES = {code: own for own, code in _CODES.items()}
# The tags of the fields raw_data and float_data, whose contents are the same bytes.
_RAW_TAG, _FLOATS_TAG = b"\x4a", b"\x22"


def type_code(dtype: Any) -> int:
    """ONNX's code for a ``DataType``, its name, or a type of NumPy's."""
    if isinstance(dtype, str):
        if (name := {"FLOAT32": "FLOAT"}.get(dtype, dtype)) not in DataType.__members__:
            raise popart_exception(f"there is no type '{dtype}'; expected one such as 'FLOAT'")
        dtype = DataType[name]
    return (
        _CODES[dtype]
        if isinstance(dtype, DataType)
        else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    )


class TensorInfo:
    """An element type and a shape, or those of an array."""

    def __init__(self, dtype: Any, shape: Iterable[int] | None = None) -> None:
        if shape is None:
            if not isinstance(dtype, np.ndarray | np.generic):
                raise TypeError("expected a type and a shape, or an array")
            dtype, shape = dtype.dtype, dtype.shape
        self._code, self._shape = type_code(dtype), [int(length) for length in shape]
        self._dtype = helper.tensor_dtype_to_np_dtype(self._code)

    @classmethod
    def _declared(cls, info: ValueInfoProto) -> "TensorInfo | None":
        tensor = info.type.tensor_type
        lengths = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
        if not tensor.elem_type or not tensor.HasField("shape") or min(lengths, default=0) < 0:
            return None
        return cls(helper.tensor_dtype_to_np_dtype(tensor.elem_type), lengths)

    def _named(self, name: str) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, self._code, self._shape)

    def shape(self) -> list[int]:
        """The length of each axis."""
        return list(self._shape)

    def rank(self) -> int:
        """The number of axes."""
        return len(self._shape)

    def dim(self, axis: int) -> int:
        """The length of one axis."""
        return self._shape[axis]

    def nelms(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    def nbytes(self) -> int:
        """Their size."""
        return self.nelms() * self._dtype.itemsize

    def dataType(self) -> DataType:
        """The element type."""
        return _TYPES[self._code]

    def data_type(self) -> str:
        """Its name."""
        return self.dataType().name

    def data_type_lcase(self) -> str:
        """NumPy's name for it."""
        return self._dtype.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"TensorInfo({self.data_type()!r}, {self._shape})"


class InputShapeInfo:
    """The shapes of the inputs that a model leaves open."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, id: str, info: TensorInfo) -> None:
        """Give one."""
        self._infos[id] = info

    def has(self, id: str) -> bool:
        """Whether it was given."""
        return id in self._infos

    def get(self, id: str) -> TensorInfo:
        """What was given."""
        if id not in self._infos:
            raise popart_exception(f"no shape was given for '{id}'")
        return self._infos[id]


def clear_data(tensor: TensorProto) -> None:
    """Leave only the name, the type and the shape."""
    for field, _ in tensor.ListFields():
        if field.name.endswith("_data") or field.name == "data_location":
            tensor.ClearField(field.name)


def store(tensor: TensorProto, array: Array) -> None:
    """Put an array into a message, in the list of its type where PopART's programs look there."""
    clear_data(tensor)
    tensor.data_type, tensor.dims[:] = type_code(array.dtype), array.shape
    if array.dtype == np.float32:
        raw = TensorProto(raw_data=array.astype("<f4", copy=False).tobytes()).SerializeToString()
        tensor.MergeFromString(_FLOATS_TAG + raw.removeprefix(_RAW_TAG))
    elif array.dtype in (np.int32, np.int64):
        getattr(tensor, f"{array.dtype}_data").extend(array.ravel().tolist())
    else:
        tensor.raw_data = numpy_helper.from_array(array).raw_data


def stored(array: Array, name: str = "") -> TensorProto:
    """A message that holds an array."""
    tensor = TensorProto(name=name)
    store(tensor, np.asarray(array))
    return tensor


def array_of(tensor: TensorProto) -> Array:
    """The array in a message, read as a session reads it."""
    if tensor.data_type == TensorProto.FLOAT and (count := len(tensor.float_data)):
        floats = TensorProto()
        floats.float_data.MergeFrom(tensor.float_data)
        data = floats.SerializeToString()[-4 * count :]
        tensor = TensorProto(
            name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
        )
    elif tensor.int32_data or tensor.uint64_data:
        # PopART packs narrow types into these lists in its own way, which whaam's reader knows.
        graph = helper.make_graph([], "tensor", [], [ValueInfoProto(name="tensor")], [tensor])
        graph.initializer[0].name = "tensor"
        array: Array = whaam.Session(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)]), threads=1
        ).run({})["tensor"]
        return array
    try:
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise popart_exception(f"cannot read the tensor '{tensor.name}': {error}") from error
