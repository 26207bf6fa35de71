"""Maps: the domain is one flat run of vectors, whatever the tensors' shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dynfuse.fusion.groups import ROW, Group
from dynfuse.ir.bounded import is_multiple, lowest, typical
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import TRUE, Expr, loads
from dynfuse.ir.index import Index, substitute, variable
from dynfuse.ir.sizes import maximum
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.bands import bands_of
from dynfuse.kernels.emit.block import Block, sharing_lanes
from dynfuse.kernels.emit.lanes import Strips, ceil_div, natural_width, power_of_two_below, stores_at
from dynfuse.kernels.emit.types import LANE
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family

_CPU_VECTORS_PER_ITEM = 1024


@dataclass(frozen=True, kw_only=True)
class MapTiling:
    width: int
    threads: int
    vectors_per_thread: int


class MapFamily(Family[MapTiling]):
    stores_once = True

    def candidates(self) -> Iterator[MapTiling]:
        makes_codes = all(each.tensor.dtype in (DType.I8, DType.U8) for each in self.group.stores)
        for most in (16, 8) if makes_codes else (8,):
            yield from self._tilings(natural_width(self.group.tensors, self.target, most))

    def _tilings(self, widest: int) -> Iterator[MapTiling]:
        width = min(widest, power_of_two_below(typical(self.group.rows)))
        if self.target.is_cpu:
            yield MapTiling(width=width, threads=1, vectors_per_thread=1)
            return
        regular = self._regular_width(width)
        if 1 < regular < width:
            threads = min(256, self.target.max_work_group)
            yield MapTiling(width=regular, threads=threads, vectors_per_thread=2 * width // regular)
        is_large = typical(self.group.rows) >= self.target.compute_units * 2048 * width * 4
        choices = [(256, 1), (128, 1), (512, 1), (1024, 1), (128, 2), (256, 2), (128, 4)]
        for threads, vectors in choices if is_large else [(128, 1), (256, 1), (128, 2)]:
            yield MapTiling(
                width=width, threads=min(threads, self.target.max_work_group), vectors_per_thread=vectors
            )

    def _regular_width(self, widest: int) -> int:
        """The most lanes for which no large tensor is gathered or scattered, as it is across a row's end."""
        group = self.group
        offsets = [store.put.offset for store in group.stores]
        offsets += [load.offset for load in group.loads if typical(8 * load.tensor.size - group.rows) >= 0]
        return widest_access(offsets, ROW, group.rows - group.rows % widest, widest)

    def _strips(self, width: int) -> Strips:
        """What they leave of the domain is computed one element at a time."""
        return Strips(self.group.rows - self.group.rows % width, width)

    @property
    def _vectors_per_run(self) -> int | None:
        """If a CPU has an inner loop for each run, which spares every vector its divisions."""
        return None

    def write(self, writer: Writer, tiling: MapTiling) -> KernelCode:
        width, threads, vectors = tiling.width, tiling.threads, tiling.vectors_per_thread
        strips = self._strips(width)
        tail = self.group.rows - strips.extent
        indices, per_run = ["vector"], self._vectors_per_run
        if self.target.is_cpu:
            groups = ceil_div(strips.count, _CPU_VECTORS_PER_ITEM)
            positions = [variable("vector", strips.count)]
            if per_run is not None:
                indices = ["line", "vector"]
                positions = [
                    variable("line", strips.count // per_run) * per_run + variable("vector", per_run)
                ]
        else:
            groups = ceil_div(strips.count, threads * vectors)
            first = variable("vector", (groups - 1) * threads * vectors + threads)
            positions = [first + each * threads for each in range(vectors)]
        rows = [(strips.lanes(at), strips.exists(at)) for at in positions]
        write_map_hook(writer, self.group, "compute", indices, width, rows)
        if tail != 0:
            element = variable("element", tail) + strips.extent
            write_map_hook(writer, self.group, "compute_tail", ["element"], 1, [(element, TRUE)])
        defines: dict[str, Any] = {
            "THREADS": threads,
            "VECTORS": writer.size(strips.count),
            "TAIL": writer.size(tail),
        }
        defines["VECTORS_PER_ITEM"] = _CPU_VECTORS_PER_ITEM if self.target.is_cpu else vectors
        if per_run is not None:
            defines["VECTORS_PER_RUN"] = writer.size(per_run)
        bands = bands_of(self.group, writer, threads * defines["VECTORS_PER_ITEM"] * width)
        launch = Launch("run", maximum(groups, 1), threads)
        return writer.finish(
            "map/map.cl",
            Schedule(FamilyName.MAP, f"x{width}"),
            [launch],
            defines,
            bands=bands,
            may_be_all_tail=lowest(strips.count) < 1,
        )


def write_map_hook(
    writer: Writer, group: Group, name: str, indices: list[str], width: int, rows: list[tuple[Index, Expr]]
) -> None:
    """A hook that stores the group's results at each of the `rows` whose condition holds."""
    block = Block(writer, width)
    stores = [(store, live) for row, live in rows for store in stores_at(group, row)]
    # Every load is issued before the first store, so that they are all in flight together.
    for store, _ in stores:
        block.value(store.value)
    for load in loads(*(store.value for store, _ in stores)):
        block.read_ahead(load)
    for store, live in stores:
        block.store(store, live)
    writer.hook(name, indices, block.take())


def widest_access(offsets: Sequence[Index], name: str, extent: int, limit: int) -> int:
    """The most lanes along a variable for which each offset is one aligned access."""
    for width in (each for each in (16, 8, 4, 2) if each <= limit and is_multiple(extent, each)):
        lanes = {name: variable("vector", extent // width) * width + variable(LANE, width)}
        if all(_is_one_access(substitute(offset, lanes), width) for offset in offsets):
            return width
    return 1


def _is_one_access(offset: Index, width: int) -> bool:
    if offset.stride(LANE) == 1:
        return (offset - variable(LANE, width)).alignment % width == 0
    return LANE not in offset.variables or bool(sharing_lanes(offset, width))
