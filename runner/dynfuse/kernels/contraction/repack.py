"""Repack awkward operands once, in a launch of their own, into rows that start on cache lines.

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
#: Shorter rows have sectors in common with their neighbours in the tile, so nothing is wasted.
_LONG_ROW_BYTES = 256


def is_awkward(operand: Operand) -> bool:
    along, extent = ("mn", operand.mn) if operand.is_mn_major else ("k", operand.k)
    itemsize, load = operand.dtype.itemsize, plain_load(operand.body)
    if extent * itemsize < _LONG_ROW_BYTES or operand.is_im2col:
        return False
    if load is None or (operand.is_mn_major and not operand.is_transposed):
        return True
    return substitute(load.offset, {along: as_index(0)}).alignment * itemsize % _SECTOR_BYTES != 0


def write_repack(writer: Writer, operands: Sequence[Operand], threads: int) -> tuple[list[Operand], int]:
    """The hook `repack_chunk(item)`. Returns the repacked operands, and the work-groups that it needs."""
    dtype = operands[0].dtype
    width, line = CHUNK_BYTES // dtype.itemsize, LINE_BYTES // dtype.itemsize
    padded = [
        replace(each, mn=round_up(each.mn, line))
        if each.is_transposed
        else replace(each, k=round_up(each.k, line))
        for each in operands
    ]
    items = round_up(max(each.batches * each.mn * each.k // width for each in padded), threads)
    block, item, repacked = Block(writer, width), variable("item", items), []
    for source, operand in zip(operands, padded, strict=True):
        extents = {"batch": operand.batches, "mn": operand.mn, "k": operand.k}
        order = ("batch", "k", "mn") if source.is_transposed else ("batch", "mn", "k")
        tensor = writer.scratch("repacked", tuple(extents[name] for name in order), dtype)
        chunks = Strips(tensor.size, width)
        at = dict(zip(order, unflatten(chunks.lanes(item), tensor.shape), strict=True))
        block.store(Store(tensor, chunks.lanes(item), source.at(**at)), chunks.exists(item))
        repacked.append(replace(operand, body=tensor.at([variable(name, extents[name]) for name in order])))
    writer.hook("repack_chunk", ["item"], block.take())
    return repacked, items // threads
