"""PopART's optimisers. Their formulas are in the native module."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from whaam.popart._enums import (
    AdamMode,
    AdaptiveMode,
    DataType,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)
from whaam.popart._errors import popart_exception
from whaam.popart._tensors import TensorInfo

_LARGEST = float(np.finfo(np.float32).max)
_SHARES = ("beta1", "beta2")
_POSITIVE = ("lossScaling", "velocityScaling")


class OptimizerValue:
    """A number, and whether ``updateOptimizerFromHost`` must leave it as it is."""

    def __init__(self, val: float = 0.0, isConst: bool = True) -> None:
        self._pair = float(val), bool(isConst)

    def val(self) -> float:
        """The number."""
        return self._pair[0]

    def isConst(self) -> bool:
        """Whether it is constant."""
        return self._pair[1]


Given: TypeAlias = Mapping[str, tuple[float, bool] | OptimizerValue]
_Values: TypeAlias = dict[str, OptimizerValue]


@dataclass(frozen=True)
class OptimizerValueMap:
    """One setting, for each weight."""

    _default: OptimizerValue
    _specifics: _Values

    def get(self, id: str) -> OptimizerValue:
        """That of a weight."""
        return self._specifics.get(id, self._default)

    def getDefault(self) -> OptimizerValue:
        """That of the weights without their own."""
        return self._default


@dataclass
class ClipNormSettings:
    """Bounds the joint norm of these weights' gradients."""

    weightIds: Sequence[str] | None
    maxNorm: float

    @staticmethod
    def clipWeights(weightIds: Sequence[str], maxNorm: float) -> "ClipNormSettings":
        """The same as the constructor."""
        return ClipNormSettings(weightIds, maxNorm)

    @staticmethod
    def clipAllWeights(maxNorm: float) -> "ClipNormSettings":
        """Bound that of all weights."""
        return ClipNormSettings(None, maxNorm)


def _checked(name: str, given: tuple[float, bool] | OptimizerValue) -> OptimizerValue:
    value = given if isinstance(given, OptimizerValue) else OptimizerValue(*given)
    number = value.val()
    if (
        math.isnan(number)
        or number < 0
        or (number == 0 and name in _POSITIVE)
        or (number >= 1 and name in _SHARES)
    ):
        bounds = (
            "above 0"
            if name in _POSITIVE
            else "from 0 up to 1"
            if name in _SHARES
            else "at least 0"
        )
        raise popart_exception(f"{name} must be {bounds}, found {number}")
    return value


def _plain(value: OptimizerValue) -> tuple[float, bool]:
    return min(value.val(), _LARGEST), value.isConst()


class Optimizer:
    """The base of the optimisers. Each takes ``(value, isConst)`` pairs by name."""

    _DEFAULTS: ClassVar[dict[str, float]]

    def __init__(
        self,
        given: Given,
        rule: str,
        types: Sequence[DataType],
        clips: Sequence[ClipNormSettings],
        **modes: bool,
    ) -> None:
        keys = {
            name if name == "nesterov" else f"default{name[0].upper()}{name[1:]}": name
            for name in self._DEFAULTS
        }
        defaults = {name: OptimizerValue(number) for name, number in self._DEFAULTS.items()}
        self._defaults = (
            defaults
            | {"lossScaling": OptimizerValue(1)}
            | self._read(given, keys | {"lossScaling": "lossScaling"})
        )
        self._loss_scaling = self._defaults.pop("lossScaling")
        self._specifics: dict[str, _Values] = {}
        names = [
            None if own == DataType.UNDEFINED else TensorInfo(own, []).data_type_lcase()
            for own in types
        ]
        self._form = (
            {"is_l2": False, "is_tf": False, "is_scaled": False}
            | modes
            | {
                "rule": rule,
                "types": names + [None] * (4 - len(names)),
                "clips": [
                    {
                        "weights": None if own.weightIds is None else list(own.weightIds),
                        "largest": min(float(own.maxNorm), _LARGEST),
                    }
                    for own in clips
                ],
            }
        )

    def _read(self, given: Given, names: Mapping[str, str]) -> _Values:
        if unknown := [key for key in given if key not in names]:
            raise popart_exception(
                f"{type(self).__name__} has no value '{unknown[0]}'; expected one of {list(names)}"
            )
        return {names[key]: _checked(names[key], value) for key, value in given.items()}

    def insertSpecific(self, id: str, values: Given) -> None:
        """Give one weight its own values, under names without "default"."""
        if id in self._specifics:
            raise popart_exception(f"'{id}' already has specific values")
        self._specifics[id] = self._defaults | self._read(
            values, {name: name for name in self._DEFAULTS}
        )

    def getLossScalingVal(self) -> float:
        """The stated loss scale."""
        return self._loss_scaling.val()

    def _of_all(self, name: str) -> OptimizerValueMap:
        return OptimizerValueMap(
            self._defaults[name], {id: own[name] for id, own in self._specifics.items()}
        )

    def learningRates(self) -> OptimizerValueMap:
        """Each weight's learning rate."""
        return self._of_all("learningRate")

    def weightDecays(self) -> OptimizerValueMap:
        """Each weight's decay."""
        return self._of_all("weightDecay")

    def _described(self) -> dict[str, Any]:
        def plain(values: _Values) -> dict[str, tuple[float, bool]]:
            return {name: _plain(value) for name, value in values.items()}

        return {
            "form": self._form,
            "loss_scaling": _plain(self._loss_scaling),
            "defaults": plain(self._defaults),
            "specifics": {id: plain(own) for id, own in self._specifics.items()},
        }


