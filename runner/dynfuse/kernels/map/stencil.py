"""A map that reads one tensor at several offsets. Each work-item computes a patch of its results.

The patch lies across the rows, so a warp's loads are contiguous. In its one block equal loads are one term,
and each input is read once for all the results that use it.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.fusion.groups import ROW
from dynfuse.ir.bounded import lowest, typical
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.expr import non_negative, statement_count
from dynfuse.ir.index import flatten, substitute, unflatten, variable
from dynfuse.ir.nodes import axes
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import Strips, ceil_div, stores_at
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family

#: Where a patch saves less than this share of the loads, vectors along the rows do better.
_LEAST_SAVING = 0.3
_MOST_STATEMENTS = 2400


@dataclass(frozen=True, kw_only=True)
class StencilTiling:
    planes: int
    rows: int
    threads: int


class StencilFamily(Family[StencilTiling]):
    @property
    def _shape(self) -> Shape:
        """The domain as planes, rows and columns."""
        *outer, rows, columns = 1, 1, *(extent for extent in self.group.stores[0].tensor.shape if extent != 1)
        return math.prod(outer), rows, columns

    def candidates(self) -> Iterator[StencilTiling]:
        planes, rows, columns = self._shape
        is_large = min(lowest(rows), typical(columns)) >= 16 and planes * rows * columns == self.group.rows
        if self.target.is_cpu or len(self.group.loads) < 5 or not is_large:
            return
        patches = (
            [(4, 4), (2, 4), (2, 8), (1, 8), (1, 4)] if lowest(planes) >= 4 else [(1, 8), (1, 4), (1, 16)]
        )
        if self._saving(*patches[0]) < _LEAST_SAVING:
            return
        length, threads = statement_count(*self.group.expressions), min(128, self.target.max_work_group)
        for tiling in (StencilTiling(planes=i, rows=j, threads=threads) for i, j in patches):
            size = tiling.planes * tiling.rows
            is_full = typical(self.group.rows) // size >= 256 * self.target.compute_units
            if length * size <= _MOST_STATEMENTS and (is_full or size == 4):
                yield tiling

    def _saving(self, planes: int, rows: int) -> float:
        """The share of a patch's loads that repeat another."""
        shape = self._shape
        constants: dict[object, set[int]] = defaultdict(set)
        for load in self.group.loads:
            offset = substitute(load.offset, {ROW: flatten(axes(shape), shape)})
            down, across = (offset.stride(name) for name in ("i0", "i1"))
            if down is None or across is None or offset.stride("i2") in (None, 0):
                return 0
            shifts = (i * down + j * across for i in range(planes) for j in range(rows))
            constants[load.tensor, offset.summands].update(offset.constant + shift for shift in shifts)
        return 1 - sum(map(len, constants.values())) / (len(self.group.loads) * planes * rows)

    def write(self, writer: Writer, tiling: StencilTiling) -> KernelCode:
        shape, threads = self._shape, tiling.threads
        planes, rows = Strips(shape[0], tiling.planes), Strips(shape[1], tiling.rows)
        counts = planes.count, rows.count, shape[2]
        items = math.prod(counts)
        plane, row, column = unflatten(variable("item", items), counts)
        block, stores = Block(writer), []
        for i, j in itertools.product(range(planes.size), range(rows.size)):
            at = planes.start(plane) + i, rows.start(row) + j, column
            is_own = non_negative(at[0] - plane * planes.size) & non_negative(at[1] - row * rows.size)
            stores += [(store, is_own) for store in stores_at(self.group, flatten(at, shape))]
        for store, is_own in stores:
            block.store(store, is_own)
        writer.hook("compute", ["item"], block.take())
        return writer.finish(
            "map/stencil.cl",
            Schedule(FamilyName.MAP, f"patch {planes.size}x{rows.size}"),
            [Launch("run", ceil_div(items, threads), threads)],
            {"THREADS": threads, "ITEMS": writer.size(items)},
        )
