"""Say which of the graph's operations each group computes."""

from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from itertools import filterfalse

from dynfuse.fusion.groups import Group, Store
from dynfuse.fusion.grow.partition import Partition
from dynfuse.fusion.lower.views import only_moves
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.recompute.inlining import element_read
from dynfuse.ir.bounded import typical
from dynfuse.ir.expr import TRUE, Load, loads
from dynfuse.ir.index import unflatten
from dynfuse.ir.nodes import Map


def attribution(lowered: NodeGraph, partition: Partition, groups: list[Group]) -> Callable[[Group], Group]:
    """A function that fills in the operations of one of `groups`, or of a piece of one."""
    stored = {store.tensor.name for group in groups for store in group.stores}
    homes = {name: position for position, domain in enumerate(partition.domains) for name in domain.members}
    # A product ends in a view, as does each of several merged ones. Reading through it is none of their work.
    views = {name for name, node in lowered.definitions.items() if only_moves(node)}
    working = {origin.name for name, origin in lowered.origins.items() if name not in views}

    def is_computed(source: str, reader: str) -> bool:
        """In the reader's own group, or in a prologue that took the place of its store."""
        return source in homes and (homes[source] == homes[reader] or source not in stored)

    def with_operations(group: Group) -> Group:
        origins = (
            lowered.origins[name]
            for name, is_inlined in _computed(lowered, group, is_computed)
            if not (is_inlined and name in views and lowered.origins[name].name in working)
        )
        # A rewrite's operations share names, but no two write the same tensor.
        return replace(group, operations=tuple({each.outputs: each for each in origins}.values()))

    return with_operations


def _computed(
    lowered: NodeGraph, group: Group, is_computed: Callable[[str, str], bool]
) -> Iterator[tuple[str, bool]]:
    """The nodes between a group's stores and its loads, and whether each was inlined before groups were made.

    Maps are followed at the indices where they are read, since a slice may reach only one part of a
    concatenation. A masked load's indices may lie outside its tensor, and so tell nothing.
    """
    pending = [(store.tensor.name, _part_stored(group, store)) for store in group.stores]
    seen = set(pending)
    while pending:
        name, at = pending.pop()
        node = lowered.nodes[name]
        reached = loads(element_read(node, at)) if at and isinstance(node, Map) else node.loads
        yield name, False
        unreached = set(node.inputs) - {load.tensor.name for load in reached}
        yield from ((each, True) for each in _inlined(lowered, name, unreached))
        for load in reached:
            entry = load.tensor.name, load if load.mask is TRUE else None
            if is_computed(load.tensor.name, name) and entry not in seen:
                seen.add(entry)
                pending.append(entry)


def _part_stored(group: Group, store: Store) -> Load | None:
    """A load of just the elements that it writes; None if it writes them all."""
    is_part = typical(group.rows * group.columns) < typical(store.tensor.size) and not group.anchor
    return Load(store.tensor, unflatten(store.offset, store.tensor.shape), TRUE) if is_part else None


def _inlined(lowered: NodeGraph, name: str, unreached: Container[str]) -> Iterator[str]:
    """What was written into a node, less whatever needs a tensor that the group never reaches there."""
    pending, seen = [name], {name}
    while pending:
        for each in filterfalse(seen.__contains__, lowered.absorbed[pending.pop()]):
            seen.add(each)
            needed = (load.tensor.name for load in lowered.definitions[each].loads if load.mask is TRUE)
            if not any(source in unreached for source in needed):
                pending.append(each)
                yield each
