"""PopART's optimisers. These classes check and hold their settings; whaam-popart has the formulas.

Each takes ``(value, isConst)`` pairs by name, as in ``SGD({"defaultLearningRate": (0.1, False)})``.
A value that is not constant may later change through ``updateOptimizerFromHost``. A default holds
for all weights, but for those that ``insertSpecific`` gives values of their own.
"""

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

# Programs pass infinity for "no bound", which JSON cannot hold, so this stands in for it.
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
# An optimiser keeps at most this many tensors of a weight's shape, besides its accumulator.
_MAX_MOMENTS = 3


class OptimizerValue:
    """A number, and whether ``updateOptimizerFromHost`` must leave it as it is."""

    def __init__(self, val: float = 0.0, isConst: bool = True) -> None:
        self._value = float(val)
        self._is_constant = bool(isConst)

    def val(self) -> float:
        """The number."""
        return self._value

    def isConst(self) -> bool:
        """Whether the number is constant."""
        return self._is_constant

    def _to_json(self) -> dict[str, Any]:
        return {"value": min(self._value, _LARGEST_FLOAT), "is_constant": self._is_constant}


GivenValues: TypeAlias = Mapping[str, tuple[float, bool] | OptimizerValue]
_Values: TypeAlias = dict[str, OptimizerValue]


@dataclass(frozen=True)
class OptimizerValueMap:
    """One setting, such as the learning rate, for each weight."""

    _default: OptimizerValue
    _specifics: _Values

    def get(self, id: str) -> OptimizerValue:
        """The value for a weight."""
        return self._specifics.get(id, self._default)

    def getDefault(self) -> OptimizerValue:
        """The value for the weights that have none of their own."""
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
        """Bound the joint norm of all weights' gradients."""
        return ClipNormSettings(None, maxNorm)

    def _to_json(self) -> dict[str, Any]:
        return {
            "weights": None if self.weightIds is None else list(self.weightIds),
            "max_norm": min(float(self.maxNorm), _LARGEST_FLOAT),
        }


def _checked_value(name: str, given: tuple[float, bool] | OptimizerValue) -> OptimizerValue:
    value = given if isinstance(given, OptimizerValue) else OptimizerValue(*given)
    number = value.val()
    # NaN fails each of these comparisons.
    if name in ("lossScaling", "velocityScaling"):
        is_valid = number > 0
        expected = "above 0"
    elif name in ("beta1", "beta2"):
        is_valid = 0 <= number < 1
        expected = "from 0 up to 1"
    else:
        is_valid = number >= 0
        expected = "at least 0"
    if not is_valid:
        raise popart_exception(f"{name} must be {expected}, found {number}")
    return value


def _default_key(name: str) -> str:
    """The key of a setting in a constructor's dict, such as "defaultLearningRate"."""
    # PopART makes this one exception.
    if name == "nesterov":
        return name
    return f"default{name[0].upper()}{name[1:]}"


def _type_name(data_type: DataType) -> str | None:
    """NumPy's name for the type of some state, or None if that is to be the weight's."""
    return None if data_type == DataType.UNDEFINED else TensorInfo(data_type, []).data_type_lcase()


def _values_to_json(values: _Values) -> dict[str, Any]:
    return {name: value._to_json() for name, value in values.items()}


