"""Cuts a graph into segments that dynfuse runs, and the nodes between them, which PyTorch runs.

A view that could be told from a copy is never a segment's result: PyTorch takes it of the tensor that it
views. So results alias each other and the inputs as they do in eager mode. Views and sizes cost the device
nothing, and are repeated for each reader. The copy into a changed input joins the segment that computes it.
"""

import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence, Set
from enum import Enum, auto
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from dynfuse.torch.arrays import picker
from dynfuse.torch.lowering import UnsupportedError, is_arithmetic, rehearse
from dynfuse.torch.passes.draws import is_draw, is_no_fallback
from dynfuse.torch.tensors import is_dense, is_view, operator_name, overwritten_input

#: These pass data to or from the caller, or check it. Leaving them to PyTorch is no fallback.
_PLUMBING = (
    "aten.copy_",
    "aten.set_",
    "aten._local_scalar_dense",
    "aten.sym_stride",
    "aten.sym_storage_offset",
)
_KEEPING_STRIDES = [f"aten.{name}" for name in ("empty_strided", "copy", "select_scatter", "slice_scatter")]
_RESHAPES, _PRODUCTS = ("aten.view", "aten._unsafe_view"), ("aten.mm", "aten.addmm", "aten.bmm")
_CHECKS = ("aten._assert", "aten.sym_constrain_range", "aten._linalg_check_errors")

#: Takes a segment's inputs in two parts: the weights, which come first in its graph, and the others.
RunSegment = Callable[[Sequence[torch.Tensor], Sequence[Any]], Any]
MakeSegment = Callable[[fx.GraphModule], RunSegment]
Refuse = Callable[[UnsupportedError], None]


class _Place(Enum):
    SEGMENT = auto()
    PYTORCH = auto()
    EITHER = auto()


def partition(
    module: fx.GraphModule, weights: Set[fx.Node], make: MakeSegment, refuse: Refuse
) -> fx.GraphModule:
    """The result takes its inputs as one list."""
    places = _places(module.graph, refuse)
    outer = _OuterGraph(module, places, weights, make)
    run: dict[fx.Node, None] = {}
    for node in module.graph.nodes:
        if places[node] is _Place.SEGMENT and node.target is not operator.getitem:
            run |= dict.fromkeys([node, *(user for user in node.users if user.target is operator.getitem)])
        elif overwritten_input(node) and _needs(node, run, places):
            run[node] = None
        elif places[node] is _Place.PYTORCH and node.op != "placeholder":
            if not is_draw(node) or _needs(node, run, places):
                outer.add_segment(list(run))
                run.clear()
            outer.copied(node)
    return fx.GraphModule(module, outer.graph)


def _needs(node: fx.Node, run: Container[fx.Node], places: Mapping[fx.Node, _Place]) -> bool:
    return any(
        _needs(each, run, places) if places[each] is _Place.EITHER else each in run
        for each in node.all_input_nodes
    )


def _places(graph: fx.Graph, refuse: Refuse) -> dict[fx.Node, _Place]:
    reads_memory = any("as_strided" in operator_name(node) for node in graph.nodes)
    places: dict[fx.Node, _Place] = {}
    with_gaps = _returned_with_gaps(graph)
    for node in graph.nodes:
        if node.target is operator.getitem:
            places[node] = places[node.all_input_nodes[0]]
            continue
        places[node] = _Place.PYTORCH
        if node.op in ("placeholder", "output") or operator_name(node).startswith(_PLUMBING + _CHECKS):
            continue
        if is_no_fallback(node) or (node in with_gaps and not is_view(node)):
            continue
        is_free = node.op == "get_attr" or is_view(node) or is_arithmetic(node)
        is_free = is_free and not _only_shapes_a_product(node, places)
        try:
            rehearse(node)
            if reads_memory and not is_free and not all(map(_fills_its_memory, _tensors(node))):
                raise UnsupportedError(node, "as_strided may read the gaps in its result")
            places[node] = _Place.SEGMENT if _tensors(node) and not is_free else _Place.EITHER
        except UnsupportedError as error:
            if not is_free:
                refuse(error)
    return places


