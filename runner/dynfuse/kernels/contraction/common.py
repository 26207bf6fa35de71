"""What the contraction families have in common."""

from functools import cached_property

from dynfuse.fusion.groups import Group
from dynfuse.ir.anchors import Contraction
from dynfuse.ir.expr import Symbol, Tensor, apply
from dynfuse.ir.index import substitute, variable
from dynfuse.ir.primitives import Primitive
from dynfuse.kernels.contraction.missing_taps import MissingTaps
from dynfuse.kernels.emit.block import Block, write_function
from dynfuse.kernels.emit.lanes import ceil_div
from dynfuse.kernels.emit.operands import contraction_operands
from dynfuse.kernels.emit.types import LANE
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family, TilingT
from dynfuse.target import Target


def size_as(writer: Writer, number: int, kind: str) -> int | str:
    """As `Writer.size`, for a template that counts in another type than `index_t`."""
    size = writer.size(number)
    return size if isinstance(size, int) else f"(({kind}){size})"


class ContractionFamily(Family[TilingT]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        assert isinstance(group.anchor, Contraction)
        self.node = group.anchor
        (self.batches, self.m, self.n), self.k = self.node.output.shape, self.node.k
        self.a, self.b = contraction_operands(self.node)
        self.batch = variable("batch", self.batches)

    @cached_property
    def missing_taps(self) -> MissingTaps | None:
        return MissingTaps.of(self.a)

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return self.batches * ceil_div(self.m, tile_m) * ceil_div(self.n, tile_n)

    def defines(self, writer: Writer, tile_m: int, tile_n: int) -> dict[str, int | str]:
        tiles_m, tiles_n = writer.size(ceil_div(self.m, tile_m)), writer.size(ceil_div(self.n, tile_n))
        return {"TILE_M": tile_m, "TILE_N": tile_n, "TILES_M": tiles_m, "TILES_N": tiles_n}

    def write_needed_rows(self, writer: Writer) -> bool:
        """The hook `needed_rows(batch)`, if data decides them."""
        if rows := self.node.needed_rows:
            block = Block(writer)
            block.add(f"return {block.value(substitute(rows, {'i0': self.batch}))};")
            writer.hook("needed_rows", ["batch"], block.take(), returns="index_t")
        return bool(rows)

    def write_multiply_add(self, writer: Writer, width: int) -> None:
        """`multiply_add(a, b, c)` on vectors, which for integers wraps."""
        operands = [Symbol(name, self.node.output.dtype, frozenset([LANE])) for name in "abc"]
        write_function(writer, "multiply_add", operands, apply(Primitive.FMA, *operands), width)
