"""Sessions."""

import copy
import json
import math
import os
import secrets
from typing import Any

import numpy as np
from onnx import ModelProto

from whaam import _native
from whaam._arrays import Array, pack, pack_array, unpack_value
from whaam.popart import _files as files
from whaam.popart._dataflow import STREAM_MODE, DataFlow, Run
from whaam.popart._devices import DeviceInfo
from whaam.popart._enums import AnchorReturnTypeId, RecomputationType
from whaam.popart._errors import LOG, popart_exception, translated
from whaam.popart._optimizers import Optimizer
from whaam.popart._options import SessionOptions
from whaam.popart._patterns import Patterns
from whaam.popart._prefixes import (
    STATE,
    reservedAcclPrefix,
    reservedAccumPrefix,
    reservedGradientPrefix,
)
from whaam.popart._streams import IStepIO, PyWeightsIO
from whaam.popart._tensors import InputShapeInfo, TensorInfo
from whaam.popart._weights import HostWeights

# whaam recomputes norms anyway.
_KEEPS_ACTIVATIONS = (RecomputationType.NoRecompute, RecomputationType.NormOnly)


def _bare_graph(host: HostWeights, shapes: InputShapeInfo) -> bytes:
    """The model without its initializers, and with a fixed shape for each input."""
    model = ModelProto()
    model.CopyFrom(host.model)
    inputs = []
    for declared in (own for own in model.graph.input if own.name not in host.arrays):
        info = (
            shapes.get(declared.name)
            if shapes.has(declared.name)
            else TensorInfo._declared(declared)
        )
        if info is None:
            raise popart_exception(
                f"the input '{declared.name}' has no fixed shape; give one in an InputShapeInfo"
            )
        inputs.append(info._named(declared.name))
    del model.graph.input[:], model.graph.initializer[:], model.graph.value_info[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    return files.encoded(model)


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
        self._open(fnModel, dataFlow, inputShapeInfo, patterns, userOptions, None)

    def _open(
        self,
        model: files.ModelSource,
        flow: DataFlow,
        shapes: InputShapeInfo | None,
        patterns: Patterns | None,
        options: SessionOptions | None,
        training: dict[str, Any] | None,
    ) -> None:
        options = options or SessionOptions()
        options._check(training is not None)
        if idle := options._without_effect():
            LOG.info("these options have no effect here: %s", ", ".join(idle))
        self.dataFlow, self.accumulationFactor = (
            copy.deepcopy(flow),
            int(options.accumulationFactor),
        )
        self.replicationFactor = options.getGlobalReplicationFactor()
        self._run = Run(flow.batchesPerStep(), self.accumulationFactor, self.replicationFactor)
        self._host = host = HostWeights(model, self.replicationFactor)
        self._graph = _bare_graph(host, shapes or InputShapeInfo())
        groups = {name: host.groups(name) for name in host.of_model()}
        self._setup: dict[str, Any] = {
            "request": {
                "replicas": self.replicationFactor,
                "anchors": [
                    {"name": name, "is_summed": flow.art(name).id() == AnchorReturnTypeId.Sum}
                    for name in flow.anchors()
                ],
                "training": training and training | options._training(),
                "groups": {
                    name: [
                        at
                        for _, at in sorted(
                            (replica, at) for at, group in enumerate(own) for replica in group
                        )
                    ]
                    for name, own in groups.items()
                    if len(own) > 1
                },
                "checks_floats": bool(options.enableFloatingPointChecks),
            },
            "is_constant": training is None and bool(options.constantWeights),
            "strides_groups": bool(options.groupNormStridedChannelGrouping),
            "recomputes": options.autoRecomputation not in _KEEPS_ACTIVATIONS,
            "batch_parts": max(int(options.batchSerializationSettings.factor), 1),
            "disabled_patterns": (patterns or Patterns())._disabled(),
            "seed": secrets.randbits(63),
        }
        with translated():
            self._compile()
            state = self._native.state_names()
            self._streamed = [name for name in state if self._is_streamed(name, state, options)]
            brought = [
                name
                for name in self._streamed
                if name in host.arrays and (name.startswith(STATE) or len(groups[name]) > 1)
            ]
            host.adopt(self._native, [name for name in self._streamed if name.startswith(STATE)])
            host.upload(self._native, brought)

    @staticmethod
    def _is_streamed(name: str, state: list[str], options: SessionOptions) -> bool:
        """Whether the host has a copy. As in PopART, a combined velocity has no accumulator."""
        if name.startswith(reservedAccumPrefix()):
            is_combined = name.replace(reservedAccumPrefix(), reservedAcclPrefix(), 1) in state
            return not (is_combined or options.disableGradAccumulationTensorStreams)
        return not (name.startswith(STATE) and options.disableOptimizerStateTensorStreams)

    def _compile(self) -> None:
        weights = {name: self._host.values(name)[0] for name in self._host.of_model()}
        self._native = _native.PopartSession(self._graph, pack(weights), json.dumps(self._setup))
        self._types = dict(self._native.types())
        state = set(self._native.state_names())
        # Integers and what decides a shape are part of the program.
        self._compiled_in = (
            {}
            if self._setup["is_constant"]
            else {name: self._host.arrays[name] for name in weights if name not in state}
        )

    def getInfo(self, id: str) -> TensorInfo:
        """The type and shape that a tensor has in one micro-batch of one replica."""
        found = self._types.get(id) or self._types.get(id.removeprefix(reservedGradientPrefix()))
        if found is None:
            raise popart_exception(f"the session has no tensor '{id}'")
        shape = [length for length in found[1] if length is not None]
        if shape != found[1]:
            raise popart_exception(
                f"the shape of '{id}' depends on data, which PopART's interface cannot give"
            )
        return TensorInfo(np.dtype(found[0]), shape)

    def getAllTensorIds(self) -> set[str]:
        """The tensors that the session needs."""
        return set(self._types)

    getTensorIds = getAllTensorIds

    def initAnchorArrays(self) -> dict[str, Array]:
        """An array for each anchor, with axes for steps, micro-batches and replicas first."""
        infos = {name: self.getInfo(name) for name in self.dataFlow.anchors()}
        return {
            name: np.zeros(self._run.leading(self.dataFlow.art(name)) + info.shape(), info._dtype)
            for name, info in infos.items()
        }

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Compile now, and not in the first run."""
        with translated():
            self._native.prepare()

    def loadEngineAndConnectStreams(self) -> None:
        """It has no effect."""

    def run(self, stepio: IStepIO, debugName: str = "") -> None:
        """Run all steps. After a failure, the weights are those of the last whole step."""
        if not isinstance(stepio, IStepIO):
            raise popart_exception(
                "expected a PyStepIO or a PyStepIOCallback; custom programs are not supported"
            )
        run, flow, count = self._run, self.dataFlow, self._run.steps * self._run.accumulation
        needed = self._native.inputs()
        declared = {info.name for info in self._host.model.graph.input} - self._host.arrays.keys()
        if computed := [
            name for name in stepio._input_names() if name in self._types and name not in declared
        ]:
            raise popart_exception(
                f"'{computed[0]}' is given as an input, but the model stores or computes it"
            )
        sources = {name: self._source(stepio, name, count) for name in needed}
        sinks = [
            stepio._sink(
                name,
                self.getInfo(name),
                math.prod(run.leading(flow.art(name))) // run.replicas,
                run.replicas,
            )
            for name in flow.anchors()
        ]
        with translated():
            try:
                for index in range(count):
                    results = self._native.run(
                        [(name, pack_array(source(index))) for name, source in sources.items()],
                        index,
                    )
                    for name, sink, result in zip(flow.anchors(), sinks, results, strict=True):
                        if (row := run.row(flow.art(name), index)) is not None:
                            sink(row, unpack_value(result))
            except BaseException:
                self._native.abandon_step()
                raise

    def _source(self, stepio: IStepIO, name: str, count: int) -> Any:
        info, replicas = self.getInfo(name), self._run.replicas
        if replicas == 1 or self._host.metadata.get(f"{STREAM_MODE}/{name}") != "1":
            return stepio._source(name, info, count, replicas)
        shared = stepio._source(name, info, count, 1)
        return lambda index: np.broadcast_to(shared(index), [replicas, *info.shape()])

    def weightsFromHost(self) -> None:
        """Upload the host's weights and optimiser state."""
        with translated():
            if not all(
                self._host.arrays[name] is own or np.array_equal(self._host.arrays[name], own)
                for name, own in self._compiled_in.items()
            ):
                random = self._native.random_state()
                self._compile()
                self._native.set_random_state(random)
            self._host.upload(self._native, self._streamed)

    def weightsToHost(self) -> None:
        """Download them."""
        with translated():
            self._host.download(self._native, self._streamed)

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        """Copy the host's weights into the arrays."""
        self._host.read_into(weightsIo._weights)

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        """Copy the arrays into the host's weights."""
        if self._setup["is_constant"] and not weightsIo._weights.keys() <= set(self._streamed):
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
        arrays = HostWeights(modelProtoOrFilename, self.replicationFactor).arrays
        if ignoreWeightsInModelWithoutCorrespondingHostWeight:
            arrays = {name: array for name, array in arrays.items() if name in self._host.arrays}
        # A session that does not keep that state has no use for it.
        self.writeWeights(
            PyWeightsIO(
                {
                    name: array
                    for name, array in arrays.items()
                    if name in self._host.arrays or not name.startswith(STATE)
                }
            )
        )

    def modelToHost(self, filename: files.StrPath) -> None:
        """Download the weights and the optimiser's state, and save them in the model."""
        self.weightsToHost()
        self._host.save(filename)

    def updateExternallySavedTensorLocations(
        self, fromLocation: files.StrPath, toLocation: files.StrPath
    ) -> None:
        """Make ``modelToHost`` write another file in place of one with external data."""
        self._host.move(os.fspath(fromLocation), os.fspath(toLocation))

    def setRandomSeed(self, seedValue: int) -> None:
        """Start random ops and stochastic rounding again. Otherwise each session draws a seed."""
        self.setRNGState([seedValue, 0])

    def getRandomSeed(self) -> int:
        """The last seed."""
        return self.getRNGState()[0]

    def getRNGState(self) -> list[int]:
        """The seed, and the number of micro-batches since."""
        return [number % 2**64 for number in self._native.random_state()]

    def setRNGState(self, rngValue: list[int]) -> None:
        """Go on from what ``getRNGState`` gave."""
        with translated():
            self._native.set_random_state(
                [(int(number) + 2**63) % 2**64 - 2**63 for number in rngValue]
            )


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
        self._open(
            fnModel,
            dataFlow,
            inputShapeInfo,
            patterns,
            userOptions,
            {"loss": loss, "optimizer": optimizer._described()},
        )

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Take the values of an optimiser that differs only in those that are not constant."""
        with translated():
            self._native.set_optimizer(json.dumps(optimizer._described()))
        self._setup["request"]["training"]["optimizer"] = optimizer._described()
