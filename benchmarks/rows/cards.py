"""NVIDIA cards without `wgmma`, whose limits an H100 can take on."""

from dataclasses import replace
from enum import StrEnum, auto

from dynfuse.errors import DeviceError
from dynfuse.runtime import Device
from dynfuse.target import Target, TargetName


class Card(StrEnum):
    A100 = auto()
    RTX4090 = auto()

    @property
    def local_memory(self) -> int:
        return {Card.A100: 163 << 10, Card.RTX4090: 99 << 10}[self]

    @property
    def capability(self) -> tuple[int, int]:
        return {Card.A100: (8, 0), Card.RTX4090: (8, 9)}[self]

    def target_on(self, device: Device) -> Target:
        """`mma` with this card's local memory and instructions. The plan fills the real compute units."""
        target = device.target(TargetName.MMA)
        if target.emulated or target.local_memory < self.local_memory:
            needs = f"tensor cores and {self.local_memory >> 10} KB of local memory"
            raise DeviceError(f"{device.name} can't stand in for the {self}, which has {needs}")
        return replace(target, local_memory=self.local_memory, capability=self.capability)