class Optimizer:
    """The base of the optimisers. Each takes ``(value, isConst)`` pairs by name."""

    # The settings of a subclass, with PopART's defaults.
    _DEFAULTS: ClassVar[dict[str, float]]

    def __init__(
        self,
        given: GivenValues,
        rule: str,
        types: Sequence[DataType],
        clips: Sequence[ClipNormSettings],
        **modes: bool,
    ) -> None:
        """``types`` has the accumulator's and then the moments'. ``modes`` are the flags of the
        struct ``Structure`` in whaam-popart, which are off by default."""
        names_by_key = {_default_key(name): name for name in self._DEFAULTS}
        values = self._read_values(given, names_by_key | {"lossScaling": "lossScaling"})
        self._loss_scaling = values.pop("lossScaling", OptimizerValue(1))
        defaults = {name: OptimizerValue(number) for name, number in self._DEFAULTS.items()}
        self._defaults = defaults | values
        self._specifics: dict[str, _Values] = {}

        accumulator_type, *moment_types = [_type_name(data_type) for data_type in types]
        self._structure = {
            "rule": rule,
            "adds_decay_to_gradient": False,
            "is_tensorflow_variant": False,
            "scales_moments": False,
            "accumulator_type": accumulator_type,
            "moment_types": moment_types + [None] * (_MAX_MOMENTS - len(moment_types)),
            "clips": [clip._to_json() for clip in clips],
            **modes,
        }

    def _read_values(self, given: GivenValues, names_by_key: Mapping[str, str]) -> _Values:
        """The given values, checked, and under the names of their settings."""
        for key in given:
            if key not in names_by_key:
                raise popart_exception(
                    f"{type(self).__name__} has no value '{key}'; "
                    f"expected one of {list(names_by_key)}"
                )
        values = {}
        for key, value in given.items():
            values[names_by_key[key]] = _checked_value(names_by_key[key], value)
        return values

    def insertSpecific(self, id: str, values: GivenValues) -> None:
        """Give one weight its own values, under names without "default"."""
        if id in self._specifics:
            raise popart_exception(f"'{id}' already has specific values")
        names_by_key = {name: name for name in self._DEFAULTS}
        self._specifics[id] = self._defaults | self._read_values(values, names_by_key)

    def getLossScalingVal(self) -> float:
        """The stated loss scale."""
        return self._loss_scaling.val()

    def _value_map(self, name: str) -> OptimizerValueMap:
        specifics = {weight: values[name] for weight, values in self._specifics.items()}
        return OptimizerValueMap(self._defaults[name], specifics)

    def learningRates(self) -> OptimizerValueMap:
        """Each weight's learning rate."""
        return self._value_map("learningRate")

    def weightDecays(self) -> OptimizerValueMap:
        """Each weight's decay."""
        return self._value_map("weightDecay")

    def _to_json(self) -> dict[str, Any]:
        """What the struct ``Optimizer`` in whaam-popart reads."""
        return {
            "structure": self._structure,
            "loss_scaling": self._loss_scaling._to_json(),
            "defaults": _values_to_json(self._defaults),
            "specifics": {
                weight: _values_to_json(values) for weight, values in self._specifics.items()
            },
        }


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
        pyd: GivenValues,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
        debugContext: str = "sgd",
    ) -> None:
        rule = f"{accumulatorAndMomentum.name}Sgd"
        super().__init__(pyd, rule, [accumType, accl1Type], clip_norm_settings)

    def momentums(self) -> OptimizerValueMap:
        """Each weight's momentum."""
        return self._value_map("momentum")

    def dampenings(self) -> OptimizerValueMap:
        """For each weight, the share of the gradient that does not enter the velocity."""
        return self._value_map("dampening")

    def velocityScalings(self) -> OptimizerValueMap:
        """The factor that each weight's velocity is stored with."""
        return self._value_map("velocityScaling")

    def nesterov(self) -> OptimizerValueMap:
        """For each weight, a number above 0 if its momentum is Nesterov's."""
        return self._value_map("nesterov")


class ConstSGD(SGD):
    """Plain gradient descent whose values never change."""

    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
    ) -> None:
        values = {
            "defaultLearningRate": OptimizerValue(learning_rate, isConst=True),
            "defaultWeightDecay": OptimizerValue(weight_decay, isConst=True),
            "lossScaling": OptimizerValue(loss_scaling, isConst=True),
        }
        super().__init__(values, clip_norm_settings)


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
        values: GivenValues,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: str = "adam",
    ) -> None:
        super().__init__(
            values,
            mode.name,
            [accum_type, accl1_type, accl2_type],
            clip_norm_settings,
            adds_decay_to_gradient=weight_decay_mode == WeightDecayMode.L2Regularization,
            scales_moments=bool(scaled_optimizer_state),
        )

    def beta1s(self) -> OptimizerValueMap:
        """The decay rate of each weight's first moment."""
        return self._value_map("beta1")

    def beta2s(self) -> OptimizerValueMap:
        """The decay rate of each weight's second moment."""
        return self._value_map("beta2")

    def epss(self) -> OptimizerValueMap:
        """Each weight's epsilon, which keeps the update's divisor from zero."""
        return self._value_map("eps")

    def maxWeightNorms(self) -> OptimizerValueMap:
        """The bound on each weight's norm in Lamb's trust ratio."""
        return self._value_map("maxWeightNorm")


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
        values: GivenValues,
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
        super().__init__(
            values,
            mode.name,
            [accum_type, accl1_type, accl2_type, accl3_type],
            clip_norm_settings,
            adds_decay_to_gradient=weight_decay_mode == WeightDecayMode.L2Regularization,
            is_tensorflow_variant=bool(rmsprop_tf_variant),
        )

    def alphas(self) -> OptimizerValueMap:
        """The decay rate of each weight's moving averages."""
        return self._value_map("alpha")

    def momentums(self) -> OptimizerValueMap:
        """Each weight's momentum."""
        return self._value_map("momentum")

    def epss(self) -> OptimizerValueMap:
        """Each weight's epsilon, which keeps the update's divisor from zero."""
        return self._value_map("eps")
