"""Skinny products on a CPU, where a work-item takes a run of pairs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.lanes import ceil_div, round_up
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.skinny.common import SkinnyFamily

_WIDTH = 16
_BYTES_AHEAD = 2048
_PAIR_STEP = 4


@dataclass(frozen=True, kw_only=True)
class CpuStreamTiling:
    pairs: int


class CpuSkinny(SkinnyFamily[CpuStreamTiling]):
    def tilings(self) -> Iterator[CpuStreamTiling]:
        for per_unit in (4, 1, 16):
            pairs = ceil_div(sum(self.pair_counts), per_unit * self.target.compute_units)
            near = range(
                round_up(ceil_div(2 * pairs, 3), _PAIR_STEP), 4 * pairs // 3 + _PAIR_STEP, _PAIR_STEP
            )
            yield CpuStreamTiling(pairs=min(near, key=self._busiest_core))

    def _busiest_core(self, group_pairs: int) -> int:
        """Its work in pairs. A section's last work-group is padded, and each loads the vectors anew."""
        groups = sum(ceil_div(count, group_pairs) for count in self.pair_counts)
        return ceil_div(groups, self.target.compute_units) * (group_pairs + 1)

    def write(self, writer: Writer, tiling: CpuStreamTiling) -> KernelCode:
        sections = self.sections(writer, tiling.pairs)
        values = self.write_hooks(writer, sections, tiling.pairs, _WIDTH)
        defines = self.defines(_WIDTH)
        block = math.gcd(
            defines["PIECES"], *(each.group // _WIDTH for each in self.format.factors.values()), 4
        )
        defines |= {"BLOCK": block, "PIECE_BYTES": _WIDTH * self.format.bits // 8, "AHEAD": _BYTES_AHEAD}
        return writer.finish(
            "skinny/cpu.cl",
            Schedule(FamilyName.CONTRACTION, f"skinny cpu {2 * tiling.pairs} rows"),
            [Launch("run", sum(each.groups for each in sections), 1)],
            defines | {"THREADS": 1, "GROUP_PAIRS": tiling.pairs, "STEP": _PAIR_STEP},
            **values,
        )
