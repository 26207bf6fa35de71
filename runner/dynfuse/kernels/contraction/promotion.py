"""Sums that move to f32 after each K tile, since the instruction's own are narrow or each block has a scale.

`contraction/promotion.cl` is the other half.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from dynfuse.ir.index import Index, least, substitute, variable
from dynfuse.kernels.emit.lanes import ceil_div, round_up
from dynfuse.kernels.emit.operands import Operand
from dynfuse.kernels.emit.writer import Writer

_RUNS = (256, 128, 64, 32)


@dataclass(frozen=True)
class Promotion:
    #: Of the part of its tile that a warp multiplies and then promotes.
    columns: int
    #: Which operands have scales, and whether a part's columns share B's.
    scaled: tuple[str, ...]
    shares_b_scale: bool


def sharing_columns(scales: Operand) -> int:
    """How many adjacent columns have one scale, as in a block of 128 by 128 weights."""

    def is_shared(run: int) -> bool:
        column = variable("run", round_up(scales.mn, run) // run) * run + variable("within", run)
        return "within" not in substitute(scales.body, {"mn": column}).variables

    return next(filter(is_shared, _RUNS), 1)


def write_scales(
    writer: Writer, scales: Mapping[str, Operand], batch: Index, tile: Mapping[str, int], k_tiles: int
) -> None:
    """The hooks `load_a_scale(batch, mn, k_tile)` and `load_b_scale`. Past an edge, they repeat."""
    for name, each in scales.items():
        mn, k_tile = variable("mn", round_up(each.mn, tile[name])), variable("k_tile", k_tiles + 1)
        at = batch, least(mn, each.mn - 1), least(k_tile, ceil_div(each.k, tile["k"]) - 1) * tile["k"]
        each.write_load(writer, f"{name}_scale", ["batch", "mn", "k_tile"], at, 1)
