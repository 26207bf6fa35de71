"""Reductions over a product's columns, in its epilogue. `reduce_rows` in `emit/tiles.cl` is the other half.

A tile holds whole runs of the reduced columns. Each run is in the registers of one quad, four lanes that
each have 8 adjacent columns of every 32, so any number of passes over it need only shuffles.
"""

from dataclasses import replace
from functools import reduce

from dynfuse.fusion.groups import COLUMN, ROW, Group, Reduction, Store, anchor_result
from dynfuse.ir.bounded import highest
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Put, Symbol, masked, non_negative, select
from dynfuse.ir.index import Index, substitute, variable
from dynfuse.ir.terms import walk
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import Strips, ceil_div, placed, placed_store, round_up, symbol
from dynfuse.kernels.emit.operands import lanes_of
from dynfuse.kernels.emit.types import component, value_type, vector_of
from dynfuse.kernels.emit.writer import Writer

_QUAD, _WIDTH = 4, 8


def after_reductions(group: Group) -> Group:
    """What `reduce_row` leaves for the hook `epilogue`: plain stores of the accumulators."""
    if not group.reductions:
        return group
    size, columns = group.rows * group.columns, group.columns
    element = {ROW: variable(ROW, size) // columns, COLUMN: variable(ROW, size) % columns}
    stores = (
        replace(each, value=Put(anchor_result(DType.F32), each.put.offset, each.put.mask))
        for each in _left_in_accumulators(group)
    )
    placed_stores = tuple(placed_store(each, element, {}) for each in stores)
    return replace(group, rows=size, columns=1, reductions=(), stores=placed_stores)


def write_row_epilogue(writer: Writer, group: Group, tile_m: int, tile_n: int) -> int:
    """The hook `reduce_row(batch, m, run, quad_lane, results)`. Returns the runs in a row of a tile.

    `results` has a vector for each 32 columns of the run.
    """
    assert group.anchor
    (batches, m, n), length = group.anchor.output.shape, group.columns
    block, result = Block(writer, _WIDTH), anchor_result(DType.F32)
    rows, runs = Strips(m, 1), Strips(n // length, 1)
    runs_in_tile: int = min(highest(n), tile_n) // highest(length)
    row, run = variable("m", round_up(m, tile_m)), variable("run", round_up(runs.count, runs_in_tile))
    at_row = {ROW: (variable("batch", batches) * m + rows.start(row)) * runs.count + runs.start(run)}
    exists = rows.exists(row) & runs.exists(run)
    vectors = range(ceil_div(highest(length), _QUAD * _WIDTH))
    columns = [lanes_of("quad_lane", _QUAD, _WIDTH) + each * _QUAD * _WIDTH for each in vectors]
    totals: dict[Expr, Expr] = {}

    def is_inside(column: Index) -> Expr:
        return non_negative(length - 1 - column)

    def at(value: Expr, vector: int) -> Expr:
        own = {result: symbol(f"results[{vector}]", result, is_vector=True)}
        value = placed(value, at_row | {COLUMN: columns[vector]}, totals | own)
        return masked(value, is_inside(columns[vector]))

    for each in group.reductions:
        identity = each.combiner.identity(each.result.dtype)
        terms = (select(is_inside(columns[vector]), at(each.body, vector), identity) for vector in vectors)
        totals[each.result] = _total(block, each, reduce(each.combiner.combine, terms))

    left = _left_in_accumulators(group)
    for store in (each for each in group.stores if each not in left):
        put = store.put
        if COLUMN not in store.offset.variables:
            is_first = non_negative(-variable("quad_lane", _QUAD))
            block.store(replace(store, value=placed(put, at_row, totals)), exists & is_first)
            continue
        for vector, column in enumerate(columns):
            own = at(put, vector)
            assert isinstance(own, Put)
            inside = Put(own.value, own.offset, own.mask & is_inside(column))
            offset = substitute(store.offset, at_row | {COLUMN: column})
            block.store(Store(store.tensor, offset, inside), exists)
    if left:
        for vector in vectors:
            block.add(f"results[{vector}] = {block.vector(at(left[0].put.value, vector))};")
    extra = "float8 *results" + ", local uint *exchange" * writer.target.emulated
    writer.hook("reduce_row", ["batch", "m", "run", "quad_lane"], block.take(), extra=extra)
    return runs_in_tile


def _left_in_accumulators(group: Group) -> list[Store]:
    """The stores of one value, which replaces the product, and so can be stored in any order."""
    stores = [
        each
        for each in group.stores
        if COLUMN in each.offset.variables
        and each.value.dtype is DType.F32
        and not any(isinstance(term, Symbol) for term in walk([each.put.offset, each.put.mask]))
    ]
    return [each for each in stores if each.put.value is stores[-1].put.value]


def _total(block: Block, reduction: Reduction, terms: Expr) -> Expr:
    """Over a vector's lanes, and then over the quad, whose lanes all get the same bits."""
    dtype, combine, vector = reduction.result.dtype, reduction.combiner.combine, block.vector(terms)
    kind, sign, words = value_type(dtype), "-" * (dtype is DType.BOOL), ceil_div(dtype.itemsize, 4)
    lanes = (sign + component(f"({vector})", lane, _WIDTH) for lane in range(_WIDTH))
    parts: list[Expr] = [Symbol(each, dtype, frozenset()) for each in lanes]
    while len(parts) > 1:
        parts = list(map(combine, parts[::2], parts[1::2]))
    total, floats = parts[0], vector_of("float", words)
    for distance in (1, 2):
        bits, other = f"as_{floats}({block.value(total)})", f"{reduction.result.name}_of_lane{distance}"
        shuffled = (f"shuffle_xor({component(bits, word, words)}, {distance})" for word in range(words))
        block.add(f"const {kind} {other} = as_{kind}(({floats})({', '.join(shuffled)}));")
        total = combine(total, Symbol(other, dtype, frozenset()))
    # Behind a name, its terms are safe from later masks and substitutions.
    return Symbol(block.value(total), dtype, frozenset())
