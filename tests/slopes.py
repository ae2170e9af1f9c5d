"""Gradients against finite differences in float64."""

import numpy as np
import onnx
import whaam
from onnx import TensorProto, helper, numpy_helper

FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype", "precision", "stash_type")
DEFAULTS = {
    "LayerNormalization": ("stash_type", TensorProto.FLOAT),
    "ConstantOfShape": ("value", numpy_helper.from_array(np.zeros(1, np.float32))),
}
STEP = 1e-7


def is_float(value):
    return isinstance(value, np.ndarray) and helper.np_dtype_to_tensor_dtype(value.dtype) in FLOATS


def retype(message, code):
    """Give every float of 16 bits or more in a model this type."""
    if isinstance(message, TensorProto) and message.data_type in FLOATS:
        array = numpy_helper.to_array(message).astype(helper.tensor_dtype_to_np_dtype(code))
        message.CopyFrom(numpy_helper.from_array(array, message.name))
    elif isinstance(message, onnx.TypeProto.Tensor) and message.elem_type in FLOATS:
        message.elem_type = code
    elif isinstance(message, onnx.AttributeProto) and message.name in (
        "value_float",
        "value_floats",
    ):
        array = np.array(helper.get_attribute_value(message), helper.tensor_dtype_to_np_dtype(code))
        message.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))
    elif isinstance(message, onnx.AttributeProto) and message.i in FLOATS:
        if message.name in (*TYPE_ATTRIBUTES, "softmax_precision"):
            message.i = code
    else:
        if isinstance(message, onnx.NodeProto) and message.op_type in DEFAULTS:
            default = helper.make_attribute(*DEFAULTS[message.op_type])
            if all(attribute.name != default.name for attribute in message.attribute):
                message.attribute.append(default)
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    retype(part, code)
    return message


def moved(x, factor, rng):
    """Away from ties and from the ends of domains, at a point that float32 holds."""
    x = np.where(abs(x.astype(np.float64)) < 1e6, x.astype(np.float64), 0.5)
    x = x * rng.uniform(factor - 0.01, factor + 0.01, x.shape) + rng.uniform(0.004, 0.008, x.shape)
    return np.asarray(x, np.float32).astype(np.float64)


def check_slopes(model, feed, dtype=np.float32):
    """Compare a slope in a random direction for each float input and output. Return how many."""
    model, rng = onnx.ModelProto.FromString(model.SerializeToString()), np.random.default_rng(0)
    wrt = [name for name, value in feed.items() if is_float(value)]
    exact = whaam.Session(retype(model, TensorProto.DOUBLE), device="reference")
    points = [feed | {name: moved(feed[name], f, rng) for name in wrt} for f in (0.98, 1.02)]
    wide = min(points, key=lambda point: sum(np.isnan(y).sum() for y in exact.run(point).values()))
    feed = wide | {name: wide[name].astype(dtype) for name in wrt}
    model = whaam.load(retype(model, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))))
    results = {name: y for name, y in exact.run(wide).items() if is_float(y)}
    for output, y in results.items():
        seed = np.where(np.isfinite(y), rng.standard_normal(y.shape), 0).astype(dtype)
        derived = whaam.grad(model, of=output, wrt=wrt, cotangent="seed")
        gradients = whaam.Session(derived).run(feed | {"seed": seed})
        for name, added in zip(wrt, derived.outputs[-len(wrt) :], strict=True):
            direction = rng.standard_normal(feed[name].shape) * np.maximum(abs(wide[name]), 1)
            up, down = (exact.run(wide | {name: wide[name] + h * direction}) for h in (STEP, -STEP))
            found = gradients[added.name] * direction
            want = np.where(np.isfinite(y), (up[output] - down[output]) / (2 * STEP), 0) * seed
            allowed = 1e-4 * (np.abs(found).sum() + np.abs(want).sum()) + 1e-5
            message = f"d {output} / d {name} is {found.sum()}, not {want.sum()}"
            assert abs(found.sum() - want.sum()) <= allowed, message
    return len(results) * len(wrt)
