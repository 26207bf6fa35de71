"""Repack awkward operands once, in a launch of their own, into aligned rows or with the channels last.

Tiles are copied many times over, and much more slowly if their chunks straddle memory's 32-byte sectors, or
have to be gathered or computed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from dynfuse.fusion.groups import Store
from dynfuse.ir.expr import Tensor, loads, plain_load, replace_loads
from dynfuse.ir.index import Index, as_index, substitute, unflatten, variable
from dynfuse.ir.nodes import axes
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import Rows, Strips, ceil_div, first_step, round_up
from dynfuse.kernels.emit.operands import Operand
from dynfuse.kernels.emit.tiles import CHUNK_BYTES, Tile
from dynfuse.kernels.emit.writer import Writer

LINE_BYTES = 128
_SECTOR_BYTES = 32
#: Shorter rows have sectors in common with their neighbours in the tile, so nothing is wasted.
_LONG_ROW_BYTES = 256
#: Gathering fewer elements than this is quicker than a launch.
_LEAST_GATHERED = 1 << 18

_Item = TypeVar("_Item")


def is_awkward(operand: Operand) -> bool:
    along, extent = ("mn", operand.mn) if operand.is_mn_major else ("k", operand.k)
    itemsize, load = operand.dtype.itemsize, plain_load(operand.body)
    if extent * itemsize < _LONG_ROW_BYTES or operand.is_im2col:
        return False
    if load is None or (operand.is_mn_major and not operand.is_transposed):
        return True
    return substitute(load.offset, {along: as_index(0)}).alignment * itemsize % _SECTOR_BYTES != 0


def is_channels_first(operand: Operand) -> bool:
    """Whether it is a convolution's input, whose tiles would be plain copies if its channels were last."""
    axis = _channel_axis(operand)
    if axis is None or operand.batches * operand.mn * operand.k < _LEAST_GATHERED:
        return False
    source = loads(operand.body)[0].tensor
    copy = replace(source, shape=_moved_last(source.shape, axis))
    return Tile("", _reading(operand, copy, axis), mn=64, k=32).is_asynchronous


def write_repack(writer: Writer, operands: Sequence[Operand], threads: int) -> tuple[list[Operand], int]:
    """The hook `repack_chunk(item)`. Returns the repacked operands, and the work-groups that it needs."""
    copies = [_ChannelsLast(each) if each.is_im2col else _AlignedRows(each) for each in operands]
    items = round_up(max(each.items for each in copies), threads)
    block = Block(writer, copies[0].width)
    repacked = [each.write(block, variable("item", items)) for each in copies]
    writer.hook("repack_chunk", ["item"], block.take())
    return repacked, items // threads


class _AlignedRows:
    def __init__(self, source: Operand) -> None:
        self.width, line = (each // source.dtype.itemsize for each in (CHUNK_BYTES, LINE_BYTES))
        self._source = source
        self._padded = padded = (
            replace(source, mn=round_up(source.mn, line))
            if source.is_transposed
            else replace(source, k=round_up(source.k, line))
        )
        self.items = padded.batches * padded.mn * padded.k // self.width

    def write(self, block: Block, item: Index) -> Operand:
        source, padded = self._source, self._padded
        extents = {"batch": padded.batches, "mn": padded.mn, "k": padded.k}
        order = ("batch", "k", "mn") if source.is_transposed else ("batch", "mn", "k")
        tensor = block.writer.scratch("repacked", tuple(extents[name] for name in order), source.dtype)
        chunks = Strips(tensor.size, self.width)
        at = dict(zip(order, unflatten(chunks.lanes(item), tensor.shape), strict=True))
        block.store(Store(tensor, chunks.lanes(item), source.at(**at)), chunks.exists(item))
        return replace(padded, body=tensor.at([variable(name, extents[name]) for name in order]))


class _ChannelsLast:
    """A warp takes 16 pixels by two chunks of channels, so that it reads and writes whole sectors."""

    def __init__(self, operand: Operand) -> None:
        axis = _channel_axis(operand)
        assert axis is not None
        self.width = CHUNK_BYTES // operand.dtype.itemsize
        self._operand, self._source = operand, loads(operand.body)[0].tensor
        self._rows = rows = Rows(self._source.shape, axis)
        self._pixels, self._chunks = Strips(rows.inner, min(16, rows.inner)), Strips(rows.length, self.width)
        self._counts = rows.outer, self._pixels.count, ceil_div(self._chunks.count, 2), self._pixels.size, 2
        self.items = math.prod(self._counts)

    def write(self, block: Block, item: Index) -> Operand:
        rows, source, items = self._rows, self._source, Strips(self.items, 1)
        image, strip, pair, within, second = unflatten(items.start(item), self._counts)
        pixel, chunk = self._pixels.start(strip) + within, pair * 2 + second
        channels = self._chunks.lanes(chunk)
        copy = block.writer.scratch("repacked", _moved_last(source.shape, rows.axis), source.dtype)
        value = rows.element(source.at(axes(source.shape)), image, channels, pixel)
        is_own = items.exists(item) & self._pixels.is_fresh(strip, pixel) & self._chunks.exists(chunk)
        block.store(Store(copy, (image * rows.inner + pixel) * rows.length + channels, value), is_own)
        return _reading(self._operand, copy, rows.axis)


def _channel_axis(operand: Operand) -> int | None:
    """The axis of a convolution's input that K runs along first, unless that is the innermost."""
    load = plain_load(operand.body)
    if load is None or len(loads(load)) > 1 or not operand.is_im2col or first_step(load.offset, "k") == 1:
        return None
    moving = [axis for axis, index in enumerate(load.indices) if first_step(index, "k")]
    width = CHUNK_BYTES // operand.dtype.itemsize
    return moving[0] if len(moving) == 1 and load.tensor.shape[moving[0]] % width == 0 else None


def _moved_last(items: tuple[_Item, ...], axis: int) -> tuple[_Item, ...]:
    return (*items[:axis], *items[axis + 1 :], items[axis])


def _reading(operand: Operand, copy: Tensor, axis: int) -> Operand:
    body = replace_loads(operand.body, lambda load: copy.at(_moved_last(load.indices, axis), load.mask))
    return replace(operand, body=body)
