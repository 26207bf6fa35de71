"""Contractions on NVIDIA's tensor cores, fed by a pipeline of tiles that are copied asynchronously."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

from dynfuse.fusion.groups import Group
from dynfuse.ir.bounded import Bounded, at_most, highest, is_invariant, lowest, typical
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor, instruction_count, loads
from dynfuse.ir.quantized import is_quantized
from dynfuse.ir.sizes import minimum
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule, Spans
from dynfuse.kernels.contraction.common import ContractionFamily, size_as
from dynfuse.kernels.contraction.missing_taps import MissingTaps
from dynfuse.kernels.contraction.promotion import Promotion, sharing_columns, write_scales
from dynfuse.kernels.contraction.repack import (
    LINE_BYTES,
    is_awkward,
    is_channels_first,
    only_straddles,
    repack_gain,
    write_repack,
)
from dynfuse.kernels.contraction.tensor_core_epilogue import TileEpilogue
from dynfuse.kernels.contraction.tilings import (
    WARPGROUP,
    Problem,
    Tiling,
    every_tiling,
    ranked_tilings,
    tilings_by_size,
)
from dynfuse.kernels.emit.lanes import ceil_div
from dynfuse.kernels.emit.matrix_instructions import instruction_for
from dynfuse.kernels.emit.operands import Operand, byte_operands, operand_like
from dynfuse.kernels.emit.tiles import CHUNK_BYTES, Tile, copy_bytes, copying_threads
from dynfuse.kernels.emit.types import value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import Target, TargetName

#: One wave of tiles up to this size prefetches its epilogue's columns. Larger tiles gained nothing by it.
_PREFETCHING_RESULTS = 64 * 64
_LONG_K_BYTES = 4096
#: The most terms that are summed before a promotion, as in cuBLAS and DeepGEMM.
_NARROW_SUM_TERMS = 128

_Space = Callable[[Problem, Target], Iterable[Tiling]]


class TensorCoreContraction(ContractionFamily[Tiling]):
    stores_once = True

    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        node, dtype = self.node, self.node.operand_dtype
        self._instruction = node.codes and instruction_for(target, *(each.format for each in node.codes))
        #: The operands' codes, if the instruction takes those.
        self._codes = dict(zip("ab", node.codes, strict=True)) if node.codes and self._instruction else {}
        if self._codes:
            self.a, self.b = byte_operands(node)
        elif dtype.is_half or node.may_use_tf32:
            self._instruction = instruction_for(target, dtype, dtype)
        self._scales = {
            name: operand_like(node, name, each.scale, DType.F32)
            for name, each in self._codes.items()
            if each.scale
        }

    @cached_property
    def missing_taps(self) -> MissingTaps | None:
        """A scale is found by its K tile's number, so with scales none is skipped."""
        return None if self._scales else super().missing_taps

    def candidates(self) -> list[Tiling]:
        if not self._instruction:
            return []
        first, second = self._likelier_first(ranked_tilings)
        ranked = [first[0], *second[:2], *first[1:8], *second[2:4]] if second else first
        return [*ranked, *self._by_size]

    def variants(self) -> dict[Tiling, Spans]:
        """Each sample's tiling also serves the sizes between it and the one before."""
        spans: dict[Tiling, Spans] = {}
        least, itemsize = 0, self.a.dtype.itemsize
        for tiling, each in zip(self._by_size, self._problem.samples, strict=False):
            most = 2 * each.batches * each.m * each.n * each.k_bytes // itemsize
            spans[tiling], least = (*spans.get(tiling, ()), (least, most)), most + 1
        return {tiling: own for tiling, own in spans.items() if tiling != self.offered[0]}

    @cached_property
    def _by_size(self) -> list[Tiling]:
        return self._likelier_first(tilings_by_size)[0]

    def _likelier_first(self, space: _Space) -> tuple[list[Tiling], list[Tiling]]:
        """Those that repack, and those that don't."""
        along_m = self._epilogue.width_along_m > 0
        repacking, direct = self._tilings(space, along_m, self._epilogue.staged_bytes(along_m))
        pays = repacking and max(self._repack_gains.values()) >= 1 and not self._leaves_a_straddling
        return (repacking, direct) if pays else (direct, repacking)

    def accepts(self, tiling: Tiling) -> bool:
        """Any in the tuning space, even if the model of their time no longer favours it."""
        spaces = (self._tilings(every_tiling, *each) for each in self._epilogue.reservations)
        return super().accepts(tiling) or any(tiling in each for space in spaces for each in space)

    def _tilings(self, space: _Space, along_m: bool, staged_bytes: int) -> tuple[list[Tiling], ...]:
        problem = replace(self._problem, staged_bytes=staged_bytes)

        def tilings(problem: Problem, repacks: bool) -> list[Tiling]:
            return [
                replace(each, repacks=repacks, stores_along_m=along_m and each.merged_splits == 1)
                for each in space(problem, self.target)
            ]

        repacked = replace(problem, is_asynchronous=True, pieces=(1, 1), straddles=False)
        return tilings(repacked, True) if self._to_repack else [], tilings(problem, False)

    @cached_property
    def _epilogue(self) -> TileEpilogue:
        return TileEpilogue(self.group, self.target)

    @cached_property
    def _repack_gains(self) -> dict[str, float]:
        """A constant is packed in the prepare stage instead, and quantised weights stay as they are."""
        return {
            name: repack_gain(operand, typical(reuse))
            for name, operand, reuse in (("a", self.a, self.n), ("b", self.b, self.m))
            if not (operand.can_be_packed(self.constants) or is_quantized(operand.body))
        }

    @cached_property
    def _to_repack(self) -> dict[str, Operand]:
        """Those that repay it, or failing that those that come near enough to be worth a measurement."""
        gains, operands = self._repack_gains, {"a": self.a, "b": self.b}
        least = 1 if max(gains.values(), default=0) >= 1 else 0.25
        return {name: operands[name] for name, gain in gains.items() if gain >= least}

    @property
    def _leaves_a_straddling(self) -> bool:
        """In place of a repack, where wide tiles lose less to A's straddled sectors than that would take."""
        is_long = typical(self.k) * self.a.dtype.itemsize > _LONG_K_BYTES
        is_alone = self._to_repack.keys() == {"a"} and self._repack_gains["a"] >= 1
        return self.target.name is TargetName.WGMMA and is_long and is_alone and only_straddles(self.a)

    @cached_property
    def _problem(self) -> Problem:
        itemsize, values = self.a.dtype.itemsize, [store.value for store in self.group.stores]
        values += [each.combiner.combine(each.result, each.body) for each in self.group.reductions]
        a_copy, b_copy = map(self._copy_bytes, (self.a, self.b))
        taps, is_mn_major = self.missing_taps, self.a.is_mn_major and self.b.is_mn_major and not self._codes
        # A strided convolution reads only a part of its input.
        most_bytes = {
            load.tensor: each.batches * each.mn * each.k * itemsize
            for each in (self.a, self.b)[: 1 + is_mn_major]
            for load in loads(each.body)
        }
        return Problem(
            batches=self.batches,
            m=self.m,
            n=self.n,
            k_bytes=self.k * itemsize,
            traffic_bytes=self.group.bytes_stored
            + sum(
                minimum(tensor.nbytes, most_bytes[tensor]) if tensor in most_bytes else tensor.nbytes
                for tensor in {load.tensor for load in self.group.loads}
            ),
            epilogue_instructions=instruction_count(*values),
            has_residual=any(
                2 * typical(load.tensor.size) >= typical(self.node.output.size) for load in loads(*values)
            ),
            staged_bytes=self._epilogue.staged_bytes(along_m=False),
            reduced_columns=self._epilogue.reduced_columns,
            sums_columns=bool(self.group.column_sums),
            is_im2col=self.a.is_im2col,
            repeats_within_tile=_has_few_channels(self.a, 31)
            or (is_mn_major and _has_few_channels(self.b, 64)),
            is_asynchronous=bool(a_copy and b_copy),
            pieces=(CHUNK_BYTES // (a_copy or CHUNK_BYTES), CHUNK_BYTES // (b_copy or CHUNK_BYTES)),
            is_ranged=isinstance(self.node.flops, Bounded),
            is_invariant=is_invariant(self.node.flops),
            straddles=self._leaves_a_straddling,
            is_mn_major=is_mn_major,
            density=taps.density if taps and taps.channels * itemsize % LINE_BYTES == 0 else 1,
            stores_bytes=self._epilogue.stores_bytes,
            promoted_bytes=self._promoted_bytes,
            scale_columns=sharing_columns(self._scales["b"]) if "b" in self._scales else 0,
        )

    @property
    def _promoted_bytes(self) -> int:
        assert self._instruction
        lengths = [each.block for each in self._codes.values() if each.scale]
        return min([*lengths, _NARROW_SUM_TERMS]) if lengths or self._instruction.has_narrow_sums else 0

    def write(self, writer: Writer, tiling: Tiling) -> KernelCode:
        tile_m, tile_n, split_k = tiling.tile_m, tiling.tile_n, self._problem.splits(tiling, self.target)
        tile_k = tiling.tile_k_bytes // self.a.dtype.itemsize
        k_tiles = ceil_div(ceil_div(self.k, tile_k), split_k)
        # A run-time split leaves its last part short, where a fixed one pads it with zeros.
        all_k_tiles = ceil_div(self.k, tile_k) if isinstance(split_k, Bounded) else k_tiles * split_k
        operands, launches = {"a": self.a, "b": self.b}, []
        if tiling.repacks:
            repacked, groups = write_repack(writer, list(self._to_repack.values()), tiling.threads)
            operands.update(zip(self._to_repack, repacked, strict=True))
            launches.append(Launch("repack", groups, tiling.threads))
        a = self._tile(writer, Tile("a", operands["a"], tile_m, tile_k, is_a=True))
        b = self._tile(writer, Tile("b", operands["b"], tile_n, tile_k, run=self._epilogue.run(tiling)))
        copying = WARPGROUP if tiling.consumers else copying_threads(tiling.threads)
        asynchronous = [tile.write_copy(writer, self.batch, all_k_tiles, copying) for tile in (a, b)]
        hooks = self._epilogue.write(writer, tiling, b)
        merge, problem, result = hooks.merge, self._problem, self.node.output.dtype
        promotion = None
        if columns := problem.part_columns(tile_n // tiling.warps_n):
            promotion = Promotion(columns, tuple(self._scales), problem.scale_columns % columns == 0)
            write_scales(
                writer, self._scales, self.batch, {"a": tile_m, "b": tile_n, "k": tile_k}, all_k_tiles
            )

        tiles, resident = self.tiles(tile_m, tile_n), tiling.resident_groups * self.target.compute_units
        work_tiles, partials = tiles * split_k, None
        if split_k != 1 and not merge:
            parts = minimum(work_tiles, resident) if self._problem.is_ranged else work_tiles
            partials = writer.scratch("partials", (parts, tile_m, tile_n), result)
            writer.counters(minimum(tiles, parts))
        # Every work-group has a work tile, whatever the sizes.
        groups = minimum(work_tiles, resident) if tiling.is_persistent else work_tiles
        if tiling.consumers == 1:  # Equal shares take as many turns, and keep a band's work-groups in step.
            groups = ceil_div(work_tiles, ceil_div(work_tiles, resident))
        is_brief = tile_m * tile_n <= _PREFETCHING_RESULTS and lowest(work_tiles) <= resident and not merge
        prefetches = is_brief and self._epilogue.write_prefetch(writer, tiling)
        is_one_wave = at_most(work_tiles, groups)
        buffers = tiling.pipeline_depth
        most_k_tiles = min(highest(k_tiles), ceil_div(highest(self._problem.k_bytes), tiling.tile_k_bytes))
        counts = {
            "TILE_M": tile_m,
            "TILE_N": tile_n,
            "TILES_M": ceil_div(self.m, tile_m),
            "TILES_N": ceil_div(self.n, tile_n),
            "BATCHES": self.batches,
            "K_TILES": k_tiles,
            "SPLIT_K": split_k,
            "WORK_TILES": work_tiles,
            "GROUPS": groups,
        }
        if isinstance(k_tiles, Bounded) or isinstance(split_k, Bounded):
            counts["ALL_K_TILES"] = all_k_tiles
        elif self.missing_taps and split_k == 1:
            counts |= self.missing_taps.write(writer, tile_k)
        defines = {name: size_as(writer, count, "uint") for name, count in counts.items()} | {
            "THREADS": tiling.threads,
            "COPY_THREADS": copying,
            "CONSUMERS": tiling.consumers,
            "PIPELINE_DEPTH": buffers if tiling.consumers else min(buffers, most_k_tiles),
            "PREFETCH_DISTANCE": most_k_tiles
            if most_k_tiles <= buffers
            else buffers - 1 - tiling.overlaps_mma,
            "WARPS_M": tiling.warps_m,
            "WARPS_N": tiling.warps_n,
            "MMAS_M": tile_m // tiling.warps_m // 16,
            "MMAS_N": tile_n // tiling.warps_n // 8,
        }
        details = f"{self.target.name} {tile_m}x{tile_n}x{tile_k}"
        return writer.finish(
            "contraction/warp_specialized.cl" if tiling.consumers else "contraction/pipelined.cl",
            Schedule(
                FamilyName.CONTRACTION, details + f" {self.node.math}" * bool(self._codes), tiling.split_k
            ),
            [*launches, Launch("run", groups, tiling.threads), *([merge.launch] if merge else [])],
            defines,
            a=a,
            b=b,
            is_ranged=self._problem.is_ranged,
            runs_along_n=self._runs_along_n(tiling, is_one_wave),
            has_splits_apart=merge and self._problem.is_mn_major,
            skips_batches=not self._problem.is_mn_major and self.write_needed_rows(writer),
            takes_turns=not is_one_wave,
            partials=partials,
            merge=merge,
            prefetches=prefetches,
            is_asynchronous=all(asynchronous),
            instruction=self._instruction,
            sum_type=value_type(result),
            promotion=promotion,
            register_split=problem.register_split(tiling),
            hooks=hooks,
            width_along_n=self._epilogue.width_along_n,
        )

    def _runs_along_n(self, tiling: Tiling, is_one_wave: bool) -> bool:
        """Whether successive work tiles lie side by side, rather than down a band."""
        rows, columns = (
            typical(ceil_div(*each)) for each in ((self.m, tiling.tile_m), (self.n, tiling.tile_n))
        )
        if not (is_one_wave and self._problem.is_mn_major):
            return bool(columns <= 8)
        shares_lines = tiling.tile_n * self.b.dtype.itemsize % LINE_BYTES > 0
        return bool(shares_lines or columns <= rows)

    def _copy_bytes(self, operand: Operand) -> int:
        return CHUNK_BYTES if operand.can_be_packed(self.constants) else copy_bytes(operand)

    def _tile(self, writer: Writer, k_major: Tile) -> Tile:
        operand, itemsize = k_major.operand, k_major.operand.dtype.itemsize
        if operand.can_be_packed(self.constants) and (
            is_awkward(operand) or k_major.copy_bytes < CHUNK_BYTES
        ):
            row_bytes = LINE_BYTES if operand.k * itemsize > LINE_BYTES else CHUNK_BYTES
            return replace(k_major, operand=operand.packed_k_major(writer, row_bytes // itemsize))
        if operand.is_transposed:
            return replace(k_major, transposed=True, run=2)
        return k_major


def _has_few_channels(operand: Operand, most: int) -> bool:
    """Whether it is a convolution's input, of which a tile holds the same pixels for several taps."""
    rows = (tuple(map(typical, load.tensor.shape[-1:])) for load in loads(operand.body))
    return operand.is_im2col and not is_channels_first(operand) and any(row <= (most,) for row in rows)
