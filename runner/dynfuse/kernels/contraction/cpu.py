"""Contractions on a CPU: a work-item copies a block of A to its cache, and multiplies it by panels of B."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from dynfuse.fusion.groups import Group
from dynfuse.ir.bounded import Bounded, highest, is_multiple, known_divisor, lowest
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Tensor, loads, plain_load
from dynfuse.ir.index import Index, least, substitute, variable
from dynfuse.ir.quantized import is_quantized
from dynfuse.ir.sizes import maximum, minimum
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.contraction.byte_floats import ByteFloats
from dynfuse.kernels.contraction.common import ContractionFamily
from dynfuse.kernels.contraction.words import Words, joined, multiplies_bytes
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.cpu_columns import column_reader
from dynfuse.kernels.emit.lanes import Strips, ceil_div, first_step, power_of_two_below, round_up
from dynfuse.kernels.emit.operands import lanes_of, write_epilogue
from dynfuse.kernels.emit.partials import write_results
from dynfuse.kernels.emit.types import LANE, storage_type, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import TilingT
from dynfuse.target import Target

WIDTH = 16
#: The microkernel's rows. With 16 vector registers, 6 by 2 of them accumulate; with 32, 6 by 4.
MICRO_M = 6
_LONGEST_RUN = 96
#: Of a block of A along K. The block and a panel of B then stay in the second-level cache.
_ROW_BYTES = 2304
#: A narrower tile would copy A too often for the work that it does.
_NARROWEST = 64


@dataclass(frozen=True, kw_only=True)
class CacheBlocking:
    tile_m: int
    tile_n: int
    tile_k: int
    #: The microkernel's columns, in vectors.
    micro_vectors: int
    split_k: int = 1


def even_size(extent: int, most: int, multiple: int) -> int:
    """The size of equal pieces, about `most` at most, that cover `extent`."""
    return round_up(ceil_div(extent, ceil_div(extent, most)), multiple)


def micro_vectors(n: int, target: Target) -> int:
    return min(4 if target.native_floats >= 16 else 1, ceil_div(highest(n), WIDTH))


def _along_runs(run: Strips, k: int) -> Index:
    return variable("run", ceil_div(k, run.extent)) * run.extent + run.lanes(variable("piece", run.count))


class CpuProduct(ContractionFamily[TilingT]):
    """It takes 8-bit integers in pairs of 16 bits, whose products x86 sums exactly in one instruction."""

    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        self.dtype = self.node.output.dtype
        self.a, self.b = ByteFloats.or_plain(self.a), ByteFloats.or_plain(self.b)
        if multiplies_bytes(self.node):
            self.a, self.b = Words.of_pairs(self.a), Words.of_pairs(self.b)
            self.k = self.a.k

    def write_multiply_add(self, writer: Writer, width: int) -> None:
        if not isinstance(self.a, Words):
            return super().write_multiply_add(writer, width)
        lanes = min(width, self.target.native_floats)
        multiply = writer.helper("multiply_pairs", "multiply_pairs", width=lanes)
        writer.helper("multiply_add_pairs", "multiply_add", multiply=multiply, width=width, lanes=lanes)


class CpuContraction(CpuProduct[CacheBlocking]):
    stores_once = True

    @cached_property
    def _run(self) -> Strips:
        """How A's K is cut so that it loads as vectors. With few channels, a run is a row of a window."""
        divisors = [length for length in range(_LONGEST_RUN, 3, -1) if is_multiple(self.k, length)]
        runs = (Strips(length, min(WIDTH, power_of_two_below(length))) for length in (WIDTH, *divisors))
        return next(filter(self._loads_as_vectors, runs), Strips(WIDTH, WIDTH))

    def _longest_run(self, extent: int) -> Strips:
        """Of those that divide `extent`. A run's vectors share their index arithmetic."""
        runs = (Strips(length, WIDTH) for length in (4 * WIDTH, 2 * WIDTH) if is_multiple(extent, length))
        return (
            next(filter(self._loads_as_vectors, runs), self._run) if self._run.extent == WIDTH else self._run
        )

    def _loads_as_vectors(self, run: Strips) -> bool:
        value = substitute(self.a.body, {"k": _along_runs(run, self.k)})
        return all(load.offset.stride(LANE) in (0, 1) for load in loads(value))

    @cached_property
    def _reads_rows_of_b(self) -> bool:
        """Whether B lies along K and stays so. Skinny products read codes so, and panels would be a copy."""
        steps = (first_step(load.offset, "k") for load in loads(self.b.body))
        stays = is_quantized(self.b.body) or not self.b.can_be_packed(self.constants)
        return stays and set(steps) <= {0, 1} and not self.b.is_mn_major

    @cached_property
    def _reads_columns_of_a(self) -> bool:
        """Whether A loads as vectors only along M, as in a weight's gradient."""
        value = substitute(self.a.body, {"mn": lanes_of("m_vector", ceil_div(self.m, WIDTH), WIDTH)})
        return self.a.is_mn_major and all(load.offset.stride(LANE) in (0, 1) for load in loads(value))

    @property
    def _may_split(self) -> bool:
        """A weight's gradient may have too few tiles for the cores, and a long K."""
        is_plain = not isinstance(self.node.flops, Bounded) and self.node.output.dtype.is_float
        return is_plain and self._reads_columns_of_a and self.b.is_mn_major

    def candidates(self) -> Iterator[CacheBlocking]:
        most_k, k = _ROW_BYTES // max(self.node.output.dtype.itemsize, 4), highest(self.k)
        tile_k = even_size(k, most_k, self._longest_run(self.k).extent)
        if (taps := self.missing_taps) and taps.channels % (4 * WIDTH) == 0:
            within_taps = (
                each for each in range(4 * WIDTH, most_k + 1, 4 * WIDTH) if taps.channels % each == 0
            )
            yield self._blocking(96, 256, max(within_taps), 2)
        if self._may_split:
            # Both operands are copied for each tile, so tiles stay large.
            whole, k_tiles = self._blocking(144, 256, tile_k, 0), ceil_div(k, tile_k)
            wanted = ceil_div(4 * self.target.compute_units, self.tiles(whole.tile_m, whole.tile_n))
            if wanted <= k_tiles:
                yield replace(whole, split_k=ceil_div(k_tiles, k_tiles // wanted))
        yield self._blocking(96, 256, tile_k, 2)
        for most_m, most_n, most_k in ((96, 256, 192), (48, 256, 256), (96, 128, 384), (192, 128, 128)):
            yield self._blocking(most_m, most_n, even_size(k, most_k, self._run.extent), 4)

    def _blocking(self, most_m: int, most_n: int, tile_k: int, tiles_per_unit: int) -> CacheBlocking:
        vectors = micro_vectors(self.n, self.target)
        panel, enough = vectors * WIDTH, tiles_per_unit * self.target.compute_units
        tile_m = even_size(highest(self.m), most_m, MICRO_M)
        tile_n = even_size(highest(self.n), most_n, panel)
        while highest(self.tiles(tile_m, tile_n)) < enough and tile_n > _NARROWEST:
            tile_n = round_up(tile_n // 2, panel)
        return CacheBlocking(tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, micro_vectors=vectors)

    def write(self, writer: Writer, tiling: CacheBlocking) -> KernelCode:
        tile_m, tile_n, tile_k = tiling.tile_m, tiling.tile_n, tiling.tile_k
        padded_k, is_k_plain = round_up(self.k, tile_k), not isinstance(self.k, Bounded)
        run = self._longest_run(tile_k if is_k_plain else known_divisor(self.k, tile_k))
        if transposes_a := self._reads_columns_of_a and tile_k % WIDTH == 0:
            at = self.batch, variable("m", self.m) + variable(LANE, WIDTH), variable("k", padded_k)
            self.a.write_load(writer, "a", ["batch", "m", "k"], at, WIDTH)
        else:
            at = self.batch, variable("m", self.m), _along_runs(run, padded_k)
            self.a.write_load(writer, "a", ["batch", "m", "run", "piece"], at, run.size)
        if is_transposed := self._reads_rows_of_b and tile_k % WIDTH == 0:
            self._write_rows_of_b(writer, tiling)
        row_stride = self._write_find_rows(writer, tiling) if is_transposed else 0
        packed = None if is_transposed else self._write_b(writer, tiling)
        self.write_multiply_add(writer, WIDTH)
        height, breadth = self._real_tile(tiling)
        defines = self.defines(writer, tile_m, tile_n) | {
            "TILES_N": writer.size(ceil_div(self.n, breadth)),
            "TILE_K": tile_k,
            "K_TILES": writer.size(padded_k // tile_k),
            "M": writer.size(self.m),
            "N": writer.size(self.n),
            "RUN": run.extent,
            "MICRO_M": MICRO_M,
            "MICRO_VECTORS": tiling.micro_vectors,
            "THREADS": 1,
        }
        if self.missing_taps:
            defines |= self.missing_taps.write(writer, tile_k)
        if (height, breadth) != (tile_m, tile_n):
            defines |= {"REAL_TILE_M": writer.size(height), "REAL_TILE_N": writer.size(breadth)}
        if not is_k_plain:
            unit = math.lcm(run.extent, WIDTH if is_transposed or transposes_a else 1)
            defines["PADDED_K"] = writer.size(round_up(self.k, unit))
        schedule = Schedule(FamilyName.CONTRACTION, f"cpu {tile_m}x{tile_n}x{tile_k}", tiling.split_k)
        launches = [Launch("run", self.tiles(tile_m, breadth) * tiling.split_k, 1)]
        values = {"type": value_type(self.node.output.dtype), "run": run, "packed": packed}
        values |= {"row_stride": writer.size(row_stride), "b_type": storage_type(self.b.dtype)}
        values |= {"transposes_a": transposes_a, "merge": None, "has_tail": False}
        values["skips_rows"] = self.write_needed_rows(writer)
        if tiling.split_k == 1:
            values["width"], values["has_tail"] = self._write_epilogue(writer)
        else:
            width = values["width"] = known_divisor(self.n, WIDTH)
            merge = values["merge"] = write_results(
                writer, self.group, width, 1, width, tiling.split_k, 1, width
            )
            assert merge
            launches.append(merge.launch)
            defines |= {
                "BATCHES": self.batches,
                "SPLIT_K_TILES": ceil_div(padded_k // tile_k, tiling.split_k),
            }
        if is_transposed or transposes_a:
            values["read_columns"] = column_reader(writer, self.node.output.dtype, WIDTH)
        return writer.finish(
            "contraction/cpu.cl", schedule, launches, defines, transposed=is_transposed, **values
        )

    def _real_tile(self, tiling: CacheBlocking) -> tuple[int, int]:
        """A tiling suits the end of a range. Smaller sizes get even tiles, and enough for every unit."""
        if not isinstance(self.node.output.size, Bounded):
            return tiling.tile_m, tiling.tile_n
        across = ceil_div(2 * self.target.compute_units, self.batches * ceil_div(self.m, tiling.tile_m))
        breadth = round_up(maximum(ceil_div(self.n, across), _NARROWEST), tiling.micro_vectors * WIDTH)
        return even_size(self.m, tiling.tile_m, MICRO_M), minimum(breadth, tiling.tile_n)

    def _write_epilogue(self, writer: Writer) -> tuple[int, bool]:
        """Returns the width of its vectors, and whether `epilogue_tail` takes the columns that they leave."""
        width = dividing = known_divisor(self.n, WIDTH)
        if isinstance(self.n, Bounded):
            width = max(dividing, min(WIDTH, power_of_two_below(lowest(self.n))))
        write_epilogue(writer, self.group, width, 1, width)
        if width > dividing:
            write_epilogue(writer, self.group, 1, 1, 1, name="epilogue_tail")
        return width, width > dividing

    def _write_rows_of_b(self, writer: Writer, tiling: CacheBlocking) -> None:
        """The hook for vectors along K, which the template transposes."""
        n = variable("n", round_up(self.n, tiling.micro_vectors * WIDTH))
        k = lanes_of("k_vector", round_up(self.k, tiling.tile_k) // WIDTH, WIDTH)
        self.b.write_load(writer, "b", ["batch", "n", "k_vector"], (self.batch, n, k), WIDTH)

    def _write_find_rows(self, writer: Writer, tiling: CacheBlocking) -> int:
        """The hook for what to prefetch. Returns the distance between B's rows, or 0 if it is no matrix."""
        load = plain_load(self.b.body)
        stride = load.offset.stride("mn") if load else None
        if load is None or load.tensor.dtype is not self.b.dtype or stride is None or stride == 0:
            return 0
        n = least(variable("n", self.n + tiling.tile_n), self.n - 1)
        k = variable("k_tile", ceil_div(self.k, tiling.tile_k)) * tiling.tile_k
        offset = substitute(load.offset, {"mn": n, "k": k})
        _write_address(writer, "find_rows", ["batch", "n", "k_tile"], load.tensor, offset)
        return stride

    def _write_b(self, writer: Writer, tiling: CacheBlocking) -> str | None:
        """Its hooks. If the microkernel reads it in place, returns the type of its elements."""
        width, tile_k, b = tiling.micro_vectors * WIDTH, tiling.tile_k, self.b
        panel, k_tiles = variable("panel", ceil_div(self.n, width)), ceil_div(self.k, tile_k)
        is_packed = b.can_be_packed(self.constants)
        if is_packed and isinstance(b, Words):
            # Weights stay bytes, since the microkernel widens them as fast as it would load them.
            b = b.with_body(joined(b.terms, DType.U16))
        if is_packed:
            b = b.packed_in_panels(writer, width)
        n = panel * width + lanes_of("vector", tiling.micro_vectors, WIDTH)
        at = self.batch, n, variable("k", k_tiles * tile_k)
        indices = ["batch", "panel", "k", "vector"]
        if is_packed and isinstance(self.b, Words):
            _write_widening_load(writer, indices, b.at(*at), self.b.codes.dtype)
        else:
            b.write_load(writer, "b", indices, at, WIDTH)
        is_narrow_float = self.b.dtype.itemsize < 4 or isinstance(b, ByteFloats)
        if not is_packed or is_narrow_float or self.k < tile_k:
            return None
        k = least(variable("k_tile", k_tiles + 1) * tile_k, self.k - tile_k)
        (first,) = loads(substitute(b.body, {"mn": panel * width, "k": k}))
        _write_address(writer, "find_panel", ["batch", "panel", "k_tile"], first.tensor, first.offset)
        return storage_type(b.dtype)


def _write_widening_load(writer: Writer, indices: list[str], pairs: Expr, dtype: DType) -> None:
    """`load_b`, from `pairs` of bytes."""
    block, load = Block(writer, WIDTH), plain_load(pairs)
    assert load
    widen = writer.helper("widen_pairs", "widen_pairs", type=storage_type(dtype))
    block.add(f"return {widen}({block.bits(load)});")
    writer.hook("load_b", indices, block.take(), returns=value_type(DType.I32, WIDTH))


def _write_address(writer: Writer, hook: str, indices: list[str], tensor: Tensor, offset: Index) -> None:
    block = Block(writer)
    block.add(f"return {tensor.name} + ({block.value(offset)});")
    writer.hook(hook, indices, block.take(), returns=f"global const {storage_type(tensor.dtype)} *")
