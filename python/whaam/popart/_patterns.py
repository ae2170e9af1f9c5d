"""Switches for PopART's patterns. whaam's own never change results, so levels do not bind them."""

from collections.abc import Iterable

from whaam.popart._enums import PatternsLevel
from whaam.popart._errors import popart_exception

_MANDATORY = frozenset(
    [
        "AllReduceToIdentity",
        "Atan2Arg0GradOp",
        "Atan2Arg1GradOp",
        "ConvDataGrad",
        "ConvFlipWeightsGradOp",
        "ConvTranspose",
        "CosGradOp",
        "CoshOp",
        "DivArg0GradOp",
        "DivArg1GradOp",
        "ExpGradOp",
        "Expm1GradOp",
        "FmodArg0GradOp",
        "Log1pGradOp",
        "LogGradOp",
        "LoopScanOut",
        "MatMulLhsGradOp",
        "MatMulOp",
        "MatMulRhsGradOp",
        "MulArgGradOp",
        "PowArg0GradOp",
        "PowArg1GradOp",
        "ReciprocalGradOp",
        "ScanToLoop",
        "SqrtGradOp",
        "SubtractArg1GradOp",
    ]
)
_OFF_BY_DEFAULT = frozenset(
    ["LSTMOp", "Slice2SliceSubsample", "SplitGather", "TiedGather", "TiedGatherAccumulate"]
)


def _switch(name: str) -> property:
    return property(
        lambda self: self.isPatternEnabled(name),
        lambda self, enabled: self.enablePattern(name, enabled),
    )


class Patterns:
    """A level, or the names of the patterns that are on."""

    def __init__(
        self,
        level: PatternsLevel | Iterable[str] = PatternsLevel.Default,
        *,
        patterns: Iterable[str] | None = None,
    ) -> None:
        given = level if patterns is None else patterns
        self._level = given if isinstance(given, PatternsLevel) else PatternsLevel.NoPatterns
        self._switched = {} if isinstance(given, PatternsLevel) else dict.fromkeys(given, True)
        self._checks = True

    def enablePattern(self, name: str, enabled: bool) -> "Patterns":
        """Switch one. Switching it off also stops any of whaam's that does its work."""
        self._switched[name] = bool(enabled)
        return self

    def isPatternEnabled(self, name: str) -> bool:
        """Whether it is on."""
        is_usual = name not in _OFF_BY_DEFAULT
        lowest = (
            PatternsLevel.Minimal
            if name in _MANDATORY
            else PatternsLevel.Default
            if is_usual
            else PatternsLevel.All
        )
        return self._switched.get(name, self._level >= lowest)

    def enableRuntimeAsserts(self, enabled: bool) -> "Patterns":
        """Without them, a session accepts mandatory patterns that are switched off."""
        self._checks = enabled
        return self

    def _disabled(self) -> list[str]:
        disabled = [name for name, enabled in self._switched.items() if not enabled]
        if self._checks and (mandatory := sorted(_MANDATORY.intersection(disabled))):
            raise popart_exception(
                f"the pattern {mandatory[0]} is mandatory and cannot be switched off"
            )
        return disabled

    InPlace, OpToIdentity = _switch("InPlace"), _switch("OpToIdentity")
    PreUniRepl, PostNRepl = _switch("PreUniRepl"), _switch("PostNRepl")
    SoftMaxGradDirect = _switch("SoftmaxGradDirect")
    NlllWithSoftMaxGradDirect = _switch("NlllWithSoftmaxGradDirect")
    SubtractArg1GradOp, MulArgGradOp = _switch("SubtractArg1GradOp"), _switch("MulArgGradOp")
    MatMulOp = _switch("MatMulOp")
    MatMulLhsGradOp, MatMulRhsGradOp = _switch("MatMulLhsGradOp"), _switch("MatMulRhsGradOp")
