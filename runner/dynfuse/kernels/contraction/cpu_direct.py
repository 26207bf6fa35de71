"""Convolutions on a CPU, from a patch of the input in a work-item's cache.

An implicit GEMM copies each pixel once for every tap, and gathers it if the input is NCHW. Here a pixel is
copied once, and the patch keeps the input's memory order, since the microkernel reads single elements of it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from dynfuse.ir.bounded import Bounded, Substitution, is_multiple, lowest
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.expr import TRUE, Expr, Tensor
from dynfuse.ir.index import Index, Indices, flatten, substitute, unflatten, variable
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.contraction.cpu import WIDTH, even_size
from dynfuse.kernels.contraction.cpu_convolution import CpuConvolution
from dynfuse.kernels.contraction.samples import ranked_over, samples_of
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import Strips, ceil_div, power_of_two_above, round_up, tight_width
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer

#: Of a patch, and of a tile's results. Both stay in the second-level cache.
_MOST_FLOATS = 1 << 15
#: Shorter lines leave the microkernel too few accumulators. The least are still better than gathers.
_SHORT_LINE, _SHORTEST_LINE = 6, 3
#: With this many results to a pixel, an implicit GEMM's copies cost little, if they are whole vectors.
_MANY_COLUMNS = 96
_MOST_COLUMNS, _MOST_CHANNELS, _MOST_CANDIDATES = 128, 64, 4
#: In multiply-adds of one lane: copying an element, starting on a run of memory, and reading a weight.
_COPY, _RUN, _WEIGHT = 4, 1000, 8


@dataclass(frozen=True, kw_only=True)
class PatchBlocking:
    #: A tile's results along the last three axes of pixels. It has one along any other.
    depth: int
    height: int
    length: int
    tile_n: int
    #: In one patch.
    channels: int

    def sides(self, rank: int) -> Shape:
        return (*[1] * rank, self.depth, self.height, self.length)[-rank:]


class CpuDirectConvolution(CpuConvolution[PatchBlocking]):
    @cached_property
    def _lanes(self) -> int:
        return max(4, min(self.target.native_floats, WIDTH, power_of_two_above(self.n)))

    @cached_property
    def _vectors(self) -> int:
        """The microkernel's columns: the count that wastes least. A single one is bound by its loads."""
        needed, counts = ceil_div(self.n, self._lanes), (4, 3, 2) if self._lanes == WIDTH else (2, 3)
        return min(needed, min(counts, key=lambda count: round_up(needed, count)))

    @property
    def _most_pixels(self) -> int:
        """The microkernel's rows. Three quarters of the vector registers accumulate."""
        return min(12, (24 if self.target.native_floats >= WIDTH else 12) // self._vectors)

    def candidates(self) -> Sequence[PatchBlocking]:
        if not self.applies or lowest(self.input.axes[-1].results) < _SHORTEST_LINE:
            return []
        return ranked_over(samples_of(self.m), self._blockings(), self._cost)[:_MOST_CANDIDATES]

    @property
    def is_preferred(self) -> bool:
        if lowest(self.input.axes[-1].results) < _SHORT_LINE:
            return self.reads_planes
        if self.reads_planes or self.writes_planes or self.input.has_tap is not TRUE:
            return True
        is_ragged = self.n % WIDTH != 0 or self.input.channels % WIDTH != 0
        return is_ragged or (self.n < _MANY_COLUMNS and math.prod(self.input.taps) > 1)

    def accepts(self, tiling: PatchBlocking) -> bool:
        return tiling in self._blockings()

    def _blockings(self) -> Iterator[PatchBlocking]:
        tile_n = even_size(self.n, _MOST_COLUMNS, self._lanes * self._vectors)
        *_, depth, height, length = 1, *(axis.results for axis in self.input.axes)
        channels, is_pointwise = self.input.channels, math.prod(self.input.taps) == 1
        most_channels = _MOST_CHANNELS * (4 if is_pointwise and not self.reads_planes else 1)
        for sides in itertools.product(
            _sides(depth, (1, 2, 4, 8)),
            _sides(height, (1, 2, 3, 4, 6, 8, 12, 16, 32)),
            _sides(length, (48, 96, 192, 384, 768, 1536), WIDTH if is_multiple(length, WIDTH) else 1),
        ):
            fitting = _MOST_FLOATS // math.prod(self._reaches((*[1] * len(self.input.axes), *sides)))
            if fitting and math.prod(sides) * tile_n <= _MOST_FLOATS:
                unit = WIDTH if fitting >= WIDTH and channels % WIDTH == 0 else 1
                size = even_size(channels, min(fitting // unit * unit, most_channels), unit)
                yield PatchBlocking(
                    depth=sides[0], height=sides[1], length=sides[2], tile_n=tile_n, channels=size
                )

    def _reaches(self, sides: Shape) -> Shape:
        axes = self.input.axes
        return tuple(axis.reach(side) for axis, side in zip(axes, sides[-len(axes) :], strict=True))

    def _strips(self, tiling: PatchBlocking) -> list[Strips]:
        axes = self.input.axes
        return [Strips(axis.results, side) for axis, side in zip(axes, tiling.sides(len(axes)), strict=True)]

    def _tiles(self, tiling: PatchBlocking) -> int:
        boxes = math.prod(each.count for each in self._strips(tiling))
        return boxes * self.batches * ceil_div(self.n, tiling.tile_n)

    def _cost(self, sample: Substitution, tiling: PatchBlocking) -> float:
        """Of the compute unit that finishes last."""
        strips, sides = self._strips(tiling), tiling.sides(len(self.input.axes))
        pixels, patch = math.prod(sides), math.prod(self._reaches(sides))
        slices = ceil_div(self.input.channels, tiling.channels)
        channels, taps = slices * tiling.channels, math.prod(self.input.taps)
        # Whole lines follow each other in memory.
        joined = 2 if strips[-1].count == 1 else 1
        reads = math.prod(self._reaches(sides)[:-joined]) * (channels if self.reads_planes else slices)
        writes = math.prod(sides[:-joined]) * (tiling.tile_n if self.writes_planes else 1)
        is_gathered = not self.reads_planes and tiling.channels < min(WIDTH, self.input.channels)
        cost = pixels * tiling.tile_n * (channels * taps + _COPY * slices) + _RUN * (reads + writes)
        cost += _COPY * patch * (slices * WIDTH if is_gathered else channels)
        cost += _WEIGHT * taps * channels * tiling.tile_n
        tiles: int = sample(self._tiles(tiling))
        return cost * (tiles / self.target.compute_units + 1)

    def write(self, writer: Writer, tiling: PatchBlocking) -> KernelCode:
        axes, strips = self.input.axes, self._strips(tiling)
        sides, counts = tiling.sides(len(axes)), tuple(each.count for each in strips)
        box = unflatten(variable("box", math.prod(counts)), counts)
        origin = tuple(each.start(at) for each, at in zip(strips, box, strict=True))
        reaches = self._reaches(sides)
        # A plane is an odd number of cache lines, which keeps a pixel's channels in different sets.
        plane = round_up(math.prod(reaches), WIDTH) | WIDTH
        pixel_pitch, channel_pitch = (1, plane) if self.reads_planes else (tiling.channels, 1)
        pitches = [math.prod(reaches[axis + 1 :]) * pixel_pitch for axis in range(len(axes))]

        def offsets(shape: Shape, steps: Sequence[int]) -> list[int]:
            moves = [step * pitch for step, pitch in zip(steps, pitches, strict=False)]
            return [sum(map(int.__mul__, at, moves)) for at in itertools.product(*map(range, shape))]

        self._write_places(writer, origin, sides)
        if skips_overlap := isinstance(axes[-1].results, Bounded):
            _write_place(writer, "find_overlap", ["box"], box[-1] * tiling.length - origin[-1])
        self.write_multiply_add(writer, self._lanes)
        defines = {
            "BATCHES": self.batches,
            "N": self.n,
            "TILE_N": tiling.tile_n,
            "TILES_N": ceil_div(self.n, tiling.tile_n),
            "LINES": math.prod(sides[:-1]),
            "LENGTH": tiling.length,
            "TAPS": math.prod(self.input.taps),
            "CHANNELS": tiling.channels,
            "SLICES": ceil_div(self.input.channels, tiling.channels),
            "PATCH_LINES": math.prod(reaches[:-1]),
            "PATCH_LENGTH": reaches[-1],
            "PATCH_FLOATS": plane * tiling.channels,
            "PIXEL_PITCH": pixel_pitch,
            "CHANNEL_PITCH": channel_pitch,
            "STRIDE": axes[-1].stride,
            "LANES": self._lanes,
            "VECTORS": self._vectors,
            "THREADS": 1,
        }
        details = f"cpu direct {'x'.join(map(str, sides))}x{tiling.tile_n}, {tiling.channels} channels"
        return writer.finish(
            "contraction/cpu_direct.cl",
            Schedule(FamilyName.CONTRACTION, details),
            [Launch("run", self._tiles(tiling), 1)],
            defines,
            type=value_type(self.dtype),
            reads_planes=self.reads_planes,
            skips_overlap=skips_overlap,
            load_width=self._write_load(writer, origin, reaches, tiling.channels),
            weights=writer.argument(self._packed_weights(writer, tiling.channels)),
            epilogue=self.write_epilogue(writer, tiling.length, tiling.tile_n),
            line_offsets=offsets(sides[:-1], [axis.stride for axis in axes]),
            tap_offsets=offsets(self.input.taps, [axis.dilation for axis in axes]),
            microkernels=_even_parts(tiling.length, self._most_pixels),
        )

    def _write_load(self, writer: Writer, origin: Indices, reaches: Shape, channels: int) -> int:
        """The hook for a vector of the patch, along the input's memory. Returns its width."""
        width = tight_width(reaches[-1] if self.reads_planes else channels)
        along_x, along_channels = (width, 1) if self.reads_planes else (1, width)
        line = unflatten(variable("line", math.prod(reaches[:-1])), reaches[:-1])
        x = variable("x", reaches[-1] - along_x + 1) + variable(LANE, along_x)
        channel = variable("channel", round_up(self.input.channels, channels) - along_channels + 1)
        starts = (start * axis.stride for start, axis in zip(origin, self.input.axes, strict=True))
        value = self.input.at(
            tuple(map(Index.__add__, starts, (*line, x))), channel + variable(LANE, along_channels)
        )
        block = Block(writer, width)
        block.add(f"return {block.vector(value)};")
        indices = ["batch", "box", "line", "x", "channel"]
        writer.hook("load", indices, block.take(), returns=value_type(self.dtype, width))
        return width

    def _write_places(self, writer: Writer, origin: Indices, sides: Shape) -> None:
        """The hooks that say where a tile is among the results, and which taps a batch has."""
        line = unflatten(variable("line", math.prod(sides[:-1])), sides[:-1])
        lines = tuple(axis.results for axis in self.input.axes[:-1])
        taps = unflatten(variable("tap", math.prod(self.input.taps)), self.input.taps)
        has_tap = substitute(self.input.has_tap, {f"tap{axis}": tap for axis, tap in enumerate(taps)})
        own_line = flatten(list(map(Index.__add__, origin, line)), lines)
        _write_place(writer, "find_line", ["box", "line"], own_line)
        _write_place(writer, "find_x", ["box"], origin[-1])
        _write_place(writer, "has_tap", ["batch", "tap"], has_tap)

    def _packed_weights(self, writer: Writer, channels: int) -> Tensor:
        """In the order of use."""
        panel = self._lanes * self._vectors

        def weight(at: Indices) -> Expr:
            batch, n_panel, piece, tap, channel, lane = at
            return self.weight_at(self.b, batch, n_panel * panel + lane, tap, piece * channels + channel)

        slices, taps = ceil_div(self.input.channels, channels), math.prod(self.input.taps)
        shape = self.batches, ceil_div(self.n, panel), slices, taps, channels, panel
        return writer.pack(shape, self.dtype, weight)


def _write_place(writer: Writer, name: str, indices: list[str], value: Index | Expr) -> None:
    block = Block(writer)
    block.add(f"return {block.value(value)};")
    writer.hook(name, indices, block.take(), returns="index_t")


def _sides(extent: int, limits: Sequence[int], multiple: int = 1) -> list[int]:
    if not isinstance(extent, Bounded):
        return sorted({even_size(extent, most, multiple) for most in limits})
    # A side must fit in the least extent, and a short one overlaps its neighbour less in the others.
    fitting = (
        min(most, extent.low) // multiple * multiple for most in (*limits, limits[0] // 2, limits[0] // 4)
    )
    return sorted(set(fitting) - {0})


def _even_parts(extent: int, most: int) -> list[tuple[int, int, int]]:
    """Parts whose sizes differ by one at most, as ranges: the start, the end and the size."""
    size, larger = divmod(extent, ceil_div(extent, most))
    ranges = (0, larger * (size + 1), size + 1), (larger * (size + 1), extent, size)
    return [each for each in ranges if each[0] < each[1]]
