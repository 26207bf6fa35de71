"""The tuning space of tensor-core contractions, ranked by a model of their time."""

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
_EMULATED_SHAPES = [(64, 64, 2, 1), (32, 32, 2, 1)]
_CANDIDATES = 14
_REGISTERS = 65536
WARPGROUP = 128


@dataclass(frozen=True)
class Problem:
    batches: int
    rows: int
    columns: int
    depth_bytes: int
    operand_bytes: int
    epilogue_bytes: int
    #: The left operand's elements repeat, as a convolution's windows do.
    rereads_left: bool
    #: Both operands' tiles are plain copies.
    is_asynchronous: bool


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
    ranked = sorted(_tilings(problem, target), key=lambda tiling: _cycles(problem, tiling, target))
    best = ranked[: _CANDIDATES - 4]
    variations = [
        replace(tiling, persistent=1 - tiling.persistent) for tiling in best[:2] if tiling.splits == 1
    ]
    variations += [replace(tiling, cached=1 - tiling.cached) for tiling in best[:2] if problem.rereads_left]
    return [*best, *variations, *ranked[len(best) :]][:_CANDIDATES]


def _tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
    is_hopper = target.name is TargetName.WGMMA
    shapes = _EMULATED_SHAPES if target.emulated else _WGMMA_SHAPES if is_hopper else _MMA_SHAPES
    depth_chunks = ceil_div(problem.depth_bytes, CHUNK_BYTES)
    chunks = 2 if depth_chunks <= 2 else 4 if not is_hopper or depth_chunks in (3, 4, 9, 10, 11, 12) else 8
    for rows, columns, row_warps, column_warps in shapes:
        threads = 32 * row_warps * column_warps
        tiles = problem.batches * ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns)
        registers = rows * columns // threads + (56 if is_hopper else 100)
        stage_bytes = (rows + columns) * chunks * CHUNK_BYTES
        for splits in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64):
            steps = ceil_div(depth_chunks, chunks * splits)
            if splits > 1 and (steps < 2 or tiles * splits > 2 * target.compute_units):
                break
            jobs_each = ceil_div(tiles * splits, target.compute_units)
            for resident in range(min(_REGISTERS // (threads * registers), jobs_each, 6), 0, -1):
                stages = min(
                    (target.local_memory // resident - 2048) // stage_bytes, steps, 8 if jobs_each == 1 else 4
                )
                if stages >= min(3, steps):
                    in_flight = int(is_hopper and stages >= 4)
                    persistent = int(splits == 1 and jobs_each > resident)
                    shape = (rows, columns, row_warps, column_warps)
                    yield Tiling(
                        *shape,
                        chunks,
                        stages,
                        splits,
                        resident,
                        in_flight,
                        persistent,
                        int(problem.rereads_left),
                    )
                    break


def _cycles(problem: Problem, tiling: Tiling, target: Target) -> float:
    """The time on the busiest compute unit. The constants are an H100's."""
    rows, columns = tiling.rows, tiling.columns
    tiles = problem.batches * ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns)
    jobs_each = ceil_div(tiles * tiling.splits, target.compute_units)
    step_bytes = tiling.chunks * CHUNK_BYTES
    steps = ceil_div(problem.depth_bytes, step_bytes * tiling.splits)
    multiplying = rows * columns * step_bytes / 4096
    copying = (min(rows, problem.rows) + min(columns, problem.columns)) * step_bytes / 40
    busy = steps * max(multiplying + 0.2 * copying, copying) + rows * columns / 32
    waiting = 1500 + steps * 900 / tiling.stages + rows * columns / 16
    combining = 2000 + tiling.splits * rows * columns / 12 if tiling.splits > 1 else 0
    rounds = ceil_div(jobs_each, tiling.resident)
    computing = max(jobs_each * busy, rounds * (waiting + 0.85 * busy)) + combining
    streaming = (problem.operand_bytes + problem.epilogue_bytes) / 1600
    return max(computing, streaming) + 0.2 * min(computing, streaming)
