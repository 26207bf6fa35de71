"""Contractions on any GPU: double-buffered tiles in local memory, and a thread's results in registers."""

from dataclasses import dataclass, replace

from dynfuse.fusion.groups import Group
from dynfuse.ir.bounded import Substitution, highest, known_divisor, typical
from dynfuse.ir.expr import Tensor
from dynfuse.ir.index import variable
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.contraction.byte_floats import ByteFloats
from dynfuse.kernels.contraction.common import ContractionFamily, size_as
from dynfuse.kernels.contraction.samples import ranked_over, samples_of
from dynfuse.kernels.contraction.words import Words, multiplies_bytes
from dynfuse.kernels.emit.lanes import ceil_div, round_up
from dynfuse.kernels.emit.operands import lanes_of
from dynfuse.kernels.emit.partials import write_results
from dynfuse.kernels.emit.types import value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import Target


@dataclass(frozen=True, kw_only=True)
class RegisterTiling:
    tile_m: int
    tile_n: int
    tile_k: int = 16
    #: The results that one work-item accumulates.
    thread_m: int
    thread_n: int
    split_k: int = 1

    @property
    def threads(self) -> int:
        return self.tile_m * self.tile_n // (self.thread_m * self.thread_n)


_TILINGS = [
    RegisterTiling(tile_m=128, tile_n=128, tile_k=8, thread_m=8, thread_n=16),
    RegisterTiling(tile_m=128, tile_n=128, tile_k=8, thread_m=8, thread_n=8),
    RegisterTiling(tile_m=128, tile_n=128, thread_m=8, thread_n=8),
    RegisterTiling(tile_m=128, tile_n=128, thread_m=8, thread_n=16),
    RegisterTiling(tile_m=256, tile_n=128, thread_m=16, thread_n=8),
    RegisterTiling(tile_m=128, tile_n=64, thread_m=8, thread_n=8),
    RegisterTiling(tile_m=64, tile_n=64, thread_m=4, thread_n=8),
    RegisterTiling(tile_m=64, tile_n=32, thread_m=4, thread_n=4),
    RegisterTiling(tile_m=32, tile_n=32, thread_m=4, thread_n=4),
]
#: For a result of few rows, for work-groups of only 32, as on Mesa, and for 64-bit sums in 16 KB.
_SMALLEST = RegisterTiling(tile_m=16, tile_n=32, thread_m=4, thread_n=4)
#: The work-items that keep a compute unit busy, if each has only 4 by 4 results.
_BUSY_THREADS = 640


