"""Maps of several sizes in one launch. Each size is a section, with work-groups of its own."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dynfuse.fusion.groups import ROW, Group, Store
from dynfuse.ir.bounded import at_most, typical
from dynfuse.ir.expr import loads
from dynfuse.ir.index import variable
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.lanes import Strips, ceil_div, first_step, natural_width, width_along
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.kernels.map.family import write_map_hook

#: A GPU's work-item keeps about this many elements in flight, and a CPU's loops over this many vectors.
_ELEMENTS_PER_ITEM, _CPU_VECTORS_PER_ITEM = 8, 1024


@dataclass(frozen=True, kw_only=True)
class SectionTiling:
    threads: int


class SectionedMapFamily(Family[SectionTiling]):
    def candidates(self) -> Iterator[SectionTiling]:
        if not all(at_most(self.group.rows, store.elements) for store in self.group.stores):
            yield SectionTiling(threads=1 if self.target.is_cpu else min(256, self.target.max_work_group))

    def write(self, writer: Writer, tiling: SectionTiling) -> KernelCode:
        alike: dict[tuple[int, int], list[Store]] = defaultdict(list)
        for store in self.group.stores:
            alike[store.elements, self._width(store)].append(store)
        sections, end = [], 0
        for number, ((rows, width), stores) in enumerate(alike.items()):
            group, strips = replace(self.group, rows=rows, stores=tuple(stores)), Strips(rows, width)
            per_item = self._write_hook(writer, f"compute{number}", group, strips, tiling.threads)
            start, end = end, end + ceil_div(strips.count, tiling.threads * per_item)
            numbers = {"start": start, "end": end, "vectors": strips.count, "per_item": per_item}
            sections.append({name: writer.size(number) for name, number in numbers.items()})
        schedule = Schedule(FamilyName.MAP, f"{len(sections)} sections")
        launch, defines = Launch("run", end, tiling.threads), {"THREADS": tiling.threads}
        return writer.finish("map/sections.cl", schedule, [launch], defines, sections=sections)

    def _width(self, store: Store) -> int:
        """A GPU gathers best when neighbouring work-items take neighbouring elements."""
        offsets = [store.offset, *(load.offset for load in loads(store.value))]
        if not self.target.is_cpu and any(first_step(offset, ROW) not in (0, 1) for offset in offsets):
            return 1
        return width_along(store.elements, natural_width([store.tensor], self.target), self.target)

    def _write_hook(self, writer: Writer, name: str, group: Group, strips: Strips, threads: int) -> int:
        """Returns the vectors that one work-item takes."""
        if self.target.is_cpu:
            per_item, positions = _CPU_VECTORS_PER_ITEM, [variable("vector", strips.count)]
        else:
            wanted = ceil_div(_ELEMENTS_PER_ITEM, strips.size * len(group.stores))
            per_item = min(wanted, ceil_div(typical(strips.count), threads))
            groups = ceil_div(strips.count, threads * per_item)
            first = variable("vector", (groups - 1) * threads * per_item + threads)
            positions = [first + each * threads for each in range(per_item)]
        rows = [(strips.lanes(at), strips.exists(at)) for at in positions]
        write_map_hook(writer, group, name, ["vector"], strips.size, rows)
        return per_item
