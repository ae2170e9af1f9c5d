"""The ``onnx.backend`` interface. Only this module needs the package ``onnx``."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from whaam._errors import Error, InputError, OptionError
from whaam._model import ModelLike, load
from whaam._session import Session

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: ModelLike, **options: Any) -> None:
        model = load(model)
        self._inputs = [info.name for info in model.inputs]
        self._outputs = options.get("outputs") or [info.name for info in model.outputs]
        self._session = Session(model, **options)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take a dict, a list in the order of the inputs, or one array."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) > len(self._inputs):
                raise InputError(f"expected the inputs {self._inputs}, found {len(values)} values")
            inputs = dict(zip(self._inputs, values, strict=False))
        results = self._session.run(inputs)
        return namedtupledict("Outputs", self._outputs)(*(results[name] for name in self._outputs))


class _Whaam(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether ``device`` is "CPU", or "CUDA" on a machine where that works."""
        try:
            cls.run_node(onnx.helper.make_node("Identity", ["x"], ["y"]), [0.0], device)
        except Error:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: ModelLike, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether ``prepare`` would succeed."""
        try:
            cls.prepare(model, device, **kwargs)
        except Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelLike, device: str = "CPU", **kwargs: Any) -> _Prepared:
        """Compile ``model``. Keyword arguments are those of ``whaam.Session``."""
        kind = device.removesuffix(":0")
        if kind not in ("CPU", "CUDA"):
            raise OptionError(f"there is no device '{device}'; expected CPU or CUDA")
        # ONNX's test runner passes its own tolerances along.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return _Prepared(model, device=kind.lower(), **options)

    @classmethod
    def run_model(
        cls, model: ModelLike, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Compile ``model`` and run it once."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on arrays, in the opset ``opset_version`` or else the newest."""
        opset = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=False))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        declared = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in arrays.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = onnx.helper.make_graph([node], "node", declared, outputs)
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = _Whaam.is_compatible
prepare = _Whaam.prepare
run_model = _Whaam.run_model
run_node = _Whaam.run_node
supports_device = _Whaam.supports_device
