"""Groups of replicas, and weights that differ between them."""

from dataclasses import dataclass

from onnx import ModelProto

from whaam.popart._enums import CommGroupType, VariableRetrievalMode
from whaam.popart._errors import popart_exception

# A model's metadata has these before a slash and the weight's name.
_KEYS = ("__comm_group_type", "__comm_group_size", "__variable_settings")


@dataclass
class CommGroup:
    """All replicas, neighbouring ones, evenly spaced ones, or each alone."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0


class VariableSettings:
    """Which replicas share a weight, and whose values are read back. Takes either or both."""

    def __init__(self, *settings: CommGroup | VariableRetrievalMode) -> None:
        self._group, self._mode = CommGroup(), VariableRetrievalMode.OnePerGroup
        for setting in settings:
            if isinstance(setting, CommGroup):
                self._group = setting
            elif setting is VariableRetrievalMode.AllReduceReplicas or not isinstance(
                setting, VariableRetrievalMode
            ):
                raise popart_exception(
                    f"expected a CommGroup, OnePerGroup or AllReplicas, found {setting!r}"
                )
            else:
                self._mode = setting

    def getSharedVariableDomain(self) -> CommGroup:
        """The replicas that share a value."""
        return self._group

    def getRetrievalMode(self) -> VariableRetrievalMode:
        """Whose values are read back."""
        return self._mode

    def getRealGroupSize(self, replicaCount: int) -> int:
        """The number of replicas that share a value."""
        sizes = {CommGroupType.All: replicaCount, CommGroupType.Ungrouped: 1}
        size = sizes.get(self._group.type, self._group.replicaGroupSize)
        if size < 1 or replicaCount % size:
            raise popart_exception(f"groups of {size} do not divide {replicaCount} replicas")
        return size

    def getGroupCount(self, replicaCount: int) -> int:
        """The number of different values."""
        return replicaCount // self.getRealGroupSize(replicaCount)

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        """The number of values that are read back."""
        return (
            replicaCount
            if self._mode == VariableRetrievalMode.AllReplicas
            else self.getGroupCount(replicaCount)
        )

    def groups(self, replicaCount: int) -> list[list[int]]:
        """The replicas of each group."""
        size, count = self.getRealGroupSize(replicaCount), self.getGroupCount(replicaCount)
        if self._group.type == CommGroupType.Orthogonal:
            return [list(range(group, replicaCount, count)) for group in range(count)]
        return [list(range(group * size, (group + 1) * size)) for group in range(count)]

    def _record(self, model: ModelProto, weight: str) -> None:
        numbers = (self._group.type, self._group.replicaGroupSize, self._mode)
        for key, number in zip(_KEYS, numbers, strict=True):
            model.metadata_props.add(key=f"{key}/{weight}", value=str(int(number)))

    @classmethod
    def _recorded(cls, metadata: dict[str, str], weight: str) -> "VariableSettings":
        try:
            kind, size, mode = (int(metadata.get(f"{key}/{weight}", 0)) for key in _KEYS)
            return cls(CommGroup(CommGroupType(kind), size), VariableRetrievalMode(mode))
        except ValueError as error:
            raise popart_exception(
                f"the variable settings of '{weight}' are malformed: {error}"
            ) from error
