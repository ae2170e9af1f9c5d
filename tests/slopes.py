"""Gradients against finite differences in float64."""

import numpy as np
import onnx
import whaam
from onnx import TensorProto, helper, numpy_helper

FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
TYPE_ATTRIBUTES = (
    "to",
    "dtype",
    "output_datatype",
    "output_dtype",
    "precision",
    "softmax_precision",
    "stash_type",
)
FLOAT_ATTRIBUTES = ("value_float", "value_floats")
# Attributes that mean float32 when they are absent, so that retype() has to write them out.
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
    elif isinstance(message, onnx.AttributeProto) and message.name in FLOAT_ATTRIBUTES:
        array = np.array(helper.get_attribute_value(message), helper.tensor_dtype_to_np_dtype(code))
        message.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))
    elif isinstance(message, onnx.AttributeProto) and message.i in FLOATS:
        if message.name in TYPE_ATTRIBUTES:
            message.i = code
    else:
        if isinstance(message, onnx.NodeProto) and message.op_type in DEFAULTS:
            default = helper.make_attribute(*DEFAULTS[message.op_type])
            if all(attribute.name != default.name for attribute in message.attribute):
                message.attribute.append(default)
        for child in child_messages(message):
            retype(child, code)
    return message


def child_messages(message):
    for field, value in message.ListFields():
        if not field.message_type:
            continue
        if field.is_repeated:
            yield from value
        else:
            yield value


def moved(x, factor, rng):
    """Away from ties and from the ends of domains, at a point that float32 holds."""
    x = np.where(abs(x.astype(np.float64)) < 1e6, x.astype(np.float64), 0.5)
    x = x * rng.uniform(factor - 0.01, factor + 0.01, x.shape) + rng.uniform(0.004, 0.008, x.shape)
    return np.asarray(x, np.float32).astype(np.float64)


def count_nans(outputs):
    return sum(np.isnan(output).sum() for output in outputs.values())


def point_near(feed, wrt, exact, rng):
    """A float64 feed just below or above ``feed``, whichever gives fewer NaNs, and its outputs."""
    below = feed | {name: moved(feed[name], 0.98, rng) for name in wrt}
    above = feed | {name: moved(feed[name], 1.02, rng) for name in wrt}
    outputs_below = exact.run(below)
    if count_nans(outputs_below) > 0:
        outputs_above = exact.run(above)
        if count_nans(outputs_above) < count_nans(outputs_below):
            return above, outputs_above
    return below, outputs_below


def check_slopes(model, feed, dtype=np.float32):
    """Compare a slope in a random direction for each float input and output. Return how many.

    The gradients are computed in ``dtype``, and the differences by the reference in float64.
    """
    model = onnx.ModelProto.FromString(model.SerializeToString())
    rng = np.random.default_rng(0)
    wrt = [name for name, value in feed.items() if is_float(value)]
    exact = whaam.Session(retype(model, TensorProto.DOUBLE), device="reference")
    point, outputs = point_near(feed, wrt, exact, rng)
    feed = point | {name: point[name].astype(dtype) for name in wrt}
    model = whaam.load(retype(model, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))))
    results = {name: y for name, y in outputs.items() if is_float(y)}
    for output, y in results.items():
        cotangent = np.where(np.isfinite(y), rng.standard_normal(y.shape), 0).astype(dtype)
        derived = whaam.grad(model, of=output, wrt=wrt, cotangent="seed")
        gradients = whaam.Session(derived).run(feed | {"seed": cotangent})
        gradient_outputs = derived.outputs[-len(wrt) :]
        for name, gradient_output in zip(wrt, gradient_outputs, strict=True):
            x = point[name]
            direction = rng.standard_normal(x.shape) * np.maximum(abs(x), 1)
            up = exact.run(point | {name: x + STEP * direction})[output]
            down = exact.run(point | {name: x - STEP * direction})[output]
            found = gradients[gradient_output.name] * direction
            want = np.where(np.isfinite(y), (up - down) / (2 * STEP), 0) * cotangent
            allowed = 1e-4 * (np.abs(found).sum() + np.abs(want).sum()) + 1e-5
            message = f"d {output} / d {name} is {found.sum()}, not {want.sum()}"
            assert abs(found.sum() - want.sum()) <= allowed, message
    return len(results) * len(wrt)
