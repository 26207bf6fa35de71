"""The matrices that contractions and attention multiply, and the hook that takes their results."""

from dataclasses import dataclass, replace

from dynfuse.fusion.groups import Group, anchor_result
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Tensor, loads, masked, plain_load, select, within
from dynfuse.ir.index import Index, flatten, substitute, variable
from dynfuse.ir.nodes import Contraction
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.lanes import Strips, first_step, round_up, stores_at, symbol


@dataclass(frozen=True)
class Operand:
    """A batch of matrices over the variables `batch`, `side` and `depth`. The depth is what is summed."""

    body: Expr
    batches: int
    sides: int
    depth: int
    dtype: DType

    @classmethod
    def of(cls, body: Expr, extents: dict[str, int], dtype: DType) -> "Operand":
        """`extents` has the node's variables for the batch, the side and the depth, in that order."""
        values = dict(zip(extents, map(variable, ("batch", "side", "depth"), extents.values()), strict=True))
        batches, sides, depth = extents.values()
        return cls(substitute(body, values), batches if "i0" in body.variables else 1, sides, depth, dtype)

    def at(self, batch: Index, side: Index, depth: Index) -> Expr:
        """Zero beyond the edges, whatever the prologue would make of it."""
        inside = within([side, depth], (self.sides, self.depth))
        value = substitute(self.body, {"batch": batch, "side": side, "depth": depth})
        return select(inside, masked(value, inside), 0)

    @property
    def runs_along_side(self) -> bool:
        """Whether memory is contiguous along the side rather than the depth."""
        if not (reads := loads(self.body)):
            return False
        offset = max(reads, key=lambda load: load.tensor.size).offset
        return 0 < abs(first_step(offset, "side")) < abs(first_step(offset, "depth"))

    @property
    def is_transposed(self) -> bool:
        """Whether tensor cores can take it along the side as it is, which only 16-bit types allow."""
        return self.runs_along_side and self.dtype.is_half

    @property
    def has_windows(self) -> bool:
        """Whether it repeats its source's elements, as a convolution's input does."""
        sizes = [load.tensor.size for load in loads(self.body)]
        return 2 * max(sizes, default=0) <= self.batches * self.sides * self.depth

    def can_be_packed(self, constants: frozenset[Tensor]) -> bool:
        """A constant that is only rearranged, not repeated, as a convolution's input would be."""
        load = plain_load(self.body, any_fill=True)
        size = self.batches * self.sides * self.depth
        return (
            load is not None
            and all(each.tensor in constants for each in loads(load))
            and size <= 4 * load.tensor.size
        )

    def packed_along_depth(self, writer: Writer, multiple: int) -> "Operand":
        shape = (self.batches, self.sides, round_up(self.depth, multiple))
        packed = writer.pack(shape, self.dtype, lambda indices: self.at(*indices))
        body = packed.at(list(map(variable, ("batch", "side", "depth"), shape)))
        return replace(self, body=body, depth=shape[2])

    def packed_in_panels(self, writer: Writer, panel: int) -> "Operand":
        """Each panel of sides is contiguous, with the side innermost."""
        sides = round_up(self.sides, panel)
        shape = (self.batches, sides // panel, self.depth, panel)
        packed = writer.pack(shape, self.dtype, lambda at: self.at(at[0], at[1] * panel + at[3], at[2]))
        side = variable("side", sides)
        body = packed.at(
            [variable("batch", self.batches), side // panel, variable("depth", self.depth), side % panel]
        )
        return replace(self, body=body, sides=sides)


def contraction_operands(node: Contraction) -> tuple[Operand, Operand]:
    batches, rows, columns = node.output.shape
    return (
        Operand.of(node.left, {"i0": batches, "i1": rows, "r0": node.depth}, node.operand_dtype),
        Operand.of(node.right, {"i0": batches, "i2": columns, "r0": node.depth}, node.operand_dtype),
    )


def write_fetch(writer: Writer, name: str, indices: list[str], value: Expr, width: int) -> None:
    """A hook that returns `width` elements."""
    block = Block(writer, width)
    block.add(f"return {block.vector(value)};")
    writer.hook(name, indices, block.take(), returns=value_type(value.dtype, width))


def write_epilogue(writer: Writer, group: Group, width: int, tile_rows: int, tile_columns: int) -> None:
    """The hook `store_result(batch, row, vector, result)`. It ignores what lies beyond the edges."""
    assert group.anchor
    shape = batches, rows, columns = group.anchor.output.shape
    row_strips, column_strips = Strips(rows, 1), Strips(columns, width)
    row = variable("row", round_up(rows, tile_rows))
    vector = variable("vector", round_up(columns, tile_columns) // width)
    offset = flatten([variable("batch", batches), row_strips.start(row), column_strips.lanes(vector)], shape)
    result = anchor_result(group.anchor.output.dtype)
    block = Block(writer, width)
    for store in stores_at(group, offset, {result: symbol("result", result, width > 1)}):
        block.store(store, row_strips.exists(row) & column_strips.exists(vector))
    extra = f"{value_type(result.dtype, width)} result"
    writer.hook("store_result", ["batch", "row", "vector"], block.take(), extra=extra)


def lanes_of(name: str, count: int, width: int) -> Index:
    """The elements of the vector that a variable below `count` names."""
    return variable(name, count) * width + variable(LANE, width)
