"""Skinny products of a batch of vectors, in tiles on tensor cores. `skinny/batch.cl` draws how."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from dynfuse.fusion.groups import ROW, Group
from dynfuse.fusion.grow.skinny_bundles import suits_tensor_cores
from dynfuse.ir.bounded import highest
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Lookup, Tensor, plain_load
from dynfuse.ir.index import Index, Indices, as_index, least, substitute, unflatten, variable
from dynfuse.ir.skinny import MOST_VECTORS, UNIT, SkinnyProducts, WeightRow
from dynfuse.ir.terms import rewrite, walk
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.codes import unpack_floats
from dynfuse.kernels.emit.lanes import ceil_div
from dynfuse.kernels.emit.matrix_instructions import instruction_for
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
#: A product of more vectors, with 16-bit weights and nothing gathered around it, is faster in tiles.
_MOST_LONE_VECTORS = 32
#: That is not so if it has many weights, but too few rows of them to give each compute unit a wide tile.
_LEAST_STREAMED_WEIGHTS, _WIDE_TILE = 4 << 20, 256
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
        if self.vectors == 1:  # `GpuSkinny` starts sooner, but is slower with these formats.
            return self.format.has_addend or self.format.bits == 8
        rows, is_small = 2 * sum(self.pair_counts), self.vectors <= _MOST_LONE_VECTORS
        is_streamed = _LEAST_STREAMED_WEIGHTS / self.k <= rows < _WIDE_TILE * self.target.compute_units
        return self._is_gathered or self.format.is_quantized or is_small or is_streamed

    @cached_property
    def problem(self) -> BatchProblem:
        rows = [row for each in self.node.weights if (row := WeightRow.of(each, self.k))]
        alignments = {
            name: math.gcd(*(row.starts[part][1].alignment for row in rows))
            for part, name in enumerate(self.format.factors, 1)
        }
        vector_bytes = self.vectors * self.k * self.node.operand_dtype.itemsize
        is_small = self.vectors <= MOST_VECTORS or vector_bytes <= _MOST_COMPUTED_BYTES
        is_held = bool(self.group.reductions) or (is_small and not plain_load(self.node.vector))
        choices = highest(self.node.choices)
        return BatchProblem(
            self.target,
            self.vectors,
            self.pair_counts,
            self.padded_k,
            self.format,
            alignments,
            is_held,
            choices,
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
        units = (each.units for each in self.node.sections)
        lanes = math.gcd(_MOST_EPILOGUE_PAIRS, *self.pair_counts, *units)
        sections = self.sections(writer, pairs, rows, lanes)
        values = self.write_weight_hooks(writer, sections, pairs, PIECE)
        self.write_epilogue(writer, sections, pairs, lanes)
        if not problem.is_held:
            self._write_copy(writer, tiling.split_k * k_tiles * problem.tile_k(tiling) // PIECE)
        if self.target.has_ptx:
            write_touches(writer, self, sections, pairs, PIECE)

        tiles, partials = problem.tiles(tiling), None
        launches = [Launch("run", self.node.choices * tiles * tiling.split_k, tiling.threads)]
        if tiling.split_k > 1:
            shape = tiles * tiling.split_k, tiling.tile_rows * tiling.tile_vectors
            partials = writer.scratch("partials", shape, DType.F32)
            if tiling.merges:
                items = tiles * pairs * tiling.tile_vectors // lanes
                launches.append(Launch("merge", ceil_div(items, tiling.threads), tiling.threads))
            else:
                writer.counters(tiles)
        on_wgmma = problem.is_on_wgmma(tiling)
        sides = f"{tiling.tile_vectors}x{tiling.tile_rows}x{problem.tile_k(tiling)}"
        details = f"skinny {'wgmma' if on_wgmma else 'mma'} {sides}"
        return writer.finish(
            "skinny/batch.cl",
            Schedule(FamilyName.CONTRACTION, details, tiling.split_k),
            launches,
            self._defines(tiling) | {"EPILOGUE_PAIRS": lanes},
            **values,
            identities=self.write_prologue(writer, PIECE) if problem.is_held else [],
            is_held=problem.is_held,
            is_chosen=problem.choices > 1,
            streams=streams,
            partials=partials,
            on_wgmma=on_wgmma,
            weight_tile=_WgmmaTile("weight", tiling.tile_rows, tiling.tile_rows),
            vector_tile=_WgmmaTile("vector", tiling.tile_vectors, tiling.tile_vectors),
            scales_in_pairs=self._scales_in_pairs,
            unpack=self._unpacking(writer),
            narrow=half_helper(writer, "narrow", dtype, PIECE),
            narrow_pair=half_helper(writer, "narrow", dtype, 2),
            widen_pair=half_helper(writer, "widen", dtype, 2),
        )

    def _defines(self, tiling: BatchTiling) -> dict[str, int]:
        problem, warps = self.problem, tiling.warps_n * tiling.warps_k
        return self.defines(PIECE) | {
            "THREADS": tiling.threads,
            "WARPS_N": tiling.warps_n,
            "WARPS_K": tiling.warps_k,
            "MMAS_N": tiling.tile_rows // 16 // tiling.warps_n,
            "TILE_PAIRS": tiling.tile_rows // 2,
            "TILE_VECTORS": tiling.tile_vectors,
            "VECTOR_THREADS": 32 if warps % tiling.tile_vectors else tiling.threads // tiling.tile_vectors,
            "TILE_CHUNKS": tiling.tile_chunks,
            "CHUNK_PIECES": self.format.chunk // PIECE,
            "TILES": problem.tiles(tiling),
            "VECTOR_TILES": ceil_div(self.vectors, tiling.tile_vectors),
            "K_TILES": problem.k_tiles(tiling),
            "SPLIT_K": tiling.split_k,
            "PIPELINE_DEPTH": tiling.pipeline_depth,
            "VECTORS_START": problem.streams(tiling)[-1].end,
            "BUFFER_BYTES": problem.buffer_bytes(tiling),
            "LOCAL_BYTES": problem.local_bytes(tiling),
        }

    @property
    def _scales_in_pairs(self) -> bool:
        """Whether 16-bit arithmetic gives each weight with a single rounding."""
        own, dtype = self.format, self.node.operand_dtype
        exact_zeros = (DType.I8, DType.U8) if dtype is DType.F16 else (DType.I8,)
        is_zero_exact = not own.zero or own.zero.dtype in exact_zeros
        return own.scale_dtype is dtype and is_zero_exact and (not own.offset or own.offset.dtype is dtype)

    def _unpacking(self, writer: Writer) -> str:
        """The C that makes f16 of `bits`, if those are 8-bit floats with no scale and the device can."""
        own = self.format.byte_float
        is_plain = not self.format.group and self.node.operand_dtype is DType.F16
        converts = own and is_plain and self.target.has_ptx and instruction_for(self.target, own, own)
        return unpack_floats(writer, "bits", own, PIECE) if own and converts else ""

    def _with_copyable_factors(
        self, writer: Writer, row: WeightRow, units: int, streams: Sequence[Stream]
    ) -> WeightRow:
        weights, *factors = row.starts
        for part, (factor, stream) in enumerate(zip(row.format.factors.values(), streams[1:], strict=True)):
            if stream.is_packed:
                factors[part] = self._repeated(writer, *factors[part], factor.group, units, stream)
        return row._replace(starts=(weights, *factors))

    def _repeated(
        self, writer: Writer, factors: Tensor, start: Index, group: int, units: int, stream: Stream
    ) -> tuple[Tensor, Index]:
        """A K tile's factors may be too few or too badly aligned to copy. The prepare stage repeats those."""
        length = stream.row_bytes // factors.dtype.itemsize
        chosen = next((each for each in walk([start]) if isinstance(each, Lookup)), None)

        def element(at: Indices) -> Expr:
            first = substitute(rewrite(start, lambda term: at[0] if term is chosen else term), {UNIT: at[1]})
            k = least(at[2] * stream.group, self.k - 1)
            return factors.at(unflatten(first + k // group, factors.shape))

        packed = writer.pack((chosen.extent if chosen else 1, units, length), factors.dtype, element)
        return packed, (as_index(chosen or 0) * units + variable(UNIT, units)) * length

    def _write_copy(self, writer: Writer, pieces: int) -> None:
        block = Block(writer, PIECE)
        value = self.along_k(self.node.vector, {}, lanes_of("piece", pieces, PIECE), 0)
        block.add(chunk_copy(block, value, self.node.operand_dtype, "to"))
        writer.hook("copy_vector", [ROW, "piece"], block.take(), extra="local uint4 *shared, uint to")
