"""Convolutions with few output channels, on tensor cores, from a patch of the input in local memory.

An implicit GEMM copies each pixel once for every tap, which costs more than the products unless N is large.
Here a pixel is copied once, from any memory order, and each tap reads the patch at another offset.
"""

import math
from dataclasses import replace
from functools import cached_property, reduce

from dynfuse.fusion.groups import Group, anchor_result
from dynfuse.ir.bounded import known_divisor, typical
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.expr import TRUE, Expr, Tensor, masked, non_negative, select, within
from dynfuse.ir.index import Index, Indices, as_index, flatten, least, substitute, unflatten, variable
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.contraction.convolution import ConvolutionFamily
from dynfuse.kernels.contraction.direct_tilings import (
    MOST_MMA_BLOCKS,
    DirectProblem,
    DirectTiling,
    fits,
    looped_axes,
    pitches,
    ranked_tilings,
    resident_groups,
    shared_bytes,
    stored_shape,
    suits_wgmma,
)
from dynfuse.kernels.contraction.repack import is_channels_first
from dynfuse.kernels.contraction.sliding_input import SlidingAxis, assuming, nonzero_tests
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import ceil_div, natural_width, round_up, stores_at, symbol
from dynfuse.kernels.emit.matrix_instructions import instruction_for
from dynfuse.kernels.emit.operands import byte_operands, width_along_m
from dynfuse.kernels.emit.tiles import CHUNK_BYTES, chunk_copy, copy_bytes
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import Target, TargetName

#: Output channels to a group. With more, an implicit GEMM is as fast.
_MOST_COLUMNS = 48
#: With a short K, an implicit GEMM spends much of its time repacking an NCHW input.
MOST_COLUMNS_IF_REPACKED, _SHORT_K = 96, 512
#: With fewer results for each compute unit, only split-K fills the device.
_LEAST_ROWS_PER_UNIT = 128


