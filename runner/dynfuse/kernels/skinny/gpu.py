"""Skinny products on a GPU, where warps share rows of weights. `skinny/gpu.cl` draws how."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.ir.bounded import highest, typical
from dynfuse.ir.expr import loads
from dynfuse.ir.skinny import MOST_VECTORS
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.lanes import ceil_div, power_of_two_above, power_of_two_below
from dynfuse.kernels.emit.storage import half_helper
from dynfuse.kernels.emit.tiles import CHUNK_BYTES
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.skinny.common import SkinnyFamily
from dynfuse.kernels.skinny.touches import write_touches

#: A warp takes this many pairs. The lanes along each read a line of 128 bytes.
_WARP_PAIRS, _LANES_K = 4, 8
#: Enough to keep memory busy, and few enough to leave the next kernel room to start.
_WARPS_PER_UNIT = 16


@dataclass(frozen=True, kw_only=True)
class StreamTiling:
    warps_k: int
    warps_n: int
    #: The chunks of each row that a lane has in flight.
    pipeline_depth: int


class GpuSkinny(SkinnyFamily[StreamTiling]):
    """The defaults were chosen on an H100, by timing whole decoder layers."""

    @property
    def _chunks(self) -> int:
        return self.padded_k // self.format.chunk

    @property
    def _warp_tiles(self) -> int:
        choices: int = typical(self.node.choices)
        return choices * sum(ceil_div(each, _WARP_PAIRS) for each in self.pair_counts)

    def tilings(self) -> Iterator[StreamTiling]:
        if highest(self.vectors) > MOST_VECTORS:
            return
        bits = self.format.bits
        if self._warp_tiles > _WARPS_PER_UNIT * self.target.compute_units or self.node.choices != 1:
            # They take several waves, or can't start early. Small work-groups even that out.
            yield self._tiling(_WARPS_PER_UNIT, 4, 2 if bits == 4 else 4)
        # Narrow weights need more of them to a work-group, to be worth its copy of the vectors.
        yield self._tiling(_WARPS_PER_UNIT, 16 if bits == 4 else 8, 8 if bits > 8 else 4)
        for fill, group_warps, depth in itertools.product((1, 2), (4, 8, 16), (2, 4)):
            yield self._tiling(fill * _WARPS_PER_UNIT, group_warps, depth)

    def _tiling(self, warps_per_unit: int, group_warps: int, depth: int) -> StreamTiling:
        """K is shared among enough warps to fill the device; a work-group's other warps take more rows."""
        target, lines = self.target, ceil_div(self._chunks, _LANES_K)
        most = min(
            group_warps, target.max_work_group // 32, 2 if target.emulated else 16 if target.has_ptx else 8
        )
        wanted = max(1, warps_per_unit * target.compute_units // self._warp_tiles)
        warps_k = power_of_two_below(min(wanted, most, power_of_two_above(lines)))
        return StreamTiling(
            warps_k=warps_k,
            warps_n=min(most // warps_k, ceil_div(self._warp_tiles, target.compute_units)),
            pipeline_depth=min(depth, ceil_div(lines, warps_k), 8 if target.has_ptx else 4),
        )

    def write(self, writer: Writer, tiling: StreamTiling) -> KernelCode:
        dtype, group_pairs = self.node.operand_dtype, tiling.warps_n * _WARP_PAIRS
        width, sections = CHUNK_BYTES // dtype.itemsize, self.sections(writer, group_pairs)
        values = self.write_hooks(writer, sections, group_pairs, width)
        if self.target.has_ptx:
            write_touches(writer, self, sections, group_pairs, width)
        is_exact_in_dtype = self.format.dtype is dtype or (
            self.format.dtype.is_integer and not self.format.byte_float
        )
        on_tensor_cores = self.target.has_tensor_cores and dtype.is_half and is_exact_in_dtype
        threads = 32 * tiling.warps_k * tiling.warps_n
        defines = self.defines(width) | {
            "THREADS": threads,
            "LANES_K": _LANES_K,
            "WARPS_K": tiling.warps_k,
            "GROUP_PAIRS": group_pairs,
            "CHUNKS": self._chunks,
            "CHUNK_PIECES": self.format.chunk // width,
            "STEPS": ceil_div(self._chunks, _LANES_K * tiling.warps_k),
            "PIPELINE_DEPTH": tiling.pipeline_depth,
        }
        how = "mma" if on_tensor_cores else "fma"
        details = f"skinny {how} {2 * group_pairs} rows, {tiling.warps_k} warps along K"
        return writer.finish(
            "skinny/gpu.cl",
            Schedule(FamilyName.CONTRACTION, details),
            [Launch("run", self.node.choices * sum(each.groups for each in sections), threads)],
            defines,
            **values,
            on_tensor_cores=on_tensor_cores,
            is_early=all(load.tensor in self.constants for load in loads(*self.node.weights))
            and self.node.choices == 1,
            narrow=half_helper(writer, "narrow", dtype, width) if dtype.is_half else "as_uint4",
            widen_vector=half_helper(writer, "widen", dtype, width) if dtype.is_half else "as_float4",
        )
