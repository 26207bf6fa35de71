"""What a kernel family produces."""

from collections.abc import Mapping
from dataclasses import dataclass

#: A family's tunable choices, such as tile sizes. Opaque outside the family, and stored as JSON.
Configuration = Mapping[str, int]

#: Marks PTX that needs the target sm_90a. The driver compiles for sm_90, so these instructions pass
#: through it as comments, and the runtime uncomments them in the PTX and builds that.
HOPPER_MARK = "//90a "


@dataclass(frozen=True)
class Launch:
    """One entry point of a kernel's program, over a one-dimensional range."""

    entry: str
    groups: int
    group_size: int
