"""Compose the members of each domain into a group's expressions."""

from dynfuse.fusion.groups import MAIN_RESULT, ROW, Group, Reduction, Store, anchor_result
from dynfuse.fusion.grow.partition import Partition
from dynfuse.fusion.grow.placement import Domain, indices_at
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.reasons import Reason
from dynfuse.ir.expr import Expr, Symbol, cast, replace_loads
from dynfuse.ir.index import substitute
from dynfuse.ir.nodes import Anchor, Combiner, Map, Reduce, SideResult


def compose_groups(lowered: NodeGraph, partition: Partition) -> list[Group]:
    return [_group(lowered, partition, domain) for domain in partition.domains]


def _group(lowered: NodeGraph, partition: Partition, domain: Domain) -> Group:
    names = sorted(domain.members, key=lowered.positions.__getitem__)
    anchor: Anchor | None = None
    values: dict[str, Expr] = {}
    reductions: dict[tuple[Combiner, Expr], Reduction] = {}
    stores: list[Store] = []
    for name in names:
        member = domain.members[name]
        node, dtype = member.node, member.node.output.dtype
        value: Expr
        if isinstance(node, Anchor):
            anchor, value = node, anchor_result(dtype)
        elif isinstance(node, SideResult):
            value = anchor_result(dtype, node.name)
        else:
            assert isinstance(node, Map | Reduce)
            placed = substitute(node.body, indices_at(node, member.position))
            value = replace_loads(placed, lambda load: values.get(load.tensor.name, load))
            if isinstance(node, Reduce):
                result = Symbol(f"total{len(reductions)}", dtype.computed, frozenset([ROW]))
                # A loss and its gradient each take the same softmax.
                value = reductions.setdefault(
                    (node.combiner, value), Reduction(result, node.combiner, value)
                ).result
        if name in partition.stored:
            follows = member.side_result.name if member.side_result else MAIN_RESULT
            stores.append(Store(node.output, member.offset, value, follows))
            # Readers inside the group see what those outside it do, so comparisons between them hold.
            # A maximum must still equal the unrounded element that it came from.
            if name in lowered.stored or not (isinstance(node, Reduce) and node.is_selection):
                value = cast(value, dtype)
        values[name] = value

    boundaries = {
        source: _boundary(lowered, partition, source, name)
        # The first reader's reason is the cause, and it overwrites those that follow from it.
        for name in reversed(names)
        for source in lowered.nodes[name].inputs
        if source in lowered.nodes and source not in values
    }
    stage = lowered.origins[names[0]].stage
    parts = (anchor, tuple(reductions.values()), tuple(stores))
    return Group(stage, (), domain.rows, domain.columns, *parts, boundaries)


def _boundary(lowered: NodeGraph, partition: Partition, producer: str, consumer: str) -> Reason:
    if producer in lowered.barriers:
        return lowered.barriers[producer]
    if lowered.origins[producer].stage is not lowered.origins[consumer].stage:
        return Reason.PREPARED
    if isinstance(lowered.nodes[consumer], Anchor):
        return Reason.REUSED
    return partition.refusals.get((producer, consumer), Reason.READER_TAKEN)
