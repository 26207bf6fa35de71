"""Recompute a large value that a group would only store for others.

Its readers get it from the group's inputs, its small row results, and what it stores anyway. Cross-entropy
then picks one element of a log-softmax that is never written, and a product's epilogue leaves the squares to
the norm that follows. Costs are in bytes of memory traffic, as for prologues.
"""

from collections.abc import Iterable

from dynfuse.fusion.grow.acyclic import reachable
from dynfuse.fusion.grow.partition import Partition
from dynfuse.fusion.grow.placement import Domain
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.recompute.inlining import MOST_STATEMENTS, Inliner, with_maps
from dynfuse.fusion.recompute.prologues import INSTRUCTIONS_PER_BYTE
from dynfuse.ir.bounded import typical
from dynfuse.ir.expr import Tensor, instruction_count, statement_count
from dynfuse.ir.nodes import Anchor, Map, Node


def recompute_passed_on(lowered: NodeGraph, partition: Partition) -> NodeGraph:
    passed_on = [
        (name, domain)
        for domain in partition.domains
        for name, member in domain.members.items()
        if name in partition.stored
        and name not in lowered.stored
        and (
            typical(member.node.output.size) > typical(domain.rows) or _has_several_stores(domain, partition)
        )
    ]
    if not passed_on:
        return lowered
    inliner = Inliner(lowered)
    for name, domain in passed_on:
        outside = [each for each in lowered.readers[name] if each not in domain.members]
        if not all(inliner.may_repeat(name, each) for each in outside):
            continue
        node, inlined = _from_kept_values(inliner, inliner.nodes[name], domain, partition)
        assert isinstance(node, Map)
        if _pays(inliner, node, domain, partition, {name, *inlined}, outside):
            for each in outside:
                inliner.put(with_maps(inliner.nodes[each], {node.output: node}), [name, *inlined])
    return inliner.finish()


def _has_several_stores(domain: Domain, partition: Partition) -> bool:
    return isinstance(domain.seed, Anchor) and len(partition.stored.intersection(domain.members)) > 1


def _from_kept_values(
    inliner: Inliner, node: Node, domain: Domain, partition: Partition
) -> tuple[Node, list[str]]:
    def is_repeated(source: Map) -> bool:
        name = source.output.name
        is_row_result = domain.columns != 1 and source.output.size == domain.rows
        is_kept = is_row_result or (isinstance(domain.seed, Anchor) and name in partition.stored)
        return name in domain.members and not is_kept

    return inliner.expanded(node, is_repeated)


def _pays(
    inliner: Inliner, node: Map, domain: Domain, partition: Partition, repeated: set[str], readers: list[str]
) -> bool:
    tensor, sources = node.output, {load.tensor for load in node.loads}
    size, nbytes = typical(tensor.size), typical(tensor.nbytes)

    def bytes_of(tensors: Iterable[Tensor]) -> int:
        return sum(min(typical(each.size), size) * each.dtype.itemsize for each in tensors)

    # The group stops reading what only this value needs, and starts to store the row results.
    own = (each for each in sources if each.name not in domain.members)
    stored_cost: float = nbytes + bytes_of(
        each for each in own if _only_for(inliner, each.name, repeated, domain)
    )
    inlined_cost: float = bytes_of(
        each for each in sources if each.name in domain.members and each.name not in partition.stored
    )
    for reader in (inliner.nodes[name] for name in readers):
        uses = list(reader.evaluations_reading(tensor))
        if statement_count(*reader.expressions) + statement_count(node.body) * len(uses) > MOST_STATEMENTS:
            return False
        fraction = min(1.0, sum(typical(use.times) for use in uses) / size)
        work = sum(typical(use.times) * (instruction_count(node.body) + use.overhead) for use in uses)
        stored_cost += fraction * nbytes
        unread = sources.difference(load.tensor for load in reader.loads)
        inlined_cost += fraction * bytes_of(unread) + work / INSTRUCTIONS_PER_BYTE
    return inlined_cost < stored_cost


def _only_for(inliner: Inliner, name: str, repeated: set[str], domain: Domain) -> bool:
    """Whether all that the group computes from a tensor is among the `repeated` maps, after earlier edits."""

    def readers(source: str) -> list[str]:
        return [member for member in domain.members if source in inliner.nodes[member].inputs]

    return reachable(name, readers) <= repeated
