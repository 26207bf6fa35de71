"""Operand tiles in local memory, laid out for tensor cores. `emit/tiles.cl` is the other half."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from dynfuse.ir.bounded import at_most, highest, typical
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import TRUE, Expr, Load, NonNegative, conjuncts, plain_load
from dynfuse.ir.index import Index, Quotient, Variable, variable
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import ceil_div
from dynfuse.kernels.emit.operands import Operand, Position, lanes_of
from dynfuse.kernels.emit.padding_bits import with_padding_bits
from dynfuse.kernels.emit.storage import encode
from dynfuse.kernels.emit.types import LANE, component, vector_of
from dynfuse.kernels.emit.writer import Writer

CHUNK_BYTES = 16
_LEAST_K_TILES_FOR_PADDING_BITS = 8


@dataclass(frozen=True)
class Tile:
    """Rows of 16-byte chunks. A row runs along K, or along M or N if the tile is transposed."""

    name: str
    operand: Operand
    mn: int
    k: int
    transposed: bool = False
    is_a: bool = False
    #: Rows are permuted so that each lane of a quad accumulates runs of this many adjacent columns.
    run: int = 2

    @property
    def rows(self) -> int:
        return self.k if self.transposed else self.mn

    @property
    def chunks(self) -> int:
        return (self.mn if self.transposed else self.k) * self.operand.dtype.itemsize // CHUNK_BYTES

    @property
    def nbytes(self) -> int:
        return self.rows * self.chunks * CHUNK_BYTES

    @property
    def panel(self) -> int:
        """Longer rows are cut into panels of this many chunks, one after another."""
        return math.gcd(self.chunks, 8)

    @cached_property
    def copy_bytes(self) -> int:
        """The most that one asynchronous copy can bring, or 0 if chunks must pass through registers."""
        dtype = self.operand.dtype
        if self.operand.is_mn_major and not self.transposed:
            return 0
        sizes = (CHUNK_BYTES, 8, 4)
        return next((n for n in sizes if _copyable_load(self._any_piece(n), dtype, n // dtype.itemsize)), 0)

    @cached_property
    def piece_bytes(self) -> int:
        """What a work-item moves at once: a chunk, or the part of one that the operand's alignment allows."""
        if self.copy_bytes:
            return self.copy_bytes
        # Rows of odd length are loaded by the element. With small pieces, a warp's loads fall in one row.
        load = plain_load(self._any_piece(CHUNK_BYTES))
        is_run = load and load.tensor.dtype is self.operand.dtype and load.offset.stride(LANE) == 1
        return 4 if is_run else CHUNK_BYTES

    def write_copy(self, writer: Writer, batch: Index, k_tiles: int, threads: int) -> bool:
        """The hook `copy_NAME` brings a work-item's pieces to local memory, given where its first goes.

        Its other pieces are at constant distances from that one, so they need no registers for addresses.
        Returns whether all are asynchronous copies.
        """
        dtype, row_bytes, is_asynchronous = self.operand.dtype, self.panel * CHUNK_BYTES, True
        block = Block(writer, self.piece_bytes // dtype.itemsize)
        round_rows = threads * self.piece_bytes // row_bytes
        # Rows of A past M only feed results that are never stored.
        rows = min(self.rows, highest(self.operand.mn)) if self.is_a and not self.transposed else self.rows
        for panel, first in itertools.product(range(self.chunks // self.panel), range(0, rows, round_rows)):
            row = variable("row", round_rows) + first
            at = self._piece(batch, k_tiles, row, panel, self.piece_bytes)
            block.labels |= self.operand.labels(*at)
            # The swizzle repeats every 8 rows, which a round of small pieces may fall short of.
            swizzle = first % 8 * self.panel // 8 * CHUNK_BYTES
            to = f"{f'(to ^ {swizzle})' if swizzle else 'to'} + {(panel * self.rows + first) * row_bytes}"
            value = self.operand.at(*at)
            if typical(k_tiles) >= _LEAST_K_TILES_FOR_PADDING_BITS:
                value = with_padding_bits(block, value)
            copy = chunk_copy(block, value, dtype, to)
            is_asynchronous &= _copyable_load(value, dtype, block.width) is not None
            block.add(copy if row.high < rows else f"if (row < {rows - first}) {copy}")
        indices = ["batch", "mn_tile", "k_tile", "row", "chunk"]
        writer.hook(f"copy_{self.name}", indices, block.take(), extra="local uint4 *shared, uint to")
        return is_asynchronous

    def _any_piece(self, size: int) -> Expr:
        batch, row = variable("batch", self.operand.batches), variable("row", self.rows)
        return self.operand.at(*self._piece(batch, 2, row, 0, size))

    def _piece(self, batch: Index, k_tiles: int, row: Index, panel: int, size: int) -> Position:
        """Where in the operand `size` bytes of a row are, in the tile that `mn_tile` and `k_tile` name."""
        count, width = self.panel * CHUNK_BYTES // size, size // self.operand.dtype.itemsize
        along = lanes_of("chunk", count, width) + panel * count * width
        if (run := self.run) > 2:
            row = row // (4 * run) * 4 * run + row // 2 % 4 * run + row // 8 % (run // 2) * 2 + row % 2
        mn, k = (along, row) if self.transposed else (row, along)
        mn_tile, k_tile = variable("mn_tile", ceil_div(self.operand.mn, self.mn)), variable("k_tile", k_tiles)
        return batch, mn_tile * self.mn + mn, k_tile * self.k + k


def copy_bytes(operand: Operand) -> int:
    """As `Tile.copy_bytes`, whatever the tile's size."""
    return Tile("", operand, mn=64, k=32, transposed=operand.is_transposed).copy_bytes


def chunk_copy(block: Block, value: Expr, dtype: DType, to: str) -> str:
    """The statement that brings a block's vector to the byte `to` of `shared`, asynchronously if it can."""
    size = block.width * dtype.itemsize
    if load := _copyable_load(value, dtype, block.width):
        function = "copy_async" if size == CHUNK_BYTES else f"copy_async_{size}"
        return f"{function}(shared, {to}, {_pointer(block, load)}, {_size(block, load)});"
    bits, words = chunk_bits(block, value, dtype), vector_of("uint", size // 4)
    array = "shared" if size == CHUNK_BYTES else f"((local {words} *)shared)"
    return f"{array}[({to}) / {size}] = as_{words}({bits});"


def chunk_bits(block: Block, value: Expr, dtype: DType) -> str:
    """A block's vector as `dtype` stores it."""
    load = plain_load(value)
    if load and load.tensor.dtype is dtype and LANE in load.variables:
        return block.bits(load)
    return encode(block.writer, block.vector(value), dtype, block.width)


def _copyable_load(value: Expr, dtype: DType, width: int) -> Load | None:
    """The load that a vector is, if it can go from global to local memory as it is."""
    load = plain_load(value)
    if load is None or load.tensor.dtype is not dtype or not _keeps_a_prefix(load.mask):
        return None
    start = load.offset - variable(LANE, width)
    return load if LANE not in start.variables and start.alignment % width == 0 else None


def _pointer(block: Block, load: Load) -> str:
    shift = load.offset.constant
    start = f"{block.writer.argument(load.tensor)} + {block.vector_start(load.offset - shift)[0]}"
    sign, distance = ("-", -shift) if typical(shift) < 0 else ("+", shift)
    return start if shift == 0 else f"{start} {sign} {block.writer.size(distance)}"


def _size(block: Block, load: Load) -> str:
    mask = block.value(load.mask)
    if LANE not in load.mask.variables:
        size = block.width * load.tensor.dtype.itemsize
        return str(size) if load.mask is TRUE else f"{mask} ? {size} : 0"
    lanes = " + ".join(component(mask, lane, block.width) for lane in range(block.width))
    return f"({lanes}) * -{load.tensor.dtype.itemsize}"


def copying_threads(threads: int) -> int:
    """A power of two, so that each round of copies is laid out like the first."""
    return 1 << threads.bit_length() - 1


def _keeps_a_prefix(mask: Expr) -> bool:
    """Whether no lane is true after a false one. A copy can stop early and fill the rest with zeros."""
    return all(
        isinstance(test, NonNegative)
        and all(
            at_most(weight, -1)
            and isinstance(atom.operand.atom if isinstance(atom, Quotient) else atom, Variable)
            for atom, weight in test.index.summands
            if LANE in atom.variables
        )
        for test in conjuncts(mask)
        if LANE in test.variables
    )
