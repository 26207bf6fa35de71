"""Repack awkward operands once, in a launch of their own, into aligned rows or with the channels last.

Tiles are copied many times over, and much more slowly if their chunks straddle memory's 32-byte sectors, or
have to be gathered or computed.
"""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeVar

from dynfuse.fusion.groups import Store
from dynfuse.ir.bounded import is_multiple, known_divisor, typical
from dynfuse.ir.expr import Load, Tensor, loads, plain_load, replace_loads
from dynfuse.ir.index import Index, as_index, flatten, substitute, unflatten, variable
from dynfuse.ir.nodes import axes
from dynfuse.ir.sizes import maximum
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import Rows, Strips, ceil_div, first_step, round_up
from dynfuse.kernels.emit.operands import Operand
from dynfuse.kernels.emit.tiles import CHUNK_BYTES, copy_bytes
from dynfuse.kernels.emit.types import LANE, component, vector_of
from dynfuse.kernels.emit.writer import Writer

LINE_BYTES = 128
_SECTOR_BYTES = 32
#: Shorter rows have sectors in common with their neighbours in the tile, so nothing is wasted.
_LONG_ROW_BYTES = 256
#: Gathering fewer elements than this is quicker than a launch.
_LEAST_GATHERED = 1 << 18

#: How many results each element must go into to repay a repack, by the bytes that one copy brings.
_BREAK_EVEN_REUSE = {CHUNK_BYTES: 1024, 8: 2048, 4: 1024, 0: 256}

_Item = TypeVar("_Item")


def repack_gain(operand: Operand, reuse: int) -> float:
    """The time that a repack saves, over the time that it takes. `reuse` is the other operand's M or N."""
    if is_channels_first(operand):
        return math.inf
    if not is_awkward(operand):
        return 0
    # Fusion has already judged a computed operand to be cheaper in place than in memory.
    return reuse / _BREAK_EVEN_REUSE[copy_bytes(operand) if plain_load(operand.body) else CHUNK_BYTES]


def only_straddles(operand: Operand) -> bool:
    """Whether its tiles are plain copies along K, whose only fault is that their rows straddle sectors."""
    is_copied = plain_load(operand.body) is not None and copy_bytes(operand) == CHUNK_BYTES
    return is_copied and not operand.is_mn_major and is_awkward(operand)


def is_awkward(operand: Operand) -> bool:
    along, extent = ("mn", operand.mn) if operand.is_mn_major else ("k", operand.k)
    itemsize, load = operand.dtype.itemsize, plain_load(operand.body)
    if typical(extent) * itemsize < _LONG_ROW_BYTES or operand.is_im2col:
        return False
    if load is None or (operand.is_mn_major and not operand.is_transposed):
        return True
    return substitute(load.offset, {along: as_index(0)}).alignment * itemsize % _SECTOR_BYTES != 0


def is_channels_first(operand: Operand) -> bool:
    """Whether it is a convolution's input, whose tiles would be plain copies if its channels were last."""
    axis = _channel_axis(operand)
    if axis is None or typical(operand.batches * operand.mn * operand.k) < _LEAST_GATHERED:
        return False
    source = loads(operand.body)[0].tensor
    copy = replace(source, shape=_moved_last(source.shape, axis))
    return copy_bytes(_reading(operand, copy, axis)) == CHUNK_BYTES


