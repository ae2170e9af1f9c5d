"""``InferenceSession`` and ``TrainingSession``.

A session has the Rust crate whaam-popart compile its model. That runs one micro-batch at a time, so
the loop over a run's micro-batches is here, between the sources and sinks of ``_streams``.
"""

import copy
import json
import os

import numpy as np
from onnx import ModelProto

from whaam import _native
from whaam._arrays import Array, pack, pack_array, unpack_value
from whaam.popart import _files as files
from whaam.popart._dataflow import DataFlow, RunShape, stream_mode_key
from whaam.popart._devices import DeviceInfo
from whaam.popart._enums import SyntheticDataMode
from whaam.popart._errors import LOG, as_popart_errors, popart_exception
from whaam.popart._optimizers import Optimizer
from whaam.popart._options import SessionOptions
from whaam.popart._patterns import Patterns
from whaam.popart._prefixes import (
    is_optimizer_state,
    reservedAcclPrefix,
    reservedAccumPrefix,
    reservedGradientPrefix,
)
from whaam.popart._request import Json, session_request
from whaam.popart._streams import IStepIO, PyWeightsIO, Sink, Source
from whaam.popart._synthetic import SyntheticStepIO
from whaam.popart._tensors import InputShapeInfo, TensorInfo, fixed_shape
from whaam.popart._weights import HostWeights


def _model_without_weights(host: HostWeights, shapes: InputShapeInfo) -> bytes:
    """The model without its initializers, and with a fixed shape for each input."""
    inputs = []
    for declared in host.model.graph.input:
        name = declared.name
        if name in host.arrays:
            continue
        info = shapes.get(name) if shapes.has(name) else TensorInfo._from_value_info(declared)
        if info is None:
            raise popart_exception(
                f"the input '{name}' has no fixed shape; give one in an InputShapeInfo"
            )
        inputs.append(info._to_value_info(name))

    model = ModelProto()
    model.CopyFrom(host.model)
    del model.graph.input[:]
    del model.graph.initializer[:]
    del model.graph.value_info[:]
    model.graph.input.extend(inputs)
    # Before version 4, every initializer would have to be an input too.
    model.ir_version = max(model.ir_version, 4)
    return files.encode_model(model)


def _host_has_copy(name: str, state_names: list[str], options: SessionOptions) -> bool:
    """Whether some state of the native session moves to and from the host."""
    if name.startswith(reservedAccumPrefix()):
        # In PopART, SGD's combined velocity is its accumulator too, so programs expect no other.
        velocity = name.replace(reservedAccumPrefix(), reservedAcclPrefix(), 1)
        return velocity not in state_names and not options.disableGradAccumulationTensorStreams
    if is_optimizer_state(name):
        return not options.disableOptimizerStateTensorStreams
    return True


