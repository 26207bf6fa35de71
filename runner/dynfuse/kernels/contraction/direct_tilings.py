"""The tuning space of direct convolutions, ranked by a model of their time."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dynfuse.ir.dtypes import Shape
from dynfuse.kernels.contraction.sliding_input import SlidingAxis
from dynfuse.kernels.emit.lanes import ceil_div, round_up
from dynfuse.kernels.emit.tiles import CHUNK_BYTES
from dynfuse.target import Target, TargetName

_SIDES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 128, 192, 256, 512)
_MOST_CHUNKS = 8
#: So several work-groups share a compute unit, and one's loads overlap another's products.
_PATCH_BYTES_PER_WARP = 12 << 10
_SECTOR_BYTES = 32
_REGISTERS = 65536
_MOST_UNROLLED_STEPS = 40
#: What the patches leave of the L1 cache, at best.
_L1_BYTES = 64 << 10

#: Of 8 output channels.
MOST_MMA_BLOCKS = 8
#: By those blocks, the chunks of K from which wgmma gains more than its ring's barriers cost.
_LEAST_WGMMA_CHUNKS = {5: 128, 6: 128, 7: 16, 8: 16}
#: The weights of a block, for the two chunks that one step multiplies.
_BLOCK_BYTES = 8 * 2 * CHUNK_BYTES
_WARPS_THAT_HIDE_LATENCY = 16
#: Of each work-group's local memory, for the driver.
_RESERVED_BYTES = 1024


@dataclass(frozen=True, kw_only=True)
class DirectProblem:
    #: The images first, and at most three more.
    axes: tuple[SlidingAxis, ...]
    #: Of one pixel's input channels, and the blocks of 8 output channels.
    chunks: int
    column_blocks: int
    itemsize: int
    #: Whether channels are adjacent in the input, and in the result.
    reads_channels: bool
    writes_channels: bool
    #: So many of the first axes have taps that some groups lack.
    skipping_axes: int


@dataclass(frozen=True, kw_only=True)
class DirectTiling:
    #: A tile's results along each axis. Those that the convolution lacks are 1.
    tile_images: int
    tile_depth: int
    tile_height: int
    tile_width: int
    #: Of each pixel's channels, the 16-byte chunks that local memory holds at once.
    patch_chunks: int
    warps: int
    #: Each warp's blocks of 16 results.
    mmas_m: int
    #: For wgmma, the turns of the main loop whose weights local memory holds at once. With 0, mma multiplies.
    pipeline_depth: int = 0

    @property
    def rows(self) -> int:
        return 16 * self.mmas_m * self.warps

    def sides(self, problem: DirectProblem) -> Shape:
        spatial = self.tile_depth, self.tile_height, self.tile_width
        return self.tile_images, *spatial[4 - len(problem.axes) :]


def stored_shape(problem: DirectProblem, sides: Shape) -> Shape:
    """Of the patch that a tile reads. The last axis is sorted by phase of its stride, and so is padded."""
    *outer, last = map(SlidingAxis.reach, problem.axes, sides)
    return *outer, round_up(last, problem.axes[-1].stride)


def pitches(problem: DirectProblem, tiling: DirectTiling) -> tuple[int, int]:
    """In chunks: from one pixel of the patch to the next, and from one of a pixel's chunks to the next.

    Either way, eight neighbouring pixels lie in different banks.
    """
    if problem.reads_channels and tiling.patch_chunks > 2:
        return tiling.patch_chunks | 1, 1  # An asynchronous copy is quickest if it stays contiguous.
    return 1, round_up(math.prod(stored_shape(problem, tiling.sides(problem))), 8) + 4


def _patch_bytes(problem: DirectProblem, tiling: DirectTiling) -> int:
    pixel, chunk = pitches(problem, tiling)
    pixels = math.prod(stored_shape(problem, tiling.sides(problem)))
    return max(pixel * pixels, chunk * tiling.patch_chunks) * CHUNK_BYTES


def shared_bytes(problem: DirectProblem, tiling: DirectTiling) -> int:
    """The patch's memory. Results that are stored along pixels pass through it, 8 channels at a time."""
    staged = 0 if problem.writes_channels else tiling.warps * 8 * (16 * tiling.mmas_m + 4) * 4
    return max(_patch_bytes(problem, tiling), staged)


