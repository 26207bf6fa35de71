"""Windows: each work-item computes a patch of neighbouring results, for one vector of channels.

The patch's taps are unrolled into one block, where equal loads are one term. So each input is read once
for all the results that use it. In NCHW the vector lies along a row, and on a GPU its lanes are unrolled too.
"""

import itertools
from collections.abc import Iterator

from dynfuse.fusion.groups import Group, anchor_result
from dynfuse.ir.anchors import Window
from dynfuse.ir.bounded import Bounded, is_multiple, lowest, typical
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import TRUE, Apply, Expr, Load, Symbol, Tensor, apply, loads, non_negative, replace_loads
from dynfuse.ir.index import Index, Indices, as_index, flatten, substitute, unflatten, variable
from dynfuse.ir.nodes import Combiner, axes
from dynfuse.ir.primitives import Primitive
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.block import Block, labels_of
from dynfuse.kernels.emit.lanes import ceil_div, first_step, natural_width, stores_at, symbol, width_along
from dynfuse.kernels.emit.types import LANE, component, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.kernels.window.patches import Geometry, Patches, WindowTiling
from dynfuse.target import Target

_MOST_RESULTS, _MOST_CANDIDATES, _LONGEST_SIDE = 32, 12, 8
#: With more, a CPU does better to loop over some taps for a longer patch.
_FEW_TAPS = 32


