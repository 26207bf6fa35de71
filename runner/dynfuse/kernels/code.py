"""What a kernel family produces."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from dynfuse.fusion.groups import Group
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor

#: A family's tiling as plain data, which is opaque outside the family, and stored as JSON.
Configuration = Mapping[str, int]
#: Parts of a kernel's ranges of sizes. Each is known by the least and the most FLOPs that are done there.
Spans = tuple[tuple[int, int], ...]
#: A kernel's key is its problem's name, this, and the hash of its code.
CODE_FIELD = " code="
#: The name of that argument in a source.
FAULT_FLAGS = "faults"


@dataclass(frozen=True)
class Launch:
    """One entry point of a kernel's program, over a one-dimensional range."""

    entry: str
    groups: int
    group_size: int


@dataclass(frozen=True)
class SizeArgument:
    """A number that follows from the run-time sizes. An entry point takes these after its buffers."""

    value: int | float
    dtype: DType


class FamilyName(StrEnum):
    MAP = auto()
    ROW = auto()
    COLUMN = auto()
    WINDOW = auto()
    SCAN = auto()
    SORT = auto()
    CONTRACTION = auto()
    ATTENTION = auto()


@dataclass(frozen=True)
class Schedule:
    """How a kernel runs. As text: "contraction wgmma 128x256x64, split 2"."""

    family: FamilyName
    details: str
    #: Work-groups that one sum is divided among.
    splits: int = 1

    def __str__(self) -> str:
        return f"{self.family} {self.details}" + f", split {self.splits}" * (self.splits > 1)


class Role(Enum):
    """What an argument is to its kernel."""

    #: One of the group's tensors, or a constant as the prepare stage packed it for this kernel.
    TENSOR = auto()
    #: Partial sums, or a repacked operand.
    SCRATCH = auto()
    #: These two must be zero before the first run. The kernel leaves its counters at zero.
    COUNTERS = auto()
    FAULT_FLAGS = auto()


@dataclass(frozen=True)
class KernelCode:
    schedule: Schedule
    source: str
    launches: tuple[Launch, ...]
    arguments: Mapping[Tensor, Role]
    #: The message of each fault flag.
    faults: tuple[str, ...]
    #: Maps that lay constants out as this kernel wants them, to be run in the prepare stage.
    packs: tuple[Group, ...]
    #: Of the arithmetic that the group describes, what its algorithm does without.
    saved_flops: int = 0
    sizes: tuple[SizeArgument, ...] = ()
