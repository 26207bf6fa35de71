"""A map on a CPU whose vectors stay within runs, such as the planes that a channel's bias is the same in."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from dynfuse.fusion.groups import ROW
from dynfuse.ir.bounded import Bounded, typical
from dynfuse.kernels.emit.cpu_strips import RunStrips, cheapest_strips
from dynfuse.kernels.emit.lanes import Strips, ceil_div
from dynfuse.kernels.map.family import MapFamily, MapTiling


@dataclass(frozen=True, kw_only=True)
class RunTiling(MapTiling):
    run: int


class CpuRunMap(MapFamily):
    @cached_property
    def _cheapest(self) -> Strips:
        flat = next(super().candidates())
        return cheapest_strips(self.group, ROW, [Strips(self.group.rows, flat.width)])

    def candidates(self) -> Iterator[MapTiling]:
        if isinstance(strips := self._cheapest, RunStrips):
            yield RunTiling(width=strips.size, threads=1, vectors_per_thread=1, run=typical(strips.run))

    def _strips(self, width: int) -> Strips:
        return self._cheapest

    @property
    def _vectors_per_run(self) -> int | None:
        strips = self._cheapest
        assert isinstance(strips, RunStrips)
        return ceil_div(strips.run, strips.size) if isinstance(strips.run, Bounded) else None
