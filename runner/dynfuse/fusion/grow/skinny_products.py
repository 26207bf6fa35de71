"""Gather the products of a few vectors, and what surrounds them, into one kernel.

At batch 1 a launch costs as much as megabytes of weights, and the vectors are so small that every work-group
can hold them whole. That allows what a tiled product can't have:

    norm ─┬─ q ── rotary embedding              norm ─┬─ gate ── silu ─┬─ *
          ├─ k ── rotary embedding ── cache           └─ up ───────────┘
          └─ v ────────────────────── cache

Each of these is one kernel. A norm is recomputed by every work-group, siblings are sections of the launch,
and an epilogue may combine two products. On tensor cores a batch of vectors gets the same, but keeps its norm
apart unless it is small.
"""

from collections.abc import Container, Hashable, Iterator
from dataclasses import replace

from dynfuse.fusion.dependencies import Dependencies
from dynfuse.fusion.groups import Group
from dynfuse.fusion.grow.acyclic import MergingGraph
from dynfuse.fusion.grow.skinny_bundles import Bundle
from dynfuse.graph.model import Stage
from dynfuse.ir.expr import Tensor
from dynfuse.target import Target


def with_skinny_products(
    groups: list[Group], stored: Container[str], target: Target, constants: set[Tensor], max_tensors: int
) -> list[Group]:
    """The tensors that are `stored` stay so."""
    return _Gathering(groups, stored, max_tensors).run(target, constants)


class _Gathering:
    """A group is known by its position, and a bundle by that of its first product."""

    def __init__(self, groups: list[Group], stored: Container[str], max_tensors: int) -> None:
        self._groups, self._stored, self._max_tensors = dict(enumerate(groups)), stored, max_tensors
        self._bundles: dict[int, Bundle] = {}
        self._homes = {position: position for position in self._groups}
        self._dependencies = Dependencies(groups)
        self._graph = MergingGraph(dict(enumerate(self._dependencies.producers)))

    def run(self, target: Target, constants: set[Tensor]) -> list[Group]:
        latest: dict[Hashable, int] = {}
        for position, group in list(self._groups.items()):
            if group.stage is not Stage.RUN:
                continue
            if bundle := Bundle.of(group, target, constants):
                if bundle.kind not in latest or not self._add_sibling(latest[bundle.kind], position, bundle):
                    self._bundles[position], latest[bundle.kind] = bundle, position
            elif not (group.anchor or group.reductions):
                self._add_consumer(position)
        for home in self._bundles:
            self._add_prologue(home, target)
        return [self._groups[position] for position in sorted(self._groups, key=self._graph.rank.__getitem__)]

    def _add_sibling(self, home: int, position: int, sibling: Bundle) -> bool:
        bundle = self._bundles[home]
        joined = replace(
            bundle, members=bundle.members + sibling.members, weights=bundle.weights | sibling.weights
        )
        return self._merge(
            home, position, joined.with_epilogue(sibling.epilogues[0], self._private_to(position))
        )

    def _add_consumer(self, position: int) -> None:
        group = self._groups[position]
        for home in filter(self._bundles.__contains__, self._producers(position)):
            joined = replace(self._bundles[home], members=(*self._bundles[home].members, group))
            if self._merge(home, position, joined.with_epilogue(group, self._private_to(position))):
                return

    def _add_prologue(self, home: int, target: Target) -> None:
        for position in self._producers(home):
            rows, private = self._groups[position], self._private_to(home)
            is_own = rows.stage is Stage.RUN and all(store.tensor in private for store in rows.stores)
            if (
                is_own
                and rows.reductions
                and self._merge(home, position, self._bundles[home].with_prologue(rows, target))
            ):
                return

    def _producers(self, position: int) -> Iterator[int]:
        producers = sorted(self._dependencies.producers[position])
        return iter(dict.fromkeys(self._homes[each] for each in producers))

    def _private_to(self, home: int) -> set[Tensor]:
        """What no other kernel reads."""
        return {
            load.tensor
            for load in self._groups[home].loads
            if load.tensor.name not in self._stored
            and all(self._homes[each] == home for each in self._dependencies.readers[load.tensor.name])
        }

    def _merge(self, home: int, position: int, bundle: Bundle | None) -> bool:
        if not (bundle and (group := bundle.group())) or len(group.tensors) > self._max_tensors:
            return False
        if not self._graph.merge(home, position):
            return False
        del self._groups[position]
        self._bundles[home], self._groups[home], self._homes[position] = bundle, group, home
        return True
