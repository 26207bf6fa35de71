"""Scans: a row's work-items move along it together, and carry its running total from step to step.

Vectors lie along the rows if those are contiguous, and across them otherwise. Too few rows to fill the device
are split into parts, and a first launch finds each part's total.

A product of floats has totals of twice the lanes. The upper half multiplies the classes of the lower half's
factors, as `ir/float_classes.py` explains.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.fusion.groups import Group, anchor_result
from dynfuse.ir.anchors import Scan
from dynfuse.ir.bounded import highest, known_divisor, typical
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Tensor
from dynfuse.ir.float_classes import float_class, settled_product
from dynfuse.ir.index import variable
from dynfuse.ir.nodes import Combiner
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.block import Block, write_function
from dynfuse.kernels.emit.lanes import (
    Rows,
    Strips,
    ceil_div,
    natural_width,
    power_of_two_above,
    power_of_two_below,
    stores_at,
    symbol,
    width_along,
)
from dynfuse.kernels.emit.types import component, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.target import Target

#: A total that is carried through more additions would lose accuracy in f32.
_MOST_CARRIES = 1024


@dataclass(frozen=True, kw_only=True)
class ScanTiling:
    threads_per_row: int
    rows_per_group: int
    #: A run is the consecutive vectors that one work-item scans alone. A step loads several runs at once.
    vectors_per_run: int
    runs_per_step: int
    splits: int


class ScanFamily(Family[ScanTiling]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        assert isinstance(group.anchor, Scan)
        self.node = group.anchor
        self.rows = rows = Rows(self.node.output.shape, self.node.axis)
        self.across_rows = highest(rows.inner) > 1
        limit = natural_width(group.tensors, target)
        # Vectors along a row must divide it, since an overlap would be counted twice.
        self.along = Strips(rows.length, 1 if self.across_rows else known_divisor(limit, rows.length))
        self.has_classes = self.node.combiner is Combiner.PROD and self.node.body.dtype.is_float
        self.across = Strips(rows.inner, width_along(rows.inner, min(limit, 16 >> self.has_classes), target))
        self.total_lanes = self.across.size << self.has_classes
        self.width = self.along.size * self.across.size
        self.row_count = rows.outer * self.across.count
        self.typical_rows = typical(self.row_count)

    def candidates(self) -> Iterator[ScanTiling]:
        if self.target.is_cpu:
            rows = max(1, min(16, self.typical_rows // (16 * self.target.compute_units)))
            yield self._tiling(1, rows, ceil_div(4, self.along.size), 1)
            return
        # Each work-item passes a total through local memory, and emulation needs 24 bytes more.
        thread_bytes = self.total_lanes * max(4, self.node.body.dtype.itemsize) + 24 * self.target.emulated
        most = min(self.target.max_work_group, power_of_two_below(self.target.local_memory // thread_bytes))
        # Work-items, adjacent rows among them, vectors in a run, and runs in a step.
        if self.across_rows:
            shapes = [(256, 32, 8, 1), (256, 8, 8, 1), (256, 8, 4, 1), (512, 4, 8, 1), (1024, 8, 4, 1)]
        elif self.target.has_tensor_cores:
            # Runs of two wide vectors would be stored with gaps, but a scalar is too little for its shuffles.
            run = 2 if self.width == 1 else 1
            shapes = [(256, 1, run, 4 // run), (128, 1, run, 4), (256, 1, 2 * run, 2), (1024, 1, run, 4)]
        else:
            shapes = [(256, 1, 2, 2), (256, 1, 4, 1), (128, 1, 4, 1), (128, 1, 1, 4)]
        for threads, rows, vectors, runs in shapes:
            threads = min(threads, most)
            rows = min(rows, power_of_two_above(typical(self.across.count)), threads)
            # Many rows fill the device with few work-items each, but a warp's accesses must be adjacent.
            wanted = max(ceil_div(self.target.compute_units * 2048, self.typical_rows), 1 if rows > 1 else 32)
            useful = ceil_div(typical(self.along.count), vectors)
            per_row = min(power_of_two_above(min(wanted, useful)), threads // rows)
            yield self._tiling(per_row, threads // per_row, vectors, min(runs, ceil_div(useful, per_row)))

    def _tiling(self, per_row: int, rows: int, vectors: int, runs: int) -> ScanTiling:
        all_steps = ceil_div(self.along.count, per_row * vectors * runs)
        steps, most_steps = typical(all_steps), highest(all_steps)
        groups, units = ceil_div(self.typical_rows, rows), self.target.compute_units
        splits = 1
        # Splitting reads the rows twice, which pays only if much of the device would be idle.
        if self.target.is_cpu and 2 * groups <= units:
            splits = min(units // groups, steps // 1024)
        elif not self.target.is_cpu and groups * per_row * rows < units * 256 and steps > 4:
            splits = min(units * 2048 // (groups * per_row * rows), steps)
        splits = max(splits, ceil_div(most_steps * runs, _MOST_CARRIES))
        return ScanTiling(
            threads_per_row=per_row,
            rows_per_group=rows,
            vectors_per_run=min(vectors, highest(self.along.count)),
            runs_per_step=runs,
            splits=ceil_div(most_steps, ceil_div(most_steps, splits)),
        )

    def write(self, writer: Writer, tiling: ScanTiling) -> KernelCode:
        node, splits, lanes = self.node, tiling.splits, self.total_lanes
        threads = tiling.threads_per_row * tiling.rows_per_group
        blocks = ceil_div(self.row_count, tiling.rows_per_group)
        strips_per_step = tiling.threads_per_row * tiling.vectors_per_run * tiling.runs_per_step
        dtype = node.body.dtype
        a, b = (symbol(name, node.body, lanes > 1) for name in "ab")
        write_function(writer, "combine", [a, b], node.combiner.combine(a, b), lanes)
        self._write_hooks(writer)

        launches, part_totals = [Launch("run", blocks * splits, threads)], None
        if splits > 1:
            launches.insert(0, Launch("total_parts", blocks * (splits - 1), threads))
            held_as = dtype if dtype.itemsize >= 4 else DType.I32
            part_totals = writer.scratch("part_totals", (self.row_count, splits, lanes), held_as).name
        direction = "across" if self.across_rows else "along"
        return writer.finish(
            "scan/scan.cl",
            Schedule(
                FamilyName.SCAN, f"x{self.width} {direction}, {tiling.threads_per_row} to a row", splits
            ),
            launches,
            {
                "THREADS": threads,
                "THREADS_PER_ROW": tiling.threads_per_row,
                "ROWS_PER_GROUP": tiling.rows_per_group,
                "ROWS": writer.size(self.row_count),
                "BLOCKS": writer.size(blocks),
                "SPLITS": splits,
                "STRIPS": writer.size(self.along.count),
                "STEPS": writer.size(ceil_div(self.along.count, strips_per_step * splits)),
                "RUNS": tiling.runs_per_step,
                "STRIPS_PER_RUN": tiling.vectors_per_run,
                "STRIP": self.along.size,
                "IDENTITY": Block(writer, lanes).vector(node.combiner.identity(dtype)),
            },
            kind=value_type(dtype, lanes),
            lanes=lanes,
            words=lanes * max(1, dtype.itemsize // 4),
            across_rows=self.across_rows,
            is_exclusive=node.is_exclusive,
            part_totals=part_totals,
        )

    def _write_hooks(self, writer: Writer) -> None:
        """They move one strip of a row to or from `values`. Both count in the direction of the scan."""
        node, along, width = self.node, self.along, self.width
        row, strip = variable("row", self.row_count), variable("strip", along.count)
        position = along.lanes(along.count - 1 - strip if node.is_reversed else strip)
        place = row // self.across.count, position, self.across.lanes(row % self.across.count)
        values = [f"values[{each}]" for each in range(along.size)][:: -1 if node.is_reversed else 1]
        vector, kind = value_type(node.body.dtype, width), value_type(node.body.dtype, self.total_lanes)

        block, element = Block(writer, width), self.rows.element(node.body, *place)
        loaded = {"loaded": element} | ({"classes": float_class(element)} if self.has_classes else {})
        for name, each in loaded.items():
            block.add(f"const {vector} {name} = {block.vector(each)};")
        for lane, value in enumerate(values):
            parts = (component(name, lane, along.size) for name in loaded)
            block.add(f"{value} = ({kind})({', '.join(parts)});")
        writer.hook("load", ["row", "strip"], block.take(), extra=f"{kind} *values")

        block, result = Block(writer, width), anchor_result(node.output.dtype)

        def gathered(name: str, half: str = "") -> Expr:
            block.add(f"const {vector} {name} = ({vector})({', '.join(value + half for value in values)});")
            return symbol(name, result, width > 1)

        if self.has_classes:
            total = settled_product(gathered("result", ".lo"), gathered("classes", ".hi"))
        else:
            total = gathered("result")
        for store in stores_at(self.group, self.rows.offset(*place), {result: total}):
            block.store(store)
        writer.hook("store", ["row", "strip"], block.take(), extra=f"const {kind} *values")
