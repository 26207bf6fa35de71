"""Tests a convolution's padding with one instruction, however many edges the image has.

A copy is in the padding if `pixel + tap` is outside the image along some axis. The pixel stays the same for
a whole tile, so the compiler can work out ahead a word with a bit for each edge and tap that fails. In the
main loop, another word has the bits of the current tap, and the two must have none in common.
"""

from functools import reduce

from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import (
    Expr,
    NonNegative,
    Symbol,
    apply,
    conjuncts,
    index_value,
    plain_load,
    run_time_sizes,
)
from dynfuse.ir.index import weighted_sum
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.terms import rewrite
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.types import LANE

#: Fewer tests are as quick as they are.
_LEAST_TESTS = 3
_WORD_BITS = 32


def with_padding_bits(block: Block, value: Expr) -> Expr:
    """`value` is a piece of a tile, in which the variables `k_tile` and `chunk` decide the tap."""
    load = plain_load(value)
    edges, position = {}, 0
    for test in conjuncts(load.mask) if load else ():
        if not isinstance(test, NonNegative) or LANE in test.variables:
            continue
        moving = weighted_sum(each for each in test.index.summands if "k_tile" in each[0].variables)
        pixel = test.index - moving
        is_tap = moving.summands and moving.variables <= {"k_tile", "chunk"} and not run_time_sizes(moving)
        if not (is_tap and pixel.summands):
            continue
        tap = (moving - moving.low) // moving.alignment
        first_inside = -((pixel + moving.low) // moving.alignment)
        if position + tap.high + 1 < _WORD_BITS:
            edges[test] = tap, first_inside, position
            position += tap.high + 1
    if len(edges) < _LEAST_TESTS:
        return value
    low_bits = block.writer.helper("low_bits", "low_bits")
    outside = " | ".join(
        f"{low_bits}({block.value(first_inside)}, {tap.high + 1}) << {position}"
        for tap, first_inside, position in edges.values()
    )
    bits = (apply(Primitive.SHIFT_LEFT, 1, index_value(tap + at, DType.U32)) for tap, _, at in edges.values())
    is_inside = Symbol(f"!(({outside}) & {block.value(reduce(Expr.__or__, bits))})", DType.BOOL, frozenset())
    return rewrite(value, lambda term: is_inside if term in edges else term)
