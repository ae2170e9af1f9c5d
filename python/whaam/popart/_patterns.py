"""Switches for PopART's patterns, which are its rewrites of a graph.

whaam has patterns of its own, which never change results. They stay on whatever the level is. Only
if a program switches a pattern off by name, so is the one of whaam's that does the same work.
"""

from collections.abc import Iterable

from whaam.popart._enums import PatternsLevel
from whaam.popart._errors import popart_exception

# PopART cannot compile a model without these, so it refuses to switch them off.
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


def _lowest_level_with(name: str) -> PatternsLevel:
    """The lowest level at which PopART has a pattern on."""
    if name in _MANDATORY:
        return PatternsLevel.Minimal
    if name in _OFF_BY_DEFAULT:
        return PatternsLevel.All
    return PatternsLevel.Default


def _switch(name: str) -> property:
    """A property that reads and sets whether a pattern is on."""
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
        # The patterns that were switched by name, which overrides the level.
        self._switched: dict[str, bool] = {}
        if isinstance(given, PatternsLevel):
            self._level = given
        else:
            self._level = PatternsLevel.NoPatterns
            self._switched = dict.fromkeys(given, True)
        self._checks = True

    def enablePattern(self, name: str, enabled: bool) -> "Patterns":
        """Switch a pattern on or off, and return ``self`` for the next call."""
        self._switched[name] = bool(enabled)
        return self

    def isPatternEnabled(self, name: str) -> bool:
        """Whether a pattern is on."""
        return self._switched.get(name, self._level >= _lowest_level_with(name))

    def enableRuntimeAsserts(self, enabled: bool) -> "Patterns":
        """Without them, a session accepts mandatory patterns that are switched off."""
        self._checks = enabled
        return self

    def _disabled(self) -> list[str]:
        """The patterns that were switched off by name."""
        disabled = [name for name, enabled in self._switched.items() if not enabled]
        mandatory = sorted(_MANDATORY.intersection(disabled))
        if self._checks and mandatory:
            raise popart_exception(
                f"the pattern {mandatory[0]} is mandatory and cannot be switched off"
            )
        return disabled

    InPlace = _switch("InPlace")
    OpToIdentity = _switch("OpToIdentity")
    PreUniRepl = _switch("PreUniRepl")
    PostNRepl = _switch("PostNRepl")
    SoftMaxGradDirect = _switch("SoftmaxGradDirect")
    NlllWithSoftMaxGradDirect = _switch("NlllWithSoftmaxGradDirect")
    SubtractArg1GradOp = _switch("SubtractArg1GradOp")
    MulArgGradOp = _switch("MulArgGradOp")
    MatMulOp = _switch("MatMulOp")
    MatMulLhsGradOp = _switch("MatMulLhsGradOp")
    MatMulRhsGradOp = _switch("MatMulRhsGradOp")
