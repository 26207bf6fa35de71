"""Say which of the graph's operations each group computes."""

from collections.abc import Iterator
from dataclasses import replace

from dynfuse.fusion.groups import Group
from dynfuse.fusion.lowered import LoweredGraph
from dynfuse.graph.model import Operation
from dynfuse.ir.nodes import Map


def with_operations(lowered: LoweredGraph, groups: list[Group]) -> list[Group]:
    # A product or an attention ends in a view. The kernel that reads through it does none of that work.
    rooted = {
        lowered.origins[name].outputs for name, node in lowered.nodes.items() if not isinstance(node, Map)
    }

    def operations(group: Group) -> tuple[Operation, ...]:
        origins = (
            lowered.origins[name]
            for name in _computed(lowered, group)
            if name in lowered.nodes or lowered.origins[name].outputs not in rooted
        )
        # A rewrite's operations share names, but no two write the same tensor.
        return tuple({each.outputs: each for each in origins}.values())

    return [replace(group, operations=operations(group)) for group in groups]


def _computed(lowered: LoweredGraph, group: Group) -> Iterator[str]:
    """The nodes and inlined views that lie between a group's loads and its stores."""
    stack = [store.tensor.name for store in group.stores]
    seen = {*stack, *(load.tensor.name for load in group.loads)}
    views: set[str] = set()
    while stack:
        name = stack.pop()
        yield name
        fresh = [view for view in lowered.absorbed[name] if view not in views]
        views.update(fresh)
        stack += fresh
        for load in () if name in views else lowered.nodes[name].loads:
            if load.tensor.name in lowered.nodes and load.tensor.name not in seen:
                seen.add(load.tensor.name)
                stack.append(load.tensor.name)
