"""The tuning space of tensor-core contractions, ranked by a model of their time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dynfuse.kernels.lanes import ceil_div
from dynfuse.kernels.tiles import CHUNK_BYTES
from dynfuse.target import Target, TargetName

#: (rows, columns, warps along the rows, warps along the columns). A warpgroup is four warps in a column.
_WGMMA_SHAPES = [
    (128, 256, 8, 1),
    (256, 128, 8, 1),
    (128, 192, 8, 1),
    (192, 128, 12, 1),
    (128, 160, 8, 1),
    (128, 128, 8, 1),
    (256, 64, 8, 1),
    (128, 96, 8, 1),
    (128, 64, 8, 1),
    (64, 128, 4, 1),
    (64, 96, 4, 1),
    (128, 32, 8, 1),
    (64, 64, 4, 1),
    (64, 32, 4, 1),
]
_MMA_SHAPES = [
    (128, 128, 2, 2),
    (128, 64, 2, 2),
    (64, 128, 2, 2),
    (64, 64, 2, 2),
    (128, 32, 4, 1),
    (32, 64, 2, 2),
]
#: (rows, columns, warps in a team, teams)
_TEAM_SHAPES = [
    (128, 256, 8, 1),
    (256, 128, 8, 1),
    (128, 192, 8, 1),
    (192, 128, 12, 1),
    (128, 192, 4, 2),
    (192, 128, 4, 2),
    (128, 160, 4, 2),
    (128, 128, 4, 2),
    (64, 256, 4, 2),
    (256, 64, 4, 2),
    (128, 96, 4, 2),
    (128, 64, 4, 2),
    (256, 32, 4, 2),
]
_EMULATED_SHAPES = [(64, 64, 2, 1), (32, 32, 2, 1)]
_CANDIDATES = 12
_REGISTERS = 65536
#: Of each work-group's local memory, for the driver and for barriers.
_RESERVED_BYTES = 2048
_TURNING_BYTES = 8 * 32 * 4
WARPGROUP = 128


@dataclass(frozen=True)
class Problem:
    batches: int
    rows: int
    columns: int
    depth_bytes: int
    #: All that the kernel must read and write.
    traffic_bytes: int
    #: For each result: what the epilogue computes, and whether it reads a whole tensor, such as a residual.
    epilogue_instructions: int
    has_side_input: bool
    #: The epilogue passes its results through local memory.
    turns_results: bool
    #: The left operand's elements repeat, as a convolution's windows do.
    has_windows: bool
    #: They repeat within one tile, as they do when there are few channels.
    has_close_repeats: bool
    #: Both operands' tiles are plain copies.
    is_asynchronous: bool

    def jobs_per_unit(self, rows: int, columns: int, splits: int, target: Target) -> int:
        return ceil_div(self.tiles(rows, columns) * splits, target.compute_units)

    def tiles(self, rows: int, columns: int) -> int:
        return self.batches * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    row_warps: int
    column_warps: int
    #: The depth of a tile, in 16-byte chunks.
    chunks: int
    stages: int
    splits: int
    #: Work-groups that fit a compute unit together.
    resident: int
    #: 1 if a step's products may still run while the next step's are issued.
    in_flight: int
    #: 1 if a work-group takes job after job, copying the next one's tiles during its epilogue.
    persistent: int
    #: 1 if copies go through the L1 cache.
    cached: int
    #: Teams of warps that only multiply, beside a warpgroup that only copies; 0 if every warp does both.
    teams: int = 0
    #: 1 if awkward operands are first copied to aligned scratch memory.
    staged: int = 0

    @property
    def threads(self) -> int:
        multiplying = 32 * self.row_warps * self.column_warps
        return self.teams * multiplying + WARPGROUP if self.teams else multiplying

    @property
    def divided_registers(self) -> tuple[int, int] | None:
        """For each work-item that copies and each that multiplies, if equal shares would be too few."""
        equal = _REGISTERS // self.threads // 8 * 8
        if not self.teams or self.rows * self.columns // (32 * self.row_warps) + 64 <= equal:
            return None
        return 56, (equal * self.threads - 56 * WARPGROUP) // (self.threads - WARPGROUP) // 8 * 8


def ranked_tilings(problem: Problem, target: Target) -> list[Tiling]:
    """The model's favourite, and then the best of each kind, since it is least sure between kinds."""

    def ranked(tilings: Iterator[Tiling]) -> list[Tiling]:
        return sorted(tilings, key=lambda tiling: _microseconds(problem, tiling, target))

    plain, teamed = ranked(_plain_tilings(problem, target)), ranked(_team_tilings(problem, target))
    best = ranked(iter(plain[:4] + teamed[:5]))
    variations = [
        replace(tiling, persistent=1)
        for tiling in plain[:2]
        if problem.jobs_per_unit(tiling.rows, tiling.columns, tiling.splits, target) > tiling.resident
        and tiling.splits == 1
    ]
    if problem.has_windows:
        variations.append(replace(best[0], cached=1 - best[0].cached))
    return [*best, *variations, *plain[4:]][:_CANDIDATES]


