"""What the passes share that replace a lowered node, and give it new nodes to read."""

from collections import ChainMap, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.graph.model import Graph, Stage
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.nodes import Node


class NodeEditor:
    def __init__(self, lowered: NodeGraph, graph: Graph) -> None:
        prepared = (name for name, origin in lowered.origins.items() if origin.stage is Stage.PREPARE)
        #: The tensors that the prepare stage knows.
        self.constants = {*graph.constants, *prepared}
        #: As in a `NodeGraph`.
        self.absorbed = dict(lowered.absorbed)
        self._lowered, self._nodes, self._origins = lowered, dict(lowered.nodes), dict(lowered.origins)
        self._taken = ChainMap[str, Any](self._origins, dict(graph.tensors))
        self._inserted: dict[str, list[Node]] = defaultdict(list)
        self._shared = {stage: dict[Hashable, Any]() for stage in Stage}

    def builder(self, node: Node) -> NodeBuilder:
        """For what is to be inserted before `node`. All of one stage share what they make `once`."""
        name = node.output.name
        return NodeBuilder(
            node.output.made_for or name, self._taken, False, self._shared[self._origins[name].stage]
        )

    def insert(self, new: Iterable[Node], before: Node, is_prepared: bool = False) -> None:
        """They belong to the operation of the node that they come before."""
        origin = self._origins[before.output.name]
        for node in new:
            name = node.output.name
            self._inserted[before.output.name].append(node)
            self._origins[name] = replace(origin, stage=Stage.PREPARE) if is_prepared else origin
            self.absorbed[name] = ()
            if is_prepared:
                self.constants.add(name)

    def put(self, node: Node) -> None:
        """In the place of the node that has its output."""
        self._nodes[node.output.name] = node

    def finish(self) -> NodeGraph:
        """Without the nodes that the edits have left unused."""
        if not self._inserted:
            return self._lowered
        ordered = (each for name, node in self._nodes.items() for each in (*self._inserted[name], node))
        nodes = {node.output.name: node for node in ordered}
        return replace(
            self._lowered, nodes=nodes, origins=self._origins, absorbed=self.absorbed
        ).without_dead_nodes()
