"""Recompute a large value that a group would only store for others.

Its readers get it from the group's inputs, its small row results, and what it stores anyway. Cross-entropy
then picks one element of a log-softmax that is never written, and a product's epilogue leaves the squares to
the norm that follows. In a training step, this decides what the backward pass keeps. Costs are in bytes of
memory traffic, as for prologues.
"""

from collections.abc import Container, Iterable

from dynfuse.fusion.grow.acyclic import reachable
from dynfuse.fusion.grow.partition import Partition
from dynfuse.fusion.grow.placement import Domain
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.recompute.inlining import MOST_STATEMENTS, Inliner, with_maps
from dynfuse.fusion.recompute.prologues import INSTRUCTIONS_PER_BYTE
from dynfuse.ir.bounded import typical
from dynfuse.ir.expr import Tensor, instruction_count, statement_count
from dynfuse.ir.nodes import Anchor, Map


def recompute_passed_on(lowered: NodeGraph, partition: Partition) -> NodeGraph:
    passed_on = [
        (name, domain)
        for domain in partition.domains
        for name in sorted(domain.members, key=lowered.positions.__getitem__)
        if name in partition.stored
        and name not in lowered.stored
        and (
            typical(lowered.nodes[name].output.size) > typical(domain.rows)
            or _has_several_stores(domain, partition)
        )
    ]
    if not passed_on:
        return lowered
    recomputer = _Recomputer(lowered, partition)
    for name, domain in passed_on:
        recomputer.consider(name, domain)
    return recomputer.inliner.finish()


def _has_several_stores(domain: Domain, partition: Partition) -> bool:
    return isinstance(domain.seed, Anchor) and len(partition.stored.intersection(domain.members)) > 1


class _Recomputer:
    def __init__(self, lowered: NodeGraph, partition: Partition) -> None:
        self.inliner = Inliner(lowered)
        self._stored = set(partition.stored)
        self._readers = {name: dict.fromkeys(lowered.readers[name]) for name in lowered.nodes}
        self._domains = {name: domain for domain in partition.domains for name in domain.members}

    def consider(self, name: str, domain: Domain) -> None:
        inliner = self.inliner
        readers = [each for each in self._readers[name] if each not in domain.members]
        if not all(inliner.may_repeat(name, each) for each in readers):
            return
        ways = [self._from_kept_values(name, domain, kept) for kept in self._starts(name, domain)]
        savings = [self._saving(node, domain, {name, *inlined}, readers) for node, inlined in ways]
        if max(savings) <= 0:
            return
        node, inlined = ways[savings.index(max(savings))]
        for each in readers:
            inliner.put(with_maps(inliner.nodes[each], {node.output: node}), [name, *inlined])
        self._stored.remove(name)
        for source in filter(self._readers.__contains__, node.inputs):
            self._readers[source] |= dict.fromkeys(readers)
            self._stored.add(source)

    def _starts(self, name: str, domain: Domain) -> list[Container[str]]:
        """For each way to recompute a value, the members that would be read from memory."""
        if not isinstance(domain.seed, Anchor):
            return [(), self._stored]
        # An anchor can't be repeated, but its epilogue may pass through a narrower type.
        floats = (each.node.output for each in domain.members.values() if each.node.output.dtype.is_float)
        itemsize = self.inliner.nodes[name].output.dtype.itemsize
        narrower = {each.name for each in floats if each.dtype.itemsize < itemsize}
        return [self._stored, narrower | self._stored.intersection(domain.members)]

    def _from_kept_values(self, name: str, domain: Domain, kept: Container[str]) -> tuple[Map, list[str]]:
        def is_repeated(source: Map) -> bool:
            is_row_result = domain.columns != 1 and source.output.size == domain.rows
            return source.output.name in domain.members and not (is_row_result or source.output.name in kept)

        node, inlined = self.inliner.expanded(self.inliner.nodes[name], is_repeated)
        assert isinstance(node, Map)
        return node, inlined

    def _saving(self, node: Map, domain: Domain, repeated: set[str], readers: list[str]) -> float:
        tensor, sources, nodes = node.output, {load.tensor for load in node.loads}, self.inliner.nodes
        size, nbytes = typical(tensor.size), typical(tensor.nbytes)

        def bytes_of(tensors: Iterable[Tensor]) -> int:
            return sum(min(typical(each.size), size) * each.dtype.itemsize for each in tensors)

        # The group stops reading what only this value needs, and starts to store the row results.
        own = (each for each in sources if each.name not in domain.members)
        saving: float = nbytes + bytes_of(each for each in own if self._only_for(each.name, repeated, domain))
        saving -= bytes_of(x for x in sources if x.name in domain.members and x.name not in self._stored)
        for reader in (nodes[name] for name in readers):
            uses = list(reader.evaluations_reading(tensor))
            if (
                statement_count(*reader.expressions) + statement_count(node.body) * len(uses)
                > MOST_STATEMENTS
            ):
                return 0
            fraction = min(1.0, sum(typical(use.times) for use in uses) / size)
            work = sum(typical(use.times) * (instruction_count(node.body) + use.overhead) for use in uses)
            kernel = (
                [reader.output.name]
                if isinstance(reader, Anchor)
                else self._domains[reader.output.name].members
            )
            unread = sources.difference(load.tensor for name in kernel for load in nodes[name].loads)
            saving += fraction * (nbytes - bytes_of(unread)) - work / INSTRUCTIONS_PER_BYTE
        return saving

    def _only_for(self, name: str, repeated: set[str], domain: Domain) -> bool:
        """Whether all that the group now computes from a tensor is among the `repeated` maps."""

        def readers(source: str) -> list[str]:
            return [member for member in domain.members if source in self.inliner.nodes[member].inputs]

        return reachable([name], readers) <= repeated