def _depth_chunks(problem: Problem, target: Target) -> int:
    """Of a tile: 8, unless a short depth would be mostly padding."""
    chunks = ceil_div(problem.depth_bytes, CHUNK_BYTES)
    is_padded = chunks <= 12 and chunks % 8 in (1, 2, 3, 4)
    return 2 if chunks <= 2 else 4 if is_padded or target.name is TargetName.MMA else 8


def _stages_that_fit(problem: Problem, sides: int, warps: int, resident: int, target: Target) -> int:
    reserved = _RESERVED_BYTES + problem.turns_results * warps * _TURNING_BYTES
    return (target.local_memory // resident - reserved) // (
        sides * _depth_chunks(problem, target) * CHUNK_BYTES
    )


def _plain_tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
    is_hopper, chunks = target.name is TargetName.WGMMA, _depth_chunks(problem, target)
    shapes = _EMULATED_SHAPES if target.emulated else _WGMMA_SHAPES if is_hopper else _MMA_SHAPES
    for shape, splits in itertools.product(shapes, (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)):
        rows, columns, row_warps, column_warps = shape
        steps = ceil_div(problem.depth_bytes, chunks * CHUNK_BYTES * splits)
        jobs = problem.jobs_per_unit(rows, columns, splits, target)
        if splits > 1 and (steps < 2 or jobs > 2):
            continue
        registers = rows * columns + 32 * row_warps * column_warps * (56 if is_hopper else 100)
        for resident in range(min(_REGISTERS // registers, jobs, 6), 0, -1):
            stages = min(
                _stages_that_fit(problem, rows + columns, row_warps * column_warps, resident, target),
                steps,
                8 if jobs == 1 else 4,
            )
            if stages >= min(3, steps):
                # A job of one short step is over too soon to hide the start of a new work-group.
                persistent = splits == 1 and jobs > 4 * resident and problem.depth_bytes < 128
                flags = (is_hopper and stages >= 4, persistent, problem.has_windows)
                yield Tiling(*shape, chunks, stages, splits, resident, *map(int, flags))
                break


def _team_tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
    chunks, cached = _depth_chunks(problem, target), problem.has_close_repeats
    for rows, columns, warps, teams in _TEAM_SHAPES if target.name is TargetName.WGMMA else ():
        # What the ring leaves of local memory is the L1 cache.
        stages = min(_stages_that_fit(problem, rows + columns, warps * teams, 1, target), 4 if cached else 8)
        has_turns = problem.jobs_per_unit(rows, columns, 1, target) >= teams or rows == 64
        if problem.is_asynchronous and stages >= 3 and has_turns:
            yield Tiling(rows, columns, warps, 1, chunks, stages, 1, 1, 1, 1, int(cached), teams)


def _microseconds(problem: Problem, tiling: Tiling, target: Target) -> float:
    """The time on the busiest compute unit, less the launch. The constants were fitted on an H100."""
    rows, columns, step_bytes = tiling.rows, tiling.columns, tiling.chunks * CHUNK_BYTES
    jobs = problem.jobs_per_unit(rows, columns, tiling.splits, target)
    steps = ceil_div(problem.depth_bytes, step_bytes * tiling.splits)
    # Products and copies compete for local memory's bandwidth, so their times add up.
    copied = min(rows, problem.rows) * (2.2 if problem.has_windows else 1) + columns
    step = (1e-7 * rows * columns + 4.4e-6 * copied) * step_bytes
    per_result = 2.3e-5 + 7e-7 * problem.epilogue_instructions + 3.1e-5 * problem.has_side_input
    epilogue = rows * columns * per_result
    if tiling.teams:
        products = steps * step
        computing = max(jobs * products + epilogue, ceil_div(jobs, tiling.teams) * (products + epilogue))
    else:
        step += 0.07
        alone = 1 + steps * max(step, 0.2 / tiling.stages) + epilogue
        computing = max(jobs * (steps * step + 0.3 * epilogue), ceil_div(jobs, tiling.resident) * alone - 1)
        if tiling.splits > 1:
            computing += 1.9 + 7.2e-5 * tiling.splits * rows * columns
    streaming = 3.1e-7 * problem.traffic_bytes * (1.04 if tiling.persistent else 1)
    # A soft maximum: the two overlap, but never perfectly.
    return math.cbrt((1 + computing) ** 3 + streaming**3)
