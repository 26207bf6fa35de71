"""The tilings of a batch's skinny products: what each keeps in local memory, and a model of its time."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dynfuse.ir.skinny import WeightFormat
from dynfuse.kernels.emit.lanes import ceil_div, power_of_two_above, power_of_two_below, round_up
from dynfuse.kernels.emit.tiles import CHUNK_BYTES
from dynfuse.target import Target, TargetName

#: Elements of a vector in 16 bytes.
PIECE = 8
_LEAST_COPY_BYTES = 4
_SECTOR_BYTES, _LINE_BYTES = 32, 128
#: Of a work-group. Two then have registers enough to share a compute unit.
_MOST_ACCUMULATORS = 128 * 128
#: With no more local memory than this, the next kernel can start on the same compute unit of an H100.
_SHARED_UNIT_BYTES = 112 << 10
_MOST_BUFFERS = 12
#: The last work-group of a tile to arrive adds this many partial sums. More take a second launch.
_MOST_SUMS_OF_LAST_GROUP = 8192
_CANDIDATES = 12


@dataclass(frozen=True, kw_only=True)
class BatchTiling:
    tile_vectors: int
    #: Of weights.
    tile_rows: int
    #: Of each row in a K tile, 16 bytes each.
    tile_chunks: int
    warps_n: int
    warps_k: int
    pipeline_depth: int
    split_k: int
    #: Whether a second launch adds the splits' sums, rather than the last work-group to arrive.
    merges: bool

    @property
    def threads(self) -> int:
        return 32 * self.warps_n * self.warps_k


class Stream(NamedTuple):
    """The weights or one of their factors, as the rows of a K tile are copied to a buffer."""

    name: str
    #: How many weights share an element.
    group: int
    #: Of one row: in all, in a K tile, and in one copy.
    row_bytes: int
    tile_bytes: int
    piece_bytes: int
    #: Whether the prepare stage lays it out anew.
    is_packed: bool
    #: In a buffer, in bytes.
    start: int
    pitch: int
    end: int
    #: The copies that each work-item makes.
    turns: int

    @property
    def pieces(self) -> int:
        return self.tile_bytes // self.piece_bytes


@dataclass(frozen=True)
class BatchProblem:
    target: Target
    vectors: int
    pair_counts: Sequence[int]
    k: int
    format: WeightFormat
    #: Of the rows of each factor, in elements.
    alignments: Mapping[str, int]
    #: Whether the vectors stay whole in local memory.
    is_held: bool
    #: How many such products a launch has, if data chooses their weights. They have no room for partial sums.
    choices: int = 1

    def tile_k(self, tiling: BatchTiling) -> int:
        return tiling.tile_chunks * self.format.chunk

    def k_tiles(self, tiling: BatchTiling) -> int:
        return ceil_div(self.k, self.tile_k(tiling) * tiling.split_k)

    def tiles(self, tiling: BatchTiling) -> int:
        along_n = sum(ceil_div(2 * each, tiling.tile_rows) for each in self.pair_counts)
        return along_n * ceil_div(self.vectors, tiling.tile_vectors)

    def is_on_wgmma(self, tiling: BatchTiling) -> bool:
        has_warpgroups = (
            tiling.warps_n % 4 == 0 and tiling.tile_rows == 16 * tiling.warps_n and tiling.tile_vectors >= 8
        )
        return self.target.name is TargetName.WGMMA and not self.format.is_quantized and has_warpgroups

    def streams(self, tiling: BatchTiling) -> list[Stream]:
        found: list[Stream] = []

        def add(name: str, group: int, sizes: tuple[int, int, int], is_packed: bool = False) -> None:
            _, tile_bytes, piece_bytes = sizes
            start = found[-1].end if found else 0
            # The padding puts the factors of eight rows in different banks.
            pitch = tile_bytes + CHUNK_BYTES * (bool(found) and tile_bytes > CHUNK_BYTES)
            end = round_up(start + tiling.tile_rows * pitch, _LINE_BYTES)
            turns = ceil_div(tiling.tile_rows * tile_bytes // piece_bytes, tiling.threads)
            found.append(Stream(name, group, *sizes, is_packed, start, pitch, end, turns))

        add("weight", 1, (self.k * self.format.bits // 8, tiling.tile_chunks * CHUNK_BYTES, CHUNK_BYTES))
        tile_k = self.tile_k(tiling)
        for name, (dtype, group) in self.format.factors.items():
            counts = ceil_div(self.k, group), tile_k // group
            piece_bytes = math.gcd(CHUNK_BYTES, dtype.itemsize * math.gcd(*counts, self.alignments[name]))
            if is_packed := bool(tile_k % group or piece_bytes < _LEAST_COPY_BYTES):
                group = math.gcd(group if group < self.k else 0, tile_k * dtype.itemsize // _LEAST_COPY_BYTES)
                counts = round_up(self.k, tile_k) // group, tile_k // group
                piece_bytes = math.gcd(CHUNK_BYTES, dtype.itemsize * counts[1])
            add(name, group, (counts[0] * dtype.itemsize, counts[1] * dtype.itemsize, piece_bytes), is_packed)
        return found

    def _vector_bytes(self, tiling: BatchTiling) -> int:
        """In one K tile."""
        return tiling.tile_vectors * self.tile_k(tiling) * CHUNK_BYTES // PIECE

    def buffer_bytes(self, tiling: BatchTiling) -> int:
        return self.streams(tiling)[-1].end + self._vector_bytes(tiling) * (not self.is_held)

    def _held_bytes(self, tiling: BatchTiling) -> int:
        return self.k_tiles(tiling) * self._vector_bytes(tiling) * self.is_held

    def local_bytes(self, tiling: BatchTiling) -> int:
        """The warps' sums take the place of the buffers."""
        sums = tiling.warps_k * tiling.tile_vectors * (tiling.tile_rows + 4) * 4
        return max(tiling.pipeline_depth * self.buffer_bytes(tiling) + self._held_bytes(tiling), sums)

    def allows(self, tiling: BatchTiling) -> bool:
        t, target = tiling, self.target
        if min(t.tile_vectors, t.tile_rows, t.tile_chunks, t.warps_n, t.warps_k, t.split_k) < 1:
            return False
        k_tiles = self.k_tiles(t)
        return (
            (t.tile_vectors % 8 == 0 or 8 % t.tile_vectors == 0)
            and t.tile_vectors <= 128
            and t.tile_rows % (16 * t.warps_n) == 0
            and t.tile_chunks.bit_count() == 1
            and t.tile_chunks % math.lcm(8, 4 * t.warps_k) == 0
            and t.threads <= min(64 if target.emulated else 512, target.max_work_group)
            and t.tile_vectors * t.tile_rows * t.warps_k <= min(_MOST_ACCUMULATORS, 128 * t.threads)
            and min(2, k_tiles) <= t.pipeline_depth <= k_tiles
            and (not t.merges if t.split_k == 1 else not self.is_held)
            and 1 in (t.split_k, self.choices)
            and (t.split_k - 1) * k_tiles * self.tile_k(t) < self.k
            and self.local_bytes(t) <= self._available_bytes
        )

    @property
    def _available_bytes(self) -> int:
        """A norm's totals and emulated instructions need a little too."""
        return self.target.local_memory - (2 << 10)

    def _deepest(self, tiling: BatchTiling, local_bytes: int) -> BatchTiling:
        buffers = (local_bytes - self._held_bytes(tiling)) // self.buffer_bytes(tiling)
        return replace(tiling, pipeline_depth=min(max(buffers, 2), _MOST_BUFFERS, self.k_tiles(tiling)))

    def space(self) -> Iterator[BatchTiling]:
        """Tiles of 48 and 112 rows divide widths of 3 and 7 times a power of two evenly among the units."""
        target = self.target
        multiple = min(8, power_of_two_above(self.vectors))
        sides = dict.fromkeys(round_up(ceil_div(self.vectors, parts), multiple) for parts in (1, 2, 4, 16))
        warps = min(2 if target.emulated else 8, target.max_work_group // 32)
        budgets = dict.fromkeys([min(self._available_bytes, _SHARED_UNIT_BYTES), self._available_bytes])
        for vectors, rows, mmas, chunks, split_k in itertools.product(
            sides, (16, 32, 48, 64, 112, 128), (1, 2), (8, 16, 32), (1, 2, 4, 8)
        ):
            warps_n = min(max(1, rows // 16 // mmas), warps)
            tiling = BatchTiling(
                tile_vectors=vectors,
                tile_rows=rows,
                tile_chunks=chunks,
                warps_n=warps_n,
                warps_k=min(power_of_two_below(warps // warps_n), chunks // 4),
                pipeline_depth=2,
                split_k=split_k,
                merges=split_k > 1 and split_k * rows * vectors > _MOST_SUMS_OF_LAST_GROUP,
            )
            yield from filter(self.allows, (self._deepest(tiling, each) for each in budgets))

    def ranked_tilings(self) -> list[BatchTiling]:
        return sorted(dict.fromkeys(self.space()), key=self.microseconds)[:_CANDIDATES]

    def microseconds(self, tiling: BatchTiling) -> float:
        """A model of its time among other kernels. The constants were fitted on decoder layers on an H100."""
        t, units = tiling, self.target.compute_units
        groups = self.choices * self.tiles(t) * t.split_k
        k_tiles, tile_bytes = self.k_tiles(t), self.streams(t)[-1].end
        waves, results = ceil_div(groups, units), t.tile_rows * t.tile_vectors
        is_alone = self.local_bytes(t) > _SHARED_UNIT_BYTES
        slowness = max(256 / t.threads, 1) ** 0.3

        # Memory is bound by its bandwidth, and by the weights in flight during its latency.
        readers = ceil_div(self.vectors, t.tile_vectors)
        buffers = k_tiles if t.pipeline_depth == k_tiles else t.pipeline_depth - 1.5
        in_flight = min(groups, units * (2 - is_alone)) / readers * tile_bytes * buffers
        memory = groups / readers * k_tiles * tile_bytes * _overlapped(1 / (23e3 * units), 0.7 / in_flight)
        if self.format.bits == 4 and self.streams(t)[-1].tile_bytes < _SECTOR_BYTES:
            memory *= 1.15  # The factors' sectors are fetched more than once.

        # A compute unit's time for each block of 16 by 16 weights.
        columns = max(8, t.tile_vectors)
        if self.is_on_wgmma(t):
            block = 4e-4 * (columns / 16 + 8)
        else:
            local_reads = 4 * columns * t.warps_n / t.tile_rows + self.format.bits / 2
            block = 4.3e-3 * self.format.is_quantized + 5.5e-5 * columns + 4.5e-4 * local_reads
        k_tile = (t.tile_rows * self.tile_k(t) / 256 * block + self.buffer_bytes(t) / 190e3) * slowness + 0.03
        k_tile += 3e-4 * columns * self.is_on_wgmma(t)  # Each waits for its last instruction.

        ends = 0.45 + 4e-5 * t.tile_vectors * self.k * self.is_held + 9e-5 * results * t.warps_k
        merge = 2.8 + 1.7e-6 * results * groups if t.merges else 1.4 + 1.1e-4 * results * t.split_k
        main_loop = _overlapped(memory, waves * k_tiles * k_tile)
        return float(
            main_loop + waves * ends * slowness + merge * (t.split_k > 1) + (0.4 + waves / 2) * is_alone
        )


def _overlapped(first: float, second: float) -> float:
    """The longer of two times, and a little more if they are alike."""
    return float((first**4 + second**4) ** 0.25)
