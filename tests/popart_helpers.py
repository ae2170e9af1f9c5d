"""Sessions of PopART's interface in one call."""

import numpy as np
import whaam.popart as popart

GRADIENT = popart.reservedGradientPrefix()


def session_of(model, anchors, loss=None, optimizer=None, steps=1, **options):
    """``replicas`` and ``accumulation`` also set their switches."""
    if "replicas" in options:
        options |= {"enableReplicatedGraphs": True, "replicatedGraphCount": options["replicas"]}
    if "accumulation" in options:
        options |= {
            "enableGradientAccumulation": True,
            "accumulationFactor": options["accumulation"],
        }
    options = {key: own for key, own in options.items() if key not in ("replicas", "accumulation")}
    arguments = {
        "fnModel": model.getModelProto() if isinstance(model, popart.Builder) else model,
        "dataFlow": popart.DataFlow(steps, anchors),
        "deviceInfo": popart.DeviceManager().createCpuDevice(),
        "userOptions": popart.SessionOptions(**options),
    }
    if loss is None:
        return popart.InferenceSession(**arguments)
    return popart.TrainingSession(
        loss=loss, optimizer=optimizer or popart.ConstSGD(0.1), **arguments
    )


def run(session, **inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def read(session, name, shape=None):
    info = session.getInfo(name)
    array = np.empty(info.shape() if shape is None else shape, info.data_type_lcase())
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({name: array}))
    return array


def weighted(**weights):
    """A model whose loss is the sum of each weight times the input ``d`` + its name, which is
    therefore its gradient."""
    b, terms = popart.Builder(), []
    for name, value in weights.items():
        value, settings = value if isinstance(value, tuple) else (value, None)
        b.addInitializedInputTensor(value, settings, name)
        factor = b.addInputTensor(value.dtype, value.shape[bool(settings) :], f"d{name}")
        terms.append(
            b.aiGraphcore.identityloss([b.aiOnnx.mul([name, factor])], popart.ReductionType.Sum)
        )
    return b, b.aiOnnx.sum(terms)
