"""Operand tiles in local memory, laid out for tensor cores. `tiles.cl` is the other half."""

from dataclasses import dataclass

from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Load, NonNegative, conjuncts, plain_load
from dynfuse.ir.index import Index, Quotient, Variable, variable
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.storage import encode
from dynfuse.kernels.emit.types import LANE, component
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.lanes import ceil_div
from dynfuse.kernels.operands import Operand, lanes_of

CHUNK_BYTES = 16


@dataclass(frozen=True)
class Tile:
    """Rows of 16-byte chunks. A row runs along the depth, or along the side if the tile is transposed."""

    name: str
    operand: Operand
    sides: int
    depth: int
    transposed: bool = False
    #: Rows are reordered so that each work-item's accumulators hold 8 adjacent columns.
    interleaved: bool = False

    @property
    def width(self) -> int:
        return CHUNK_BYTES // self.operand.dtype.itemsize

    @property
    def rows(self) -> int:
        return self.depth if self.transposed else self.sides

    @property
    def chunks(self) -> int:
        return (self.sides if self.transposed else self.depth) // self.width

    @property
    def nbytes(self) -> int:
        return self.rows * self.chunks * CHUNK_BYTES

    def chunk(self, batch: Index, steps: int) -> Expr:
        """One chunk, by `tile` along the side, `step` along the depth, and `row` and `chunk` within."""
        along, across = lanes_of("chunk", self.chunks, self.width), variable("row", self.rows)
        side, depth = (along, across) if self.transposed else (across, along)
        tile = variable("tile", ceil_div(self.operand.sides, self.sides))
        return self.operand.at(batch, tile * self.sides + side, variable("step", steps) * self.depth + depth)

    def copyable_load(self, value: Expr) -> Load | None:
        """The load that a chunk is, if it can go from global to local memory as it is."""
        load = plain_load(value)
        if load is None or load.tensor.dtype is not self.operand.dtype or not _keeps_a_prefix(load.mask):
            return None
        start = load.offset - variable(LANE, self.width)
        return load if load.offset.stride(LANE) == 1 and start.alignment % self.width == 0 else None

    def write_hook(self, writer: Writer, batch: Index, steps: int) -> None:
        """`NAME_chunk` brings one chunk to a byte offset in local memory."""
        value, dtype = self.chunk(batch, steps), self.operand.dtype
        block = Block(writer, self.width)
        if load := self.copyable_load(value):
            pointer = f"{writer.argument(load.tensor)} + {block.vector_start(load.offset)[0]}"
            mask = block.value(load.mask)
            size = f"{mask} ? {CHUNK_BYTES} : 0"
            if LANE in load.mask.variables:
                lanes = " + ".join(component(mask, lane, self.width) for lane in range(self.width))
                size = f"({lanes}) * -{dtype.itemsize}"
            block.add(f"copy_async(shared, to, {pointer}, {size});")
        else:
            load = plain_load(value)
            is_stored_form = load and load.tensor.dtype is dtype and LANE in load.variables
            bits = (
                block.bits(load)
                if load and is_stored_form
                else encode(writer, block.vector(value), dtype, self.width)
            )
            block.add(f"shared[to / 16] = as_uint4({bits});")
        indices = ["batch", "tile", "step", "row", "chunk"]
        writer.hook(f"{self.name}_chunk", indices, block.take(), extra="local uint4 *shared, uint to")


def _keeps_a_prefix(mask: Expr) -> bool:
    """Whether no lane is true after a false one. A copy can stop early and fill the rest with zeros."""
    return all(
        isinstance(test, NonNegative)
        and all(
            weight < 0 and isinstance(atom.operand.atom if isinstance(atom, Quotient) else atom, Variable)
            for atom, weight in test.index.summands
            if LANE in atom.variables
        )
        for test in conjuncts(mask)
        if LANE in test.variables
    )


def ptx_type(dtype: DType) -> str:
    return "tf32" if dtype is DType.F32 else str(dtype)