class TiledContraction(ContractionFamily[RegisterTiling]):
    """It takes 8-bit integers four to a word."""

    stores_once = True

    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        self.a, self.b = ByteFloats.or_plain(self.a), ByteFloats.or_plain(self.b)
        if multiplies_bytes(self.node):
            self.a, self.b = Words.of_quads(self.a), Words.of_quads(self.b)
            self.k = self.a.k

    def write_multiply_add(self, writer: Writer, width: int) -> None:
        if not (isinstance(self.a, Words) and isinstance(self.b, Words)):
            return super().write_multiply_add(writer, width)
        signs = "".join("u" if each.codes.dtype.is_unsigned else "s" for each in (self.a, self.b))
        writer.helper("multiply_add_quads", "multiply_add", signs=signs, how=self.target.byte_dot)

    def candidates(self) -> list[RegisterTiling]:
        if self.group.reductions or self.group.column_sums:
            return []
        needs_smallest = (
            typical(self.m) <= 16 or self.target.max_work_group <= 32 or not any(map(self._fits, _TILINGS))
        )
        tilings = [*_TILINGS, _SMALLEST] if needs_smallest else _TILINGS
        fitting = map(self._with_split_k, filter(self._fits, tilings))
        return ranked_over(samples_of(self.batches, self.m, self.n), fitting, self._cost)[:7]

    def accepts(self, tiling: RegisterTiling) -> bool:
        is_known = replace(tiling, split_k=1) in [*_TILINGS, _SMALLEST] and self._fits(tiling)
        return is_known and 1 <= tiling.split_k <= max(1, highest(self.k) // 256)

    def _fits(self, tiling: RegisterTiling) -> bool:
        itemsize = max(self.node.output.dtype.itemsize, 4)
        return (
            2 * tiling.tile_k * (tiling.tile_m + tiling.tile_n + 8) * itemsize <= self.target.local_memory
            and tiling.threads <= self.target.max_work_group
            and tiling.thread_m * tiling.thread_n * itemsize <= 512
        )

    def _with_split_k(self, tiling: RegisterTiling) -> RegisterTiling:
        """Split-K costs a second launch, which short sums don't repay."""
        units, k = self.target.compute_units, typical(self.k)
        tiles = typical(self.tiles(tiling.tile_m, tiling.tile_n))
        split_k = min(2 * units // tiles, k // 256)
        if tiling.thread_m * tiling.thread_n == 16:  # Two of these small work-groups can't hide their loads.
            split_k = max(split_k, min(_BUSY_THREADS // tiling.threads * units // tiles, k // 1024))
        return replace(tiling, split_k=max(1, split_k))

    def _cost(self, sample: Substitution, tiling: RegisterTiling) -> float:
        tile_m, tile_n, units = tiling.tile_m, tiling.tile_n, self.target.compute_units
        tiles: int = sample(self.tiles(tile_m, tile_n))
        loads = 1 + 2 / min(tiling.thread_m, 8) + 2 / min(tiling.thread_n, 8) + 8 / tile_m + 8 / tile_n
        cost = ceil_div(tiles * tiling.split_k, units) * tile_m * tile_n / tiling.split_k * loads
        # Only NVIDIA's cards are known to have the registers for the most results.
        if tiling.thread_m * tiling.thread_n > 64:
            # Two work-groups on a compute unit fill each other's barriers.
            is_doubled = self.target.has_ptx and tiles >= 2 * units and tiling.threads <= 128
            cost *= 0.95 if is_doubled else 1.05
        return cost

    def write(self, writer: Writer, tiling: RegisterTiling) -> KernelCode:
        tile_m, tile_n, tile_k, split_k = tiling.tile_m, tiling.tile_n, tiling.tile_k, tiling.split_k
        dtype, k_tiles = self.node.output.dtype, ceil_div(self.k, tile_k * split_k)
        is_mn_major = {}
        for name, operand, size in (("a", self.a, tile_m), ("b", self.b, tile_n)):
            mn = variable("mn_tile", ceil_div(operand.mn, size)) * size
            k = variable("k_tile", k_tiles * split_k) * tile_k
            if operand.can_be_packed(self.constants) and not (operand.is_mn_major and operand.mn % 4 == 0):
                operand = operand.packed_in_panels(writer, round_up(operand.mn, 4))
            is_mn_major[name] = operand.is_mn_major
            mn += lanes_of("mn", size // 4, 4) if operand.is_mn_major else variable("mn", size)
            k += variable("k", tile_k) if operand.is_mn_major else lanes_of("k", tile_k // 4, 4)
            operand.write_load(
                writer, name, ["batch", "mn_tile", "k_tile", "mn", "k"], (self.batch, mn, k), 4
            )
        self.write_multiply_add(writer, 1)
        width = known_divisor(self.n, 4)
        tiles, threads = self.tiles(tile_m, tile_n), tiling.threads
        merge = write_results(writer, self.group, width, tile_m, tile_n, split_k, threads)
        defines = self.defines(writer, tile_m, tile_n) | {
            "TILE_K": tile_k,
            "K_TILES": size_as(writer, k_tiles, "int"),
            "SPLIT_K": split_k,
            "TILES": writer.size(tiles),
            "THREADS": threads,
            "THREAD_M": tiling.thread_m,
            "THREAD_N": tiling.thread_n,
        }
        registers = 2 * tiling.thread_m * tiling.thread_n * max(dtype.itemsize // 4, 1)
        return writer.finish(
            "contraction/tiled.cl",
            Schedule(FamilyName.CONTRACTION, f"tiled {tile_m}x{tile_n}x{tile_k}", split_k),
            [Launch("run", tiles * split_k, threads), *([merge.launch] if merge else [])],
            defines,
            type=value_type(dtype),
            is_mn_major=is_mn_major,
            width=width,
            merge=merge,
            skips_rows=self.write_needed_rows(writer),
            resident_groups=max(1, 65536 // (threads * max(registers, 128))),
        )
