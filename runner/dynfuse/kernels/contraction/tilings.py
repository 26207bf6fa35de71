"""The tuning space of tensor-core contractions, ranked by a model of their time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from dynfuse.ir.bounded import Bounded, highest, lowest
from dynfuse.ir.nodes import SUMMED_ROWS
from dynfuse.ir.sizes import maximum, minimum
from dynfuse.kernels.contraction.samples import best_of_a_few, ranked_over, round_values, samples_of
from dynfuse.kernels.emit.lanes import ceil_div
from dynfuse.kernels.emit.tiles import CHUNK_BYTES
from dynfuse.target import Target, TargetName

# Tiles, as (M, N).
_COOPERATIVE_TILES = [(128, 256), (256, 128), (128, 192), (192, 128)]
_PING_PONG_TILES = [(128, 192), (192, 128), (128, 160), (128, 128), (64, 256), (256, 64), (128, 96)]
_PING_PONG_TILES += [(128, 64), (256, 32)]
_WGMMA_TILES = [*_COOPERATIVE_TILES, (128, 160), (128, 128), (256, 64), (128, 96), (128, 64), (64, 128)]
_WGMMA_TILES += [(64, 96), (128, 32), (64, 64), (64, 32)]
#: Where a sum is split among cooperative work-groups, each has only one work tile.
_SPLIT_TILES = [*_COOPERATIVE_TILES, (192, 192), (128, 160), (192, 96), (128, 128), (64, 256), (64, 192)]
_SPLIT_TILES += [(256, 64), (128, 64), (64, 128)]
#: Two cooperative warpgroups hide each other's promotions, as the two of a ping-pong can't.
_PROMOTING_TILES = [(128, 160), (128, 128), (128, 96), (256, 64)]
_MMA_TILES = [(128, 128), (128, 64), (64, 128), (64, 64), (128, 32), (32, 64)]
_EMULATED_TILES = [(64, 64), (32, 32)]
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)
#: Up to this many partial sums are added by the work-group that finishes last, and more by a second launch.
_MOST_SPLITS_IN_ONE_LAUNCH = 16

#: A merged split that suits the start of a range must not leave vast partial sums at its end.
_MOST_SPLIT_WAVES = 16

_CANDIDATES = 12
#: A lone work-group needs many K tiles in flight to cover the latency of memory.
_DEEPEST = 16
_REGISTERS = 65536
#: That a consumer needs beside its sums.
_LEAST_OTHER_REGISTERS = 32
#: Of each work-group's local memory, for the driver and for barriers.
_RESERVED_BYTES = 2048
WARPGROUP = 128
BYTE_COLUMNS = 64
_EXTENTS = ("batches", "m", "n", "k_bytes")


@dataclass(frozen=True, kw_only=True)
class Problem:
    batches: int
    m: int
    n: int
    k_bytes: int
    #: All that the kernel must read and write.
    traffic_bytes: int
    #: For each result: what the epilogue computes, and whether it reads a whole tensor, such as a residual.
    epilogue_instructions: int
    has_residual: bool
    #: The local memory that each warp passes its results through, to coalesce their stores.
    staged_bytes: int
    #: If the epilogue reduces, the length of its runs along N. The sums of each run must end in one warp.
    reduced_columns: int
    #: The epilogue sums runs of rows, so a tile must hold whole runs and be finished by its own warps.
    sums_columns: bool = False
    #: A's elements repeat, as a convolution's do; and they do so within one tile, as with few channels.
    is_im2col: bool
    repeats_within_tile: bool
    #: Both operands' tiles are plain copies.
    is_asynchronous: bool
    #: Of A and of B: how many copies make a chunk, which is more than one if its rows are badly aligned.
    pieces: tuple[int, int] = (1, 1)
    #: A's chunks are whole, but its rows start inside memory's sectors.
    straddles: bool = False
    #: Both operands are contiguous along M and N, as in a weight's gradient.
    is_mn_major: bool = False
    #: The share of the K tiles that a main loop doesn't skip, unless it is split.
    density: float = 1
    #: One tiling must serve a range of sizes.
    is_ranged: bool = False
    #: Every size must get the same bits, so K is never split.
    is_invariant: bool = False
    #: If each K tile's sums are promoted, the most bytes that it may have.
    promoted_bytes: int = 0
    #: If B has scales along K, how many adjacent columns share one.
    scale_columns: int = 0
    #: The epilogue stores only bytes, 16 to a lane if a warp's columns are a multiple of `BYTE_COLUMNS`.
    stores_bytes: bool = False

    @cached_property
    def ranged_extents(self) -> dict[str, Bounded]:
        extents = {name: getattr(self, name) for name in _EXTENTS}
        return {name: extent for name, extent in extents.items() if isinstance(extent, Bounded)}

    @cached_property
    def samples(self) -> list["Problem"]:
        """The same at a few plain sizes, which is all that the model of time takes."""
        if len(self.ranged_extents) == 1:
            ((name, extent),) = self.ranged_extents.items()
            least, most = lowest(self.traffic_bytes), highest(self.traffic_bytes)
            slope = (most - least) / (extent.high - extent.low)
            return [
                replace(self, **{name: value, "traffic_bytes": least + int(slope * (value - extent.low))})
                for value in round_values(extent)
            ]
        sizes = {name: getattr(self, name) for name in (*_EXTENTS, "traffic_bytes")}
        return [
            replace(self, **{name: sample(size) for name, size in sizes.items()})
            for sample in samples_of(*sizes.values())
        ]

    def part_columns(self, columns: int) -> int:
        """Of a warp's `columns`, those that it multiplies before each promotion."""
        return (columns if columns < 256 else 128) if self.promoted_bytes else 0

    def sum_registers(self, tiling: "Tiling") -> int:
        """For each thread that multiplies with wgmma."""
        return tiling.tile_m * tiling.tile_n // (32 * tiling.warps_m) + self.part_columns(tiling.tile_n) // 2

    def register_split(self, tiling: "Tiling") -> tuple[int, int] | None:
        """For each thread of the producer and of a consumer, if equal numbers would be too few."""
        equal, sums, threads = (
            _REGISTERS // tiling.threads // 8 * 8,
            self.sum_registers(tiling),
            tiling.threads,
        )
        if not tiling.consumers or sums + 64 <= equal:
            return None
        producer = 40 if self.promoted_bytes and sums > 160 and not self.is_im2col else 56
        return producer, (equal * threads - producer * WARPGROUP) // (threads - WARPGROUP) // 8 * 8

    def cuts_runs(self, tile_n: int) -> bool:
        return self.reduced_columns > 0 and tile_n < highest(self.n) and tile_n % self.reduced_columns > 0

    def waves(self, tile_m: int, tile_n: int, split_k: int, target: Target) -> int:
        """The work tiles of the busiest compute unit."""
        return ceil_div(self._tiles(tile_m, tile_n) * split_k, target.compute_units)

    def splits(self, tiling: "Tiling", target: Target) -> int:
        """Over a range, a sum is split only as far as the device has room at the real size. None is empty."""
        if not self.is_ranged or tiling.split_k == tiling.merged_splits:
            return tiling.split_k
        room = tiling.resident_groups * target.compute_units // self._tiles(tiling.tile_m, tiling.tile_n)
        k_tiles = ceil_div(self.k_bytes, tiling.tile_k_bytes)
        return ceil_div(k_tiles, ceil_div(k_tiles, minimum(tiling.split_k, maximum(room, 1))))

    def filling_splits(self, tile_m: int, tile_n: int, target: Target) -> list[int]:
        """For a weight's gradient, whose K is long: those that give each unit one work tile, or two."""
        k_tiles, tiles = ceil_div(self.k_bytes, _tile_k_bytes(self, target)), self._tiles(tile_m, tile_n)
        most = (max(waves * target.compute_units // tiles, 1) for waves in (1, 2) if self.is_mn_major)
        return [ceil_div(k_tiles, ceil_div(k_tiles, each)) for each in most]

    def _tiles(self, tile_m: int, tile_n: int) -> int:
        return self.batches * ceil_div(self.m, tile_m) * ceil_div(self.n, tile_n)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int = 1
    #: In bytes, as the swizzle counts it, whatever the operands' type.
    tile_k_bytes: int
    #: K tiles that local memory holds at once.
    pipeline_depth: int
    split_k: int = 1
    #: Work-groups that fit a compute unit together.
    resident_groups: int = 1
    #: One K tile's wgmmas may still run while the next one's are issued.
    overlaps_mma: bool = True
    #: A work-group takes one work tile after another, and copies the next one's operands during its epilogue.
    is_persistent: bool = True
    copies_through_l1: bool
    #: Consumers beside a producer warpgroup; 0 if every warp both copies and multiplies. Each has `warps_m`
    #: warps and its own work tile: one is CUTLASS's cooperative schedule, and two are its ping-pong.
    consumers: int = 0
    #: Awkward operands are first copied to aligned scratch memory.
    repacks: bool = False
    #: Results are transposed in local memory, so that the epilogue's vectors run along M.
    stores_along_m: bool = False

    @property
    def multiplying_warps(self) -> int:
        return self.warps_m * self.warps_n * max(self.consumers, 1)

    @property
    def threads(self) -> int:
        return 32 * self.multiplying_warps + (WARPGROUP if self.consumers else 0)

    @property
    def merged_splits(self) -> int:
        return self.split_k if self.consumers or self.split_k > _MOST_SPLITS_IN_ONE_LAUNCH else 1


def ranked_tilings(problem: Problem, target: Target) -> list[Tiling]:
    """The model's favourite, and then the best of each kind, since it is least sure between kinds."""

    def ranked(tilings: Iterable[Tiling]) -> list[Tiling]:
        return ranked_over(problem.samples, tilings, partial(_microseconds, target=target))

    pipelined, specialized = (
        ranked(_over_range(each, problem, target)) for each in (_pipelined, _warp_specialized)
    )
    best = ranked(pipelined[:4] + specialized[:5])
    best = list(dict.fromkeys([*best[:1], *pipelined[:2], *specialized[:2], *best]))
    variations = [
        replace(tiling, is_persistent=True)
        for tiling in pipelined[:2]
        if highest(problem.waves(tiling.tile_m, tiling.tile_n, 1, target)) > tiling.resident_groups
        and tiling.split_k == 1
    ]
    if problem.is_im2col:
        variations.append(replace(best[0], copies_through_l1=not best[0].copies_through_l1))
    chosen = [*best, *variations, *pipelined[4:]][:_CANDIDATES]
    return [_with_long_k_tiles(problem, tiling, target) for tiling in chosen]


def tilings_by_size(problem: Problem, target: Target) -> list[Tiling]:
    """One for each of the samples, if they differ in one extent. Then the work alone tells what suits."""
    # An unsplit product has the same bits under every tiling, but a reduction in its epilogue does not.
    reduces = problem.reduced_columns or problem.sums_columns
    if len(problem.ranged_extents) != 1 or (problem.is_invariant and reduces):
        return []
    tilings = [
        each for space in (_pipelined, _warp_specialized) for each in _over_range(space, problem, target)
    ]
    # An invariant size is a batch, which is mostly full.
    cost = partial(_microseconds, target=target)
    chosen = best_of_a_few(problem.samples, tilings, cost, favours_last=problem.is_invariant)
    return [_with_long_k_tiles(problem, tiling, target) for tiling in chosen]


def every_tiling(problem: Problem, target: Target) -> Iterator[Tiling]:
    short = [*_over_range(_pipelined, problem, target), *_over_range(_warp_specialized, problem, target)]
    for tiling in dict.fromkeys([*short, *(_with_long_k_tiles(problem, each, target) for each in short)]):
        pipeline_depths = {tiling.pipeline_depth, min(tiling.pipeline_depth, _DEEPEST // 2)}
        for is_persistent, through_l1, buffers in itertools.product(
            {tiling.is_persistent, tiling.split_k == 1}, (False, True), pipeline_depths
        ):
            yield replace(
                tiling, is_persistent=is_persistent, copies_through_l1=through_l1, pipeline_depth=buffers
            )


def _over_range(
    space: Callable[[Problem, Target], Iterator[Tiling]], problem: Problem, target: Target
) -> list[Tiling]:
    """Those that suit some size, and are right for all. A pipeline for the longest K serves any shorter."""
    samples = (replace(each, k_bytes=highest(problem.k_bytes)) for each in problem.samples)
    return [
        tiling
        for tiling in dict.fromkeys(tiling for each in samples for tiling in space(each, target))
        if not problem.cuts_runs(tiling.tile_n)
        if not problem.is_invariant or tiling.split_k == 1
        if not problem.sums_columns or (tiling.tile_m % SUMMED_ROWS == 0 and tiling.merged_splits == 1)
        if tiling.merged_splits == 1
        or highest(problem.waves(tiling.tile_m, tiling.tile_n, tiling.split_k, target)) <= _MOST_SPLIT_WAVES
    ]


def spare_bytes(tiling: Tiling, target: Target) -> int:
    """What the pipeline leaves of a work-group's share of local memory."""
    buffers = tiling.pipeline_depth * (tiling.tile_m + tiling.tile_n) * tiling.tile_k_bytes
    return target.local_memory // tiling.resident_groups - _RESERVED_BYTES - buffers


def _tile_k_bytes(problem: Problem, target: Target) -> int:
    """128, unless a short K would be mostly padding."""
    chunks = ceil_div(problem.k_bytes, CHUNK_BYTES)
    is_padded = chunks <= 12 and chunks % 8 in (1, 2, 3, 4)
    wanted = 32 if chunks <= 2 else 64 if is_padded or target.name is TargetName.MMA else 128
    return min(wanted, problem.promoted_bytes or wanted)


def _warps(problem: Problem, tile_m: int, tile_n: int, target: Target) -> tuple[int, int]:
    """Along M and along N. A warpgroup is four warps along M."""
    if target.name is TargetName.WGMMA:
        return {64: 4, 128: 8, 192: 12, 256: 8}[tile_m], 1
    if target.emulated:
        return 2, 1
    return (min(4, tile_m // 16), 1) if tile_n == 32 or problem.reduced_columns else (2, 2)


def _k_tiles_that_fit(problem: Problem, rows: int, warps: int, resident_groups: int, target: Target) -> int:
    reserved = _RESERVED_BYTES + warps * problem.staged_bytes
    return (target.local_memory // resident_groups - reserved) // (rows * _tile_k_bytes(problem, target))


def _pipelined(problem: Problem, target: Target) -> Iterator[Tiling]:
    is_hopper, tile_k_bytes = target.name is TargetName.WGMMA, _tile_k_bytes(problem, target)
    tiles = _EMULATED_TILES if target.emulated else _WGMMA_TILES if is_hopper else _MMA_TILES
    splits = ((tile, each) for tile in tiles for each in (*_SPLITS, *problem.filling_splits(*tile, target)))
    for (tile_m, tile_n), split_k in splits:
        warps_m, warps_n = _warps(problem, tile_m, tile_n, target)
        k_tiles = ceil_div(problem.k_bytes, tile_k_bytes * split_k)
        waves = problem.waves(tile_m, tile_n, split_k, target)
        if split_k > 1 and (k_tiles < 2 or waves > 2):
            continue
        if problem.reduced_columns and split_k > _MOST_SPLITS_IN_ONE_LAUNCH:
            continue
        others = 56 + problem.part_columns(tile_n) // 2 if is_hopper else 100
        registers = tile_m * tile_n + 32 * warps_m * warps_n * others
        for resident in range(min(_REGISTERS // registers, waves, 6), 0, -1):
            fitting = _k_tiles_that_fit(problem, tile_m + tile_n, warps_m * warps_n, resident, target)
            if (pipeline_depth := min(fitting, k_tiles, _DEEPEST if waves == 1 else 4)) >= min(3, k_tiles):
                yield Tiling(
                    tile_m=tile_m,
                    tile_n=tile_n,
                    warps_m=warps_m,
                    warps_n=warps_n,
                    tile_k_bytes=tile_k_bytes,
                    pipeline_depth=pipeline_depth,
                    split_k=split_k,
                    resident_groups=resident,
                    overlaps_mma=is_hopper and pipeline_depth >= 4 and not problem.promoted_bytes,
                    # One short K tile is over too soon to hide the start of a new work-group.
                    is_persistent=split_k == 1 and waves > 4 * resident and problem.k_bytes < 128,
                    copies_through_l1=problem.repeats_within_tile,
                )
                break


def _with_long_k_tiles(problem: Problem, tiling: Tiling, target: Target) -> Tiling:
    """A small tile with a compute unit to itself spends its time at barriers. This halves their number."""
    k_tiles = ceil_div(highest(problem.k_bytes), tiling.tile_k_bytes * tiling.split_k)
    is_small_and_lone = tiling.tile_m * tiling.tile_n <= 64 * 64 and tiling.resident_groups == 1
    is_deep = k_tiles >= 4 and tiling.pipeline_depth >= min(8, k_tiles) and tiling.tile_k_bytes == 128
    pads_little = k_tiles % 2 == 0 or k_tiles > 8
    is_copied = target.name is TargetName.WGMMA and problem.is_asynchronous
    if problem.promoted_bytes or not (is_small_and_lone and is_deep and pads_little and is_copied):
        return tiling
    pipeline_depth = tiling.pipeline_depth // 2
    return replace(tiling, tile_k_bytes=256, pipeline_depth=pipeline_depth, overlaps_mma=pipeline_depth >= 4)


def _warp_specialized(problem: Problem, target: Target) -> Iterator[Tiling]:
    if target.name is not TargetName.WGMMA or not problem.is_asynchronous:
        return
    needs_l1 = problem.repeats_within_tile or max(problem.pieces) > 1
    for consumers, tiles in ((1, _COOPERATIVE_TILES), (2, _PING_PONG_TILES)):
        splits = [(tile, 1) for tile in tiles]
        if consumers == 1 and problem.promoted_bytes:
            splits += [(tile, 1) for tile in _PROMOTING_TILES]
        if consumers == 1 and not problem.reduced_columns:
            splits += [
                (tile, each) for tile in _SPLIT_TILES for each in problem.filling_splits(*tile, target)
            ]
        for (tile_m, tile_n), split_k in splits:
            warps = _warps(problem, tile_m, tile_n, target)[0] if consumers == 1 else 4
            fitting = _k_tiles_that_fit(problem, tile_m + tile_n, warps * consumers, 1, target)
            if fitting >= 3 and (problem.waves(tile_m, tile_n, 1, target) >= consumers or tile_m == 64):
                tiling = Tiling(
                    tile_m=tile_m,
                    tile_n=tile_n,
                    warps_m=warps,
                    tile_k_bytes=_tile_k_bytes(problem, target),
                    # What the pipeline leaves of local memory is the L1 cache.
                    pipeline_depth=min(fitting, 4 if needs_l1 else 8),
                    split_k=split_k,
                    copies_through_l1=problem.repeats_within_tile,
                    consumers=consumers,
                )
                split = problem.register_split(tiling)
                if not split or problem.sum_registers(tiling) + _LEAST_OTHER_REGISTERS <= split[1]:
                    yield tiling


def _microseconds(problem: Problem, tiling: Tiling, target: Target) -> float:
    """The time on the busiest compute unit, less the launch. The constants were fitted on an H100."""
    results, splits = tiling.tile_m * tiling.tile_n, problem.splits(tiling, target)
    waves = problem.waves(tiling.tile_m, tiling.tile_n, splits, target)
    density = problem.density if splits == 1 else 1
    k_tiles = ceil_div(problem.k_bytes, tiling.tile_k_bytes * splits) * density
    # Products and copies compete for local memory's bandwidth, so their times add up.
    a_rows = min(tiling.tile_m, problem.m) * (2.2 if problem.is_im2col or problem.straddles else 1)
    copied_rows = a_rows * problem.pieces[0] + tiling.tile_n * problem.pieces[1]
    # A transposed A takes longer to read than a narrow tile takes to multiply.
    products = tiling.tile_m * max(tiling.tile_n, 80 * problem.is_mn_major)
    k_tile = (1e-7 * products + 4.4e-6 * copied_rows) * tiling.tile_k_bytes
    if problem.promoted_bytes:
        # One warpgroup alone leaves the tensor cores idle while it promotes.
        is_alone = tiling.warps_m == 4 and tiling.resident_groups == 1
        k_tile += results * (6e-6 if is_alone else 1e-6)
        if problem.scale_columns % problem.part_columns(tiling.tile_n // tiling.warps_n):
            k_tile += results * 2e-5
    epilogue = results * (2.3e-5 + 7e-7 * problem.epilogue_instructions + 3.1e-5 * problem.has_residual)
    if problem.stores_bytes and tiling.tile_n // tiling.warps_n % BYTE_COLUMNS:
        epilogue *= 1.2
    if tiling.consumers == 2 and results > 160 * WARPGROUP:
        epilogue *= 1.7  # The accumulators leave it too few registers to have many loads in flight.
    if tiling.consumers and problem.stores_bytes and problem.has_residual and k_tiles == 1:
        epilogue *= 1.6  # With no main loop to hide it, two consumers are too few warps to wait for memory.
    # Over a range, a tiling that relies on two work tiles to cover each other's waits may have only one.
    is_underfilled = problem.is_ranged and waves < max(tiling.consumers, tiling.resident_groups)
    if tiling.consumers:
        main_loop = k_tiles * (k_tile + 0.07 * is_underfilled)
        epilogue *= 1 + is_underfilled  # Half the warps do it all.
        turns = ceil_div(waves, tiling.consumers)
        computing = max(waves * main_loop + epilogue, turns * (main_loop + epilogue))
    else:
        k_tile += 0.07
        # A computed operand passes through registers, so each of its tiles waits for memory.
        latency = (1.5 if is_underfilled else 0.2) / tiling.pipeline_depth if problem.is_asynchronous else 0.6
        alone = 1 + k_tiles * max(k_tile, latency) + epilogue
        turns = ceil_div(waves, tiling.resident_groups)
        computing = max(waves * (k_tiles * k_tile + 0.3 * epilogue), turns * alone - 1)
    merging = (1.9 + 7.2e-5 * splits * results) * (splits > 1)
    if tiling.merged_splits > 1:
        partial_sums = splits * problem.batches * problem.m * problem.n
        merging = 4 + (1.5e-6 if problem.is_mn_major else 2.5e-6) * partial_sums
    streams_slower = tiling.is_persistent and not problem.stores_bytes
    streaming = 3.1e-7 * problem.traffic_bytes * (1.04 if streams_slower else 1)
    # A soft maximum: the two overlap, but never perfectly.
    if problem.is_mn_major:  # Its work-groups all end together, so nothing overlaps their merge.
        return math.cbrt((1 + computing) ** 3 + (3.2e-7 * problem.traffic_bytes) ** 3) + merging
    return math.cbrt((1 + computing + merging) ** 3 + streaming**3)
