"""Long rows are sorted a digit at a time, from the lowest that is out of order.

A pass counts the digits in each part of a row. That tells each part where its entries go, and it moves them
there in their order.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.ir.bounded import Bounded, highest, typical
from dynfuse.ir.dtypes import DType
from dynfuse.kernels.code import KernelCode, Launch
from dynfuse.kernels.emit.lanes import ceil_div, power_of_two_above
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.sort.common import SortFamily

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
#: Up to this many parts each adds up the others' counts for itself. More get a launch that does it for all.
_FEW_PARTS = 32


@dataclass(frozen=True, kw_only=True)
class RadixTiling:
    threads: int
    entries_per_thread: int
    tiles_per_part: int


class RadixSort(SortFamily[RadixTiling]):
    def candidates(self) -> Iterator[RadixTiling]:
        if self.target.is_cpu:
            yield self._tiling(1, min(self.longest, 16384), self.target.compute_units)
            return
        shapes = [(256, 16), (256, 8), (512, 8), (512, 16), (256, 12), (128, 8), (64, 8)]
        per_unit = self.typical_rows * self.typical_length // self.target.compute_units
        if not self.target.has_ptx or per_unit < 512:
            shapes.insert(0, (256, 8))
        elif per_unit > 65536:
            # Beyond the cache, a digit's entries should leave a tile in longer runs.
            shapes.insert(0, (512, 16))
        for threads, items in shapes:
            threads, items = min(threads, self.target.max_work_group), items // self.words
            # Tables by digit: one for each warp, or two without ballots, and four for the work-group.
            tables = ceil_div(threads, 32) * (1 if self.target.has_ptx else 2) + 4
            if threads * items * self.entry_bytes + 4 * _DIGITS * tables <= self.target.local_memory:
                yield self._tiling(threads, items, 16 * self.target.compute_units)

    def _tiling(self, threads: int, items: int, most_groups: int) -> RadixTiling:
        tiles = ceil_div(
            ceil_div(self.typical_length, threads * items), ceil_div(most_groups, self.typical_rows)
        )
        return RadixTiling(threads=threads, entries_per_thread=items, tiles_per_part=tiles)

    def write(self, writer: Writer, tiling: RadixTiling) -> KernelCode:
        threads, tile = tiling.threads, tiling.threads * tiling.entries_per_thread
        parts = ceil_div(self.length, tile * tiling.tiles_per_part)
        passes = ceil_div(self.node.bits - self.node.ordered_bits, _DIGIT_BITS)
        buffers = [self.scratch(writer, self.length) for _ in range(min(passes, 2))]
        threads_per_digit = min(power_of_two_above(ceil_div(highest(parts), 8)), max(threads // 4, 1))
        steps = {"count": parts, "scatter": parts}
        if typical(parts) > _FEW_PARTS and not self.target.is_cpu:
            steps = {"count": parts, "sum": ceil_div(_DIGITS * threads_per_digit, threads)} | steps
        launches = [
            Launch(f"{step}{each}", self.row_count * groups, threads)
            for each in range(passes)
            for step, groups in steps.items()
        ]
        defines = {
            "THREADS": threads,
            "ITEMS": tiling.entries_per_thread,
            "TILE": tile,
            "PART": tile * tiling.tiles_per_part,
            "PARTS": parts,
            "PASSES": passes,
            "ORDERED_BITS": self.node.ordered_bits,
            "DIGIT_BITS": _DIGIT_BITS,
            "DIGITS": _DIGITS,
            "THREADS_PER_DIGIT": threads_per_digit,
        }
        counts = writer.scratch("counts", (self.row_count, parts + 1, _DIGITS), DType.U32)
        return self.finish(
            writer,
            "sort/radix_cpu.cl" if self.target.is_cpu else "sort/radix_tiled.cl",
            f"radix {threads}x{tiling.entries_per_thread}, {passes} pass{'es' * (passes > 1)}",
            launches,
            defines,
            buffers=buffers,
            counts=counts.name,
            most_parts=highest(parts) if isinstance(parts, Bounded) else "PARTS",
            sums_counts="sum" in steps,
        )
