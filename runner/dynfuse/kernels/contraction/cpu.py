"""Contractions on a CPU: a work-item copies blocks of both operands to its cache, and multiplies those."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from dynfuse.ir.expr import loads
from dynfuse.ir.index import Index, substitute, variable
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.contraction.common import ContractionFamily
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.lanes import Strips, ceil_div, round_up
from dynfuse.kernels.operands import lanes_of, write_epilogue

_WIDTH = 16
#: The microkernel's rows. With 16 vector registers, 6 by 2 of them accumulate; with 32, 6 by 4.
_MICRO_M = 6
_LONGEST_RUN = 96


@dataclass(frozen=True, kw_only=True)
class CacheBlocking:
    tile_m: int
    tile_n: int
    tile_k: int
    #: The microkernel's columns, in vectors.
    micro_vectors: int


def _even_size(extent: int, most: int, multiple: int) -> int:
    """The size of equal pieces, about `most` at most, that cover `extent`."""
    return round_up(ceil_div(extent, ceil_div(extent, most)), multiple)


def _along_runs(run: Strips, k: int) -> Index:
    return variable("run", ceil_div(k, run.extent)) * run.extent + run.lanes(variable("piece", run.count))


class CpuContraction(ContractionFamily[CacheBlocking]):
    @cached_property
    def _run(self) -> Strips:
        """How A's K is cut so that it loads as vectors. With few channels, a run is a row of a window."""
        divisors = [length for length in range(_LONGEST_RUN, 3, -1) if self.k % length == 0]
        for length in (_WIDTH, *divisors):
            run = Strips(length, min(_WIDTH, 1 << length.bit_length() - 1))
            value = substitute(self.a.body, {"k": _along_runs(run, self.k)})
            if all(load.offset.stride(LANE) in (0, 1) for load in loads(value)):
                return run
        return Strips(_WIDTH, _WIDTH)

    def candidates(self) -> Iterator[CacheBlocking]:
        vectors = min(4 if self.target.native_floats >= 16 else 1, ceil_div(self.n, _WIDTH))
        panel = vectors * _WIDTH
        for most_m, most_n, most_k in ((96, 256, 192), (48, 256, 256), (96, 128, 384), (192, 128, 128)):
            tile_m, tile_n = _even_size(self.m, most_m, _MICRO_M), _even_size(self.n, most_n, panel)
            while self.tiles(tile_m, tile_n) < 4 * self.target.compute_units and tile_n > 64:
                tile_n = round_up(tile_n // 2, panel)
            tile_k = _even_size(self.k, most_k, self._run.extent)
            yield CacheBlocking(tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, micro_vectors=vectors)

    def write(self, writer: Writer, tiling: CacheBlocking) -> KernelCode:
        tile_m, tile_n, tile_k = tiling.tile_m, tiling.tile_n, tiling.tile_k
        panel, padded_k = tiling.micro_vectors * _WIDTH, round_up(self.k, tile_k)
        b = self.b.packed_in_panels(writer, panel) if self.b.can_be_packed(self.constants) else self.b
        at = self.batch, variable("m", round_up(self.m, _MICRO_M)), _along_runs(self._run, padded_k)
        self.a.write_load(writer, "a", ["batch", "m", "run", "piece"], at, self._run.size)
        n = lanes_of("n_vector", round_up(self.n, panel) // _WIDTH, _WIDTH)
        b.write_load(
            writer, "b", ["batch", "n_vector", "k"], (self.batch, n, variable("k", padded_k)), _WIDTH
        )
        self.write_multiply_add(writer, _WIDTH)
        width = math.gcd(self.n, _WIDTH)
        write_epilogue(writer, self.group, width, 1, width)

        defines = self.defines(tile_m, tile_n) | {
            "TILE_K": tile_k,
            "K_TILES": padded_k // tile_k,
            "M": self.m,
            "N": self.n,
            "RUN": self._run.extent,
            "MICRO_M": _MICRO_M,
            "MICRO_VECTORS": tiling.micro_vectors,
            "THREADS": 1,
        }
        schedule, launch = (
            Schedule(FamilyName.CONTRACTION, f"cpu {tile_m}x{tile_n}x{tile_k}"),
            Launch("run", self.tiles(tile_m, tile_n), 1),
        )
        values = {"type": value_type(self.node.output.dtype), "width": width, "run": self._run}
        return writer.finish("contraction_cpu.cl", schedule, [launch], defines, **values)