class DirectConvolution(ConvolutionFamily[DirectTiling]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        if self.node.codes and self.node.output.dtype.is_integer:
            self.a, self.b = byte_operands(self.node)
        self._instruction = instruction_for(target, self.a.dtype, self.b.dtype)

    def candidates(self) -> list[DirectTiling]:
        if (
            not self._instruction
            or (self.node.codes and self.node.output.dtype.is_float)
            or typical(self.n) > MOST_COLUMNS_IF_REPACKED
            or self.group.reductions
            or self.group.column_sums
            or typical(self.batches * self.m) < _LEAST_ROWS_PER_UNIT * self.target.compute_units
            or not self.b.can_be_packed(self.constants)
            or not self._sliding
            or math.prod(self.input.taps) == 1
            or typical(self.n) > self._most_columns
            # A photo's channels would fill half a chunk, where an implicit GEMM has two pixels in each.
            or (self.batches == 1 and 2 * self.input.channels <= self._chunk_width)
        ):
            return []
        return ranked_tilings(self._problem, self.target)

    @property
    def is_preferred(self) -> bool:
        """A stride leaves each pixel to few taps, and makes patches so large that they hold few channels."""
        problem = self._problem
        if problem.itemsize == problem.chunks == 1 and suits_wgmma(problem, self.target):
            return False  # With so short a K, a persistent implicit GEMM starts its tiles sooner.
        if self.target.name is not TargetName.WGMMA or self._is_dense or problem.chunks < 3:
            return True
        is_volume = len(problem.axes) > 3
        if not problem.reads_channels:
            return not (is_volume and problem.chunks >= 8 and is_channels_first(self.a))
        reuse = math.prod(axis.taps / axis.stride for axis in problem.axes)
        repays_a_patch = reuse > 4 and typical(self.n) <= 32 and problem.chunks < 16
        return repays_a_patch or copy_bytes(self.a) < CHUNK_BYTES

    def accepts(self, tiling: DirectTiling) -> bool:
        return fits(self._problem, tiling, self.target)

    @property
    def _most_columns(self) -> int:
        """More where an implicit GEMM would multiply taps that don't exist, lose to NCHW, or copy slowly."""
        problem = self._problem
        is_hopper = self.target.name is TargetName.WGMMA
        if is_hopper and self._is_dense and not problem.reads_channels and self.k <= _SHORT_K:
            return MOST_COLUMNS_IF_REPACKED
        is_volume, is_channels_last = (
            len(problem.axes) > 3,
            problem.reads_channels and problem.writes_channels,
        )
        if self.input.has_tap is not TRUE or not (is_channels_last or (is_volume and problem.chunks >= 8)):
            return 8 * MOST_MMA_BLOCKS
        # An implicit GEMM's copies are quickest in two dimensions, where each K tile lies within one tap.
        is_gain = (
            self._is_dense and suits_wgmma(problem, self.target) and (is_volume or problem.chunks % 8 > 0)
        )
        return 8 * MOST_MMA_BLOCKS if is_gain else _MOST_COLUMNS

    @property
    def _is_dense(self) -> bool:
        return all(axis.stride == 1 for axis in self.input.axes)

    @property
    def _chunk_width(self) -> int:
        return CHUNK_BYTES // self.a.dtype.itemsize

    @cached_property
    def _problem(self) -> DirectProblem:
        names = self.input.has_tap.variables
        skipping = (axis + 1 for axis in range(len(self.input.axes)) if f"tap{axis}" in names)
        blocks, itemsize = ceil_div(self.n, 8), self.a.dtype.itemsize
        return DirectProblem(
            axes=tuple(replace(axis, results=typical(axis.results)) for axis in self.input.axes),
            chunks=ceil_div(self.input.channels, self._chunk_width),
            # Beyond 32 columns, wgmma takes integers only in multiples of 16.
            column_blocks=round_up(blocks, 2) if itemsize == 1 and typical(blocks) > 4 else blocks,
            itemsize=itemsize,
            reads_channels=not self.reads_planes,
            writes_channels=not self.writes_planes,
            skipping_axes=max(skipping, default=0),
        )

    def write(self, writer: Writer, tiling: DirectTiling) -> KernelCode:
        problem, sides = self._problem, tiling.sides(self._problem)
        counts = tuple(
            ceil_div(axis.results, side) for axis, side in zip(self.input.axes, sides, strict=True)
        )
        tile = unflatten(variable("tile", math.prod(counts)), counts)
        origin = tuple(index * side for index, side in zip(tile, sides, strict=True))
        patch = _Patch(problem, tiling)
        slices, threads = ceil_div(problem.chunks, tiling.patch_chunks), 32 * tiling.warps

        items = self._write_fill(writer, patch, origin, slices)
        looped = looped_axes(problem, tiling)
        offsets = self._write_taps(writer, patch, looped)
        width = self._write_store(writer, tiling, origin)
        run = max(width, 2) if problem.writes_channels else 2
        weights = self._packed_weights(writer, tiling, looped, run)
        defines = {
            "BATCHES": self.batches,
            "THREADS": threads,
            "SLICES": slices,
            "FILL_ITEMS": items,
            "PATCH_CHUNKS": shared_bytes(problem, tiling) // CHUNK_BYTES,
            "PIPELINE_DEPTH": tiling.pipeline_depth,
            "LOOPED_TAPS": math.prod(self.input.taps[:looped]),
            "STEPS": ceil_div(len(offsets), 2),
            "MMAS_M": tiling.mmas_m,
            "MMAS_N": problem.column_blocks,
        }
        instruction, channels = "wgmma" if tiling.pipeline_depth else "mma", patch.chunks * self._chunk_width
        details = f"direct {instruction} {'x'.join(map(str, sides))}, {channels} channels"
        details += f", {self.node.math}" * bool(self.node.codes)
        return writer.finish(
            "contraction/direct.cl",
            Schedule(FamilyName.CONTRACTION, details),
            [Launch("run", self.batches * math.prod(counts), threads)],
            defines,
            offsets=offsets,
            weights=writer.argument(weights),
            instruction=self._instruction,
            sum_type=value_type(self.node.output.dtype),
            width=width,
            run=run,
            along_channels=problem.writes_channels,
            resident=resident_groups(problem, tiling, self.target),
        )

    def _write_fill(self, writer: Writer, patch: "_Patch", origin: Indices, slices: int) -> int:
        """The hook `fill`, which brings some of a pixel's chunks to the patch. Returns its calls."""
        chunks, width = patch.chunks, self._chunk_width
        # Neighbouring work-items take what is adjacent in memory.
        sharing = 1 if not self._problem.reads_channels else 4 if chunks % 4 == 0 else chunks
        item = variable("item", math.prod(patch.shape) * sharing)
        *place, first = unflatten(item, (*patch.shape, sharing))
        starts = (start * axis.stride for start, axis in zip(origin, self.input.axes, strict=True))
        positions, block = tuple(map(Index.__add__, starts, place)), Block(writer, width)
        values = {}
        for chunk in (first + later for later in range(0, chunks, sharing)):
            channels = (variable("slice", slices) * chunks + chunk) * width + variable(LANE, width)
            to = block.value(patch.offset(place, chunk))
            values[to] = self.input.at(positions, channels)
        # One test for padding, and the loads before the stores, so that all of them are in flight together.
        of_pixel = {"batch", "tile", "item"} if sharing == 1 else set()
        one, *others = map(nonzero_tests, values.values())
        tests = [test for test in one if test.variables <= of_pixel and all(test in each for each in others)]
        if tests:
            zeros = " ".join(f"shared[({to}) / 16] = 0;" for to in values)
            block.add(f"if (!({block.value(reduce(Expr.__and__, tests))})) {{ {zeros} return; }}")
        dtype = self.a.dtype
        for copy in [chunk_copy(block, assuming(value, tests), dtype, to) for to, value in values.items()]:
            block.add(copy)
        writer.hook("fill", ["batch", "tile", "slice", "item"], block.take(), extra="local uint4 *shared")
        return item.high + 1

    def _write_taps(self, writer: Writer, patch: "_Patch", looped: int) -> list[int]:
        """Hooks for the `looped` axes' taps. Returns the offset of each chunk that a turn multiplies."""
        taps, axes = self.input.taps, self.input.axes

        def offset(tap: Indices, chunk: int = 0) -> Index:
            return patch.offset([index * axis.dilation for index, axis in zip(tap, axes, strict=True)], chunk)

        outer = unflatten(variable("looped", math.prod(taps[:looped])), taps[:looped])
        has_tap = substitute(self.input.has_tap, {f"tap{each}": index for each, index in enumerate(outer)})
        zeros = [as_index(0)] * len(taps)
        _write_value(writer, "has_tap", ["batch", "looped"], has_tap)
        _write_value(writer, "tap_offset", ["looped"], offset((*outer, *zeros[looped:])))
        row = least(variable("row", patch.rows), math.prod(patch.sides) - 1)
        first = [index * axis.stride for index, axis in zip(unflatten(row, patch.sides), axes, strict=True)]
        _write_value(writer, "row_offset", ["row"], patch.offset(first))
        inner = (unflatten(as_index(each), taps[looped:]) for each in range(math.prod(taps[looped:])))
        return [
            offset((*zeros[:looped], *tap), chunk).constant for tap in inner for chunk in range(patch.chunks)
        ]

    def _packed_weights(self, writer: Writer, tiling: DirectTiling, looped: int, run: int) -> Tensor:
        """In the order of the main loop: as the matrices that wgmma reads, or the fragments that lanes take.

        Columns are interleaved, so that a lane accumulates `run` adjacent ones.
        """
        taps, channels, width = self.input.taps, self.input.channels, self._chunk_width
        turns, inner = math.prod(taps[:looped]), math.prod(taps[looped:])
        chunks, blocks = tiling.patch_chunks, self._problem.column_blocks
        slices, steps = ceil_div(self._problem.chunks, chunks), ceil_div(inner * chunks, 2)
        in_block = (2, 8, 4) if tiling.pipeline_depth else (8, 4, 2)
        shape = (self.batches, slices, turns, steps, blocks, *in_block, width // 4)

        def weight(at: Indices) -> Expr:
            batch, part, turn, step, block, *place, element = at
            half, column, word = place if tiling.pipeline_depth else (place[-1], *place[:-1])
            tap, chunk = unflatten(step * 2 + half, (inner, chunks))
            channel = (part * chunks + chunk) * width + word * (width // 4) + element
            n = (block // (run // 2) * 4 + column // 2) * run + block % (run // 2) * 2 + column % 2
            exists = within([tap, channel], (inner, channels))
            return select(
                exists, masked(self.b.at(batch, n, (turn * inner + tap) * channels + channel), exists), 0
            )

        return writer.pack(shape, self.b.dtype, weight)

    def _write_store(self, writer: Writer, tiling: DirectTiling, origin: Indices) -> int:
        """The hook `store`, for a vector along the channels or the last axis. Returns its width."""
        problem, sides = self._problem, tiling.sides(self._problem)
        pixels, columns = tuple(axis.results for axis in self.input.axes), 8 * problem.column_blocks
        if problem.writes_channels:
            widest = natural_width((store.tensor for store in self.group.stores), self.target, most=16)
            along_m, along_n = 1, math.gcd(widest, self.n, columns // 4)
        else:
            along_m, along_n = known_divisor(width_along_m(self.group), pixels[-1], sides[-1]), 1
        width = along_m * along_n
        row, column = variable("row", tiling.rows // along_m), variable("column", columns // along_n)
        # In whole vectors, so that clamping keeps them aligned.
        in_tile, extents = ((*each[:-1], each[-1] // along_m) for each in (sides, pixels))
        at = list(map(Index.__add__, (*origin[:-1], origin[-1] // along_m), unflatten(row, in_tile)))
        exists = non_negative(math.prod(in_tile) - 1 - row) & within(
            [*at, column], (*extents, self.n // along_n)
        )
        m = flatten([least(index, extent - 1) for index, extent in zip(at, extents, strict=True)], extents)
        m, n = m * along_m + variable(LANE, along_m), least(column, self.n // along_n - 1) * along_n

        block, result = Block(writer, width), anchor_result(self.node.output.dtype)
        offset = flatten([self.batch, m, n + variable(LANE, along_n)], self.node.output.shape)
        for store in stores_at(self.group, offset, {result: symbol("result", result, width > 1)}):
            block.store(store, exists)
        extra = f"{value_type(result.dtype, width)} result"
        writer.hook("store", ["batch", "tile", "row", "column"], block.take(), extra=extra)
        return width


class _Patch:
    """The input that a tile reads, in 16-byte chunks of channels."""

    def __init__(self, problem: DirectProblem, tiling: DirectTiling) -> None:
        self.sides, self.rows, self.chunks = tiling.sides(problem), tiling.rows, tiling.patch_chunks
        self.shape: Shape = tuple(map(SlidingAxis.reach, problem.axes, self.sides))
        self._pitches = pitches(problem, tiling)
        self._stored, self._stride = stored_shape(problem, self.sides), problem.axes[-1].stride

    def offset(self, place: list[Index], chunk: Index | int = 0) -> Index:
        """In bytes. The pixels that neighbouring results read are neighbours, whatever the stride."""
        *outer, last = place
        phase_length = self._stored[-1] // self._stride
        pixel = flatten([*outer, last % self._stride * phase_length + last // self._stride], self._stored)
        return (pixel * self._pitches[0] + chunk * self._pitches[1]) * CHUNK_BYTES


def _write_value(writer: Writer, name: str, indices: list[str], value: Index | Expr) -> None:
    block = Block(writer)
    block.add(f"return {block.value(value)};")
    writer.hook(name, indices, block.take(), returns="uint")
