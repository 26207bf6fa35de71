"""Merging against a search of the whole graph."""

import random

from dynfuse.fusion.grow.acyclic import MergingGraph


def has_detour(edges, start, end):
    reached = {after for before, after in edges if before == start and after != end}
    while more := {after for before, after in edges if before in reached} - reached:
        reached |= more
    return end in reached


def test_a_merge_is_refused_exactly_when_it_would_make_a_cycle():
    draw, outcomes = random.Random(0), set()
    for _ in range(400):
        names, density = [f"n{number}" for number in range(12)], draw.uniform(0.05, 0.4)
        edges = {(a, b) for at, b in enumerate(names) for a in names[:at] if draw.random() < density}
        graph = MergingGraph({name: [a for a, b in edges if b == name] for name in names})
        for _ in range(10):
            kept, absorbed = draw.sample(names, 2)
            is_legal = not (has_detour(edges, kept, absorbed) or has_detour(edges, absorbed, kept))
            assert graph.merge(kept, absorbed) == is_legal
            outcomes.add(is_legal)
            if is_legal:
                names.remove(absorbed)
                edges = {tuple(kept if end == absorbed else end for end in edge) for edge in edges}
                edges.discard((kept, kept))
            assert sorted(graph.rank) == sorted(names)
            assert len(set(graph.rank.values())) == len(names)
            assert all(graph.rank[before] < graph.rank[after] for before, after in edges)
    assert outcomes == {True, False}
