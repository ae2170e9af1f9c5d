"""Stand-ins for PopART's devices.

A program must acquire a device and hand it to its session. Whichever it asks for, it gets this
machine's cores. A ``DeviceInfo`` only remembers the request, for programs that read it back.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from whaam.popart._enums import (
    DeviceConnectionType,
    DeviceSelectionCriterion,
    DeviceType,
    SyncPattern,
)


@dataclass
class DeviceInfo:
    """Stands for the device that was asked for."""

    type: DeviceType
    numIpus: int = 1
    tilesPerIPU: int = 0
    id: int = 0
    isAttached: bool = True

    def attach(self) -> bool:
        """Mark the device as attached, which always succeeds."""
        self.isAttached = True
        return True

    tryAttachUntilTimeout = attach

    def detach(self) -> None:
        """Mark the device as detached. Its sessions go on working."""
        self.isAttached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def _device_from_options(kind: DeviceType, options: Mapping[str, Any]) -> DeviceInfo:
    ipus = int(options.get("numIPUs", 1))
    tiles = int(options.get("tilesPerIPU") or 0)
    return DeviceInfo(kind, ipus, tiles)


class DeviceManager:
    """Hands out devices. Every request succeeds at once."""

    def createCpuDevice(self) -> DeviceInfo:
        """The CPU."""
        return DeviceInfo(DeviceType.Cpu)

    def createIpuModelDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        """The CPU, in place of a model of IPUs."""
        return _device_from_options(DeviceType.IpuModel, options)

    def createSimDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        """The CPU, in place of a simulator."""
        return _device_from_options(DeviceType.Sim, options)

    def createOfflineIPUDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        """The CPU, in place of IPUs that are only compiled for."""
        return _device_from_options(DeviceType.OfflineIpu, options)

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        """The CPU, in place of real IPUs."""
        return DeviceInfo(DeviceType.Ipu, numIpus, tilesPerIpu)

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo:
        """The CPU, in place of the IPU with this id."""
        return DeviceInfo(DeviceType.Ipu, id=id)

    tryAcquireAvailableDevice = acquireAvailableDevice
    tryAcquireDeviceById = acquireDeviceById

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        """One device of the kind that is asked for."""
        return [DeviceInfo(deviceType, numIpus, tilesPerIPU)]

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """It has no effect."""
