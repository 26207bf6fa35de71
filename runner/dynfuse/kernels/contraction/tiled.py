"""Contractions on any GPU: double-buffered tiles in local memory, and a block of results in registers."""

import math
from collections.abc import Iterator

from dynfuse.fusion.groups import Group
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Symbol, Tensor, apply
from dynfuse.ir.index import variable
from dynfuse.ir.nodes import Contraction
from dynfuse.ir.primitives import Primitive
from dynfuse.kernels.code import Configuration, KernelCode, Launch
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.kernels.lanes import ceil_div, round_up
from dynfuse.kernels.operands import contraction_operands, lanes_of, write_epilogue, write_fetch
from dynfuse.target import Target

#: (rows, columns, depth) of a tile, and (rows, columns) of a work-item's block.
_SHAPES = [
    (128, 128, 8, 8, 16),
    (128, 128, 8, 8, 8),
    (128, 128, 16, 8, 8),
    (128, 128, 16, 8, 16),
    (256, 128, 16, 16, 8),
    (128, 64, 16, 8, 8),
    (64, 64, 16, 4, 8),
    (64, 32, 16, 4, 4),
    (32, 32, 16, 4, 4),
]
#: For a device that allows work-groups of only 32, as Mesa does.
_SMALLEST_SHAPE = (16, 32, 16, 4, 4)


def write_multiply_add(writer: Writer, dtype: DType, width: int) -> None:
    """`multiply_add(a, b, c)` on vectors, which for integers wraps."""
    block = Block(writer, width)
    operands = [Symbol(name, dtype, frozenset([LANE])) for name in "abc"]
    block.add(f"return {block.value(apply(Primitive.FMA, *operands))};")
    writer.helper(
        "function", "multiply_add", type=value_type(dtype, width), operands="abc", body=block.take()
    )


class TiledContraction(Family):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        assert isinstance(group.anchor, Contraction)
        self.node = group.anchor

    def candidates(self) -> Iterator[Configuration]:
        batches, rows, columns = self.node.output.shape
        itemsize, units = max(self.node.output.dtype.itemsize, 4), self.target.compute_units
        options: list[tuple[float, Configuration]] = []
        for tall, wide, deep, block_rows, block_columns in (
            _SHAPES if self.target.max_work_group > 32 else [_SMALLEST_SHAPE]
        ):
            threads = tall * wide // (block_rows * block_columns)
            fits = 2 * deep * (tall + wide + 8) * itemsize <= self.target.local_memory
            if (
                not fits
                or threads > self.target.max_work_group
                or block_rows * block_columns * itemsize > 512
            ):
                continue
            tiles = batches * ceil_div(rows, tall) * ceil_div(columns, wide)
            # Splitting the depth costs a second launch, which short sums don't repay.
            splits = max(1, min(2 * units // tiles, self.node.depth // 256))
            cost = 1 + 2 / min(block_rows, 8) + 2 / min(block_columns, 8) + 8 / tall + 8 / wide
            time = ceil_div(tiles * splits, units) * tall * wide / splits * cost
            # Only NVIDIA's cards are known to have the registers for the largest blocks.
            if block_rows * block_columns > 64:
                time *= 0.95 if self.target.has_ptx and tiles >= 2 * units else 1.05
            keys = ("rows", "columns", "depth", "block_rows", "block_columns", "splits")
            options.append(
                (time, dict(zip(keys, (tall, wide, deep, block_rows, block_columns, splits), strict=True)))
            )
        return (configuration for _, configuration in sorted(options, key=lambda option: option[0])[:7])

    def write(self, writer: Writer, configuration: Configuration) -> KernelCode:
        tall, wide, deep, splits = (configuration[key] for key in ("rows", "columns", "depth", "splits"))
        batches, rows, columns = self.node.output.shape
        dtype = self.node.output.dtype
        steps = ceil_div(self.node.depth, deep * splits)
        batch, step = variable("batch", batches), variable("step", steps * splits) * deep
        along_side = {}
        for name, operand, size in zip(
            ("left", "right"), contraction_operands(self.node), (tall, wide), strict=True
        ):
            start = variable("tile", ceil_div(operand.sides, size)) * size
            if operand.can_be_packed(self.constants) and not (
                operand.runs_along_side and operand.sides % 4 == 0
            ):
                operand = operand.packed_in_panels(writer, round_up(operand.sides, 4))
            along_side[name] = operand.runs_along_side
            if along_side[name]:
                value = operand.at(
                    batch, start + lanes_of("side", size // 4, 4), step + variable("depth", deep)
                )
            else:
                value = operand.at(
                    batch, start + variable("side", size), step + lanes_of("depth", deep // 4, 4)
                )
            write_fetch(writer, f"fetch_{name}", ["batch", "tile", "step", "side", "depth"], value, 4)
        write_multiply_add(writer, dtype, 1)
        width = math.gcd(columns, 4)
        write_epilogue(writer, self.group, width, tall, wide)

        row_tiles, column_tiles = ceil_div(rows, tall), ceil_div(columns, wide)
        tiles = batches * row_tiles * column_tiles
        threads = tall * wide // (configuration["block_rows"] * configuration["block_columns"])
        launches = [Launch("run", tiles * splits, threads)]
        if splits > 1:
            writer.scratch((splits, tiles, tall, wide), dtype if dtype.itemsize >= 4 else DType.I32)
            launches.append(Launch("add_splits", tiles * tall * wide // (4 * threads), threads))
        defines = {
            "THREADS": threads,
            "TILE_ROWS": tall,
            "TILE_COLUMNS": wide,
            "TILE_DEPTH": deep,
            "BLOCK_ROWS": configuration["block_rows"],
            "BLOCK_COLUMNS": configuration["block_columns"],
            "ROW_TILES": row_tiles,
            "COLUMN_TILES": column_tiles,
            "TILES": tiles,
            "SPLITS": splits,
            "STEPS": steps,
        }
        schedule = f"contraction tiled {tall}x{wide}x{deep}" + (f", split {splits}" if splits > 1 else "")
        values = {"type": value_type(dtype), "along_side": along_side, "width": width}
        registers = (
            2 * configuration["block_rows"] * configuration["block_columns"] * max(dtype.itemsize // 4, 1)
        )
        values["resident"] = max(1, 65536 // (threads * max(registers, 128)))
        return writer.finish("contraction_tiled.cl", schedule, launches, defines, **values)