class WindowFamily(Family[WindowTiling]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        assert isinstance(group.anchor, Window)
        self.node = group.anchor
        self.geometry = Geometry(group, target)
        self.length = self.geometry.shape[self.geometry.vector_axis]

    def candidates(self) -> list[WindowTiling]:
        limit = natural_width(self.group.tensors, self.target)
        width = width_along(self.length, limit, self.target)
        if self.target.is_cpu:
            (height, length), run = self._patch_on_a_cpu(), int(self.geometry.is_transposed)
            return [
                WindowTiling(
                    width=width, patch_height=height, patch_width=length, threads=16, channel_run=run
                )
            ]
        threads = min(128, self.target.max_work_group)
        if self.geometry.is_plain:
            half = max(width // 2, 1)
            sizes = [(half, 4, 4), (half, 2, 4), (half, 4, 2), (half, 7, 2), (half, 7, 1), (width, 2, 2)]
            sizes += [(width, 4, 1), (width, 1, 4), (width, 4, 2), (width, 2, 1), (width, 1, 1), (half, 2, 2)]
            sizes = [(half, 7, 1), *sizes] if self._reads_window_again else sizes
            if self._pools_bytes:
                sizes = [(16, 2, 1), (16, 1, 1), (16, 1, 2), (16, 2, 2), (8, 2, 2), *sizes]
            tilings = [
                WindowTiling(width=i, patch_height=j, patch_width=k, threads=threads) for i, j, k in sizes
            ]
        else:
            options = self._options(limit if self.geometry.slides_along_lanes else width, threads)
            tilings = [each.tiling for each in sorted(options, key=lambda each: each.cycles)]

        def fill(tiling: WindowTiling) -> int:
            results = tiling.width * tiling.patch_height * tiling.patch_width
            return int(min(typical(self.node.output.size) // results, self.target.compute_units * 512))

        return sorted(tilings, key=fill, reverse=True)[:_MOST_CANDIDATES]

    @property
    def _pools_bytes(self) -> bool:
        """In whole vectors of 16."""
        widest = natural_width(self.group.tensors, self.target, 16)
        return (
            self.geometry.itemsize == 1
            and not self.geometry.has_weights
            and widest == 16
            and is_multiple(self.length, 16)
        )

    @property
    def _reads_window_again(self) -> bool:
        """Whether the epilogue does, as `argmax_pool` does. A patch's inputs then stay in registers."""
        sources = {load.tensor for load in self.node.loads}
        reads = loads(*(store.value for store in self.group.stores))
        return sum(load.tensor in sources for load in reads) >= self.node.terms

    def _patch_on_a_cpu(self) -> tuple[int, int]:
        """Two rows share their weights and most of their inputs, but only AVX-512 has registers for them."""
        geometry, terms = self.geometry, self.node.terms
        if self.target.native_floats >= 16 and geometry.has_weights and not geometry.is_transposed:
            return 2, 7 if terms > 3 * 3 else 4
        return 1, 8 if terms > _FEW_TAPS else 4

    def _options(self, widest: int, threads: int) -> Iterator[Patches]:
        """Every patch whose totals fit in registers, with every order of work-items that may help."""
        geometry = self.geometry
        *_, heights, lengths = (
            [1],
            [1],
            *(
                sorted({min(side, lowest(geometry.shape[axis])) for side in (1, 2, 4, 7, _LONGEST_SIDE)})
                for axis in geometry.patch_axes
            ),
        )
        widths = [width for width in (8, 4, 2, 1) if width <= widest]
        runs = (0, 1, 2, 4, 8) if geometry.is_transposed else (0,)
        for width, height, length, run in itertools.product(widths, heights, lengths, runs):
            tiling = WindowTiling(
                width=width, patch_height=height, patch_width=length, threads=threads, channel_run=run
            )
            if width * height * length <= _MOST_RESULTS >> self._reads_window_again and self.accepts(tiling):
                yield Patches(geometry, tiling)

    def accepts(self, tiling: WindowTiling) -> bool:
        return (
            tiling.width in (1, 2, 4, 8, 16)
            and tiling.width <= min(lowest(self.length), natural_width(self.group.tensors, self.target, 16))
            and all(1 <= side <= _LONGEST_SIDE for side in (tiling.patch_height, tiling.patch_width))
            and 1 <= tiling.threads <= self.target.max_work_group
            and tiling.channel_run in (0, 1, 2, 4, 8)
            and is_multiple(ceil_div(self.length, tiling.width), tiling.channel_run or 1)
        )

    def write(self, writer: Writer, tiling: WindowTiling) -> KernelCode:
        geometry, width, threads = self.geometry, tiling.width, tiling.threads
        patches = Patches(geometry, tiling)
        item = variable("item", patches.items)
        position = patches.position(item)
        exists = non_negative(patches.pixels - 1 - patches.pixel(item))
        patch = list(self._patch(patches, position))
        names = dict(zip(reversed(geometry.patch_axes), ("patch_x", "patch_y"), strict=False))
        names[geometry.vector_axis] = "row_vector" if geometry.slides_along_lanes else "channel_vector"
        result = anchor_result(self.node.output.dtype)
        totals = [symbol(f"total{number}", result, width > 1) for number in range(len(patch))]

        outer = Block(
            writer, width, labels_of((names.get(axis, "image"), at) for axis, at in enumerate(position))
        )
        identity = outer.vector(self.node.combiner.identity(result.dtype))
        taps = self._taps(
            outer.nested(), patches, {total: at for total, (at, _) in zip(totals, patch, strict=True)}
        )
        for total, (indices, live) in zip(totals, patch, strict=True):
            for store in stores_at(self.group, flatten(indices, geometry.shape), {result: total}):
                outer.store(store, live & exists)

        details = "x".join(str(patches.strips[axis].size) for axis in geometry.patch_axes) or "1"
        details += f" x{width}" + ", along rows" * geometry.slides_along_lanes
        details += f", {tiling.channel_run} to a pixel" if tiling.channel_run else ""
        return writer.finish(
            "window/window.cl",
            Schedule(FamilyName.WINDOW, f"patch {details}"),
            [Launch("run", ceil_div(patches.items, threads), threads)],
            {"THREADS": threads, "ITEMS": writer.size(patches.items), "STEPS": patches.steps(patches.looped)},
            kind=value_type(result.dtype, width),
            identity=identity,
            totals=[total.name for total in totals],
            taps=taps,
            epilogue=outer.take(),
        )

    def _patch(self, patches: Patches, position: list[Index]) -> Iterator[tuple[Indices, Expr]]:
        """The indices of each result in a work-item's patch, and whether it is this work-item's to store."""
        strips, geometry = patches.strips, self.geometry
        for shifts in itertools.product(*(range(strips[axis].size) for axis in geometry.patch_axes)):
            indices = [each.start(at) for each, at in zip(strips, position, strict=True)]
            indices[geometry.vector_axis] += variable(LANE, patches.tiling.width)
            live = TRUE
            for axis, shift in zip(geometry.patch_axes, shifts, strict=True):
                indices[axis] += shift
                live &= strips[axis].is_fresh(position[axis], indices[axis])
            yield tuple(indices), live

    def _taps(self, block: Block, patches: Patches, totals: dict[Symbol, Indices]) -> str:
        """One step of the loop over taps, which adds to the total of the result at each of these indices."""
        geometry, looped, width = self.geometry, patches.looped, patches.tiling.width
        body = replace_loads(self.node.body, lambda load: self._packed(block.writer, load))
        if geometry.slides_along_lanes:
            totals = {
                symbol(component(total.name, lane, width), total, False): tuple(
                    substitute(index, {LANE: as_index(lane)}) for index in indices
                )
                for total, indices in totals.items()
                for lane in range(width)
            }
        choices = [list(map(as_index, range(extent))) for extent in geometry.extents]
        step = unflatten(
            variable("step", patches.steps(looped)), tuple(geometry.extents[tap] for tap in looped)
        )
        for tap, index in zip(looped, step, strict=True):
            choices[tap] = [index]
        terms = [
            (total, substitute(body, dict(zip(geometry.names + geometry.tap_names, at + taps, strict=True))))
            for taps in itertools.product(*choices)
            for total, at in totals.items()
        ]
        if geometry.slides_along_lanes:
            block.width = patches.load_width(looped)
            _read_as_vectors(block, loads(*(term for _, term in terms)))
        running: dict[Symbol, Expr] = {total: total for total in totals}
        for total, term in terms:
            running[total] = accumulated(self.node.combiner, running[total], term)
            block.value(running[total])
        for total, value in running.items():
            block.add(f"{total.name} = {block.vector(value, block.width_of(total))};")
        return block.take()

    def _packed(self, writer: Writer, load: Load) -> Expr:
        """Constant weights, repacked with the channels innermost so that they load as vectors."""
        shape, axis = self.geometry.shape, self.geometry.vector_axis
        channel = self.geometry.names[axis]
        variables: dict[str, Index] = dict(
            zip(self.geometry.tap_names, axes(self.node.extents, "r"), strict=True)
        ) | {channel: axes(shape)[axis]}
        is_weight = (
            all(each.tensor in self.constants for each in loads(load))
            and load.mask is TRUE
            and load.variables <= set(variables)
        )
        if not is_weight or isinstance(shape[axis], Bounded) or first_step(load.offset, channel) in (0, 1):
            return load
        packed = writer.pack(
            (*self.node.extents, shape[axis]),
            load.tensor.dtype,
            lambda indices: substitute(load, dict(zip(variables, indices, strict=True))),
        )
        return packed.at(list(variables.values()))


def accumulated(combiner: Combiner, total: Expr, value: Expr) -> Expr:
    if combiner is Combiner.SUM and isinstance(value, Apply) and value.primitive is Primitive.MUL:
        return apply(Primitive.FMA, *value.operands, total)
    return combiner.combine(total, value)


def _read_as_vectors(block: Block, scalars: list[Load]) -> None:
    """Take each element from the aligned vector that it lies in, which its neighbours then share."""
    width = block.width
    for load in scalars:
        tensor, lane = load.tensor, load.offset.constant % width
        start = load.offset - lane
        if (
            width > 1
            and isinstance(lane, int)
            and start.alignment % width == 0
            and is_multiple(tensor.size, width)
            and tensor.dtype is not DType.BOOL
        ):
            vector = tensor.at([*[0] * (len(tensor.shape) - 1), start + variable(LANE, width)], load.mask)
            block.names[load] = component(block.value(vector), lane, width)