def write_repack(writer: Writer, operands: Sequence[Operand], threads: int) -> tuple[list[Operand], int]:
    """The hook `repack_chunk(item)`. Returns the repacked operands, and the work-groups that it needs."""
    copies = [_ChannelsLast(each) if each.is_im2col else _AlignedRows(each) for each in operands]
    items = round_up(reduce(maximum, (each.items for each in copies)), threads)
    blocks = [Block(writer, each.width) for each in copies]
    repacked = [
        each.write(block, variable("item", items)) for each, block in zip(copies, blocks, strict=True)
    ]
    scopes = (f"{{\n{textwrap.indent(block.take(), '  ')}\n}}" for block in blocks)
    writer.hook("repack_chunk", ["item"], "\n".join(scopes))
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
        offset = chunks.lanes(item)
        if source.is_mn_major and source.dtype.itemsize == 1:
            # Neighbours take a sector of each row, so that their loads of single bytes are adjacent.
            sectors = (padded.batches, padded.k // _SECTOR_BYTES, padded.mn, _SECTOR_BYTES)
            batch, sector, row, within = unflatten(offset, sectors)
            offset = flatten((batch, row, sector * _SECTOR_BYTES + within), tensor.shape)
        at = dict(zip(order, unflatten(offset, tensor.shape), strict=True))
        block.store(Store(tensor, offset, source.at(**at)), chunks.exists(item))
        return replace(padded, body=tensor.at([variable(name, extents[name]) for name in order]))


class _ChannelsLast:
    """A work-item transposes a chunk's channels of a few pixels in its registers.

    A warp takes a run of pixels by a few chunks, so that it reads and writes whole sectors.
    """

    def __init__(self, operand: Operand) -> None:
        axis = _channel_axis(operand)
        assert axis is not None
        self._operand, self._source = operand, loads(operand.body)[0].tensor
        self._rows = rows = Rows(self._source.shape, axis)
        self._channels = CHUNK_BYTES // operand.dtype.itemsize
        self._is_aligned = is_multiple(rows.inner, 4)
        #: A work-item's pixels. If they can't be one aligned vector, neighbours take turns along the run.
        self.width = known_divisor(rows.inner, min(self._channels, 8)) if self._is_aligned else 4
        chunks = rows.length // self._channels
        across = (
            typical(chunks)
            if typical(chunks) < 4
            else 4
            if self._is_aligned and is_multiple(chunks, 4)
            else 2
        )
        along = min(8 if across == 4 else 16, ceil_div(typical(rows.inner), self.width))
        runs = ceil_div(rows.inner, along * self.width)
        self._counts = rows.outer, runs, ceil_div(chunks, across), along, across
        self.items = math.prod(self._counts)

    def write(self, block: Block, item: Index) -> Operand:
        rows, source, items, width = self._rows, self._source, Strips(self.items, 1), self.width
        image, run, group, neighbour, within = unflatten(items.start(item), self._counts)
        *_, along, across = self._counts
        chunk, chunks = group * across + within, Strips(rows.length, self._channels)
        if self._is_aligned:
            vectors, vector = Strips(rows.inner, width), run * along + neighbour
            pixels, exists = vectors.lanes(vector), vectors.exists(vector)
        else:
            singles = Strips(rows.inner, 1)
            wanted = (run * width + variable(LANE, width)) * along + neighbour
            pixels, exists = singles.start(wanted), singles.exists(wanted)
        kind, element = vector_of("uint", width * source.dtype.itemsize // 4), source.at(axes(source.shape))
        for channel in range(self._channels):
            load = rows.element(element, image, chunks.start(chunk) + channel, pixels)
            assert isinstance(load, Load)
            block.add(f"const {kind} channel{channel} = as_{kind}({block.bits(load)});")
        copy = block.writer.scratch("repacked", _moved_last(source.shape, rows.axis), source.dtype)
        offsets = (image * rows.inner + pixels) * rows.length + chunks.start(chunk)
        for lane in range(width):
            at = {LANE: as_index(lane)}
            is_own = block.value(substitute(items.exists(item) & chunks.exists(chunk) & exists, at))
            to = f"{block.writer.argument(copy, written=True)} + ({block.value(substitute(offsets, at))})"
            block.add(f"if ({is_own}) *(global uint4 *)({to}) = (uint4)({self._words(lane)});")
        return _reading(self._operand, copy, rows.axis)

    def _words(self, pixel: int) -> str:
        """Of one pixel's chunk. They are made by shifts, since NVIDIA's compiler is slow with `ushort8`."""
        if self._source.dtype.itemsize == 1:
            sources = (component(f"channel{each}", pixel // 4, self.width // 4) for each in range(16))
            parts = [f"({word} >> {pixel % 4 * 8} & 0xff) << {at % 4 * 8}" for at, word in enumerate(sources)]
            return ", ".join(" | ".join(parts[first : first + 4]) for first in range(0, 16, 4))
        if not self._source.dtype.is_half:
            return ", ".join(f"channel{each}.s{pixel}" for each in range(4))
        pair = "{} >> 16 | ({} & 0xffff0000)" if pixel % 2 else "({} & 0xffff) | {} << 16"
        words = [f"channel{each}.s{pixel // 2}" for each in range(8)]
        return ", ".join(map(pair.format, words[::2], words[1::2]))


def _channel_axis(operand: Operand) -> int | None:
    """The axis of a convolution's input that K runs along first, unless that is the innermost."""
    load = plain_load(operand.body)
    if load is None or len(loads(load)) > 1 or not operand.is_im2col or first_step(load.offset, "k") == 1:
        return None
    moving = [axis for axis, index in enumerate(load.indices) if first_step(index, "k")]
    width = CHUNK_BYTES // operand.dtype.itemsize
    return moving[0] if len(moving) == 1 and is_multiple(load.tensor.shape[moving[0]], width) else None


def _moved_last(items: tuple[_Item, ...], axis: int) -> tuple[_Item, ...]:
    return (*items[:axis], *items[axis + 1 :], items[axis])


def _reading(operand: Operand, copy: Tensor, axis: int) -> Operand:
    body = replace_loads(operand.body, lambda load: copy.at(_moved_last(load.indices, axis), load.mask))
    return replace(operand, body=body)
