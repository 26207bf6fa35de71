"""The tensor cores' instructions, as data. `emit/ptx.cl` writes and emulates any of them.

All have the same layouts in bytes. Each sums 32 bytes of K, and lane 4r + c of a warp holds columns 2c and
2c + 1 of rows r and r + 8, in each block of 16 by 8 results.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dynfuse.ir.codes import CodeFormat
from dynfuse.ir.dtypes import DType
from dynfuse.target import Target, TargetName

#: The first driver whose compiler writes version 8.4 of PTX.
_PTX_8_4 = 550


@dataclass(frozen=True, kw_only=True)
class MatrixInstruction:
    #: `mma` is a warp's and reads registers. `wgmma` is four warps', and reads local memory.
    name: TargetName
    #: The operands' types, as PTX names them.
    a: str
    b: str
    k: int
    accumulator: DType = DType.F32
    #: Whether its tiles may be contiguous along M or N, and not only along K.
    reads_mn_major: bool = False
    #: Its sums keep only about 14 bits, so each few must be promoted: added to f32 sums by other means.
    has_narrow_sums: bool = False
    least_capability: tuple[int, int] = (8, 0)
    least_driver: int = 0

    @property
    def m(self) -> int:
        return 64 if self.name is TargetName.WGMMA else 16

    @property
    def sum_type(self) -> str:
        return "f32" if self.accumulator.is_float else "s32"

    @property
    def types(self) -> str:
        """As they follow its shape."""
        return f"{self.sum_type}.{self.a}.{self.b}"


_MMA, _WGMMA = TargetName.MMA, TargetName.WGMMA


def _entries(names: Sequence[TargetName], *pairs: str, **traits: Any) -> Iterator[MatrixInstruction]:
    for name, (a, b) in itertools.product(names, map(str.split, pairs)):
        yield MatrixInstruction(name=name, a=a, b=b, **traits)


_FP8 = ("e4m3 e4m3", "e4m3 e5m2", "e5m2 e4m3", "e5m2 e5m2")
MATRIX_INSTRUCTIONS = {
    (each.name, each.a, each.b): each
    for each in (
        *_entries([_MMA, _WGMMA], "tf32 tf32", k=8),
        *_entries([_MMA, _WGMMA], "f16 f16", "bf16 bf16", k=16, reads_mn_major=True),
        *_entries([_MMA, _WGMMA], "s8 s8", "u8 u8", k=32, accumulator=DType.I32),
        *_entries([_MMA], "s8 u8", "u8 s8", k=32, accumulator=DType.I32),
        *_entries([_WGMMA], "s8 u8", "u8 s8", k=32, accumulator=DType.I32, least_driver=_PTX_8_4),
        *_entries([_MMA], *_FP8, k=32, has_narrow_sums=True, least_capability=(8, 9), least_driver=_PTX_8_4),
        *_entries([_WGMMA], *_FP8, k=32, has_narrow_sums=True),
    )
}
MN_MAJOR_TYPES = {each.a for each in MATRIX_INSTRUCTIONS.values() if each.reads_mn_major}


def ptx_type(elements: DType | CodeFormat) -> str:
    """As an operand. The others have the same names there."""
    return {"f32": "tf32", "i8": "s8"}.get(elements, str(elements))


def instruction_for(target: Target, a: DType | CodeFormat, b: DType | CodeFormat) -> MatrixInstruction | None:
    found = MATRIX_INSTRUCTIONS.get((target.name, ptx_type(a), ptx_type(b)))
    if found and target.capability >= found.least_capability and target.driver >= found.least_driver:
        return found
    return None
