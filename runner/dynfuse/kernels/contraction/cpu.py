"""Contractions on a CPU: a work-item copies blocks of both operands to its cache, and multiplies those."""

import math
from collections.abc import Iterator

from dynfuse.fusion.groups import Group
from dynfuse.ir.expr import Tensor, loads
from dynfuse.ir.index import Index, substitute, variable
from dynfuse.ir.nodes import Contraction
from dynfuse.kernels.code import Configuration, KernelCode, Launch
from dynfuse.kernels.contraction.tiled import write_multiply_add
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.kernels.lanes import Strips, ceil_div, round_up
from dynfuse.kernels.operands import Operand, contraction_operands, lanes_of, write_epilogue, write_fetch
from dynfuse.target import Target

_WIDTH = 16
#: With 16 vector registers, 6 rows by 2 registers of sums leave room for the operands; with 32, 6 by 4.
_BLOCK_ROWS = 6
_LONGEST_RUN = 96


def _even_share(extent: int, most: int, multiple: int) -> int:
    """The size of equal pieces, about `most` at most, that cover `extent`."""
    return round_up(ceil_div(extent, ceil_div(extent, most)), multiple)


def _along_runs(run: Strips, depth: int) -> Index:
    return variable("run", ceil_div(depth, run.extent)) * run.extent + run.lanes(variable("piece", run.count))


def _contiguous_run(operand: Operand) -> Strips:
    """How the depth is cut so that it loads as vectors. With few channels, a run is a row of a window."""
    divisors = [length for length in range(_LONGEST_RUN, 3, -1) if operand.depth % length == 0]
    for length in (_WIDTH, *divisors):
        run = Strips(length, min(_WIDTH, 1 << length.bit_length() - 1))
        value = substitute(operand.body, {"depth": _along_runs(run, operand.depth)})
        if all(load.offset.stride(LANE) in (0, 1) for load in loads(value)):
            return run
    return Strips(_WIDTH, _WIDTH)


class CpuContraction(Family):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        assert isinstance(group.anchor, Contraction)
        self.node = group.anchor
        self.left, self.right = contraction_operands(self.node)
        self.run = _contiguous_run(self.left)

    def candidates(self) -> Iterator[Configuration]:
        batches, rows, columns = self.node.output.shape
        vectors = min(4 if self.target.native_floats >= 16 else 1, ceil_div(columns, _WIDTH))
        panel = vectors * _WIDTH
        for most_rows, most_columns, most_depth in (
            (96, 256, 192),
            (48, 256, 256),
            (96, 128, 384),
            (192, 128, 128),
        ):
            tall, wide = _even_share(rows, most_rows, _BLOCK_ROWS), _even_share(columns, most_columns, panel)
            while (
                batches * ceil_div(rows, tall) * ceil_div(columns, wide) < 4 * self.target.compute_units
                and wide > 64
            ):
                wide = round_up(wide // 2, panel)
            deep = _even_share(self.node.depth, most_depth, self.run.extent)
            yield {"rows": tall, "columns": wide, "depth": deep, "vectors": vectors}

    def write(self, writer: Writer, configuration: Configuration) -> KernelCode:
        tall, wide, deep, vectors = (configuration[key] for key in ("rows", "columns", "depth", "vectors"))
        batches, rows, columns = self.node.output.shape
        left, right = self.left, self.right
        panel, steps = vectors * _WIDTH, ceil_div(self.node.depth, deep)
        if right.can_be_packed(self.constants):
            right = right.packed_in_panels(writer, panel)
        batch = variable("batch", batches)
        along_depth = _along_runs(self.run, steps * deep)
        value = left.at(batch, variable("row", round_up(rows, _BLOCK_ROWS)), along_depth)
        write_fetch(writer, "fetch_left", ["batch", "row", "run", "piece"], value, self.run.size)
        along_side = lanes_of("vector", round_up(columns, panel) // _WIDTH, _WIDTH)
        value = right.at(batch, along_side, variable("depth", steps * deep))
        write_fetch(writer, "fetch_right", ["batch", "vector", "depth"], value, _WIDTH)
        write_multiply_add(writer, self.node.output.dtype, _WIDTH)
        width = math.gcd(columns, _WIDTH)
        write_epilogue(writer, self.group, width, 1, width)

        row_tiles, column_tiles = ceil_div(rows, tall), ceil_div(columns, wide)
        defines = {
            "THREADS": 1,
            "ROWS": rows,
            "COLUMNS": columns,
            "TILE_ROWS": tall,
            "TILE_COLUMNS": wide,
            "TILE_DEPTH": deep,
            "RUN": self.run.extent,
            "BLOCK_ROWS": _BLOCK_ROWS,
            "BLOCK_VECTORS": vectors,
            "ROW_TILES": row_tiles,
            "COLUMN_TILES": column_tiles,
            "STEPS": steps,
        }
        launch = Launch("run", batches * row_tiles * column_tiles, 1)
        values = {"type": value_type(self.node.output.dtype), "width": width, "run": self.run}
        return writer.finish(
            "contraction_cpu.cl", f"contraction cpu {tall}x{wide}x{deep}", [launch], defines, **values
        )
