"""Contractions on NVIDIA's tensor cores, fed by a ring of tiles that are copied asynchronously."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace

from dynfuse.fusion.groups import Group
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor, instruction_count, loads
from dynfuse.ir.index import variable
from dynfuse.ir.nodes import Contraction
from dynfuse.kernels.code import Configuration, KernelCode, Launch
from dynfuse.kernels.contraction.staging import LINE_BYTES, is_awkward, write_staging
from dynfuse.kernels.contraction.tilings import WARPGROUP, Problem, Tiling, ranked_tilings
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.kernels.lanes import ceil_div
from dynfuse.kernels.operands import Operand, contraction_operands, write_epilogue
from dynfuse.kernels.tiles import CHUNK_BYTES, Tile, copying_threads, ptx_type
from dynfuse.target import Target, TargetName

#: An operand is staged if it meets at least this many rows or columns of the other.
_STAGING_REUSE = 1024


class TensorCoreContraction(Family):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        assert isinstance(group.anchor, Contraction)
        self.node = group.anchor
        self.left, self.right = contraction_operands(self.node)
        # Vectors of fewer than 4 results would be scattered, so those go one to a lane, side by side.
        width = math.gcd(self.node.output.shape[2], 8)
        self.store_width = width if width >= 4 else 1

    def candidates(self) -> Iterator[Configuration]:
        if not any(self._worth_staging()):
            return (asdict(tiling) for tiling in ranked_tilings(self._problem(False), self.target))
        staged, direct = (ranked_tilings(self._problem(stages), self.target) for stages in (True, False))
        return map(asdict, [*(replace(each, staged=1) for each in staged[:8]), *direct[:4]])

    def _worth_staging(self) -> list[bool]:
        """For each operand. A constant is packed instead."""
        return [
            reuse >= _STAGING_REUSE and is_awkward(operand) and not operand.can_be_packed(self.constants)
            for operand, reuse in ((self.left, self.right.sides), (self.right, self.left.sides))
        ]

    def _problem(self, stages: bool) -> Problem:
        batches, rows, columns = self.node.output.shape
        itemsize, values = self.node.operand_dtype.itemsize, [store.value for store in self.group.stores]
        sources = {load.tensor for load in loads(self.node.left)}
        left_bytes = self.left.batches * rows * self.node.depth * itemsize
        return Problem(
            batches,
            rows,
            columns,
            depth_bytes=self.node.depth * itemsize,
            traffic_bytes=sum(
                min(tensor.nbytes, left_bytes) if tensor in sources else tensor.nbytes
                for tensor in self.group.tensors
            ),
            epilogue_instructions=instruction_count(*values),
            has_side_input=any(2 * load.tensor.size >= self.group.rows for load in loads(*values)),
            turns_results=self.store_width == 1,
            has_windows=self.left.has_windows,
            has_close_repeats=self.left.has_windows and any(tensor.shape[-1:] < (32,) for tensor in sources),
            is_asynchronous=stages or all(map(self._is_asynchronous, (self.left, self.right))),
        )

    def write(self, writer: Writer, configuration: Configuration) -> KernelCode:
        tiling, dtype = Tiling(**configuration), self.node.operand_dtype
        batches, rows, columns = self.node.output.shape
        depth = tiling.chunks * CHUNK_BYTES // dtype.itemsize
        steps = ceil_div(self.node.depth, depth * tiling.splits)
        operands, launches = [self.left, self.right], []
        if tiling.staged:
            chosen = [position for position, is_worth in enumerate(self._worth_staging()) if is_worth]
            staged, staging_groups = write_staging(
                writer, [operands[each] for each in chosen], tiling.threads
            )
            launches.append(Launch("stage", staging_groups, tiling.threads))
            for position, operand in zip(chosen, staged, strict=True):
                operands[position] = operand
        left = self._tile(writer, "left", operands[0], tiling.rows, depth)
        right = self._tile(writer, "right", operands[1], tiling.columns, depth)
        copying = WARPGROUP if tiling.teams else copying_threads(tiling.threads)
        batch = variable("batch", batches)
        asynchronous = [
            tile.write_hook(writer, batch, steps * tiling.splits, copying) for tile in (left, right)
        ]
        width = self.store_width
        write_epilogue(writer, self.group, width, tiling.rows, tiling.columns)

        row_tiles, column_tiles = ceil_div(rows, tiling.rows), ceil_div(columns, tiling.columns)
        tiles = batches * row_tiles * column_tiles
        shares = None
        if tiling.splits > 1:
            shares = writer.scratch((tiles * tiling.splits, tiling.rows, tiling.columns), DType.F32)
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
            [*launches, Launch("run", groups, tiling.threads)],
            defines,
            left=left,
            right=right,
            tiling=tiling,
            shares=shares,
            is_asynchronous=all(asynchronous),
            registers=tiling.divided_registers,
            type=ptx_type(dtype),
            width=width,
            is_hopper=is_hopper,
        )

    def _is_asynchronous(self, operand: Operand) -> bool:
        """Whether its tiles are plain copies, whatever their size."""
        tile = Tile("", operand, 64, 32, operand.is_transposed)
        return operand.can_be_packed(self.constants) or tile.is_asynchronous

    def _tile(self, writer: Writer, name: str, operand: Operand, sides: int, depth: int) -> Tile:
        straight = Tile(name, operand, sides, depth, is_left=name == "left", interleaved=name == "right")
        if operand.can_be_packed(self.constants) and (is_awkward(operand) or not straight.is_asynchronous):
            row_bytes = LINE_BYTES if operand.depth * operand.dtype.itemsize > LINE_BYTES else CHUNK_BYTES
            return replace(
                straight, operand=operand.packed_along_depth(writer, row_bytes // operand.dtype.itemsize)
            )
        if operand.is_transposed and sides % 64 == 0:
            return replace(straight, transposed=True, interleaved=False)
        return straight
