"""Each round cuts the rows into tiles and keeps the least entries of each, in order, until one tile is left.

A row that fits one tile is thus sorted in one launch. A longer one needs tiles of several times what is kept.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.ir.bounded import Bounded, typical
from dynfuse.kernels.code import KernelCode, Launch
from dynfuse.kernels.emit.lanes import ceil_div, power_of_two_above
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import TilingT
from dynfuse.kernels.sort.common import SortFamily

#: Entries that a work-item holds in registers, and in a CPU's nearest cache.
_MOST_ITEM_BYTES = 144
_LARGEST_HEAP = 2048
#: Up to this length a heap sorts a whole row faster than passes over its digits.
_LONGEST_HEAPSORT = 128
_SHORTEST_RADIX_ROW = 4096


@dataclass(frozen=True)
class _Round:
    """For the template. The first round has no source, and the last no destination."""

    entry: str
    length: int | str
    last: int | str
    tiles: int | str
    source: str | None
    destination: str | None


@dataclass(frozen=True, kw_only=True)
class MergeTiling:
    threads_per_row: int
    rows_per_group: int
    #: Odd, so that neighbouring work-items' entries start in different banks of local memory.
    entries_per_thread: int


@dataclass(frozen=True, kw_only=True)
class HeapTiling:
    tile: int
    rows_per_group: int


class _Tournament(SortFamily[TilingT]):
    def play(
        self,
        writer: Writer,
        template: str,
        details: str,
        tile: int,
        rows_per_group: int,
        defines: dict[str, int],
        **values: object,
    ) -> KernelCode:
        """The longest rows decide the number of rounds. Shorter ones may be down to one tile sooner."""
        rounds, launches = list[_Round](), list[Launch]()
        blocks = ceil_div(self.row_count, rows_per_group)
        length, longest, source = self.length, self.longest, None
        while source or not rounds:
            entry, tiles = f"run{len(rounds) or ''}", ceil_div(length, tile) if longest > tile else 1
            destination = self.scratch(writer, tiles * self.kept) if longest > tile else None
            sizes = writer.size(length), writer.size(length - 1), writer.size(tiles)
            rounds.append(_Round(entry, *sizes, source, destination))
            launches.append(Launch(entry, blocks * tiles, defines["THREADS"]))
            length, longest, source = tiles * self.kept, ceil_div(longest, tile) * self.most_kept, destination
        details += f", {len(rounds)} rounds" * (len(rounds) > 1)
        defines = {"TILE": tile, "ROWS_PER_GROUP": rows_per_group, "BLOCKS": blocks} | defines
        return self.finish(writer, template, details, launches, defines, rounds=rounds, **values)


class MergeSort(_Tournament[MergeTiling]):
    """Work-items sort their own entries in registers, and then merge their runs in local memory."""

    @property
    def _across_rows(self) -> bool:
        return self.rows.inner != 1

    @property
    def is_preferred(self) -> bool:
        """One long row would have a single work-group, where a radix sort of small keys needs one pass."""
        is_long = self.typical_rows == 1 and typical(self.kept) >= _SHORTEST_RADIX_ROW
        return not (is_long and self.node.bits - self.node.ordered_bits <= 8)

    def candidates(self) -> Iterator[MergeTiling]:
        target = self.target
        shapes = [(128, 17), (256, 17), (256, 9), (128, 9), (512, 17), (512, 9), (1024, 17), (1024, 9)]
        if self.typical_rows * self.typical_length < target.compute_units * 2048:
            # The device isn't full, so each work-item's entries are what takes the time.
            shapes = [(512, 5), (256, 5), (512, 9), (256, 9), (1024, 9), (1024, 17)]
        elif self._across_rows:
            # Neighbouring rows share their sectors of memory, so a work-group should have several.
            shapes.sort(key=lambda shape: shape[0] != 512)
        for threads, items in shapes:
            threads = min(threads, target.max_work_group)
            # Rows are padded by an entry, which keeps them in different banks too.
            room = min(_MOST_ITEM_BYTES, target.local_memory // threads - self.entry_bytes)
            items = min(items, room // self.entry_bytes - 1 | 1)
            tiles = ceil_div(self.longest, threads * max(items, 1))
            if items < 1 or (tiles > 1 and 4 * self.most_kept > threads * items):
                continue
            per_row = min(power_of_two_above(ceil_div(self.longest, items)), threads)
            if tiles == 1:
                items = ceil_div(self.longest, per_row) | 1
            rows = min(threads // per_row, power_of_two_above(self.typical_rows))
            yield MergeTiling(threads_per_row=per_row, rows_per_group=rows, entries_per_thread=items)

    def write(self, writer: Writer, tiling: MergeTiling) -> KernelCode:
        per_row, items = tiling.threads_per_row, tiling.entries_per_thread
        defines = {
            "THREADS": per_row * tiling.rows_per_group,
            "THREADS_PER_ROW": per_row,
            "ITEMS": items,
            "KEPT_SPAN": power_of_two_above(ceil_div(self.most_kept, items)),
        }
        return self.play(
            writer,
            "sort/merge.cl",
            f"merge {per_row}x{items}",
            per_row * items,
            tiling.rows_per_group,
            defines,
            network=list(_sorting_network(items)),
            across_rows=self._across_rows,
            may_be_short=isinstance(self.length, Bounded) and self.longest <= per_row * items,
        )


class HeapSort(_Tournament[HeapTiling]):
    """On a CPU, a work-item passes its tile by a heap of the least entries so far."""

    def candidates(self) -> Iterator[HeapTiling]:
        is_faster = (
            self.typical_length <= _LONGEST_HEAPSORT or typical(self.kept) <= self.typical_length // 16
        )
        if is_faster and self.most_kept <= _LARGEST_HEAP:
            units = self.target.compute_units
            tile = max(
                ceil_div(self.longest, ceil_div(units, self.typical_rows)), 256 * self.most_kept, 16384
            )
            rows = max(1, min(16, self.typical_rows // (16 * units)))
            yield HeapTiling(tile=min(tile, self.longest), rows_per_group=rows)

    def write(self, writer: Writer, tiling: HeapTiling) -> KernelCode:
        room = self.most_kept if isinstance(self.kept, Bounded) else "KEPT"
        return self.play(
            writer, "sort/heap.cl", "heap", tiling.tile, tiling.rows_per_group, {"THREADS": 1}, room=room
        )


def _sorting_network(count: int) -> Iterator[list[tuple[int, int]]]:
    """Batcher's odd-even merge sort, as layers of pairs to put in order."""
    for level in range((count - 1).bit_length()):
        run = 1 << level
        for distance in (run >> halvings for halvings in range(level + 1)):
            yield [
                (low, low + distance)
                for low in range(count - distance)
                if low // distance % 2 == (distance < run)
                and low // (2 * run) == (low + distance) // (2 * run)
            ]
