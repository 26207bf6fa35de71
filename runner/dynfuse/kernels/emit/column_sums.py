"""Sums down a product's columns, in its epilogue. `emit/column_sums.cl` is the other half."""

from dynfuse.fusion.groups import COLUMN_SUMS, Group, Store, anchor_result
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, loads, select
from dynfuse.ir.index import flatten, variable
from dynfuse.ir.nodes import SUMMED_ROWS
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import Strips, ceil_div, round_up, stores_at, symbol
from dynfuse.kernels.emit.writer import Writer

#: A warp leaves a float for each column of each of its blocks of 16 rows, and no tiling has more than this.
STAGED_BYTES = 384 * 4
_WIDTH = 8
_RESULT = anchor_result(DType.F32)


def write_summing_epilogue(writer: Writer, group: Group, tile_m: int, tile_n: int, warps_m: int) -> None:
    """The hook `epilogue(batch, m, n_vector, results, terms)`, for all the rows that a lane has from `m` on.

    For each pair of them, `terms` gets a vector for each sum.
    """
    assert group.anchor
    shape = batches, m, n = group.anchor.output.shape
    shifts = [first + lower for first in range(0, tile_m, 16 * warps_m) for lower in (0, 8)]
    rows, columns = Strips(m, 1), Strips(n, _WIDTH)
    first_row = variable("m", round_up(m, tile_m) - shifts[-1])
    column = variable("n_vector", round_up(n, tile_n) // _WIDTH)
    stores: list[tuple[Store, Expr]] = []
    terms: list[list[Expr]] = []
    for number, row in enumerate(first_row + shift for shift in shifts):
        offset = flatten([variable("batch", batches), rows.lanes(row), columns.lanes(column)], shape)
        own: dict[Expr, Expr] = {_RESULT: symbol(f"results[{number}]", _RESULT, is_vector=True)}
        exists = rows.exists(row) & columns.exists(column)
        stores += ((store, exists) for store in stores_at(group, offset, own))
        terms.append([select(exists, each.value, 0) for each in stores_at(group, offset, own, COLUMN_SUMS)])
    pairs = zip(terms[::2], terms[1::2], strict=True)
    sums = [a + b for pair in pairs for a, b in zip(*pair, strict=True)]
    block = Block(writer, _WIDTH)
    # The rows share what they read for each column, and their other loads are in flight together.
    for load in loads(*(store.value for store, _ in stores), *sums):
        block.value(load)
    for store, exists in stores:
        block.store(store, exists)
    for number, total in enumerate(sums):
        block.add(f"terms[{number}] = {block.vector(total)};")
    writer.hook("epilogue", ["batch", "m", "n_vector"], block.take(), extra="float8 *results, float8 *terms")


def write_sum_stores(writer: Writer, group: Group, tile_m: int, tile_n: int) -> None:
    """For each sum a hook, such as `store_sum0(batch, run, n, total)`."""
    assert group.anchor
    batches, m, n = group.anchor.output.shape
    runs, columns = Strips(ceil_div(m, SUMMED_ROWS), 1), Strips(n, 1)
    run, column = variable("run", round_up(m, tile_m) // SUMMED_ROWS), variable("n", round_up(n, tile_n))
    offset = (variable("batch", batches) * runs.count + runs.start(run)) * n + columns.start(column)
    for number, store in enumerate(group.column_sums):
        block = Block(writer)
        total = Store(store.tensor, offset, symbol("total", _RESULT, is_vector=False))
        block.store(total, runs.exists(run) & columns.exists(column))
        writer.hook(f"store_sum{number}", ["batch", "run", "n"], block.take(), extra="float total")
