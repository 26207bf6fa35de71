"""Sums down a product's columns, in its epilogue. `emit/column_sums.cl` is the other half."""

from dynfuse.fusion.groups import Group, Store
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Symbol
from dynfuse.ir.index import variable
from dynfuse.ir.nodes import SUMMED_ROWS
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import Strips, ceil_div, round_up
from dynfuse.kernels.emit.writer import Writer

#: A warp leaves a float for each column of each of its blocks of 16 rows, and no tiling has more than this.
STAGED_BYTES = 384 * 4


def write_column_sums(writer: Writer, group: Group, tile_m: int, tile_n: int) -> int:
    """For each sum a hook, such as `store_sum0(batch, run, n, total)`. Returns how many there are."""
    assert group.anchor
    batches, m, n = group.anchor.output.shape
    runs, columns = Strips(ceil_div(m, SUMMED_ROWS), 1), Strips(n, 1)
    run, column = variable("run", round_up(m, tile_m) // SUMMED_ROWS), variable("n", round_up(n, tile_n))
    offset = (variable("batch", batches) * runs.count + runs.start(run)) * n + columns.start(column)
    for number, store in enumerate(group.column_sums):
        block = Block(writer)
        total = Store(store.tensor, offset, Symbol("total", DType.F32, frozenset()))
        block.store(total, runs.exists(run) & columns.exists(column))
        writer.hook(f"store_sum{number}", ["batch", "run", "n"], block.take(), extra="float total")
    return len(group.column_sums)
