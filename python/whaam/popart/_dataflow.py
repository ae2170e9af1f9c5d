"""What one call of ``session.run`` does, and which values it gives back.

A run has ``batchesPerStep`` steps. Each step has one or more micro-batches, and each micro-batch
runs on every replica. An *anchor* is a tensor whose values the run copies to the host.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from whaam.popart._enums import AnchorReturnTypeId, ExchangeStrategy, ReplicatedStreamMode, TileSet
from whaam.popart._errors import popart_exception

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
        kind = _KINDS.get(anchorReturnTypeString.upper())
        if kind is None:
            raise popart_exception(
                f"expected All, EveryN, Final or Sum, found '{anchorReturnTypeString}'"
            )
        # PopART has a second constructor without a period, in which the tile set comes second.
        period = None if isinstance(returnPeriod, TileSet) else returnPeriod
        if kind == AnchorReturnTypeId.EveryN:
            is_valid = period is not None and period >= 1
        else:
            is_valid = period is None
        if not is_valid:
            raise popart_exception(
                "EveryN needs a period above 0, and no other anchor type takes one"
            )
        self._kind = kind
        self._period = period or 0

    def id(self) -> AnchorReturnTypeId:
        """Which of the four kinds this is."""
        return self._kind

    def rp(self) -> int:
        """The return period of EveryN, and 0 for the other kinds."""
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
        shared_type = anchorReturnType or AnchorReturnType("All")
        self._anchors = dict.fromkeys([*anchorTensors, *anchorIds], shared_type)
        if isinstance(anchorTensors, Mapping):
            self._anchors.update(anchorTensors)
        self.setBatchesPerStep(batchesPerStep)

    def setBatchesPerStep(self, batchesPerStep: int) -> None:
        """Change the number of steps, for sessions that are made later."""
        if batchesPerStep < 1:
            raise popart_exception(f"batchesPerStep must be at least 1, found {batchesPerStep}")
        for name, return_type in self._anchors.items():
            period = return_type.rp()
            if period and batchesPerStep % period:
                raise popart_exception(
                    f"the period of '{name}', {period}, does not divide {batchesPerStep} steps"
                )
        self._steps = int(batchesPerStep)

    def batchesPerStep(self) -> int:
        """The number of steps in a run."""
        return self._steps

    def anchors(self) -> list[str]:
        """The anchors' names."""
        return list(self._anchors)

    def nAnchors(self) -> int:
        """The number of anchors."""
        return len(self._anchors)

    def isAnchored(self, id: str) -> bool:
        """Whether a tensor is an anchor."""
        return id in self._anchors

    def art(self, id: str) -> AnchorReturnType:
        """An anchor's return type."""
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
        # By identity, since members of different IntEnums are equal if their numbers are.
        given = [*settings, *named.values()]
        self._is_broadcast = any(setting is ReplicatedStreamMode.Broadcast for setting in given)


def stream_mode_key(input_name: str) -> str:
    """The key under which a model's metadata has an input's ``ReplicatedStreamMode``."""
    return f"__replicated_stream_mode/{input_name}"


@dataclass(frozen=True)
class RunShape:
    """How many micro-batches a run has, and where their anchors go in the program's arrays."""

    steps: int
    accumulation: int
    replicas: int

    @property
    def micro_batches(self) -> int:
        """How many micro-batches each replica runs."""
        return self.steps * self.accumulation

    def leading_axes(self, anchor: AnchorReturnType) -> list[int]:
        """The axes of an anchor's array before those of its tensor, without any of length 1."""
        lengths = [self.replicas]
        if anchor.id() in (AnchorReturnTypeId.All, AnchorReturnTypeId.EveryN):
            lengths = [self.steps // (anchor.rp() or 1), self.accumulation, self.replicas]
        return [length for length in lengths if length > 1]

    def rows(self, anchor: AnchorReturnType) -> int:
        """How many micro-batches' values of an anchor are kept."""
        return self.micro_batches // self._period(anchor)

    def row(self, anchor: AnchorReturnType, index: int) -> int | None:
        """The row that the micro-batch with this index fills, or None if its value is not kept."""
        periods_done, rest = divmod(index + 1, self._period(anchor))
        return None if rest else periods_done - 1

    def _period(self, anchor: AnchorReturnType) -> int:
        """Every how many micro-batches a value is kept."""
        if anchor.id() == AnchorReturnTypeId.All:
            return 1
        if anchor.id() == AnchorReturnTypeId.EveryN:
            # As in PopART, the period counts micro-batches and not steps.
            return anchor.rp()
        # The program itself adds up a Sum, so its last value is the one to keep, as for Final.
        return self.micro_batches