def _only_shapes_a_product(node: fx.Node, places: Mapping[fx.Node, _Place]) -> bool:
    """As a linear layer's result does. Nothing else can see that memory, so a call need not take the view."""
    if operator_name(node) not in _RESHAPES or [user.op for user in node.users] != ["output"]:
        return False
    source = node.all_input_nodes[0]
    return operator_name(source) in _PRODUCTS and len(source.users) == 1 and places[source] is _Place.SEGMENT


def _returned_with_gaps(graph: fx.Graph) -> set[fx.Node]:
    """The results that are not dense, and the tensors that give them their strides. PyTorch fills them."""
    found = {graph.output_node()}
    for node in reversed(graph.nodes):
        is_passed_on = any(
            user in found and (user.op == "output" or user.args[0] is node) for user in node.users
        )
        makes_gaps = operator_name(node) in _KEEPING_STRIDES and not is_dense(node.meta["val"])
        if is_passed_on and (is_view(node) or makes_gaps):
            found.add(node)
    return found


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)]


def _fills_its_memory(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and str(tensor.storage_offset()) == "0"


class _OuterGraph:
    """What PyTorch runs: calls of segments, and the other nodes."""

    def __init__(
        self, module: fx.GraphModule, places: dict[fx.Node, _Place], weights: Set[fx.Node], make: MakeSegment
    ) -> None:
        self.graph = fx.Graph()
        self._module, self._places, self._weights, self._make = module, places, weights, make
        self._inputs = self.graph.placeholder("inputs")
        self._positions = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._copies: dict[fx.Node, fx.Node] = {}

    def copied(self, node: fx.Node) -> fx.Node:
        if node not in self._copies:
            self._copies[node] = (
                self.graph.call_function(operator.getitem, (self._inputs, self._positions[node]))
                if node in self._positions
                else self.graph.node_copy(node, self.copied)
            )
        return self._copies[node]

    def add_segment(self, computed: list[fx.Node]) -> None:
        members = set(computed)
        results = [x for x in computed if overwritten_input(x) or self._is_read_outside(x, members)]
        if not results:
            return
        nodes = self._with_free_sources(computed)
        read = {source for node in nodes for source in node.all_input_nodes}.difference(nodes)
        weights = sorted(node for node in read & self._weights if _has_fixed_shape(node))
        inputs = [*weights, *sorted(read.difference(weights))]

        inner = fx.Graph()
        copies = {node: inner.placeholder(node.name) for node in inputs}
        for node in nodes:
            copies[node] = inner.node_copy(node, copies.__getitem__)
        for node in inputs:
            copies[node].meta = node.meta
        inner.output(tuple(copies[node] for node in results))

        run = self._make(fx.GraphModule(self._module, inner))
        take_weights = picker([self._positions[node] for node in weights])

        def segment(given: Sequence[Any], *others: Any) -> Any:
            return run(take_weights(given), others)

        call = self.graph.call_function(segment, (self._inputs, *map(self.copied, inputs[len(weights) :])))
        for place, node in enumerate(results):
            if node.users:
                self._copies[node] = self.graph.call_function(operator.getitem, (call, place))

    def _is_read_outside(self, node: fx.Node, members: Set[fx.Node]) -> bool:
        return any(
            self._is_read_outside(user, members)
            if self._places[user] is _Place.EITHER
            else user not in members
            for user in node.users
        )

    def _with_free_sources(self, computed: Iterable[fx.Node]) -> list[fx.Node]:
        """In the graph's order."""
        found, pending = set(computed), list(computed)
        while pending:
            fresh = {each for each in pending.pop().all_input_nodes if self._places[each] is _Place.EITHER}
            pending += fresh - found
            found |= fresh
        return sorted(found)


def _has_fixed_shape(node: fx.Node) -> bool:
    example: Any = node.meta["val"]
    return isinstance(example, torch.Tensor) and all(isinstance(size, int) for size in example.shape)
