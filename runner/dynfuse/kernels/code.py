"""What a kernel family produces."""

from collections.abc import Mapping
from dataclasses import dataclass

from dynfuse.fusion.groups import Group
from dynfuse.ir.expr import Tensor

#: A family's tunable choices, such as tile sizes. Opaque outside the family, and stored as JSON.
Configuration = Mapping[str, int]

#: Marks PTX that needs the target sm_90a. The driver compiles for sm_90, so these instructions pass
#: through it as comments, and the runtime uncomments them in the PTX and builds that.
HOPPER_MARK = "//90a "
#: A PTX comment, followed by how many work-groups should fit a compute unit. OpenCL C can't say so, and the
#: runtime turns it into the directive that does.
RESIDENT_MARK = "//resident "


@dataclass(frozen=True)
class Launch:
    """One entry point of a kernel's program, over a one-dimensional range."""

    entry: str
    groups: int
    group_size: int


@dataclass(frozen=True)
class KernelCode:
    schedule: str
    source: str
    launches: tuple[Launch, ...]
    arguments: tuple[Tensor, ...]
    #: The arguments that hold partial results.
    scratch: tuple[Tensor, ...]
    #: The arguments that must be zero before the first run. The kernel leaves counters at zero.
    state: tuple[Tensor, ...]
    #: The argument with a flag for each of `faults`.
    fault_flags: Tensor | None
    faults: tuple[str, ...]
    #: Maps that lay constants out as this kernel wants them, to be run in the prepare stage.
    packs: tuple[Group, ...]
