"""Copy awkward operands once, in a launch of their own, into rows that start on cache lines.

Tiles are copied many times over, and much more slowly if their chunks straddle memory's 32-byte sectors, or
have to be gathered or computed.
"""

from collections.abc import Sequence
from dataclasses import replace

from dynfuse.fusion.groups import Store
from dynfuse.ir.expr import plain_load
from dynfuse.ir.index import as_index, substitute, unflatten, variable
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.lanes import Strips, round_up
from dynfuse.kernels.operands import Operand
from dynfuse.kernels.tiles import CHUNK_BYTES

LINE_BYTES = 128
_SECTOR_BYTES = 32
#: Shorter rows share sectors with their neighbours in the tile, so nothing is wasted.
_LONG_ROW_BYTES = 256


def is_awkward(operand: Operand) -> bool:
    along, extent = ("side", operand.sides) if operand.runs_along_side else ("depth", operand.depth)
    itemsize, load = operand.dtype.itemsize, plain_load(operand.body)
    if extent * itemsize < _LONG_ROW_BYTES or operand.has_windows:
        return False
    if operand.runs_along_side and not operand.is_transposed:
        return True
    return (
        load is None
        or substitute(load.offset, {along: as_index(0)}).alignment * itemsize % _SECTOR_BYTES != 0
    )


def write_staging(writer: Writer, operands: Sequence[Operand], threads: int) -> tuple[list[Operand], int]:
    """The hook `stage_chunk(item)`. Returns the staged operands, and the work-groups that it needs."""
    dtype = operands[0].dtype
    width, line = CHUNK_BYTES // dtype.itemsize, LINE_BYTES // dtype.itemsize
    padded = [
        replace(each, sides=round_up(each.sides, line))
        if each.is_transposed
        else replace(each, depth=round_up(each.depth, line))
        for each in operands
    ]
    items = round_up(max(each.batches * each.sides * each.depth // width for each in padded), threads)
    block, item, staged = Block(writer, width), variable("item", items), []
    for source, operand in zip(operands, padded, strict=True):
        extents = {"batch": operand.batches, "side": operand.sides, "depth": operand.depth}
        order = ("batch", "depth", "side") if source.is_transposed else ("batch", "side", "depth")
        tensor = writer.scratch(tuple(extents[name] for name in order), dtype)
        chunks = Strips(tensor.size, width)
        at = dict(zip(order, unflatten(chunks.lanes(item), tensor.shape), strict=True))
        block.store(Store(tensor, chunks.lanes(item), source.at(**at)), chunks.exists(item))
        staged.append(replace(operand, body=tensor.at([variable(name, extents[name]) for name in order])))
    writer.hook("stage_chunk", ["item"], block.take())
    return staged, items // threads
