"""What goes into a run and what comes out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from whaam.popart._enums import AnchorReturnTypeId, ExchangeStrategy, ReplicatedStreamMode, TileSet
from whaam.popart._errors import popart_exception

# A model's metadata has this before a slash and the input's name.
STREAM_MODE = "__replicated_stream_mode"
_KINDS = {kind.name.upper(): kind for kind in AnchorReturnTypeId}


class AnchorReturnType:
    """Which micro-batches' values a run gives: "All", "EveryN", "Final" or "Sum"."""

    def __init__(
        self,
        anchorReturnTypeString: str,
        returnPeriod: int | None = None,
        tileSet: TileSet | ExchangeStrategy = TileSet.Compute,
        exchangeStrategy: ExchangeStrategy = ExchangeStrategy.JustInTime,
    ) -> None:
        if (name := anchorReturnTypeString.upper()) not in _KINDS:
            raise popart_exception(
                f"expected All, EveryN, Final or Sum, found '{anchorReturnTypeString}'"
            )
        # Without a period, the placement may follow the name at once.
        period = None if isinstance(returnPeriod, TileSet) else returnPeriod
        if (name == "EVERYN") != (period is not None) or (period is not None and period < 1):
            raise popart_exception(
                "EveryN needs a period above 0, and no other anchor type takes one"
            )
        self._kind, self._period = _KINDS[name], period or 0

    def id(self) -> AnchorReturnTypeId:
        """The kind."""
        return self._kind

    def rp(self) -> int:
        """The period of EveryN."""
        return self._period


class DataFlow:
    """The steps of one run, and its anchors: a dict of their types, or a list that shares one."""

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] = (),
    ) -> None:
        self._anchors = dict.fromkeys(
            [*anchorTensors, *anchorIds], anchorReturnType or AnchorReturnType("All")
        )
        if isinstance(anchorTensors, Mapping):
            self._anchors.update(anchorTensors)
        self.setBatchesPerStep(batchesPerStep)

    def setBatchesPerStep(self, batchesPerStep: int) -> None:
        """Change the number of steps, for sessions that are made later."""
        if batchesPerStep < 1:
            raise popart_exception(f"batchesPerStep must be at least 1, found {batchesPerStep}")
        for name, own in self._anchors.items():
            if own.rp() and batchesPerStep % own.rp():
                raise popart_exception(
                    f"the period of '{name}', {own.rp()}, does not divide {batchesPerStep} steps"
                )
        self._steps = int(batchesPerStep)

    def batchesPerStep(self) -> int:
        """The number of steps."""
        return self._steps

    def anchors(self) -> list[str]:
        """The anchors' names."""
        return list(self._anchors)

    def nAnchors(self) -> int:
        """Their number."""
        return len(self._anchors)

    def isAnchored(self, id: str) -> bool:
        """Whether a tensor is one."""
        return id in self._anchors

    def art(self, id: str) -> AnchorReturnType:
        """An anchor's type."""
        if id not in self._anchors:
            raise popart_exception(f"'{id}' is not an anchor")
        return self._anchors[id]


class InputSettings:
    """With ``ReplicatedStreamMode.Broadcast``, all replicas get the same data."""

    def __init__(
        self,
        *settings: TileSet | ExchangeStrategy | ReplicatedStreamMode,
        **named: TileSet | ExchangeStrategy | ReplicatedStreamMode,
    ) -> None:
        self._is_broadcast = any(
            own is ReplicatedStreamMode.Broadcast for own in [*settings, *named.values()]
        )


@dataclass(frozen=True)
class Run:
    """The micro-batches of one run."""

    steps: int
    accumulation: int
    replicas: int

    def leading(self, anchor: AnchorReturnType) -> list[int]:
        """The axes before those of an anchor's tensor. Any of length 1 is left out."""
        lengths = [self.replicas]
        if anchor.id() in (AnchorReturnTypeId.All, AnchorReturnTypeId.EveryN):
            lengths = [self.steps // (anchor.rp() or 1), self.accumulation, self.replicas]
        return [length for length in lengths if length > 1]

    def row(self, anchor: AnchorReturnType, index: int) -> int | None:
        """Where a micro-batch's value goes among those of the anchor, if it is kept.

        As in PopART, a period counts micro-batches.
        """
        periods = {AnchorReturnTypeId.All: 1, AnchorReturnTypeId.EveryN: anchor.rp()}
        row, rest = divmod(index + 1, periods.get(anchor.id(), self.steps * self.accumulation))
        return None if rest else row - 1
