"""Skinny products on a CPU, where a work-item takes a run of pairs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.ir.bounded import highest, lowest
from dynfuse.ir.dtypes import DType
from dynfuse.ir.quantized import NIBBLES
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.lanes import ceil_div, round_up
from dynfuse.kernels.emit.storage import as_bits, decode
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.skinny.common import SkinnyFamily

#: The vectors whose sums with a pair of rows stay in registers.
_TILE = 4
#: More would leave the second-level cache, or strain the stack.
_HELD_BYTES = 192 << 10
_LONGEST_BLOCK = 8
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

    @property
    def _width(self) -> int:
        """That of a register. Nibbles are multiplied as shorts, of which OpenCL has vectors of 16 at most."""
        if self.format.bits == 4:
            return 8 if self.k >= 8 * NIBBLES else 4
        return 16 if self.target.native_floats >= 16 else 8

    def _blocks(self) -> dict[str, int]:
        """A block's pieces are summed before they are scaled, so in each lane they lie in one span."""
        pieces = self.padded_k // self._width
        span = math.gcd(*(each.group for each in self.format.factors.values()))
        block = NIBBLES if self.format.bits == 4 else math.gcd(pieces, span // self._width, _LONGEST_BLOCK)
        defines = {"BLOCK": block, "BLOCKS": ceil_div(pieces, block)}
        defines["BLOCK_BYTES"] = block * self._width * self.format.bits // 8
        if span:
            spans = ceil_div(self.k, span)
            defines |= {"SPAN": span, "SPANS": spans, "SPAN_PIECES": ceil_div(spans, self._width)}
        if self.format.bits == 4:
            defines["LIMBS"] = 1 if self.node.operand_dtype.is_half else 2
        return defines

    def write(self, writer: Writer, tiling: CpuStreamTiling) -> KernelCode:
        sections, width, most = self.sections(writer, tiling.pairs), self._width, highest(self.vectors)
        values = self.write_hooks(writer, sections, tiling.pairs, width)
        room = max(_HELD_BYTES // (self.padded_k * DType.F32.itemsize), 1)
        tile = min(most, room, _TILE)
        least = 1 if self.node.work_varies else lowest(self.vectors)
        tile_rows = {count % tile or tile for count in range(least, most + 1)} | {tile}
        defines = {"THREADS": 1, "GROUP_PAIRS": tiling.pairs, "STEP": _PAIR_STEP, "AHEAD": _BYTES_AHEAD}
        defines |= {"TILE": tile, "HELD": min(most, room // tile * tile)}
        if self.format.bits == 4:
            writer.helper("multiply_pairs", "multiply_pairs", width=width)

        def widened(dtype: DType) -> str:
            """The C that makes floats of `stored`."""
            value = decode(writer, as_bits("stored", dtype, width), dtype, width)
            return value if dtype.is_float else f"convert_float{width}({value})"

        stored = {"weight": self.format.dtype} | {name: x.dtype for name, x in self.format.factors.items()}
        return writer.finish(
            "skinny/cpu.cl",
            Schedule(FamilyName.CONTRACTION, f"skinny cpu {2 * tiling.pairs} rows"),
            [Launch("run", self.node.choices * sum(each.groups for each in sections), 1)],
            self.defines(width) | self._blocks() | defines,
            tile_rows=sorted(tile_rows),
            widened={name: widened(dtype) for name, dtype in stored.items()},
            **values,
        )
