"""What every kernel family offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import field
from typing import Generic, TypeVar

from dynfuse.fusion.groups import Group
from dynfuse.ir.expr import Tensor
from dynfuse.kernels.code import KernelCode
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import Target

#: A frozen dataclass of a family's choices. Its fields, integers and flags, are what a tuning stores.
TilingT = TypeVar("TilingT")
_Value = TypeVar("_Value")


def optional(default: _Value) -> _Value:
    """A tiling's field that is stored only where it differs, so that older tunings still match."""
    return field(default=default, metadata={"omitted": default})


class Family(ABC, Generic[TilingT]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        self.group = group
        self.target = target
        #: The tensors that are ready in the prepare stage, and so can be packed there.
        self.constants = constants

    @abstractmethod
    def candidates(self) -> Iterable[TilingT]:
        """The tilings worth timing, the default first. Repeats are dropped."""

    def alternatives(self) -> Iterable[TilingT]:
        """Others that work. A stored tuning may hold one that a cost model no longer favours."""
        return ()

    @abstractmethod
    def write(self, writer: Writer, tiling: TilingT) -> KernelCode: ...
