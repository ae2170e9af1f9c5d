"""Makes and runs sessions of PopART's interface, each in one call."""

import numpy as np
import whaam.popart as popart

GRADIENT = popart.reservedGradientPrefix()


def session_of(
    model, anchors, loss=None, optimizer=None, steps=1, replicas=None, accumulation=None, **options
):
    """A session for a builder, bytes or a path, which trains if it has a loss.

    ``replicas`` and ``accumulation`` each set a count and its switch. The other ``options`` are
    those of ``SessionOptions``.
    """
    if replicas is not None:
        options |= {"enableReplicatedGraphs": True, "replicatedGraphCount": replicas}
    if accumulation is not None:
        options |= {"enableGradientAccumulation": True, "accumulationFactor": accumulation}
    arguments = {
        "fnModel": model.getModelProto() if isinstance(model, popart.Builder) else model,
        "dataFlow": popart.DataFlow(steps, anchors),
        "deviceInfo": popart.DeviceManager().createCpuDevice(),
        "userOptions": popart.SessionOptions(**options),
    }
    if loss is None:
        return popart.InferenceSession(**arguments)
    optimizer = optimizer or popart.ConstSGD(0.1)
    return popart.TrainingSession(loss=loss, optimizer=optimizer, **arguments)


def run(session, **inputs):
    """Runs all of the session's steps, and returns the anchors."""
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def read_weight(session, name, shape=None):
    """A weight's current value. One with a first axis for replicas needs its whole ``shape``."""
    info = session.getInfo(name)
    array = np.empty(info.shape() if shape is None else shape, info.data_type_lcase())
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({name: array}))
    return array


def sum_loss(builder, tensor):
    """Adds the sum of a tensor's elements, as a loss."""
    return builder.aiGraphcore.identityloss([tensor], popart.ReductionType.Sum)


def model_with_given_gradients(variable_settings=None, **weights):
    """A builder and its loss, in which the gradient of a weight ``w`` is the input ``dw``.

    The loss is the sum of ``w * dw`` over all weights. With ``variable_settings``, each array has
    a first axis for the groups of replicas.
    """
    builder = popart.Builder()
    terms = []
    for name, value in weights.items():
        builder.addInitializedInputTensor(value, variable_settings, name)
        shape = value.shape if variable_settings is None else value.shape[1:]
        gradient = builder.addInputTensor(value.dtype, shape, f"d{name}")
        terms.append(sum_loss(builder, builder.aiOnnx.mul([name, gradient])))
    return builder, builder.aiOnnx.sum(terms)
