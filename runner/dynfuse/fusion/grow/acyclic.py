"""A dependency graph whose vertices can be merged without ever making a cycle."""

import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any, Generic, TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def reachable(starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]) -> set[Vertex]:
    """The ends of all the paths from `starts` that have at least one step."""
    found: set[Vertex] = set()
    stack = list(starts)
    while stack:
        fresh = set(neighbours(stack.pop())) - found
        found |= fresh
        stack += fresh
    return found


def in_order(earlier: Sequence[Collection[int]], urgency: Callable[[int], Any] = int) -> Iterator[int]:
    """Each position after its `earlier` ones. Of those that are ready, the least by `urgency` goes first."""
    sorter, ready = TopologicalSorter(dict(enumerate(earlier))), list[tuple[Any, int]]()
    sorter.prepare()
    while sorter:
        for position in sorter.get_ready():
            heapq.heappush(ready, (urgency(position), position))
        yield (position := heapq.heappop(ready)[1])
        sorter.done(position)


class MergingGraph(Generic[Vertex]):
    """Keeps a topological order up to date, so a search only visits what lies between two vertices."""

    def __init__(self, producers: Mapping[Vertex, Iterable[Vertex]]) -> None:
        """`producers` lists each vertex after those that it depends on."""
        self.rank = {name: position for position, name in enumerate(producers)}
        self._before = {name: set(sources) for name, sources in producers.items()}
        self._after: dict[Vertex, set[Vertex]] = {name: set() for name in producers}
        for name, sources in self._before.items():
            for source in sources:
                self._after[source].add(name)

    def merge(self, kept: Vertex, absorbed: Vertex) -> bool:
        """Merge two vertices, unless a path between them runs through a third."""
        first, last = sorted((kept, absorbed), key=self.rank.__getitem__)
        between = range(self.rank[first] + 1, self.rank[last])
        if not any(self.rank[name] in between for name in self._after[first]):
            self.rank[kept] = self.rank[last]
        elif not any(self.rank[name] in between for name in self._before[last]):
            self.rank[kept] = self.rank[first]
        else:
            later = self._reachable(first, self._after, between)
            if not self._before[last].isdisjoint(later):
                return False
            earlier = self._reachable(last, self._before, between)
            ranks = sorted(self.rank[name] for name in (*earlier, *later, first, last))
            self.rank.update(zip([*earlier, kept, absorbed, *later], ranks, strict=True))
        for edges, reverse in ((self._before, self._after), (self._after, self._before)):
            for neighbour in edges.pop(absorbed):
                reverse[neighbour].discard(absorbed)
                if neighbour != kept:
                    reverse[neighbour].add(kept)
                    edges[kept].add(neighbour)
        del self.rank[absorbed]
        return True

    def _reachable(self, start: Vertex, edges: Mapping[Vertex, set[Vertex]], ranks: range) -> list[Vertex]:
        found = reachable([start], lambda name: (each for each in edges[name] if self.rank[each] in ranks))
        return sorted(found, key=self.rank.__getitem__)
