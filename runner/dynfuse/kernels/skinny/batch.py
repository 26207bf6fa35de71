"""Skinny products of a batch of vectors, on tensor cores. `skinny/batch.cl` draws how."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from dynfuse.fusion.groups import ROW, Group
from dynfuse.fusion.grow.skinny_bundles import suits_tensor_cores
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Tensor, plain_load
from dynfuse.ir.index import Indices, least, substitute, unflatten, variable
from dynfuse.ir.skinny import MOST_VECTORS, UNIT, SkinnyProducts, WeightRow
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import ceil_div, power_of_two_above
from dynfuse.kernels.emit.operands import lanes_of
from dynfuse.kernels.emit.storage import half_helper
from dynfuse.kernels.emit.tiles import chunk_copy
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.skinny.batch_tilings import PIECE, BatchProblem, BatchTiling, Stream
from dynfuse.kernels.skinny.common import SkinnyFamily
from dynfuse.kernels.skinny.touches import write_touches
from dynfuse.target import Target

#: Adjacent pairs whose epilogues are one vector.
_MOST_EPILOGUE_PAIRS = 4
_MOST_LONE_VECTORS = 32
FEW = lambda self: self.format.has_addend
#: Vectors that can't be copied as they are would stall the ring. They are held whole up to this size.
_MOST_COMPUTED_BYTES = 16 << 10


class _WgmmaTile(NamedTuple):
    """What the macros of `emit/tiles.cl` ask of a tile."""

    name: str
    rows: int
    mn: int
    panel: int = 8
    transposed: bool = False


class BatchSkinny(SkinnyFamily[BatchTiling]):
    has_pairs_apart = True

    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        self._is_gathered = isinstance(group.anchor, SkinnyProducts)

    @property
    def is_preferred(self) -> bool:
        """Fewer vectors suit `GpuSkinny`, and more suit tiles, unless they have gathered their neighbours."""
        if self.vectors <= MOST_VECTORS:
            return self.target.has_ptx and FEW(self)
        return self._is_gathered or bool(self.format.group) or self.vectors <= _MOST_LONE_VECTORS

    @cached_property
    def problem(self) -> BatchProblem:
        rows = [row for each in self.node.weights if (row := WeightRow.of(each, self.k))]
        alignments = {
            name: math.gcd(*(row.starts[part][1].alignment for row in rows))
            for part, name in enumerate(self.format.factors, 1)
        }
        is_small = self.vectors * self.k * self.node.operand_dtype.itemsize <= _MOST_COMPUTED_BYTES
        is_held = bool(self.group.reductions) or (is_small and not plain_load(self.node.vector))
        return BatchProblem(
            self.target, self.vectors, self.pair_counts, self.padded_k, self.format, alignments, is_held
        )

    def tilings(self) -> Iterator[BatchTiling]:
        node = self.node
        if isinstance(self.vectors, int) and suits_tensor_cores(
            node.weights, node.operand_dtype, node.format, self.target, self.constants
        ):
            yield from self.problem.ranked_tilings()

    def accepts(self, tiling: BatchTiling) -> bool:
        return self.problem.allows(tiling)

    def write(self, writer: Writer, tiling: BatchTiling) -> KernelCode:
        problem, dtype, pairs = self.problem, self.node.operand_dtype, tiling.tile_rows // 2
        streams, k_tiles = problem.streams(tiling), problem.k_tiles(tiling)
        rows = [self._with_copyable_factors(writer, *each, streams) for each in self.weight_rows(writer)]
        lanes = math.gcd(
            _MOST_EPILOGUE_PAIRS, *self.pair_counts, *(each.units for each in self.node.sections)
        )
        sections = self.sections(writer, pairs, rows, lanes)
        values = self.write_weight_hooks(writer, sections, pairs, PIECE)
        self.write_epilogue(writer, sections, pairs, lanes)
        if not problem.is_held:
            self._write_copy(writer, tiling.split_k * k_tiles * problem.tile_k(tiling) // PIECE)
        if self.target.has_ptx:
            write_touches(writer, self, sections, pairs, PIECE)

        tiles, partials = problem.tiles(tiling), None
        launches = [Launch("run", tiles * tiling.split_k, tiling.threads)]
        if tiling.split_k > 1:
            shape = tiles * tiling.split_k, tiling.tile_rows * tiling.tile_vectors
            partials = writer.scratch("partials", shape, DType.F32)
            if tiling.merges:
                items = tiles * pairs * tiling.tile_vectors // lanes
                launches.append(Launch("merge", ceil_div(items, tiling.threads), tiling.threads))
            else:
                writer.counters(tiles)
        defines = self.defines(PIECE) | {
            "THREADS": tiling.threads,
            "WARPS_N": tiling.warps_n,
            "WARPS_K": tiling.warps_k,
            "MMAS_N": tiling.tile_rows // 16 // tiling.warps_n,
            "TILE_PAIRS": pairs,
            "TILE_VECTORS": tiling.tile_vectors,
            "VECTOR_THREADS": max(32, tiling.threads // power_of_two_above(tiling.tile_vectors)),
            "TILE_CHUNKS": tiling.tile_chunks,
            "CHUNK_PIECES": self.format.chunk // PIECE,
            "EPILOGUE_PAIRS": lanes,
            "TILES": tiles,
            "VECTOR_TILES": ceil_div(self.vectors, tiling.tile_vectors),
            "K_TILES": k_tiles,
            "SPLIT_K": tiling.split_k,
            "PIPELINE_DEPTH": tiling.pipeline_depth,
            "VECTORS_START": streams[-1].end,
            "BUFFER_BYTES": problem.buffer_bytes(tiling),
            "LOCAL_BYTES": problem.local_bytes(tiling),
        }
        on_wgmma = problem.is_on_wgmma(tiling)
        shape_text = f"{tiling.tile_vectors}x{tiling.tile_rows}x{problem.tile_k(tiling)}"
        return writer.finish(
            "skinny/batch.cl",
            Schedule(
                FamilyName.CONTRACTION,
                f"skinny {'wgmma' if on_wgmma else 'mma'} {shape_text}",
                tiling.split_k,
            ),
            launches,
            defines,
            **values,
            identities=self.write_prologue(writer, PIECE) if problem.is_held else [],
            is_held=problem.is_held,
            streams=streams,
            partials=partials,
            on_wgmma=on_wgmma,
            weight_tile=_WgmmaTile("weight", tiling.tile_rows, tiling.tile_rows),
            vector_tile=_WgmmaTile("vector", tiling.tile_vectors, tiling.tile_vectors),
            scales_in_pairs=self._scales_in_pairs,
            narrow=half_helper(writer, "narrow", dtype, PIECE),
            narrow_pair=half_helper(writer, "narrow", dtype, 2),
            widen_pair=half_helper(writer, "widen", dtype, 2),
        )

    @property
    def _scales_in_pairs(self) -> bool:
        """Whether 16-bit arithmetic gives each weight with a single rounding."""
        own, dtype = self.format, self.node.operand_dtype
        exact_zeros = (DType.I8, DType.U8) if dtype is DType.F16 else (DType.I8,)
        is_zero_exact = not own.zero or own.zero.dtype in exact_zeros
        return own.scale_dtype is dtype and is_zero_exact and (not own.offset or own.offset.dtype is dtype)

    def _with_copyable_factors(
        self, writer: Writer, row: WeightRow, units: int, streams: Sequence[Stream]
    ) -> WeightRow:
        """A tile's factors may be too few or too badly aligned to copy. The prepare stage then repeats them."""
        starts = list(row.starts)
        for part, (factor, stream) in enumerate(
            zip(row.format.factors.values(), streams[1:], strict=True), 1
        ):
            if stream.is_packed:
                (tensor, start), length = starts[part], stream.row_bytes // factor.dtype.itemsize

                def element(at: Indices) -> Expr:
                    k = least(at[1] * stream.group, self.k - 1)
                    return tensor.at(
                        unflatten(substitute(start, {UNIT: at[0]}) + k // factor.group, tensor.shape)
                    )

                starts[part] = (
                    writer.pack((units, length), factor.dtype, element),
                    variable(UNIT, units) * length,
                )
        return row._replace(starts=tuple(starts))

    def _write_copy(self, writer: Writer, pieces: int) -> None:
        block, value = (
            Block(writer, PIECE),
            self.along_k(self.node.vector, {}, lanes_of("piece", pieces, PIECE), 0),
        )
        block.add(chunk_copy(block, value, self.node.operand_dtype, "to"))
        writer.hook("copy_vector", [ROW, "piece"], block.take(), extra="local uint4 *shared, uint to")
