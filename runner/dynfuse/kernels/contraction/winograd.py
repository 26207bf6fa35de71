"""Convolutions on a CPU by Winograd's method: F(2x2, 3x3) takes 16 products for 2x2 results, not 36.

It applies along the last axis of pixels, or the last two. The taps of any others count as more channels.
For 8-bit integers it is exact: the terms fit 16 bits, and weights are doubled where they would be halved.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

from dynfuse.fusion.groups import Store
from dynfuse.ir.bounded import at_most, highest, known_divisor, lowest, typical
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import TRUE, Expr, Symbol, apply, cast, non_negative, select
from dynfuse.ir.index import Index, Indices, flatten, least, substitute, unflatten, variable
from dynfuse.ir.primitives import Primitive
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.contraction.cpu import MICRO_M, WIDTH, even_size, micro_vectors
from dynfuse.kernels.contraction.cpu_convolution import CpuConvolution
from dynfuse.kernels.contraction.sliding_input import SlidingAxis
from dynfuse.kernels.contraction.words import Words, joined
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.cpu_columns import column_reader
from dynfuse.kernels.emit.lanes import Strips, ceil_div, round_up, tight_width
from dynfuse.kernels.emit.operands import Operand, lanes_of
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer

#: With fewer patches, the larger weights cost what the products save.
_LEAST_PATCHES = 12
_WIDEST_DILATION = 8
#: In multiply-adds of one vector: making one term of a window, finishing one place, and transposing a pixel.
_TERM, _PLACE, _TRANSPOSING = 5, 5, 20
#: Of a line, what one work-item transposes.
_TRANSPOSED_PIXELS = 256
#: A tap this much smaller than another is lost in their sum, and so counts as zero.
_LOST_RATIO = 2.0**24


@dataclass(frozen=True, kw_only=True)
class WinogradBlocking:
    patches: int
    tile_n: int
    #: In channels.
    tile_k: int
    micro_vectors: int


class _Axis:
    """A patch has two results along it, which are `dilation` apart. With a single tap, it has one."""

    def __init__(self, sliding: SlidingAxis) -> None:
        self.results, self.taps, self.dilation = sliding.results, sliding.taps, sliding.dilation
        self.side = min(self.taps, 2)
        self.patches = ceil_div(self.results, self.side * self.dilation) * self.dilation
        self.window = self.taps + self.side - 1
        #: The products that it takes, and the sums that they go to.
        self.terms, self.places = {1: 1, 3: 4, 5: 7}[self.taps], self.side**2

    def macros(self, writer: Writer) -> dict[str, int | str]:
        names = "results", "patches", "dilation", "side", "taps", "window", "terms", "places"
        return {name: writer.size(getattr(self, name)) for name in names}

    def first_result(self, patch: Index) -> Index:
        return patch // self.dilation * self.dilation * self.side + patch % self.dilation

    def taps_of(self, term: Index) -> list[Index]:
        """The first three, or the last two as if they were three."""
        return [least(term // 4 * 3 + tap, self.taps - 1) for tap in range(min(self.taps, 3))]

    def mixed(self, taps: Sequence[Expr], term: Index) -> Expr:
        """The number that a term makes of its `taps_of`."""
        if self.taps == 1:
            return taps[0]
        first, middle, last = taps
        half = first + last + select(non_negative(1 - term), middle, -middle)
        if half.dtype.is_float:
            half *= 0.5
        else:
            first, last = first * 2, last * 2
        value = last
        for most, each in ((5, first + last), (4, first), (3, last), (2, half), (0, first)):
            value = select(non_negative(most - term), each, value)
        return value


def _has_a_transform(axis: SlidingAxis) -> bool:
    is_dense = axis.stride == 1 and axis.dilation <= _WIDEST_DILATION
    return axis.taps in (3, 5) and is_dense and at_most(2, axis.results)


class WinogradConvolution(CpuConvolution[WinogradBlocking]):
    @cached_property
    def _y(self) -> _Axis:
        return _Axis(self.input.axes[-2])

    @cached_property
    def _x(self) -> _Axis:
        return _Axis(self.input.axes[-1])

    @cached_property
    def _patches(self) -> Shape:
        return *(axis.results for axis in self.input.axes[:-2]), self._y.patches, self._x.patches

    @property
    def _patch_count(self) -> int:
        return math.prod(self._patches)

    @property
    def _terms(self) -> int:
        return self._y.terms * self._x.terms

    @property
    def _channels(self) -> int:
        """With the other axes' taps."""
        return self.k // (self._y.taps * self._x.taps)

    @property
    def _is_accurate(self) -> bool:
        if not (isinstance(self.a, Words) and isinstance(self.b, Words)):
            return self.node.operand_dtype is DType.F32
        # With its weights doubled along both axes, a sum must still fit.
        reaches = (max(-each.codes.dtype.lowest, each.codes.dtype.highest) for each in (self.a, self.b))
        return bool(4 * self.node.k * math.prod(reaches) <= DType.I32.highest)

    def candidates(self) -> Iterator[WinogradBlocking]:
        if not (self.applies and self._is_accurate and self.input.has_tap is TRUE):
            return
        *_, y, x = self.input.axes
        has_transforms = _has_a_transform(x) and (y.taps == 1 or _has_a_transform(y))
        is_large = min(self.input.channels, self.n) >= WIDTH and self.input.channels % 4 == 0
        if has_transforms and is_large and typical(self._patch_count) >= _LEAST_PATCHES:
            for patches, most_n, most_k in ((24, 128, 128), (48, 64, 64), (18, 256, 64)):
                # The same room holds more patches of one line, and fewer channels of more terms.
                most_k = most_k // 2 if self._terms > 16 else most_k
                yield self._blocking(patches * 4 // self._y.places, most_n, most_k)

    @property
    def is_preferred(self) -> bool:
        """Whether the products that it saves outweigh its transforms."""
        lanes, terms = min(self.target.native_floats, WIDTH), self._terms * self._channels
        transforms = _TERM * terms * ceil_div(self.n, self.offered[0].tile_n)
        transforms += _PLACE * self._y.places * self._x.places * self.n
        m, patches = typical(self.m), typical(self._patch_count)
        own = patches * (terms * round_up(self.n, WIDTH) + transforms * lanes / 8)
        own += _TRANSPOSING * m * self.input.channels * self.reads_planes
        return bool(own < 0.95 * m * self.k * self.n)

    def _blocking(self, most_patches: int, most_n: int, most_k: int) -> WinogradBlocking:
        vectors = micro_vectors(self.n, self.target)
        patches = even_size(highest(self._patch_count), most_patches, math.lcm(MICRO_M, self._x.dilation))
        tile_n = even_size(self.n, most_n, panel := vectors * WIDTH)
        while typical(self._tiles(patches, tile_n)) < 2 * self.target.compute_units and tile_n > 64:
            tile_n = round_up(tile_n // 2, panel)
        unit = math.gcd(self.input.channels, WIDTH)
        sizes = [
            size
            for size in range(unit, self._channels + 1, unit)
            if self._channels % size == 0 and self._run(size).extent >= WIDTH
        ]
        tile_k = max((size for size in sizes if size <= most_k), default=sizes[0])
        return WinogradBlocking(patches=patches, tile_n=tile_n, tile_k=tile_k, micro_vectors=vectors)

    def _run(self, tile_k: int) -> Strips:
        """Channels that are neighbours in the input, and in a tile."""
        return Strips(math.gcd(tile_k, self.input.channels), WIDTH)

    def _tiles(self, patches: int, tile_n: int) -> int:
        return self.batches * ceil_div(self._patch_count, patches) * ceil_div(self.n, tile_n)

    def write(self, writer: Writer, tiling: WinogradBlocking) -> KernelCode:
        patches, tile_n, tile_k = tiling.patches, tiling.tile_n, tiling.tile_k
        launches, run = [Launch("run", self._tiles(patches, tile_n), 1)], self._run(tile_k)
        image = _Interleaved(self, writer, run) if self.reads_planes else None
        self._write_window(writer, run, image)
        self._write_weights(writer, tiling)
        if self.dtype.is_float:
            self._write_plain_weights(writer, tiling)
            self._write_zero_taps(writer, tiling)
        self.write_multiply_add(writer, WIDTH)
        defines = {
            "BATCHES": self.batches,
            "CHANNELS": self._channels,
            "M": writer.size(self._patch_count),
            "N": self.n,
            "TILE_M": patches,
            "TILE_N": tile_n,
            "TILE_K": tile_k,
            "TILES_M": writer.size(ceil_div(self._patch_count, patches)),
            "TILES_N": ceil_div(self.n, tile_n),
            "RUN": run.extent,
            "PIECES": run.count,
            "MICRO_M": MICRO_M,
            "MICRO_VECTORS": tiling.micro_vectors,
            "THREADS": 1,
        }
        code = writer.finish(
            "contraction/winograd.cl",
            Schedule(FamilyName.CONTRACTION, f"cpu winograd {patches}x{tile_n}x{tile_k}"),
            [image.launch, *launches] if image else launches,
            defines,
            type=value_type(self.dtype),
            y=self._y.macros(writer),
            x=self._x.macros(writer),
            image=image,
            epilogue=self.write_epilogue(writer, self._stored_pixels(patches), tile_n),
        )
        products = self.m * self.k - self._patch_count * self._terms * self._channels
        terms = 1 if self.dtype.is_float else 2
        return replace(code, saved_flops=2 * self.batches * products * terms * self.n)

    def _stored_pixels(self, patches: int) -> int:
        """The ends of tiles and lines cut the results into runs, which are short unless they are regular."""
        is_regular = known_divisor(2 * patches, 2 * self._x.patches, self._x.results) % WIDTH == 0
        return WIDTH if is_regular else min(lowest(self._x.results), WIDTH // 2)

    def _write_window(self, writer: Writer, run: Strips, image: "_Interleaved | None") -> None:
        """The hook for 16 channels of the pixels that a patch reads."""
        *outer, y, x = unflatten(variable("patch", self._patch_count), self._patches)
        runs = *self.input.taps[:-2], self.input.channels // run.extent
        *taps, own_run = unflatten(variable("run", math.prod(runs)), runs)
        axes, piece, block = self.input.axes, variable("piece", run.count), Block(writer, WIDTH)
        others = [
            at * axis.stride + tap * axis.dilation for at, tap, axis in zip(outer, taps, axes, strict=False)
        ]
        # What lies beyond the last position only reaches results that don't exist.
        rows, columns = (
            [
                least(own.first_result(at) + step * own.dilation, axis.reach(axis.results) - 1)
                for step in range(own.window)
            ]
            for own, at, axis in zip((self._y, self._x), (y, x), axes[-2:], strict=True)
        )
        for place, positions in enumerate((*others, row, column) for row in rows for column in columns):
            if image:
                value = image.at(positions, own_run * run.count + piece)
            else:
                value = self.input.at(positions, own_run * run.extent + run.lanes(piece))
            block.add(f"window[{place}] = {block.vector(value)};")
        extra = f"{value_type(self.dtype, WIDTH)} *window"
        writer.hook("load_window", ["batch", "patch", "run", "piece"], block.take(), extra=extra)

    def _write_weights(self, writer: Writer, tiling: WinogradBlocking) -> None:
        """`find_weights` gives a tile's transformed weights, in the order of use."""
        panel, tiles_n = tiling.micro_vectors * WIDTH, ceil_div(self.n, tiling.tile_n)
        k_tiles, panels = self._channels // tiling.tile_k, tiling.tile_n // panel
        y, x = self._y, self._x

        def mixed(b: Operand, at: Indices) -> Expr:
            batch, n_tile, k_tile, row, column, n_panel, k, lane = at
            n, channel = n_tile * tiling.tile_n + n_panel * panel + lane, k_tile * tiling.tile_k + k
            taps = (
                [self._weight(b, batch, n, i, j, channel) for j in x.taps_of(column)] for i in y.taps_of(row)
            )
            return y.mixed([x.mixed(each, column) for each in taps], row)

        def transformed(at: Indices) -> Expr:
            if not isinstance(b := self.b, Words):
                return mixed(b, at)
            return joined([mixed(b.with_body(cast(term, DType.I32)), at) for term in b.terms], DType.I32)

        shape = self.batches, tiles_n, k_tiles, y.terms, x.terms, panels, tiling.tile_k, panel
        packed = writer.pack(shape, self.dtype, transformed, unrolled=(3, 4))
        start = f"(batch * {tiles_n} + n_tile) * {packed.size // self.batches // tiles_n}"
        body = f"return {writer.argument(packed)} + {start};"
        writer.hook(
            "find_weights", ["batch", "n_tile"], body, returns=f"global const {value_type(self.dtype)} *"
        )

    def _write_plain_weights(self, writer: Writer, tiling: WinogradBlocking) -> None:
        y, x = self._y, self._x
        n, block = lanes_of("n_vector", round_up(self.n, tiling.tile_n) // WIDTH, WIDTH), Block(writer, WIDTH)
        tap = unflatten(variable("tap", y.taps * x.taps), (y.taps, x.taps))
        weight = self._weight(self.b, self.batch, n, tap[0], tap[1], variable("channel", self._channels))
        block.add(f"return {block.vector(weight)};")
        writer.hook("load_b", ["batch", "n_vector", "tap", "channel"], block.take(), returns="float16")

    def _write_zero_taps(self, writer: Writer, tiling: WinogradBlocking) -> None:
        """`find_zero_taps` gives a flag for each filter of a block: whether some taps, not all, are zero."""
        tile_n, tile_k = tiling.tile_n, tiling.tile_k
        tiles_n, k_tiles = ceil_div(self.n, tile_n), self._channels // tile_k

        def flag(at: Indices) -> Expr:
            batch, n_tile, k_tile, n, k = at
            sizes = [
                abs(self._weight(self.b, batch, n_tile * tile_n + n, row, column, k_tile * tile_k + k))
                for row in range(self._y.taps)
                for column in range(self._x.taps)
            ]
            least, most = (reduce(partial(apply, each), sizes) for each in (Primitive.MIN, Primitive.MAX))
            return least * _LOST_RATIO < most

        flags = writer.pack((self.batches, tiles_n, k_tiles, tile_n, tile_k), DType.BOOL, flag)
        start = f"((batch * {tiles_n} + n_tile) * {k_tiles} + k_tile) * {tile_n * tile_k}"
        body = f"return {writer.argument(flags)} + {start};"
        writer.hook("find_zero_taps", ["batch", "n_tile", "k_tile"], body, returns="global const uchar *")

    def _weight(
        self, b: Operand, batch: Index, n: Index, row: Index | int, column: Index | int, channel: Index
    ) -> Expr:
        others, own = channel // self.input.channels, channel % self.input.channels
        return self.weight_at(b, batch, n, (others * self._y.taps + row) * self._x.taps + column, own)


class _Interleaved:
    """A copy of a planar input, with its padding, in which 16 channels of a pixel are neighbours."""

    def __init__(self, family: WinogradConvolution, writer: Writer, run: Strips) -> None:
        source, dtype, self._batch = family.input, family.dtype, family.batch
        self._reaches = *outer, length = tuple(axis.reach(axis.results) for axis in source.axes)
        vectors, self.lines = source.channels // run.extent * run.count, math.prod(outer)
        self._copy = writer.scratch("image", (family.batches, vectors, self.lines, length, WIDTH), dtype)
        #: A work-item's part of a line, and the vectors that it reads that in.
        self.span = even_size(lowest(length), _TRANSPOSED_PIXELS, 1)
        self.width = tight_width(self.span)
        self.read = column_reader(writer, dtype, WIDTH)
        spans = ceil_div(length, self.span)
        self.spans, self.last_x = writer.size(spans), writer.size(length - self.span)
        self.launch = Launch("interleave", family.batches * vectors * self.lines * spans, 1)

        shape = family.batches, vectors, *outer
        batch, vector, *line = unflatten(variable("line", math.prod(shape)), shape)
        channel = (
            vector // run.count * run.extent + run.start(vector % run.count) + variable("channel", WIDTH)
        )
        x = variable("x", length - self.width + 1) + variable(LANE, self.width)
        block = Block(writer, self.width)
        block.add(f"return {block.vector(substitute(source.at((*line, x), channel), {'batch': batch}))};")
        writer.hook(
            "load_plane", ["line", "x", "channel"], block.take(), returns=value_type(dtype, self.width)
        )
        pixel, block = (
            variable("line", math.prod(shape)) * length + variable("x", length),
            Block(writer, WIDTH),
        )
        value = Symbol("value", dtype, frozenset([LANE]))
        block.store(Store(self._copy, pixel * WIDTH + variable(LANE, WIDTH), value))
        writer.hook("store_pixel", ["line", "x"], block.take(), extra=f"{value_type(dtype, WIDTH)} value")

    def at(self, positions: Indices, vector: Index) -> Expr:
        line = flatten(positions[:-1], self._reaches[:-1])
        return self._copy.at([self._batch, vector, line, positions[-1], variable(LANE, WIDTH)])
