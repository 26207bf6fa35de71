"""Maps: the domain is one flat run of vectors, whatever the tensors' shapes."""

from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.fusion.groups import ROW, Group
from dynfuse.ir.digits import Digit, digit_of
from dynfuse.ir.expr import TRUE, Expr, Load, Tensor, looks_up
from dynfuse.ir.index import Index, variable
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.bands import bands_of
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import Strips, ceil_div, natural_width, placed, stores_at, symbol
from dynfuse.kernels.emit.types import value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.target import Target

_CPU_VECTORS_PER_ITEM = 1024


@dataclass(frozen=True, kw_only=True)
class MapTiling:
    width: int
    threads: int
    vectors_per_thread: int


@dataclass(frozen=True, kw_only=True)
class TransposeTiling:
    tile: int
    threads: int


class MapFamily(Family[MapTiling]):
    def candidates(self) -> Iterator[MapTiling]:
        width = min(natural_width(self.group.tensors, self.target), 1 << self.group.rows.bit_length() - 1)
        if self.target.is_cpu:
            yield MapTiling(width=width, threads=1, vectors_per_thread=1)
            return
        is_large = self.group.rows >= self.target.compute_units * 2048 * width * 4
        choices = [(256, 1), (128, 1), (512, 1), (1024, 1), (128, 2), (256, 2), (128, 4)]
        for threads, vectors in choices if is_large else [(128, 1), (256, 1), (128, 2)]:
            yield MapTiling(
                width=width, threads=min(threads, self.target.max_work_group), vectors_per_thread=vectors
            )

    def write(self, writer: Writer, tiling: MapTiling) -> KernelCode:
        width, threads, vectors = tiling.width, tiling.threads, tiling.vectors_per_thread
        tail = self.group.rows % width
        strips = Strips(self.group.rows - tail, width)
        if self.target.is_cpu:
            groups = ceil_div(strips.count, _CPU_VECTORS_PER_ITEM)
            positions = [variable("vector", strips.count)]
        else:
            groups = ceil_div(strips.count, threads * vectors)
            first = variable("vector", (groups - 1) * threads * vectors + threads)
            positions = [first + each * threads for each in range(vectors)]
        rows = [(strips.lanes(at), strips.exists(at)) for at in positions]
        write_map_hook(writer, self.group, "compute", "vector", width, rows)
        if tail:
            element = variable("element", tail) + strips.extent
            write_map_hook(writer, self.group, "compute_tail", "element", 1, [(element, TRUE)])
        defines = {"THREADS": threads, "VECTORS": strips.count, "TAIL": tail}
        defines["VECTORS_PER_ITEM"] = _CPU_VECTORS_PER_ITEM if self.target.is_cpu else vectors
        bands = bands_of(self.group, self.target, threads * defines["VECTORS_PER_ITEM"] * width)
        launch = Launch("run", groups, threads)
        return writer.finish(
            "map/map.cl", Schedule(FamilyName.MAP, f"x{width}"), [launch], defines, bands=bands
        )


def write_map_hook(
    writer: Writer, group: Group, name: str, index: str, width: int, rows: list[tuple[Index, Expr]]
) -> None:
    """A hook that stores the group's results at each of the `rows` whose condition holds."""
    block = Block(writer, width)
    stores = [(store, live) for row, live in rows for store in stores_at(group, row)]
    # Every load is issued before the first store, so that they are all in flight together.
    for store, _ in stores:
        block.value(store.value)
    for store, live in stores:
        block.store(store, live)
    writer.hook(name, [index], block.take())


class TransposeFamily(Family[TransposeTiling]):
    """Loads that run across the domain's order pass through a local tile, so all accesses coalesce."""

    _MOST_TILES = 3

    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        super().__init__(group, target, constants)
        crossing = [(load, digit) for load in group.loads if (digit := _crossing_digit(load, group.rows))]
        self.digit = crossing[0][1] if crossing else None
        self.tiled_loads = [load for load, digit in crossing if digit == self.digit][: self._MOST_TILES]

    def candidates(self) -> Iterator[TransposeTiling]:
        for threads in (128, 256) if self.tiled_loads and not self.target.is_cpu else ():
            yield TransposeTiling(tile=32, threads=min(threads, self.target.max_work_group))

    def write(self, writer: Writer, tiling: TransposeTiling) -> KernelCode:
        assert self.digit
        tile, threads = tiling.tile, tiling.threads
        slow, fast = self.digit.base, self.digit.unit
        outer = self.group.rows // (slow * fast)
        row = (variable("outer", outer) * slow + variable("slow", slow)) * fast + variable("fast", fast)
        indices = ["outer", "slow", "fast"]
        for position, load in enumerate(self.tiled_loads):
            block = Block(writer)
            block.add(f"return {block.value(placed(load, {ROW: row}, {}))};")
            writer.hook(f"load{position}", indices, block.take(), returns=value_type(load.dtype))

        names = {
            load: symbol(f"transposed{position}", load, False)
            for position, load in enumerate(self.tiled_loads)
        }
        block = Block(writer)
        for store in stores_at(self.group.transformed(lambda body: placed(body, {}, names)), row):  # type: ignore[arg-type]
            block.store(store)
        kinds = [value_type(load.dtype) for load in self.tiled_loads]
        extra = ", ".join(f"{kind} {name.name}" for kind, name in zip(kinds, names.values(), strict=True))
        writer.hook("compute", indices, block.take(), extra=extra)
        launch = Launch("run", outer * ceil_div(slow, tile) * ceil_div(fast, tile), threads)
        defines = {"THREADS": threads, "TILE": tile, "SLOW": slow, "FAST": fast}
        return writer.finish(
            "map/transpose.cl",
            Schedule(FamilyName.MAP, f"tiled {tile}x{tile}"),
            [launch],
            defines,
            kinds=kinds,
        )


def _crossing_digit(load: Load, rows: int) -> Digit | None:
    """The digit of the domain along which a large load is contiguous, if that is not the lowest."""
    if 4 * load.tensor.size < rows or looks_up(load):
        return None
    for atom, weight in load.offset.summands:
        digit = digit_of(atom, weight) if weight == 1 else None
        if digit and min(digit.unit, digit.base) >= 8 and rows % (digit.unit * digit.base) == 0:
            is_broadcast = all((other := digit_of(*each)) and other.unit > 1 for each in load.offset.summands)
            return None if is_broadcast else digit
    return None
