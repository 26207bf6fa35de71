"""Hooks that start a GPU's loads early, so that the data is in the cache when the other hooks want it."""

from collections.abc import Sequence
from typing import Any

from dynfuse.fusion.groups import COLUMN, ROW
from dynfuse.ir.expr import TRUE, Expr, Tensor, loads
from dynfuse.ir.index import as_index, least, substitute, variable
from dynfuse.ir.skinny import UNIT
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.types import LANE
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.skinny.common import Pairs, SkinnyFamily, by_section


def write_touches(
    writer: Writer, family: SkinnyFamily[Any], sections: Sequence[Pairs], group_pairs: int, width: int
) -> None:
    """`touch_constants` for the prologue, and `touch_epilogue`."""
    k = least(variable("piece", family.padded_k // width) * width, family.k - 1)
    prologue = [family.node.vector, *(each.body for each in family.group.reductions)]
    placed_prologue = [substitute(each, {COLUMN: k}) for each in prologue]
    writer.hook("touch_constants", [ROW, "piece"], _touches(writer, placed_prologue, family.constants))
    bodies = [
        _touches(writer, [substitute(store.value, {LANE: as_index(0)}) for store, _ in each.stores])
        for each in sections
    ]
    writer.hook("touch_epilogue", [ROW, "pair"], by_section(sections, bodies, group_pairs))


def _touches(writer: Writer, values: Sequence[Expr], among: frozenset[Tensor] | None = None) -> str:
    block = Block(writer)
    for load in loads(*values):
        is_direct = load.mask is TRUE and not loads(load.offset) and not load.offset.variables & {UNIT}
        if is_direct and (among is None or load.tensor in among):
            block.add(f"touch({writer.argument(load.tensor)} + ({block.value(load.offset)}));")
    return block.take()
