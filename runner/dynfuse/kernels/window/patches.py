"""How a window's results are dealt out to work-items, and what that costs in accesses to memory."""

import copy
import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from dynfuse.fusion.groups import Group
from dynfuse.fusion.lower.memory_order import axes_by_stride, widest_load
from dynfuse.ir.anchors import Window
from dynfuse.ir.bounded import is_multiple, known_divisor, lowest, typical
from dynfuse.ir.expr import instruction_count
from dynfuse.ir.index import Index, as_index, flatten
from dynfuse.ir.nodes import axes, axis_names
from dynfuse.kernels.emit.lanes import Strips, first_step, real_first_step, round_up, stores_at
from dynfuse.target import Target

IndexT = TypeVar("IndexT", int, Index)

_WARP = 32
#: In bytes: the widest access, the least that memory moves, and what a cache serves in a cycle.
_VECTOR, _SECTOR, _LINE = 16, 32, 128
#: What one step of the loop over taps may hold: vector operations, instructions, and registers of inputs.
_MOST_UNROLLED, _MOST_INSTRUCTIONS, _MOST_WORDS = 256, 1600, 100
#: One row of so few taps keeps too few loads in flight, so a patch takes several though they share nothing.
_SHORT_WINDOW = 8


@dataclass(frozen=True, kw_only=True)
class WindowTiling:
    #: The results that one work-item computes: a vector along the input's fastest axis, by a patch of others.
    width: int
    patch_height: int
    patch_width: int
    threads: int
    #: If not 0, only this many of a warp's work-items lie along the channels, and the rest along the pixels.
    channel_run: int = 0


class Geometry:
    """How a window moves over its input. Steps are typical distances in memory, in elements."""

    def __init__(self, group: Group, target: Target) -> None:
        assert isinstance(group.anchor, Window)
        node = group.anchor
        self.is_cpu = target.is_cpu
        self.shape, self.extents = node.output.shape or (1,), node.extents
        self.names, self.tap_names = axis_names(len(self.shape)), axis_names(len(self.extents), "r")
        lead = widest_load(node)
        offset = lead.offset if lead else as_index(0)
        self.itemsize = (lead.tensor if lead else node.output).dtype.itemsize
        self.start = typical(offset.constant)
        self.steps = [first_step(offset, name) for name in self.names]
        self.tap_steps = [first_step(offset, name) for name in self.tap_names]
        #: By axis and by tap, a number that surely divides its step.
        self.alignments, self.tap_alignments = (
            [known_divisor(real_first_step(offset, name)) for name in names]
            for names in (self.names, self.tap_names)
        )
        self.has_weights = len(node.loads) > 1
        #: What a prologue adds to each input that is read.
        self.prologue = max(instruction_count(node.body) - 8, 0)

        order = axes_by_stride(lead, self.shape, "i") if lead else range(len(self.shape))
        #: The axes from the input's slowest to its fastest, which the vectors lie along.
        self.order = sorted(order, key=lambda axis: self.shape[axis] != 1)
        self.vector_axis = self.order[-1]
        sliding = {
            name
            for load in node.loads
            for index in load.indices
            if not index.variables.isdisjoint(self.tap_names)
            for name in index.variables
        }
        others = [axis for axis in self.order[:-1] if self.names[axis] in sliding]
        row = abs(self.steps[self.vector_axis]) * typical(self.shape[self.vector_axis])
        #: Whether the lanes of a vector share inputs, as in NCHW.
        self.slides_along_lanes = not self.is_cpu and any(0 < abs(step) < row for step in self.tap_steps)
        if self.slides_along_lanes and not others and node.terms <= _SHORT_WINDOW:
            others = self.order[-2:-1]
        # In a volume, neighbouring work-items share a row's inputs through the cache.
        is_volume = len(others) >= len(self.extents) >= 3 and not (self.is_cpu or self.slides_along_lanes)
        self.patch_axes = others[-3:-1] if is_volume else others[-2:]

        stores = stores_at(group, flatten(axes(self.shape), self.shape))
        self.stores = [
            ([first_step(store.offset, name) for name in self.names], store.tensor.dtype.itemsize)
            for store in stores
        ]
        self.is_transposed = any(abs(steps[self.vector_axis]) > 1 for steps, _ in self.stores)
        #: Whether it reads and writes whole sectors of a channels-last image, with little to compute first.
        self.is_plain = self.is_cpu or not (
            self.slides_along_lanes
            or is_volume
            or self.is_transposed
            or self.prologue
            or 0 < row * self.itemsize < 2 * _SECTOR
        )


