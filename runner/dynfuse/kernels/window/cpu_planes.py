"""Windows over planes on a CPU, as in NCHW, from a patch of the input in a work-item's cache.

The lanes of a vector would each have their own padding, and every tap would compute a prologue again.
Here an input is computed once, and a line's phases are stored apart, so that every tap is a plain load.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from dynfuse.fusion.groups import Group, anchor_result
from dynfuse.ir.anchors import Window
from dynfuse.ir.bounded import Bounded, highest, is_multiple, lowest, typical
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import (
    TRUE,
    Apply,
    Expr,
    Load,
    NonNegative,
    Symbol,
    Tensor,
    conjuncts,
    replace_loads,
    swapped,
)
from dynfuse.ir.index import Index, Indices, Variable, as_index, flatten, substitute, unflatten, variable
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import maximum, minimum
from dynfuse.ir.terms import walk
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.contraction.sliding_input import SlidingInput
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import (
    Strips,
    ceil_div,
    even_side,
    lanes_from,
    longest_side,
    stores_at,
    symbol,
    tight_width,
)
from dynfuse.kernels.emit.operands import Operand
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.kernels.window.family import accumulated
from dynfuse.kernels.window.patches import Geometry
from dynfuse.target import Target

_MOST_FLOATS, _MOST_UNROLLED = 1 << 14, 128
_SHORTEST_LINE, _LONGEST_LINE = 8, 1024
#: Lines whose totals are in registers together, and share their loads.
_LINES = 4


@dataclass(frozen=True, kw_only=True)
class PlaneTiling:
    #: A work-item's results along the last three axes. It has one along any other.
    #: Along a run-time size, they are the most that it may have.
    depth: int
    height: int
    length: int


class CpuPlanarWindow(Family[PlaneTiling]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        assert isinstance(group.anchor, Window)
        self.node, self.geometry = group.anchor, Geometry(group, target)
        #: The axes from the input's slowest to its fastest, after three that are only there to have enough.
        self.names = [""] * 3 + [self.geometry.names[axis] for axis in self.geometry.order]
        self.shape = (1, 1, 1, *(self.geometry.shape[axis] for axis in self.geometry.order))

    @cached_property
    def _tap_names(self) -> list[str]:
        """For each axis, the tap that slides along it, if there is one."""
        taps = dict.fromkeys(self.names, "")
        for index in (term for term in walk([self.node.body]) if isinstance(term, Index)):
            names, own = (
                [name for name in each if index.stride(name)]
                for each in (self.names, self.geometry.tap_names)
            )
            if len(names) == len(own) == 1:
                taps[names[0]] = own[0]
        return [taps[name] for name in self.names]

    @cached_property
    def _input(self) -> Expr:
        """The part of the body that is not a weight."""
        body = self.node.body
        is_product = isinstance(body, Apply) and body.primitive is Primitive.MUL
        factors = [each for each in body.children if self.names[-1] in each.variables]
        return factors[0] if is_product and len(factors) == 1 and isinstance(factors[0], Expr) else body

    @cached_property
    def _sliding(self) -> SlidingInput | None:
        extents = dict(zip(self.geometry.tap_names, self.node.extents, strict=True))
        used = {name for name, extent in extents.items() if extent > 1}
        if not self._tap_names[-1] or sorted(filter(None, self._tap_names)) != sorted(used):
            return None
        taps = tuple(extents.get(name, 1) for name in self._tap_names)
        mn, k = variable("mn", math.prod(self.shape)), variable("k", math.prod(taps))
        values = zip(
            self.names + self._tap_names, unflatten(mn, self.shape) + unflatten(k, taps), strict=True
        )
        named = (tuple(("", extent) for extent in each) for each in (self.shape, (*taps[1:], 1)))
        body = substitute(self._input, dict(values))
        found = SlidingInput.of(Operand(body, 1, mn.high + 1, k.high + 1, body.dtype, *named))
        return found and replace(found, image=replace_loads(found.image, _unwrapped))

    @property
    def _image(self) -> SlidingInput:
        assert self._sliding
        return self._sliding

    def candidates(self) -> Iterator[PlaneTiling]:
        *_, depth, height, length = self.shape
        is_plain = self._input.dtype is DType.F32 and not self.geometry.is_transposed
        is_long = typical(length) >= _SHORTEST_LINE and lowest(length) >= _SHORTEST_LINE // 2
        if not (is_plain and is_long and self._sliding and self._image.has_tap is TRUE):
            return
        sides = [1, 1, longest_side(length, _LONGEST_LINE, 16 if is_multiple(length, 16) else 1)]
        if self._floats(sides) > _MOST_FLOATS or self._image.taps[-1] > _MOST_UNROLLED:
            return
        for axis, extent, limits in ((1, height, (_LINES, 16, 32, 64)), (0, depth, (2, 4, 8))):
            for limit in limits:
                larger = [*sides[:axis], longest_side(extent, limit, 1), *sides[axis + 1 :]]
                is_enough = limit == _LINES or typical(self._tiles(larger)) >= 8 * self.target.compute_units
                if is_enough and self._floats(larger) <= _MOST_FLOATS * (2 if limit <= _LINES else 1):
                    sides = larger
        yield PlaneTiling(depth=sides[0], height=sides[1], length=sides[2])

    def _strips(self, sides: list[int]) -> list[Strips]:
        return list(map(_even_strips, self.shape, [1] * (len(self.shape) - 3) + sides))

    def _tiles(self, sides: list[int]) -> int:
        return math.prod(each.count for each in self._strips(sides))

    def _patch_shape(self, sides: list[int]) -> Shape:
        """The last axis is two: the phase of its stride, and the place in that phase."""
        *outer, last = (
            axis.reach(each.size) for axis, each in zip(self._image.axes, self._strips(sides), strict=True)
        )
        stride = self._image.axes[-1].stride
        return *outer, stride, ceil_div(last, stride)

    def _floats(self, sides: list[int]) -> int:
        return math.prod(map(highest, self._patch_shape(sides)))

    def write(self, writer: Writer, tiling: PlaneTiling) -> KernelCode:
        sides = [tiling.depth, tiling.height, tiling.length]
        strips, patch = self._strips(sides), self._patch_shape(sides)
        tile = unflatten(variable("tile", self._tiles(sides)), tuple(each.count for each in strips))
        origin = tuple(each.start(at) for each, at in zip(strips, tile, strict=True))
        depth, height, length = (each.size for each in strips[-3:])
        width, lines = tight_width(length), min(_LINES, lowest(height))
        defines = {
            "THREADS": 1,
            "DEPTH": depth,
            "HEIGHT": height,
            "LENGTH": length,
            "LINES": lines,
            "WIDTH": width,
            "PATCH_LINES": math.prod(patch[:-1]),
            "PATCH_LENGTH": patch[-1],
            "LOAD_WIDTH": self._write_load(writer, origin, patch),
            "STEPS": self._write_taps(writer, origin, sides, lines, width),
        }
        self._write_store(writer, origin, sides, width)
        return writer.finish(
            "window/cpu_planes.cl",
            Schedule(FamilyName.WINDOW, f"planes {'x'.join(map(str, sides))}"),
            [Launch("run", self._tiles(sides), 1)],
            {name: writer.size(number) for name, number in defines.items()},
            most_floats=self._floats(sides),
            identity=Block(writer, width).vector(self.node.combiner.identity(DType.F32)),
        )

    def _write_load(self, writer: Writer, origin: Indices, patch: Shape) -> int:
        """The hook for a vector of the patch. Returns its width."""
        sliding, width = self._image.axes, tight_width(patch[-1])
        *line, phase = unflatten(variable("line", math.prod(patch[:-1])), patch[:-1])
        within = *line, lanes_from("x", patch[-1], width, False) * sliding[-1].stride + phase
        positions = tuple(
            start * axis.stride + at for start, axis, at in zip(origin, sliding, within, strict=True)
        )
        block = Block(writer, width)
        block.add(f"return {block.vector(self._image.at(positions, as_index(0)))};")
        writer.hook("load", ["tile", "line", "x"], block.take(), returns=value_type(DType.F32, width))
        return width

    def _write_taps(self, writer: Writer, origin: Indices, sides: list[int], lines: int, width: int) -> int:
        """The hook `add_taps`, for a step of the loop over those that aren't unrolled. Returns the steps."""
        taps, block = self._image.taps, Block(writer, width)
        unrolled = 2 if math.prod(taps[-2:]) * lines <= _MOST_UNROLLED else 1
        looped = unflatten(variable("step", math.prod(taps[:-unrolled])), taps[:-unrolled])
        *_, depth, height, _ = (each.size for each in self._strips(sides))
        zeros, z, y = [as_index(0)] * (len(taps) - 3), variable("z", depth), variable("y", height - lines + 1)
        by_offset = defaultdict[Index, list[tuple[int, dict[str, Index]]]](list)
        for line, *own in itertools.product(*map(range, (lines, *taps[-unrolled:]))):
            tap, result = (*looped, *map(as_index, own)), (*zeros, z, y + line, as_index(0))
            values = zip(
                self.names + self._tap_names, (*map(Index.__add__, origin, result), *tap), strict=True
            )
            by_offset[self._offset(sides, result, tap)].append((line, dict(values)))

        totals: list[Expr] = [_vector(f"totals[{line}]") for line in range(lines)]
        # Each input is loaded once, and is done with before the next.
        for number, offset in enumerate(sorted(by_offset, key=lambda offset: typical(offset.constant))):
            block.add(f"const float{width} input{number} = vload{width}(0, patch + ({block.value(offset)}));")
            body = swapped(self.node.body, self._input, _vector(f"input{number}"))
            for line, at in by_offset[offset]:
                totals[line] = accumulated(self.node.combiner, totals[line], substitute(body, at))
                block.value(totals[line])
        for line, total in enumerate(totals):
            block.add(f"totals[{line}] = {block.vector(total)};")
        extra = f"const float *patch, float{width} *totals"
        writer.hook("add_taps", ["tile", "z", "y", "step"], block.take(), extra=extra)
        return math.prod(taps[:-unrolled])

    def _offset(self, sides: list[int], result: Indices, tap: Indices) -> Index:
        """Where in the patch a tap of one of the tile's results reads."""
        patch, steps = self._patch_shape(sides), zip(result, tap, self._image.axes, strict=True)
        *outer, x = (at * axis.stride + own * axis.dilation for at, own, axis in steps)
        return flatten([*outer, x % patch[-2], x // patch[-2]], patch)

    def _write_store(self, writer: Writer, origin: Indices, sides: list[int], width: int) -> None:
        *_, depth, height, length = (each.size for each in self._strips(sides))
        x = lanes_from("x", length, width, is_multiple(length, width))
        within = *[as_index(0)] * (len(origin) - 3), variable("z", depth), variable("y", height), x
        at = dict(zip(self.names, map(Index.__add__, origin, within), strict=True))
        offset = flatten([at[name] for name in self.geometry.names], self.geometry.shape)
        result, block = anchor_result(self.node.output.dtype), Block(writer, width)
        for store in stores_at(self.group, offset, {result: symbol("result", result, True)}):
            block.store(store)
        writer.hook("store", ["tile", "z", "y", "x"], block.take(), extra=f"float{width} result")


def _even_strips(extent: int, most: int) -> Strips:
    if not isinstance(extent, Bounded) or most == 1:
        return Strips(extent, most)
    if highest(extent) <= most:
        return Strips(extent, extent)
    # An even side is within these limits anyway, which gives it tight bounds.
    return Strips(
        extent, minimum(maximum(even_side(extent, most, 1), min(lowest(extent), most // 2 + 1)), most)
    )


def _vector(name: str) -> Symbol:
    return Symbol(name, DType.F32, frozenset([LANE]))


def _unwrapped(load: Load) -> Expr:
    """A prologue's indices wrap around in the padding. Within the bounds of their mask, they need not."""
    indices = load.indices
    tests = [test.index for test in conjuncts(load.mask) if isinstance(test, NonNegative)]
    positions = (term for term in walk(tests) if isinstance(term, Variable))
    for position in sorted(positions, key=repr, reverse=True):  # The inner axes carry into the outer ones.
        own = [
            (test.stride(position.name), test.constant) for test in tests if test.variables == {position.name}
        ]
        first = reduce(maximum, (ceil_div(-constant, step) for step, constant in own if step and step > 0), 0)
        ends = (constant // -step for step, constant in own if step and step < 0)
        last = reduce(minimum, ends, position.extent - 1)
        inside = {position.name: variable("inside", last - first + 1) + first}
        back = {"inside": as_index(position) - first}
        indices = tuple(substitute(substitute(index, inside), back) for index in indices)
    return load.tensor.at(indices, load.mask)
