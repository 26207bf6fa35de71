"""Windows: each work-item computes a patch of neighbouring results, for one vector of channels.

The patch's taps are unrolled into one block, where equal loads are one term. So each input is read once
for all the results that use it.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.fusion.groups import Group, anchor_result
from dynfuse.ir.anchors import Window
from dynfuse.ir.expr import TRUE, Apply, Expr, Load, Tensor, apply, loads, replace_loads
from dynfuse.ir.index import Index, Indices, as_index, flatten, substitute, unflatten, variable
from dynfuse.ir.nodes import Combiner, axes, axis_names
from dynfuse.ir.primitives import Primitive
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.block import Block, labels_of
from dynfuse.kernels.emit.lanes import (
    Strips,
    ceil_div,
    first_step,
    natural_width,
    stores_at,
    symbol,
    width_along,
)
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.target import Target

_MOST_UNROLLED = 256


@dataclass(frozen=True, kw_only=True)
class WindowTiling:
    #: Channels in a vector, and the results that one work-item computes for each.
    width: int
    patch_height: int
    patch_width: int
    threads: int


class WindowFamily(Family[WindowTiling]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        assert isinstance(group.anchor, Window)
        self.node = group.anchor
        self.shape = self.node.output.shape or (1,)
        self.names = axis_names(len(self.shape))
        taps = axis_names(len(self.node.extents), "r")
        sliding = {
            name
            for load in self.node.loads
            for index in load.indices
            if not index.variables.isdisjoint(taps)
            for name in index.variables
        }
        self.vector_axis = max((axis for axis, extent in enumerate(self.shape) if extent > 1), default=0)
        self.patch_axes = [axis for axis in range(self.vector_axis) if self.names[axis] in sliding][-2:]

    def candidates(self) -> Iterator[WindowTiling]:
        limit = natural_width(self.group.tensors, self.target)
        width = width_along(self.shape[self.vector_axis], limit, self.target)
        if self.target.is_cpu:
            yield WindowTiling(width=width, patch_height=1, patch_width=4, threads=16)
            return
        half = max(width // 2, 1)
        patches = [(half, 4, 4), (half, 2, 4), (half, 4, 2), (half, 7, 2), (half, 7, 1), (width, 2, 2)]
        patches += [(width, 4, 1), (width, 1, 4), (width, 4, 2), (width, 2, 1), (width, 1, 1), (half, 2, 2)]
        enough = self.target.compute_units * 512
        patches.sort(key=lambda patch: min(self.node.output.size // math.prod(patch), enough), reverse=True)
        threads = min(128, self.target.max_work_group)
        for lanes, height, length in patches:
            yield WindowTiling(width=lanes, patch_height=height, patch_width=length, threads=threads)

    def write(self, writer: Writer, tiling: WindowTiling) -> KernelCode:
        width, threads = tiling.width, tiling.threads
        sizes = dict(zip(reversed(self.patch_axes), (tiling.patch_width, tiling.patch_height), strict=False))
        sizes[self.vector_axis] = width
        strips = [Strips(extent, min(sizes.get(axis, 1), extent)) for axis, extent in enumerate(self.shape)]
        counts = tuple(each.count for each in strips)
        position = unflatten(variable("item", math.prod(counts)), counts)
        patch = list(self._patch(strips, position))
        names = dict(zip(reversed(self.patch_axes), ("patch_x", "patch_y"), strict=False))
        names[self.vector_axis] = "channel_vector"

        extents = self.node.extents
        looped = next(
            count
            for count in range(len(extents) + 1)
            if math.prod(extents[count:]) * len(patch) <= _MOST_UNROLLED
        )
        steps = math.prod(extents[:looped])
        body = replace_loads(self.node.body, lambda load: self._packed(writer, load))
        result = anchor_result(self.node.output.dtype)
        totals = [symbol(f"total{number}", result, width > 1) for number in range(len(patch))]

        outer = Block(
            writer, width, labels_of((names.get(axis, "image"), at) for axis, at in enumerate(position))
        )
        identity = outer.vector(self.node.combiner.identity(result.dtype))
        inner = outer.nested()
        running: list[Expr] = list(totals)
        for tap in itertools.product(*map(range, extents[looped:])):
            taps = (*unflatten(variable("step", steps), extents[:looped]), *map(as_index, tap))
            for number, (indices, _) in enumerate(patch):
                values = dict(zip(self.names + axis_names(len(taps), "r"), indices + taps, strict=True))
                running[number] = self._accumulated(running[number], substitute(body, values))
                inner.value(running[number])
        for total, value in zip(totals, running, strict=True):
            inner.add(f"{total.name} = {inner.vector(value)};")
        for total, (indices, live) in zip(totals, patch, strict=True):
            for store in stores_at(self.group, flatten(indices, self.shape), {result: total}):
                outer.store(store, live)

        patch_size = "x".join(str(strips[axis].size) for axis in self.patch_axes) or "1"
        return writer.finish(
            "window/window.cl",
            Schedule(FamilyName.WINDOW, f"patch {patch_size} x{width}"),
            [Launch("run", ceil_div(math.prod(counts), threads), threads)],
            {"THREADS": threads, "ITEMS": math.prod(counts), "STEPS": steps},
            kind=value_type(result.dtype, width),
            identity=identity,
            totals=[total.name for total in totals],
            taps=inner.take(),
            epilogue=outer.take(),
        )

    def _patch(self, strips: list[Strips], position: Indices) -> Iterator[tuple[Indices, Expr]]:
        """The indices of each result in a work-item's patch, and whether it is this work-item's to store."""
        for shifts in itertools.product(*(range(strips[axis].size) for axis in self.patch_axes)):
            indices = [each.start(at) for each, at in zip(strips, position, strict=True)]
            indices[self.vector_axis] += variable(LANE, strips[self.vector_axis].size)
            live = TRUE
            for axis, shift in zip(self.patch_axes, shifts, strict=True):
                indices[axis] += shift
                live &= strips[axis].is_fresh(position[axis], indices[axis])
            yield tuple(indices), live

    def _accumulated(self, total: Expr, value: Expr) -> Expr:
        if (
            self.node.combiner is Combiner.SUM
            and isinstance(value, Apply)
            and value.primitive is Primitive.MUL
        ):
            return apply(Primitive.FMA, *value.operands, total)
        return self.node.combiner.combine(total, value)

    def _packed(self, writer: Writer, load: Load) -> Expr:
        """Constant weights, repacked with the channels innermost so that they load as vectors."""
        channel = self.names[self.vector_axis]
        variables: dict[str, Index] = dict(
            zip(axis_names(len(self.node.extents), "r"), axes(self.node.extents, "r"), strict=True)
        ) | {channel: axes(self.shape)[self.vector_axis]}
        is_weight = (
            all(each.tensor in self.constants for each in loads(load))
            and load.mask is TRUE
            and load.variables <= set(variables)
        )
        if not is_weight or first_step(load.offset, channel) in (0, 1):
            return load
        packed = writer.pack(
            (*self.node.extents, self.shape[self.vector_axis]),
            load.tensor.dtype,
            lambda indices: substitute(load, dict(zip(variables, indices, strict=True))),
        )
        return packed.at(list(variables.values()))
