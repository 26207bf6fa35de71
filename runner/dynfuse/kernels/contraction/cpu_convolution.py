"""What a CPU's convolutions have in common: their weights, and their results as lines of pixels."""

from dataclasses import dataclass

from dynfuse.fusion.groups import anchor_result
from dynfuse.ir.bounded import is_multiple
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, masked, non_negative, select
from dynfuse.ir.index import Index, flatten, variable
from dynfuse.kernels.contraction.convolution import ConvolutionFamily
from dynfuse.kernels.contraction.cpu import WIDTH, CpuProduct
from dynfuse.kernels.contraction.words import Words
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.cpu_columns import write_column_store
from dynfuse.kernels.emit.lanes import lanes_from, power_of_two_below, stores_at, symbol, tight_width
from dynfuse.kernels.emit.operands import Operand
from dynfuse.kernels.emit.types import value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import TilingT


@dataclass(frozen=True)
class LineEpilogue:
    """For `store_line`, in the template."""

    is_planar: bool
    width: int


class CpuConvolution(CpuProduct[TilingT], ConvolutionFamily[TilingT]):
    @property
    def applies(self) -> bool:
        has_dtype = self.dtype is DType.F32 or isinstance(self.a, Words)
        return has_dtype and self.b.can_be_packed(self.constants) and self._sliding is not None

    def weight_at(self, b: Operand, batch: Index, n: Index, tap: Index, channel: Index) -> Expr:
        """Zero beyond the last column or channel."""
        exists = non_negative(self.input.channels - 1 - channel)
        return select(exists, masked(b.at(batch, n, tap * self.input.channels + channel), exists), 0)

    def write_epilogue(self, writer: Writer, pixels: int, tile_n: int) -> LineEpilogue:
        """The hooks for runs of about so many `pixels`.

        If 16 divides both them and a line, every run must begin and end at a multiple of 16.
        """
        length = self.input.axes[-1].results
        if not (self.writes_planes and pixels >= 4):
            width = min(tight_width(self.n), power_of_two_below((self.n - 1) % tile_n + 1))
            n = lanes_from("n", self.n, width, self.n % width == tile_n % width == 0)
            self._write_store(writer, "store", variable("x", length), n, width)
            return LineEpilogue(False, width)

        def write_store(name: str, width: int) -> None:
            x = lanes_from("x", length, width, is_multiple(length, WIDTH) and pixels % WIDTH == 0)
            self._write_store(writer, name, x, variable("n", self.n), width)

        write_column_store(
            writer, "store_columns", ["batch", "line"], self.dtype, tight_width(pixels), write_store
        )
        return LineEpilogue(True, tight_width(pixels))

    def _write_store(self, writer: Writer, name: str, x: Index, n: Index, width: int) -> None:
        length = self.input.axes[-1].results
        shape = self.batches, self.m // length, length, self.n
        offset = flatten([self.batch, variable("line", shape[1]), x, n], shape)
        result, block = anchor_result(self.dtype), Block(writer, width)
        for store in stores_at(self.group, offset, {result: symbol("result", result, width > 1)}):
            block.store(store)
        extra = f"{value_type(self.dtype, width)} result"
        writer.hook(name, ["batch", "line", "x", "n"], block.take(), extra=extra)
