"""What every kernel family offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from dynfuse.fusion.groups import Group
from dynfuse.ir.expr import Tensor
from dynfuse.kernels.code import Configuration, KernelCode, Spans
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import Target

#: A frozen dataclass of a family's choices. Its fields, integers and flags, are what a tuning stores.
TilingT = TypeVar("TilingT")


class Family(ABC, Generic[TilingT]):
    #: Whether it never repeats an element's stores, and so can take a group that overwrites what it reads.
    stores_once: ClassVar[bool] = False

    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        self.group = group
        self.target = target
        #: The tensors that are ready in the prepare stage, and so can be packed there.
        self.constants = constants

    @abstractmethod
    def candidates(self) -> Iterable[TilingT]:
        """The tilings worth timing, the default first."""

    @cached_property
    def offered(self) -> list[TilingT]:
        """The candidates, without repeats. With none, the family doesn't apply to the group."""
        return list(dict.fromkeys(self.candidates()))

    def variants(self) -> Mapping[TilingT, Spans]:
        """The candidates that replace the default at some run-time sizes."""
        return {}

    @property
    def is_preferred(self) -> bool:
        """Whether it takes a group that it has tilings for. If not, only a stored tiling selects it."""
        return True

    def accepts(self, tiling: TilingT) -> bool:
        """Whether it gives right results. A stored tiling may be stale, or edited by hand."""
        return tiling in self.offered

    def tiling_from(self, stored: Configuration) -> TilingT | None:
        """None unless the stored fields make a tiling that it accepts. One with a default may be missing."""
        if not self.offered:
            return None
        default: Any = self.offered[0]
        types: dict[str, Any] = {each.name: each.type for each in fields(default)}
        required = {each.name for each in fields(default) if each.default is MISSING}
        if not required <= stored.keys() <= types.keys():
            return None
        tiling: TilingT = type(default)(**{name: types[name](value) for name, value in stored.items()})
        return tiling if self.accepts(tiling) else None

    @abstractmethod
    def write(self, writer: Writer, tiling: TilingT) -> KernelCode: ...
