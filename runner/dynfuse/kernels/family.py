"""What every kernel family offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from dynfuse.fusion.groups import Group
from dynfuse.kernels.code import Configuration, KernelCode
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import Target


class Family(ABC):
    def __init__(self, group: Group, target: Target) -> None:
        self.group = group
        self.target = target

    @abstractmethod
    def candidates(self) -> Iterable[Configuration]:
        """The configurations worth timing, the default first. Repeats are dropped."""

    @abstractmethod
    def write(self, writer: Writer, configuration: Configuration) -> KernelCode: ...