class Patches:
    """A window under one tiling."""

    def __init__(self, geometry: Geometry, tiling: WindowTiling) -> None:
        self.geometry, self.tiling = geometry, tiling
        sizes = dict(zip(geometry.patch_axes[::-1], (tiling.patch_width, tiling.patch_height), strict=False))
        sizes[geometry.vector_axis] = tiling.width
        self.strips = [
            Strips(extent, min(sizes.get(axis, 1), lowest(extent)))
            for axis, extent in enumerate(geometry.shape)
        ]
        self.results = math.prod(each.size for each in self.strips)
        self.counts = [each.count for each in self.strips]
        self.vectors = self.counts[geometry.vector_axis]
        self.pixels = math.prod(self.counts[axis] for axis in geometry.order[:-1])
        self._pixel_run = _WARP // tiling.channel_run if tiling.channel_run else 1
        self.items = round_up(self.pixels, self._pixel_run) * self.vectors

    def pixel(self, item: IndexT) -> IndexT:
        """Which patch a work-item has. With a `channel_run`, the last warps may reach past the end."""
        run, pixels = self.tiling.channel_run or 1, self._pixel_run
        return item // (pixels * self.vectors) * pixels + item // run % pixels

    def position(self, item: IndexT) -> list[IndexT]:
        """A work-item's strip along each axis."""
        run, order = self.tiling.channel_run or 1, self.geometry.order
        digits = {order[-1]: item // (run * self._pixel_run) % (self.vectors // run) * run + item % run}
        rest = self.pixel(item)
        for axis in order[-2::-1]:
            digits[axis], rest = rest % self.counts[axis], rest // self.counts[axis]
        return [digits[axis] for axis in range(len(order))]

    @cached_property
    def _first_warp(self) -> list[list[int]]:
        """Its work-items' positions, at the typical sizes."""
        patches = copy.copy(self)
        patches.counts = list(map(typical, self.counts))
        patches.vectors = patches.counts[self.geometry.vector_axis]
        return [patches.position(item) for item in range(_WARP)]

    @cached_property
    def looped(self) -> tuple[int, ...]:
        """The axes of taps that are not unrolled: those whose loop leaves the fewest loads."""
        taps = range(len(self.geometry.extents))
        choices = (each for count in range(len(taps) + 1) for each in itertools.combinations(taps, count))
        return min(
            filter(self._fits, choices),
            key=lambda looped: self.steps(looped) * self._loads(looped),
            default=tuple(taps),
        )

    def steps(self, looped: tuple[int, ...]) -> int:
        return math.prod(self.geometry.extents[tap] for tap in looped)

    def load_width(self, looped: tuple[int, ...]) -> int:
        """The elements in one load. Lanes that share inputs take them from the widest aligned vectors."""
        geometry = self.geometry
        if not geometry.slides_along_lanes:
            return self.tiling.width
        moves = [
            step * known_divisor(strips.size, strips.extent)
            for step, strips in zip(geometry.alignments, self.strips, strict=True)
            if strips.count != 1
        ]
        return math.gcd(
            min(_VECTOR // geometry.itemsize, 8), *moves, *(geometry.tap_alignments[tap] for tap in looped)
        )

    @property
    def cycles(self) -> float:
        """Roughly what a compute unit spends on all its warps' instructions, loads and stores."""
        geometry, looped, width = self.geometry, self.looped, self.tiling.width
        terms, steps, loads = math.prod(geometry.extents), self.steps(looped), self._loads(looped)
        instructions = 60 + steps * (self._instructions(looped) + 8 * loads)
        cycles = instructions / 4 + steps * loads * self._touched(geometry.steps, geometry.itemsize, _LINE)
        cycles += 2 * terms * geometry.has_weights
        for moves, itemsize in geometry.stores:
            is_vector = moves[geometry.vector_axis] == 1 and is_multiple(
                geometry.shape[geometry.vector_axis], width
            )
            cycles += 2 * self.results / (width if is_vector else 1) * self._touched(moves, itemsize, _SECTOR)
        # Each step waits for its own loads, and the registers that it fills leave fewer warps to hide that.
        waiting = 1 + math.log2(steps) / 10 + (self._words(looped) + self.results) / 600
        return cycles * waiting * int(typical(self.items)) * (1 if self._fits(looped) else 2)

    def _fits(self, looped: tuple[int, ...]) -> bool:
        geometry = self.geometry
        unrolled = math.prod(geometry.extents) // self.steps(looped) * self.results
        if geometry.is_plain or unrolled > _MOST_INSTRUCTIONS:
            return geometry.is_plain and unrolled <= _MOST_UNROLLED * self.tiling.width
        return self._words(looped) <= _MOST_WORDS and self._instructions(looped) <= _MOST_INSTRUCTIONS

    def _words(self, looped: tuple[int, ...]) -> int:
        """The registers that one step's loads fill."""
        return self._loads(looped) * max(self.load_width(looped) * self.geometry.itemsize // 4, 1)

    def _instructions(self, looped: tuple[int, ...]) -> int:
        """In one step."""
        geometry = self.geometry
        inputs = len(self._offsets(looped)) * (1 if geometry.slides_along_lanes else self.tiling.width)
        combinations = math.prod(geometry.extents) // self.steps(looped) * self.results
        return combinations + inputs * (geometry.prologue + (geometry.itemsize < 4))

    def _loads(self, looped: tuple[int, ...]) -> int:
        """In one step."""
        unit = self.load_width(looped) if self.geometry.slides_along_lanes else 1
        return len({(offset + self.geometry.start) // unit for offset in self._offsets(looped)})

    def _offsets(self, looped: tuple[int, ...]) -> set[int]:
        """Of the vectors that one step reads, or of the elements where lanes share them."""
        geometry, offsets = self.geometry, {0}
        moving = geometry.patch_axes + [geometry.vector_axis] * geometry.slides_along_lanes
        runs = [(geometry.steps[axis], self.strips[axis].size) for axis in moving]
        runs += [
            (step, geometry.extents[tap]) for tap, step in enumerate(geometry.tap_steps) if tap not in looped
        ]
        for step, count in runs:
            offsets = {offset + step * shift for offset in offsets for shift in range(count)}
        return offsets

    def _touched(self, steps: list[int], itemsize: int, unit: int) -> int:
        """How many blocks of `unit` bytes one access of the first warp reaches."""
        moves = [step * strips.size * itemsize for step, strips in zip(steps, self.strips, strict=True)]
        starts = (zip(moves, position, strict=True) for position in self._first_warp)
        return len({sum(move * digit for move, digit in start) // unit for start in starts})