class InferenceSession:
    """Runs a model, which is ONNX bytes or a path. It starts with the model's weights."""

    def __init__(
        self,
        fnModel: files.ModelSource,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        self._open(fnModel, dataFlow, inputShapeInfo, patterns, userOptions, training=None)

    def _open(
        self,
        model: files.ModelSource,
        flow: DataFlow,
        shapes: InputShapeInfo | None,
        patterns: Patterns | None,
        options: SessionOptions | None,
        training: Json | None,
    ) -> None:
        """The constructor of both sessions. ``training`` has the loss and the optimiser."""
        options = options or SessionOptions()
        options._check(trains=training is not None)
        if ignored := options._set_without_effect():
            LOG.info("these options have no effect here: %s", ", ".join(ignored))

        self.dataFlow = copy.deepcopy(flow)
        self.accumulationFactor = int(options.accumulationFactor)
        self.replicationFactor = options.getGlobalReplicationFactor()
        self._run_shape = RunShape(
            flow.batchesPerStep(), self.accumulationFactor, self.replicationFactor
        )
        self._synthetic_stepio = None
        if options.syntheticDataMode != SyntheticDataMode.Off:
            self._synthetic_stepio = SyntheticStepIO(SyntheticDataMode(options.syntheticDataMode))
        self._host = HostWeights(model, self.replicationFactor)
        # Both are kept, since new weights may call for another compilation.
        self._model_bytes = _model_without_weights(self._host, shapes or InputShapeInfo())
        self._request = session_request(flow, options, patterns or Patterns(), self._host, training)

        with as_popart_errors():
            self._compile()
            state_names = self._native.state_names()
            # What ``weightsFromHost`` and ``weightsToHost`` copy.
            self._synced = [
                name for name in state_names if _host_has_copy(name, state_names, options)
            ]
            self._start_from_host()

    def _compile(self) -> None:
        """Make the native session. Each weight starts with the value of its first group."""
        host = self._host
        weights = {name: host.values_by_group(name)[0] for name in host.names_in_model()}
        request = json.dumps(self._request)
        self._native = _native.PopartSession(self._model_bytes, pack(weights), request)
        self._types = self._native.types()

        # Integers and what decides a shape are constants of the program, and not its state. The
        # host may still write them, so their values are remembered to notice that.
        self._compiled_constants: dict[str, Array] = {}
        if not self._request["has_constant_weights"]:
            for name in weights.keys() - set(self._native.state_names()):
                self._compiled_constants[name] = host.arrays[name]

    def _start_from_host(self) -> None:
        """Upload what compilation did not take: saved optimiser state, and the groups' weights."""
        host = self._host
        missing_on_device = [
            name
            for name in self._synced
            if name in host.arrays and (is_optimizer_state(name) or len(host.groups(name)) > 1)
        ]
        optimizer_state = [name for name in self._synced if is_optimizer_state(name)]
        host.add_optimizer_state(self._native, optimizer_state)
        host.upload(self._native, missing_on_device)

    def getInfo(self, id: str) -> TensorInfo:
        """The type and shape that a tensor has in one micro-batch of one replica."""
        # A gradient has the type of its tensor, whether the session computes it or not.
        name = id if id in self._types else id.removeprefix(reservedGradientPrefix())
        if name not in self._types:
            raise popart_exception(f"the session has no tensor '{id}'")
        shape = fixed_shape(self._types[name])
        if shape is None:
            raise popart_exception(
                f"the shape of '{id}' depends on data, which PopART's interface cannot give"
            )
        return TensorInfo(np.dtype(self._types[name]["dtype"]), shape)

    def getAllTensorIds(self) -> set[str]:
        """The names of the tensors that the session needs."""
        return set(self._types)

    getTensorIds = getAllTensorIds

    def initAnchorArrays(self) -> dict[str, Array]:
        """An array for each anchor, with axes for steps, micro-batches and replicas first."""
        arrays = {}
        for name in self.dataFlow.anchors():
            info = self.getInfo(name)
            leading_axes = self._run_shape.leading_axes(self.dataFlow.art(name))
            arrays[name] = np.zeros(leading_axes + info.shape(), info._dtype)
        return arrays

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Compile now, and not in the first run."""
        with as_popart_errors():
            self._native.prepare()

    def loadEngineAndConnectStreams(self) -> None:
        """It has no effect."""

    def run(self, stepio: IStepIO, debugName: str = "") -> None:
        """Run all steps. After a failure, the weights are those of the last whole step."""
        if not isinstance(stepio, IStepIO):
            raise popart_exception(
                "expected a PyStepIO or a PyStepIOCallback; custom programs are not supported"
            )
        if self._synthetic_stepio is not None:
            stepio = self._synthetic_stepio
        self._check_input_names(stepio._input_names())
        sources = {name: self._source(stepio, name) for name in self._native.inputs()}
        sinks = {name: self._sink(stepio, name) for name in self.dataFlow.anchors()}
        with as_popart_errors():
            try:
                for index in range(self._run_shape.micro_batches):
                    self._run_micro_batch(index, sources, sinks)
            except BaseException:
                # An interrupt too must not leave half a step in the accumulators.
                self._native.abandon_step()
                raise

    def _check_input_names(self, names: list[str]) -> None:
        """Refuse a tensor of the model that is no input. Names that it lacks are ignored."""
        declared = {value_info.name for value_info in self._host.model.graph.input}
        inputs = declared - self._host.arrays.keys()
        for name in names:
            if name in self._types and name not in inputs:
                raise popart_exception(
                    f"'{name}' is given as an input, but the model stores or computes it"
                )

    def _source(self, stepio: IStepIO, name: str) -> Source:
        info = self.getInfo(name)
        count = self._run_shape.micro_batches
        replicas = self._run_shape.replicas
        is_broadcast = self._host.metadata.get(stream_mode_key(name)) == "1"
        if replicas == 1 or not is_broadcast:
            return stepio._source(name, info, count, replicas)
        shared_source = stepio._source(name, info, count, replicas=1)
        return lambda index: np.broadcast_to(shared_source(index), [replicas, *info.shape()])

    def _sink(self, stepio: IStepIO, name: str) -> Sink:
        rows = self._run_shape.rows(self.dataFlow.art(name))
        return stepio._sink(name, self.getInfo(name), rows, self._run_shape.replicas)

    def _run_micro_batch(
        self, index: int, sources: dict[str, Source], sinks: dict[str, Sink]
    ) -> None:
        inputs = [(name, pack_array(source(index))) for name, source in sources.items()]
        anchors = self._native.run(inputs, index)
        for (name, sink), value in zip(sinks.items(), anchors, strict=True):
            row = self._run_shape.row(self.dataFlow.art(name), index)
            if row is not None:
                sink(row, unpack_value(value))

    def weightsFromHost(self) -> None:
        """Upload the host's weights and optimiser state."""
        with as_popart_errors():
            if self._has_changed_constants():
                random_state = self._native.random_state()
                self._compile()
                self._native.set_random_state(random_state)
            self._host.upload(self._native, self._synced)

    def _has_changed_constants(self) -> bool:
        for name, compiled in self._compiled_constants.items():
            current = self._host.arrays[name]
            if current is not compiled and not np.array_equal(current, compiled):
                return True
        return False

    def weightsToHost(self) -> None:
        """Download the weights and the optimiser's state to the host."""
        with as_popart_errors():
            self._host.download(self._native, self._synced)

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        """Copy the host's weights into the arrays."""
        self._host.read_into(weightsIo._weights)

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        """Copy the arrays into the host's weights."""
        are_all_state = weightsIo._weights.keys() <= set(self._synced)
        if self._request["has_constant_weights"] and not are_all_state:
            raise popart_exception(
                "the weights of this session are constants; set constantWeights to False"
            )
        self._host.replace(weightsIo._weights)

    def resetHostWeights(
        self,
        modelProtoOrFilename: files.ModelSource,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        """Copy a model's initializers into the host's weights."""
        skips_unknown = ignoreWeightsInModelWithoutCorrespondingHostWeight
        arrays = {}
        for name, array in HostWeights(modelProtoOrFilename, self.replicationFactor).arrays.items():
            # A saved model may have the state of an optimiser that this session lacks.
            may_skip = skips_unknown or is_optimizer_state(name)
            if name in self._host.arrays or not may_skip:
                arrays[name] = array
        self.writeWeights(PyWeightsIO(arrays))

    def modelToHost(self, filename: files.StrPath) -> None:
        """Download the weights and the optimiser's state, and save them in the model."""
        self.weightsToHost()
        self._host.save(filename)

    def updateExternallySavedTensorLocations(
        self, fromLocation: files.StrPath, toLocation: files.StrPath
    ) -> None:
        """Make ``modelToHost`` write another file in place of one with external data."""
        self._host.move_external_data(os.fspath(fromLocation), os.fspath(toLocation))

    def setRandomSeed(self, seedValue: int) -> None:
        """Start random ops and stochastic rounding again. Otherwise each session draws a seed."""
        self.setRNGState([seedValue, 0])

    def getRandomSeed(self) -> int:
        """The last seed."""
        return self.getRNGState()[0]

    def getRNGState(self) -> list[int]:
        """The seed, and the number of micro-batches since it was set."""
        # PopART's numbers are uint64, and the program holds their bits as int64.
        return [number % 2**64 for number in self._native.random_state()]

    def setRNGState(self, rngValue: list[int]) -> None:
        """Go on from what ``getRNGState`` gave."""
        as_int64 = [(int(number) + 2**63) % 2**64 - 2**63 for number in rngValue]
        with as_popart_errors():
            self._native.set_random_state(as_int64)


class TrainingSession(InferenceSession):
    """Also updates the weights, to lower ``loss``, which names a scalar."""

    def __init__(
        self,
        fnModel: files.ModelSource,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        training = {"loss": loss, "optimizer": optimizer._to_json()}
        self._open(fnModel, dataFlow, inputShapeInfo, patterns, userOptions, training)

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Take the values of an optimiser that differs only in those that are not constant."""
        description = optimizer._to_json()
        with as_popart_errors():
            self._native.set_optimizer(json.dumps(description))
        # Another compilation must start with the new values too.
        self._request["training"]["optimizer"] = description
