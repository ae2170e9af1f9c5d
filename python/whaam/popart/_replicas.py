"""Groups of replicas, and weights that differ between them.

All replicas share a weight unless its ``VariableSettings`` divide them into groups. Each group then
trains a value of its own, and the weight's array has a first axis for the groups.
"""

from dataclasses import dataclass

from onnx import ModelProto

from whaam.popart._enums import CommGroupType, VariableRetrievalMode
from whaam.popart._errors import popart_exception

# A model's metadata has a weight's settings under these keys, each followed by "/" and its name.
_TYPE_KEY = "__comm_group_type"
_SIZE_KEY = "__comm_group_size"
_RETRIEVAL_KEY = "__variable_settings"


@dataclass
class CommGroup:
    """All replicas, neighbouring ones, evenly spaced ones, or each alone."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0


class VariableSettings:
    """Which replicas share a weight, and whose values are read back. Takes either or both."""

    def __init__(self, *settings: CommGroup | VariableRetrievalMode) -> None:
        self._group = CommGroup()
        self._mode = VariableRetrievalMode.OnePerGroup
        for setting in settings:
            if isinstance(setting, CommGroup):
                self._group = setting
            elif (
                isinstance(setting, VariableRetrievalMode)
                and setting is not VariableRetrievalMode.AllReduceReplicas
            ):
                self._mode = setting
            else:
                raise popart_exception(
                    f"expected a CommGroup, OnePerGroup or AllReplicas, found {setting!r}"
                )

    def getSharedVariableDomain(self) -> CommGroup:
        """The replicas that share a value."""
        return self._group

    def getRetrievalMode(self) -> VariableRetrievalMode:
        """Whose values are read back."""
        return self._mode

    def getRealGroupSize(self, replicaCount: int) -> int:
        """The number of replicas that share a value."""
        if self._group.type == CommGroupType.All:
            size = replicaCount
        elif self._group.type == CommGroupType.Ungrouped:
            size = 1
        else:
            size = self._group.replicaGroupSize
        if size < 1 or replicaCount % size:
            raise popart_exception(f"groups of {size} do not divide {replicaCount} replicas")
        return size

    def getGroupCount(self, replicaCount: int) -> int:
        """The number of different values."""
        return replicaCount // self.getRealGroupSize(replicaCount)

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        """The number of values that are read back."""
        if self._mode == VariableRetrievalMode.AllReplicas:
            return replicaCount
        return self.getGroupCount(replicaCount)

    def groups(self, replicaCount: int) -> list[list[int]]:
        """Each group's replicas, such as [[0, 1], [2, 3]], or [[0, 2], [1, 3]] if orthogonal."""
        size = self.getRealGroupSize(replicaCount)
        count = self.getGroupCount(replicaCount)
        if self._group.type == CommGroupType.Orthogonal:
            return [list(range(group, replicaCount, count)) for group in range(count)]
        return [list(range(group * size, (group + 1) * size)) for group in range(count)]

    def _write_metadata(self, model: ModelProto, weight: str) -> None:
        numbers = {
            _TYPE_KEY: self._group.type,
            _SIZE_KEY: self._group.replicaGroupSize,
            _RETRIEVAL_KEY: self._mode,
        }
        for key, number in numbers.items():
            model.metadata_props.add(key=f"{key}/{weight}", value=str(int(number)))

    @classmethod
    def _from_metadata(cls, metadata: dict[str, str], weight: str) -> "VariableSettings":
        """A weight's settings. Each number that is missing is 0, which is the default."""
        try:
            group_type = int(metadata.get(f"{_TYPE_KEY}/{weight}", 0))
            size = int(metadata.get(f"{_SIZE_KEY}/{weight}", 0))
            mode = int(metadata.get(f"{_RETRIEVAL_KEY}/{weight}", 0))
            return cls(CommGroup(CommGroupType(group_type), size), VariableRetrievalMode(mode))
        except ValueError as error:
            raise popart_exception(
                f"the variable settings of '{weight}' are malformed: {error}"
            ) from error
