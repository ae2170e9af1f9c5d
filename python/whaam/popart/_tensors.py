"""The types and shapes of tensors, and the conversion of arrays to and from ONNX's messages."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

import whaam
from whaam._arrays import Array
from whaam.popart._enums import DataType
from whaam.popart._errors import popart_exception

if TYPE_CHECKING:
    from whaam._native import _TensorType

# The two types whose names in ONNX are not PopART's.
_ONNX_NAMES = {"FLOAT8_143": "FLOAT8E4M3FNUZ", "FLOAT8_152": "FLOAT8E5M2FNUZ"}
_ONNX_CODES: dict[DataType, int] = {
    data_type: TensorProto.DataType.Value(_ONNX_NAMES.get(data_type.name, data_type.name))
    for data_type in DataType
}
_DATA_TYPES = {code: data_type for data_type, code in _ONNX_CODES.items()}

# In protobuf's encoding, the fields raw_data and float_data are a tag, a length and the same bytes.
# Swapping the tag converts between them far faster than a loop over the floats.
_RAW_DATA_TAG = b"\x4a"
_FLOAT_DATA_TAG = b"\x22"


def onnx_type_code(dtype: Any) -> int:
    """ONNX's code for a ``DataType``, its name, or a type of NumPy's."""
    if isinstance(dtype, DataType):
        return _ONNX_CODES[dtype]
    if isinstance(dtype, str):
        name = "FLOAT" if dtype == "FLOAT32" else dtype
        if name not in DataType.__members__:
            raise popart_exception(f"there is no type '{dtype}'; expected one such as 'FLOAT'")
        return _ONNX_CODES[DataType[name]]
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def fixed_shape(tensor_type: "_TensorType") -> list[int] | None:
    """The shape of a type from the native module, or None if a length depends on data."""
    known = [length for length in tensor_type["shape"] if length is not None]
    return known if len(known) == len(tensor_type["shape"]) else None


class TensorInfo:
    """An element type and a shape, or those of an array."""

    def __init__(self, dtype: Any, shape: Iterable[int] | None = None) -> None:
        if shape is None:
            if not isinstance(dtype, np.ndarray | np.generic):
                raise TypeError("expected a type and a shape, or an array")
            shape = dtype.shape
            dtype = dtype.dtype
        self._onnx_code = onnx_type_code(dtype)
        self._shape = [int(length) for length in shape]
        self._dtype = helper.tensor_dtype_to_np_dtype(self._onnx_code)

    @classmethod
    def _from_value_info(cls, value_info: ValueInfoProto) -> "TensorInfo | None":
        """What a model declares, or None if it leaves the type or any length open."""
        tensor_type = value_info.type.tensor_type
        if not tensor_type.elem_type or not tensor_type.HasField("shape"):
            return None
        dims = tensor_type.shape.dim
        if not all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims):
            return None
        dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        return cls(dtype, [dim.dim_value for dim in dims])

    def _to_value_info(self, name: str) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, self._onnx_code, self._shape)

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
        """The size of all elements."""
        return self.nelms() * self._dtype.itemsize

    def dataType(self) -> DataType:
        """The element type."""
        return _DATA_TYPES[self._onnx_code]

    def data_type(self) -> str:
        """PopART's name for the element type, such as "FLOAT"."""
        return self.dataType().name

    def data_type_lcase(self) -> str:
        """NumPy's name for the element type, such as "float32"."""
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
        """Give an input its type and shape."""
        self._infos[id] = info

    def has(self, id: str) -> bool:
        """Whether an input was given them."""
        return id in self._infos

    def get(self, id: str) -> TensorInfo:
        """The type and shape that an input was given."""
        if id not in self._infos:
            raise popart_exception(f"no shape was given for '{id}'")
        return self._infos[id]


def clear_data(tensor: TensorProto) -> None:
    """Leave only the name, the type and the shape."""
    for field, _ in tensor.ListFields():
        if field.name.endswith("_data") or field.name == "data_location":
            tensor.ClearField(field.name)


def store_array(tensor: TensorProto, array: Array) -> None:
    """Replace a message's type, shape and data by those of an array.

    PopART's programs read saved weights from ``float_data``, ``int32_data`` and ``int64_data``, so
    arrays of those three types go there. All others become raw data.
    """
    clear_data(tensor)
    tensor.data_type = onnx_type_code(array.dtype)
    tensor.dims[:] = array.shape
    if array.dtype == np.float32:
        data = array.astype("<f4", copy=False).tobytes()
        encoded = TensorProto(raw_data=data).SerializeToString()
        tensor.MergeFromString(_FLOAT_DATA_TAG + encoded.removeprefix(_RAW_DATA_TAG))
    elif array.dtype == np.int32:
        tensor.int32_data.extend(array.ravel().tolist())
    elif array.dtype == np.int64:
        tensor.int64_data.extend(array.ravel().tolist())
    else:
        tensor.raw_data = numpy_helper.from_array(array).raw_data


def to_proto(array: Any) -> TensorProto:
    """A message that holds an array."""
    tensor = TensorProto(name="")
    store_array(tensor, np.asarray(array))
    return tensor


def with_raw_data(tensor: TensorProto, data: bytes) -> TensorProto:
    """A message with the name, the type and the shape of ``tensor``, and these bytes."""
    return TensorProto(
        name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
    )


def to_array(tensor: TensorProto) -> Array:
    """The array in a message, read as a session reads it."""
    if tensor.data_type == TensorProto.FLOAT and tensor.float_data:
        # The encoding of this field alone ends with the floats' bytes.
        floats = TensorProto()
        floats.float_data.MergeFrom(tensor.float_data)
        tensor = with_raw_data(tensor, floats.SerializeToString()[-4 * len(tensor.float_data) :])
    elif tensor.int32_data or tensor.uint64_data:
        # PopART packs narrow types into these lists in its own way, which whaam's reader knows.
        return _read_with_whaam(tensor)
    try:
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise popart_exception(f"cannot read the tensor '{tensor.name}': {error}") from error


def _read_with_whaam(tensor: TensorProto) -> Array:
    """Run a model whose only output is this tensor."""
    graph = helper.make_graph([], "tensor", [], [ValueInfoProto(name="tensor")], [tensor])
    graph.initializer[0].name = "tensor"
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)])
    array: Array = whaam.Session(model, threads=1).run({})["tensor"]
    return array