def _getter(name: str) -> Any:
    def get(self: Optimizer) -> OptimizerValueMap:
        return self._of_all(name)

    get.__doc__ = f"Each weight's {name}."
    return get


class SGD(Optimizer):
    """Gradient descent with momentum, whose first step is dampened too."""

    _DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "momentum": 0,
        "dampening": 0,
        "velocityScaling": 1,
        "nesterov": 0,
    }

    def __init__(
        self,
        pyd: Given,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
        debugContext: str = "sgd",
    ) -> None:
        super().__init__(
            pyd, f"{accumulatorAndMomentum.name}Sgd", [accumType, accl1Type], clip_norm_settings
        )

    momentums, dampenings = _getter("momentum"), _getter("dampening")
    velocityScalings, nesterov = _getter("velocityScaling"), _getter("nesterov")


class ConstSGD(SGD):
    """Plain gradient descent whose values never change."""

    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
    ) -> None:
        numbers = {
            "defaultLearningRate": learning_rate,
            "defaultWeightDecay": weight_decay,
            "lossScaling": loss_scaling,
        }
        super().__init__(
            {name: (number, True) for name, number in numbers.items()}, clip_norm_settings
        )


class Adam(Optimizer):
    """Adam, AdaMax and Lamb."""

    _DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10,
    }

    def __init__(
        self,
        values: Given,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: str = "adam",
    ) -> None:
        is_l2 = weight_decay_mode == WeightDecayMode.L2Regularization
        super().__init__(
            values,
            mode.name,
            [accum_type, accl1_type, accl2_type],
            clip_norm_settings,
            is_l2=is_l2,
            is_scaled=bool(scaled_optimizer_state),
        )

    beta1s, beta2s = _getter("beta1"), _getter("beta2")
    epss, maxWeightNorms = _getter("eps"), _getter("maxWeightNorm")


class Adaptive(Optimizer):
    """AdaGrad, RMSProp and AdaDelta. Unlike PopART's, it can clip."""

    _DEFAULTS: ClassVar = {
        "learningRate": 0.01,
        "weightDecay": 0,
        "alpha": 0.99,
        "momentum": 0,
        "eps": 1e-6,
    }

    def __init__(
        self,
        values: Given,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
        debugContext: str = "adaptive",
        *,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
    ) -> None:
        if rmsprop_tf_variant and mode not in (AdaptiveMode.RMSProp, AdaptiveMode.CenteredRMSProp):
            raise popart_exception(f"rmsprop_tf_variant needs a mode of RMSProp, found {mode.name}")
        is_l2 = weight_decay_mode == WeightDecayMode.L2Regularization
        super().__init__(
            values,
            mode.name,
            [accum_type, accl1_type, accl2_type, accl3_type],
            clip_norm_settings,
            is_l2=is_l2,
            is_tf=bool(rmsprop_tf_variant),
        )

    alphas, momentums, epss = _getter("alpha"), _getter("momentum"), _getter("eps")
