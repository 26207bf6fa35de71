"""Attention on tensor cores. Scores stay in the registers that the first product leaves them in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dynfuse.ir.anchors import RAW_SCORE
from dynfuse.ir.bounded import Bounded, highest, is_multiple, known_divisor, typical
from dynfuse.ir.expr import cast, loads, select
from dynfuse.ir.index import variable
from dynfuse.ir.sizes import is_symbolic
from dynfuse.kernels.attention.common import AttentionFamily
from dynfuse.kernels.code import KernelCode
from dynfuse.kernels.emit.lanes import ceil_div, round_up
from dynfuse.kernels.emit.matrix_instructions import ptx_type
from dynfuse.kernels.emit.operands import lanes_of
from dynfuse.kernels.emit.storage import half_helper
from dynfuse.kernels.emit.tiles import Tile
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import TargetName

#: (queries, keys, warps). Small work-groups let one's softmax overlap another's products.
_WGMMA_SHAPES = [(128, 64, 4), (64, 64, 4), (64, 128, 4), (128, 64, 8), (128, 128, 8), (64, 32, 4)]
_MMA_SHAPES = [(128, 64, 8), (64, 64, 4), (128, 32, 4), (64, 32, 4), (32, 16, 2)]
#: With wide heads, only these have eight warps in an A100's or an RTX 4090's local memory.
_MMA_SHAPES += [(128, 32, 8), (128, 16, 8)]
_EMULATED_SHAPES = [(32, 32, 2), (64, 16, 2), (32, 16, 2)]


@dataclass(frozen=True, kw_only=True)
class FlashTiling:
    queries: int
    keys: int
    warps: int
    #: Work-groups that share the keys of one tile of queries.
    split_kv: int = 1
    #: A warpgroup's own softmax overlaps its products too.
    overlaps_softmax: bool = False


class TensorCoreAttention(AttentionFamily[FlashTiling]):
    @property
    def deferred_scale(self) -> float:
        """Without a mask, a positive scale can wait until the exponential, which has a factor anyway."""
        node = self.node
        is_plain = node.score is RAW_SCORE and not is_symbolic(node.scale)
        return node.scale if is_plain and 0 < node.scale < 1 and node.factors.beta == 1 else 1

    def _tiles(self, tiling: FlashTiling) -> tuple[Tile, Tile, Tile]:
        head_dim = round_up(self.node.head_dim, 64 if self.node.head_dim > 32 else 32)
        return (
            Tile("query", self.query, tiling.queries, head_dim, is_a=True),
            Tile("key", self.key, tiling.keys, head_dim),
            Tile("value", self.value, round_up(self.value_dim, 64), tiling.keys, transposed=True),
        )

    def candidates(self) -> Iterator[FlashTiling]:
        for tiling in sorted(self._fitting(), key=self._drawbacks):
            resident = self._resident_groups(tiling)
            splits = self.splits_to_fill(tiling.queries, tiling.keys, resident)
            overlapping = replace(tiling, overlaps_softmax=True)
            if splits > 1:
                yield from (replace(tiling, split_kv=each) for each in (splits, splits // 2))
            elif self.target.name is TargetName.WGMMA and self._resident_groups(overlapping) == resident:
                # Its registers are worth it only where they cost no work-group its place.
                yield from (overlapping, tiling)
            else:
                yield tiling

    def accepts(self, tiling: FlashTiling) -> bool:
        return tiling in self._fitting() or super().accepts(tiling)

    def _fitting(self) -> Iterator[FlashTiling]:
        is_hopper = self.target.name is TargetName.WGMMA
        shapes = _EMULATED_SHAPES if self.target.emulated else _WGMMA_SHAPES if is_hopper else _MMA_SHAPES
        tilings = (FlashTiling(queries=queries, keys=keys, warps=warps) for queries, keys, warps in shapes)
        return filter(self._resident_groups, tilings)

    def _drawbacks(self, tiling: FlashTiling) -> tuple[bool, ...]:
        """The gravest first: idle compute units, and too few warps on each to hide a softmax."""
        heads, queries = self.typical_heads, self.typical_queries
        groups = heads * ceil_div(queries, tiling.queries)
        is_sparse = groups <= self.target.compute_units // 2 or queries <= tiling.queries // 2
        # A long cache streams best through many small work-groups.
        is_streamed = queries <= 32 and heads * typical(self.node.keys) > 1024 * self.target.compute_units
        warps = tiling.warps * self._resident_groups(tiling)
        is_full = warps >= 16 and (is_streamed or tiling.keys >= 64)
        wants_warps = self.target.name is TargetName.WGMMA and (is_streamed or self.value_dim > 64)
        # The rows of a packed prompt differ in length, and small tiles share their work out more evenly.
        is_uneven = self.isolates_values and queries <= 128 and self.value_dim <= 64
        return (is_sparse or is_uneven) and tiling.queries > 64, warps < 8, wants_warps and not is_full

    def _resident_groups(self, tiling: FlashTiling) -> int:
        """How many work-groups fit a compute unit."""
        query, key, value = self._tiles(tiling)
        threads = 32 * tiling.warps
        local_bytes = query.nbytes + 2 * (key.nbytes + value.nbytes) + 2048
        held = key.mn + value.mn + key.mn // 2 * tiling.overlaps_softmax
        spare = 64 if self.target.name is TargetName.MMA else 32 if self.node.score is RAW_SCORE else 40
        registers = query.mn * held // threads + spare
        if registers > 255 and not self.target.emulated:
            return 0
        return min(self.target.local_memory // local_bytes, 65536 // (threads * round_up(registers, 8)), 4)

    def _write_not_finite(self, writer: Writer, tile: Tile) -> None:
        """The hook `load_not_finite(batch, key, pair)`: two elements of a value, with 0 for a finite one."""
        value = cast(self.node.value, self.node.operand_dtype)
        at = self.head, lanes_of("pair", tile.mn // 2, 2), variable("key", round_up(self.node.keys, tile.k))
        operand = self.value_operand(select(abs(value) < math.inf, 0, value))
        operand.write_load(writer, "not_finite", ["batch", "key", "pair"], at, 2)

    def write(self, writer: Writer, tiling: FlashTiling) -> KernelCode:
        query, key, value = self._tiles(tiling)
        threads = 32 * tiling.warps
        for tile, k_tiles in ((query, 1), (key, 1), (value, ceil_div(self.node.keys, key.mn))):
            tile.write_copy(writer, self.head, k_tiles, threads)
        if self.isolates_values:
            self._write_not_finite(writer, value)
        is_plain = self.deferred_scale != 1
        keys, row = self.node.keys, variable("query", round_up(self.queries, query.mn))
        mask_width, is_ragged = known_divisor(keys, 2), not is_multiple(keys, key.mn)
        if not is_plain:
            self.write_score(writer, row, key.mn, mask_width, mask_width)
        # A whole tile's keys need no clamping, so a mask's elements are at constant distances.
        has_inner_tiles = (
            isinstance(keys, Bounded)
            and mask_width == 1
            and highest(keys) >= key.mn
            and any("r0" in load.variables for load in loads(self.node.score))
        )
        if has_inner_tiles:
            self.write_score(writer, row, 1, name="inner_score")
        defines = self.defines(writer) | {
            "COPY_THREADS": threads,
            "WARPS": tiling.warps,
            "MMAS_M": query.mn // tiling.warps // 16,
            "MMAS_N": value.mn // 8,
        }
        return self.finish(
            writer,
            "attention/tensor_core.cl",
            self.target.name,
            tile=(query.mn, key.mn, value.mn),
            width=math.gcd(self.value_dim, 8),
            threads=threads,
            splits=tiling.split_kv,
            defines=defines,
            query=query,
            key=key,
            value=value,
            type=ptx_type(self.node.operand_dtype),
            narrow=half_helper(writer, "narrow", self.node.operand_dtype, 8),
            resident_groups=self._resident_groups(tiling),
            is_plain=is_plain,
            mask_width=mask_width,
            has_inner_tiles=has_inner_tiles,
            has_edges=self.is_causal or is_ragged,
        )
