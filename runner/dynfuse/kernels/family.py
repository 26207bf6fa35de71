"""What every kernel family offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from dynfuse.fusion.groups import Group
from dynfuse.ir.expr import Tensor
from dynfuse.kernels.code import Configuration, KernelCode
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import Target


class Family(ABC):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        self.group = group
        self.target = target
        #: The tensors that are ready in the prepare stage, and so can be packed there.
        self.constants = constants

    @abstractmethod
    def candidates(self) -> Iterable[Configuration]:
        """The configurations worth timing, the default first. Repeats are dropped."""

    @abstractmethod
    def write(self, writer: Writer, configuration: Configuration) -> KernelCode: ...
