"""Contractions on NVIDIA's tensor cores, fed by a ring of tiles that are copied asynchronously."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace

from dynfuse.fusion.groups import Group
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ir.index import variable
from dynfuse.ir.nodes import Contraction
from dynfuse.kernels.code import Configuration, KernelCode, Launch
from dynfuse.kernels.contraction.tilings import WARPGROUP, Problem, Tiling, ranked_tilings
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.kernels.lanes import ceil_div
from dynfuse.kernels.operands import Operand, contraction_operands, write_epilogue
from dynfuse.kernels.tiles import CHUNK_BYTES, Tile, copying_threads, ptx_type
from dynfuse.target import Target, TargetName


class TensorCoreContraction(Family):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        assert isinstance(group.anchor, Contraction)
        self.node = group.anchor
        self.left, self.right = contraction_operands(self.node)

    def candidates(self) -> Iterator[Configuration]:
        batches, rows, columns = self.node.output.shape
        operand_tensors = {load.tensor for load in self.node.loads}
        problem = Problem(
            batches,
            rows,
            columns,
            depth_bytes=self.node.depth * self.node.operand_dtype.itemsize,
            operand_bytes=sum(tensor.nbytes for tensor in operand_tensors),
            epilogue_bytes=sum(
                tensor.nbytes for tensor in self.group.tensors if tensor not in operand_tensors
            ),
            rereads_left=any(load.tensor.size * 2 <= rows * self.node.depth for load in self.node.loads[:1]),
            is_asynchronous=self._is_asynchronous(self.left) and self._is_asynchronous(self.right),
        )
        return map(asdict, ranked_tilings(problem, self.target))

    def write(self, writer: Writer, configuration: Configuration) -> KernelCode:
        tiling, dtype = Tiling(**configuration), self.node.operand_dtype
        batches, rows, columns = self.node.output.shape
        depth = tiling.chunks * CHUNK_BYTES // dtype.itemsize
        steps = ceil_div(self.node.depth, depth * tiling.splits)
        left = self._tile(writer, "left", self.left, tiling.rows, depth)
        right = self._tile(writer, "right", self.right, tiling.columns, depth)
        copying = WARPGROUP if tiling.teams else copying_threads(tiling.threads)
        for tile in (left, right):
            tile.write_hook(writer, variable("batch", batches), steps * tiling.splits, copying)
        width = math.gcd(columns, 8)
        write_epilogue(writer, self.group, width, tiling.rows, tiling.columns)

        row_tiles, column_tiles = ceil_div(rows, tiling.rows), ceil_div(columns, tiling.columns)
        tiles = batches * row_tiles * column_tiles
        if tiling.splits > 1:
            writer.scratch((tiles * tiling.splits, tiling.rows, tiling.columns), DType.F32)
            writer.counters(tiles)
        jobs = tiles * tiling.splits
        groups = min(jobs, tiling.resident * self.target.compute_units) if tiling.persistent else jobs
        is_hopper = self.target.name is TargetName.WGMMA
        defines = {
            "THREADS": tiling.threads,
            "COPY_THREADS": copying,
            "TEAMS": tiling.teams,
            "TILE_ROWS": tiling.rows,
            "TILE_COLUMNS": tiling.columns,
            "ROW_TILES": row_tiles,
            "COLUMN_TILES": column_tiles,
            "SPLITS": tiling.splits,
            "JOBS": jobs,
            "GROUPS": groups,
            "STEPS": steps,
            "STAGES": tiling.stages if tiling.teams else min(tiling.stages, steps),
            "AHEAD": steps if steps <= tiling.stages else tiling.stages - 1 - tiling.in_flight,
            "ROW_WARPS": tiling.row_warps,
            "COLUMN_WARPS": tiling.column_warps,
            "ROW_BLOCKS": tiling.rows // tiling.row_warps // 16,
            "COLUMN_BLOCKS": tiling.columns // tiling.column_warps // 8,
        }
        schedule = f"contraction {'wgmma' if is_hopper else 'mma'} {tiling.rows}x{tiling.columns}x{depth}"
        return writer.finish(
            "contraction_teams.cl" if tiling.teams else "contraction_tensor_core.cl",
            schedule + (f", split {tiling.splits}" if tiling.splits > 1 else ""),
            [Launch("run", groups, tiling.threads)],
            defines,
            left=left,
            right=right,
            tiling=tiling,
            registers=tiling.divided_registers,
            type=ptx_type(dtype),
            width=width,
            is_hopper=is_hopper,
        )

    def _is_asynchronous(self, operand: Operand) -> bool:
        """Whether its tiles are plain copies, whatever their size."""
        return operand.can_be_packed(self.constants) or Tile("", operand, 64, 32).is_asynchronous

    def _tile(self, writer: Writer, name: str, operand: Operand, sides: int, depth: int) -> Tile:
        straight = Tile(name, operand, sides, depth, is_left=name == "left", interleaved=name == "right")
        if straight.is_asynchronous:
            return straight
        if operand.can_be_packed(self.constants):
            return replace(straight, operand=operand.packed_along_depth(writer, straight.width))
        # Tensor cores transpose only 16-bit types, in panels of 64.
        if operand.runs_along_side and operand.dtype.is_half and sides % 64 == 0:
            return replace(straight, transposed=True, interleaved=False)
        return straight