def looped_axes(problem: DirectProblem, tiling: DirectTiling) -> int:
    """The main loop takes a turn for each tap of so many axes. A turn has all the taps of the others."""
    blocks, count = problem.column_blocks, len(problem.axes)
    # A ring holds whole turns.
    most_steps = max(32 // blocks, min(6, 64 // blocks)) if tiling.pipeline_depth else _MOST_UNROLLED_STEPS
    short = (at for at in range(count) if _taps(problem.axes[at:]) * tiling.patch_chunks <= 2 * most_steps)
    return max(next(short, count), problem.skipping_axes)


def _taps(axes: Iterable[SlidingAxis]) -> int:
    return math.prod(axis.taps for axis in axes)


def _turns_and_steps(problem: DirectProblem, tiling: DirectTiling) -> tuple[int, int]:
    """All the turns of a tile, and the steps in each."""
    looped, chunks = looped_axes(problem, tiling), tiling.patch_chunks
    turns = ceil_div(problem.chunks, chunks) * _taps(problem.axes[:looped])
    return turns, ceil_div(_taps(problem.axes[looped:]) * chunks, 2)


def _local_bytes(problem: DirectProblem, tiling: DirectTiling) -> int:
    if not tiling.pipeline_depth:
        return shared_bytes(problem, tiling)
    turns, steps = _turns_and_steps(problem, tiling)
    ring = min(turns, tiling.pipeline_depth) * steps * problem.column_blocks * _BLOCK_BYTES
    return shared_bytes(problem, tiling) + ring + _RESERVED_BYTES


def _groups_by_registers(problem: DirectProblem, tiling: DirectTiling) -> int:
    """A work-item has its accumulators, the fragments of this step and of later ones, and the rest."""
    fragments = 8 * (tiling.mmas_m + 1) if tiling.pipeline_depth else 6 * problem.column_blocks
    registers = 4 * tiling.mmas_m * problem.column_blocks + fragments + 24
    return max(1, _REGISTERS // (32 * tiling.warps * max(registers, 96)))


def resident_groups(problem: DirectProblem, tiling: DirectTiling, target: Target) -> int:
    """Those that share a compute unit, so that one's loads and stores overlap another's products."""
    most = _groups_by_registers(problem, tiling)
    return min(most, target.local_memory // _local_bytes(problem, tiling)) if tiling.pipeline_depth else most


def fits(problem: DirectProblem, tiling: DirectTiling, target: Target) -> bool:
    sides = tiling.sides(problem)
    return (
        min(*sides, tiling.patch_chunks) > 0
        and (tiling.warps, tiling.mmas_m, tiling.pipeline_depth) in _arrangements(problem, target)
        and math.prod(sides) <= tiling.rows
        and _local_bytes(problem, tiling) <= target.local_memory - 32 * tiling.warps * 24 * target.emulated
    )


def ranked_tilings(problem: DirectProblem, target: Target) -> list[DirectTiling]:
    """The best for each arrangement of warps."""
    best = []
    for arrangement in _arrangements(problem, target):
        fitting = [each for each in _tilings(problem, *arrangement) if fits(problem, each, target)]
        best += sorted(fitting, key=lambda tiling: _cycles(problem, tiling, target))[:1]
    return best


def suits_wgmma(problem: DirectProblem, target: Target) -> bool:
    least = _LEAST_WGMMA_CHUNKS.get(problem.column_blocks, math.inf)
    return target.name is TargetName.WGMMA and problem.chunks * _taps(problem.axes) >= least


def _arrangements(problem: DirectProblem, target: Target) -> list[tuple[int, int, int]]:
    """As warps, `mmas_m` and `pipeline_depth`, with the best first."""
    if target.emulated:
        return [(2, 2, 0), (1, 4, 0)]
    blocks = problem.column_blocks
    found = [(4, 4, 0), (8, 4, 0), (4, 8, 0) if blocks <= 4 else (4, 2, 0)]
    weights = blocks * 8 * problem.chunks * _taps(problem.axes) * CHUNK_BYTES
    fills_device = math.prod(axis.results for axis in problem.axes) >= 768 * target.compute_units
    if 2 <= blocks <= 4 and weights > _L1_BYTES and fills_device:
        found[:2] = found[1::-1]  # Each work-group reads the weights from the L2 cache, so fewer are better.
    if blocks > MOST_MMA_BLOCKS:
        found = [(4, 2, 2), (8, 1, 2), (4, 3, 2)]
    elif target.name is TargetName.WGMMA and blocks in _LEAST_WGMMA_CHUNKS:
        wgmma = [(8, 2, 2), (4, 3, 2), (4, 4, 2)]
        found = wgmma + found if suits_wgmma(problem, target) else found + wgmma
    return [each for each in found if 32 * each[0] <= target.max_work_group]


def _tilings(problem: DirectProblem, warps: int, mmas_m: int, pipeline_depth: int) -> Iterator[DirectTiling]:
    images, first, *others = (axis.results for axis in problem.axes)
    rows, spatial = 16 * mmas_m * warps, [first, *others]
    choices = [{_even(extent, side) for side in _SIDES} for extent in spatial]
    choices[-1] |= {round_up(side, multiple) for side in choices[-1] for multiple in (2, 4, 8)}
    for sides in itertools.product(*map(sorted, choices)):
        if not (room := rows // math.prod(sides)) or (room > 1 and sides[0] < first and others):
            continue
        depth, height, width = (1, 1, *sides)[-3:]
        for chunks in range(1, min(problem.chunks, _MOST_CHUNKS) + 1):
            yield DirectTiling(
                tile_images=_even(images, room),
                tile_depth=depth,
                tile_height=height,
                tile_width=width,
                patch_chunks=chunks,
                warps=warps,
                mmas_m=mmas_m,
                pipeline_depth=pipeline_depth,
            )


def _even(extent: int, most: int) -> int:
    """The least side that needs no more tiles."""
    return ceil_div(extent, ceil_div(extent, most))


def _cycles(problem: DirectProblem, tiling: DirectTiling, target: Target) -> float:
    """Of one compute unit, for one group of channels. The constants are an H100's."""
    sides, chunks, axes = tiling.sides(problem), tiling.patch_chunks, problem.axes
    patch, slices = stored_shape(problem, sides), ceil_div(problem.chunks, chunks)
    pixels = math.prod(patch)
    if problem.reads_channels:
        run = chunks * CHUNK_BYTES
        loading = pixels * slices * (round_up(run, _SECTOR_BYTES) + 16) / 40
    else:
        run = patch[-1] * problem.itemsize
        loading = pixels * slices * chunks * CHUNK_BYTES * (run + _SECTOR_BYTES) / run / 30
    storing = math.prod(sides) * problem.column_blocks * CHUNK_BYTES / 30
    if not problem.writes_channels:
        storing *= 1 + 16 / sides[-1] + 1 / math.gcd(sides[-1], axes[-1].results, 4)
    tiles = math.prod(ceil_div(axis.results, side) for axis, side in zip(axes, sides, strict=True))
    tile = _multiplying_cycles(problem, tiling) + loading + storing + 100 * slices
    return tiles * tile * _crowding(problem, tiling, target)


def _multiplying_cycles(problem: DirectProblem, tiling: DirectTiling) -> float:
    blocks, chunks, width = problem.column_blocks, tiling.patch_chunks, tiling.tile_width
    # Eight results that span two rows of the tile may meet in a bank.
    fragments = 4 * tiling.mmas_m * (1 + (width % 8 > 0) * min(1, 6 / width))
    if tiling.pipeline_depth:
        turns, steps = _turns_and_steps(problem, tiling)
        products, fragments = float(tiling.mmas_m * blocks), fragments + blocks * tiling.mmas_m / 2
        all_steps, barriers = float(turns * steps), 40 * turns
    else:
        products, fragments = 1.55 * tiling.mmas_m * blocks, fragments + 2 * blocks
        padded = chunks if problem.chunks == 1 else round_up(chunks, 2)
        all_steps, barriers = ceil_div(problem.chunks, chunks) * _taps(problem.axes) * padded / 2, 0
    return all_steps * tiling.warps * (max(products, fragments) + 0.3 * min(products, fragments)) + barriers


def _crowding(problem: DirectProblem, tiling: DirectTiling, target: Target) -> float:
    """How much slower it is for want of local memory, which leaves fewer work-groups to a compute unit."""
    if not tiling.pipeline_depth:
        return max(1, _patch_bytes(problem, tiling) / (_PATCH_BYTES_PER_WARP * tiling.warps))
    wanted = min(_groups_by_registers(problem, tiling), _WARPS_THAT_HIDE_LATENCY // tiling.warps)
    return math.sqrt(max(1, wanted / resident_groups(problem, tiling, target)))
