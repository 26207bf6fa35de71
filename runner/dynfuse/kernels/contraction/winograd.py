"""3x3 convolutions on a CPU, by Winograd's F(2x2, 3x3): 16 products for a patch of 2x2 results, not 36."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, apply, masked, non_negative, select
from dynfuse.ir.index import Index, Indices, as_index, flatten, substitute, unflatten, variable
from dynfuse.ir.primitives import Primitive
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.contraction.common import ContractionFamily
from dynfuse.kernels.contraction.cpu import MICRO_M, WIDTH, even_size, micro_vectors
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import ceil_div, round_up
from dynfuse.kernels.emit.operands import lanes_of, write_epilogue
from dynfuse.kernels.emit.writer import Writer

#: With fewer channels the transforms cost what they save, and with fewer patches the larger weights do.
_LEAST_CHANNELS = 32
_LEAST_PATCHES = 12
#: A tap this much smaller than another is lost in their sum, and so counts as zero.
_LOST_RATIO = 2.0**24


@dataclass(frozen=True, kw_only=True)
class WinogradBlocking:
    patches: int
    tile_n: int
    #: In channels.
    tile_k: int
    micro_vectors: int


class WinogradConvolution(ContractionFamily[WinogradBlocking]):
    @cached_property
    def _pixels(self) -> tuple[int, ...]:
        """Images, rows and columns."""
        return tuple(extent for _, extent in self.a.mn_axes)

    @cached_property
    def _patches(self) -> tuple[int, int, int]:
        images, rows, columns = self._pixels
        return images, ceil_div(rows, 2), ceil_div(columns, 2)

    @property
    def _patch_count(self) -> int:
        images, rows, columns = self._patches
        return images * rows * columns

    @property
    def _channels(self) -> int:
        return self.k // 9

    def candidates(self) -> Iterator[WinogradBlocking]:
        if self._applies():
            yield from (self._blocking(*most) for most in ((24, 128, 128), (48, 64, 64), (18, 256, 64)))

    def _applies(self) -> bool:
        if [extent for _, extent in self.a.k_axes[:-1]] != [3, 3] or len(self._pixels) != 3:
            return False
        return (
            self.node.operand_dtype is DType.F32
            and all(extent >= _LEAST_CHANNELS and extent % WIDTH == 0 for extent in (self._channels, self.n))
            and _LEAST_PATCHES <= self._patch_count < 0.4 * self.m
            and self.b.can_be_packed(self.constants)
            and self._slides_by_one()
        )

    def _slides_by_one(self) -> bool:
        """Whether, along both axes, the next pixel reads what the next tap does."""
        shape = (*self._pixels, 3, 3, self._channels)
        for axis in (1, 2):
            at = [variable(f"at{each}", size - (each in (axis, axis + 2))) for each, size in enumerate(shape)]
            by_pixel, by_tap = (
                self._input_at([index + (each == moved) for each, index in enumerate(at)])
                for moved in (axis, axis + 2)
            )
            if by_pixel is not by_tap:
                return False
        return True

    def _input_at(self, at: Sequence[Index]) -> Expr:
        """By image, row, column, the two taps and channel."""
        mn, k = flatten(at[:3], self._pixels), flatten(at[3:], (3, 3, self._channels))
        return substitute(self.a.body, {"batch": self.batch, "mn": mn, "k": k})

    def _blocking(self, most_patches: int, most_n: int, most_k: int) -> WinogradBlocking:
        vectors = micro_vectors(self.n, self.target)
        panel, patches = vectors * WIDTH, even_size(self._patch_count, most_patches, MICRO_M)
        tile_n = even_size(self.n, most_n, panel)
        while self._tiles(patches, tile_n) < 2 * self.target.compute_units and tile_n > 64:
            tile_n = round_up(tile_n // 2, panel)
        tile_k = max(size for size in range(WIDTH, most_k + 1, WIDTH) if self._channels % size == 0)
        return WinogradBlocking(patches=patches, tile_n=tile_n, tile_k=tile_k, micro_vectors=vectors)

    def _tiles(self, patches: int, tile_n: int) -> int:
        return self.batches * ceil_div(self._patch_count, patches) * ceil_div(self.n, tile_n)

    def write(self, writer: Writer, tiling: WinogradBlocking) -> KernelCode:
        self._write_window(writer)
        self._write_weights(writer, tiling)
        self._write_zero_taps(writer, tiling)
        self.write_multiply_add(writer, WIDTH)
        write_epilogue(writer, self.group, WIDTH, 1, WIDTH)
        patches, tile_n, tile_k = tiling.patches, tiling.tile_n, tiling.tile_k
        defines = {
            "ROWS": self._pixels[1],
            "COLUMNS": self._pixels[2],
            "CHANNELS": self._channels,
            "M": self._patch_count,
            "N": self.n,
            "TILE_M": patches,
            "TILE_N": tile_n,
            "TILE_K": tile_k,
            "TILES_M": ceil_div(self._patch_count, patches),
            "TILES_N": ceil_div(self.n, tile_n),
            "MICRO_M": MICRO_M,
            "MICRO_VECTORS": tiling.micro_vectors,
            "THREADS": 1,
        }
        schedule = Schedule(FamilyName.CONTRACTION, f"cpu winograd {patches}x{tile_n}x{tile_k}")
        launch = Launch("run", self._tiles(patches, tile_n), 1)
        code = writer.finish("contraction/winograd.cl", schedule, [launch], defines)
        products = 9 * self.m - 16 * self._patch_count
        return replace(code, saved_flops=2 * self.batches * products * self._channels * self.n)

    def _write_window(self, writer: Writer) -> None:
        """The hook for 16 channels of the 4x4 pixels that a patch reads."""
        image, row, column = unflatten(variable("patch", self._patch_count), self._patches)
        channel, block = lanes_of("vector", self._channels // WIDTH, WIDTH), Block(writer, WIDTH)
        for place in range(16):
            # Only the last tap of the patch's second pixel reaches the last row, or column.
            steps = divmod(place, 4)
            y, x = 2 * row + steps[0] // 3, 2 * column + steps[1] // 3
            exists = non_negative(self._pixels[1] - 1 - y) & non_negative(self._pixels[2] - 1 - x)
            value = self._input_at([image, y, x, *(as_index(min(step, 2)) for step in steps), channel])
            block.add(f"window[{place}] = {block.vector(select(exists, masked(value, exists), 0))};")
        writer.hook("load_window", ["batch", "patch", "vector"], block.take(), extra="float16 *window")

    def _write_weights(self, writer: Writer, tiling: WinogradBlocking) -> None:
        """`find_weights` gives a tile's transformed weights, in the order of use; `load_b` the plain ones."""
        panel, tiles_n = tiling.micro_vectors * WIDTH, ceil_div(self.n, tiling.tile_n)
        k_tiles, panels = self._channels // tiling.tile_k, tiling.tile_n // panel

        def transformed(at: Indices) -> Expr:
            batch, n_tile, k_tile, row, column, n_panel, k, lane = at
            n, channel = n_tile * tiling.tile_n + n_panel * panel + lane, k_tile * tiling.tile_k + k
            taps = self._taps(batch, n, channel)
            return _spread([_spread(taps[first : first + 3], column) for first in (0, 3, 6)], row)

        shape = self.batches, tiles_n, k_tiles, 4, 4, panels, tiling.tile_k, panel
        packed = writer.pack(shape, DType.F32, transformed)
        start = f"(batch * {tiles_n} + n_tile) * {packed.size // self.batches // tiles_n}"
        body = f"return {writer.argument(packed)} + {start};"
        writer.hook("find_weights", ["batch", "n_tile"], body, returns="global const float *")
        at = self.batch, lanes_of("n_vector", self.n // WIDTH, WIDTH), variable("k", self.k)
        self.b.write_load(writer, "b", ["batch", "n_vector", "k"], at, WIDTH)

    def _write_zero_taps(self, writer: Writer, tiling: WinogradBlocking) -> None:
        """`find_zero_taps` gives a flag for each filter of a block: whether some taps, not all, are zero."""
        tile_n, tile_k = tiling.tile_n, tiling.tile_k
        tiles_n, k_tiles = ceil_div(self.n, tile_n), self._channels // tile_k

        def flag(at: Indices) -> Expr:
            batch, n_tile, k_tile, n, k = at
            sizes = [abs(tap) for tap in self._taps(batch, n_tile * tile_n + n, k_tile * tile_k + k)]
            least, most = (reduce(partial(apply, each), sizes) for each in (Primitive.MIN, Primitive.MAX))
            return least * _LOST_RATIO < most

        flags = writer.pack((self.batches, tiles_n, k_tiles, tile_n, tile_k), DType.BOOL, flag)
        start = f"((batch * {tiles_n} + n_tile) * {k_tiles} + k_tile) * {tile_n * tile_k}"
        body = f"return {writer.argument(flags)} + {start};"
        writer.hook("find_zero_taps", ["batch", "n_tile", "k_tile"], body, returns="global const uchar *")

    def _taps(self, batch: Index, n: Index, channel: Index) -> list[Expr]:
        return [self.b.at(batch, n, channel + tap * self._channels) for tap in range(9)]


def _spread(taps: Sequence[Expr], place: Index) -> Expr:
    """One of the four numbers that three taps become."""
    first, middle, last = taps
    mixed = (first + last + select(non_negative(1 - place), middle, -middle)) * 0.5
    return select(non_negative(-place), first, select(non_negative(2 - place), mixed, last))
