"""The fusion passes, in order."""

from collections.abc import Callable

from dynfuse.fusion.attribution import attribution
from dynfuse.fusion.groups import Group, constant_tensors
from dynfuse.fusion.grow.column_sums import ColumnSum, summed_in_epilogues, with_column_sums
from dynfuse.fusion.grow.composition import compose_groups
from dynfuse.fusion.grow.concatenation import Concatenations
from dynfuse.fusion.grow.partial_reductions import with_partial_reductions
from dynfuse.fusion.grow.partition import Partition, partition
from dynfuse.fusion.grow.pieces import with_parts_reduced_apart
from dynfuse.fusion.grow.skinny_products import with_skinny_products
from dynfuse.fusion.grow.store_forwarding import with_forwarded_stores
from dynfuse.fusion.lower.code_products import with_codes_multiplied
from dynfuse.fusion.lower.hidden_keys import with_key_limits
from dynfuse.fusion.lower.operations import lower
from dynfuse.fusion.lower.paged_keys import with_pages_read_in_place
from dynfuse.fusion.lower.quantized_rows import with_codes_in_rows
from dynfuse.fusion.lower.views import inline_views
from dynfuse.fusion.lower.widened_vectors import with_vectors_widened
from dynfuse.fusion.multiply_adds import with_multiply_adds
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.recompute.pairwise import unroll_pairwise
from dynfuse.fusion.recompute.passed_on import recompute_passed_on
from dynfuse.fusion.recompute.prologues import inline_prologues
from dynfuse.fusion.recompute.twins import without_twin_stores
from dynfuse.fusion.state.eager_updates import with_eager_updates
from dynfuse.fusion.state.guard import guarded
from dynfuse.fusion.state.overwrites import with_states_overwritten
from dynfuse.fusion.state.updates import Hazards, chains_of_updates
from dynfuse.graph.model import Graph, Stage
from dynfuse.ir.bounded import typical
from dynfuse.ir.nodes import Anchor
from dynfuse.target import Target
from dynfuse.transforms import rewrite_graph, with_codes_in_chunks, without_dead_code

#: Arguments that a kernel family may add: partial sums, counters, fault flags, packed constants.
_RESERVED_ARGUMENTS = 16
#: Fewer bytes than this take no time that could be measured.
_LEAST_SAVING = 1 << 16


def fuse_graph(graph: Graph, target: Target, fuse: bool, tf32: bool = False) -> list[Group]:
    """Groups in an order that they can run in. Without `fuse`, no group spans two operations."""
    graph = rewrite_graph(graph) if fuse else without_dead_code(graph)
    graph = with_codes_in_chunks(graph) if fuse and target.has_tensor_cores else graph
    chains = chains_of_updates(graph)
    while True:
        lowered = inline_views(lower(graph, target, fuse, chains.values()))
        lowered = with_key_limits(with_pages_read_in_place(lowered, graph), graph)
        lowered = with_codes_in_rows(with_codes_multiplied(lowered, graph), graph) if fuse else lowered
        lowered = with_vectors_widened(lowered, graph) if fuse and target.has_tensor_cores else lowered
        groups = with_eager_updates(_groups(lowered, graph, target, fuse, tf32), graph)
        hazards = Hazards(groups, chains) if chains else None
        if not (hazards and hazards.unsafe):
            groups = hazards.in_place(graph.tensors) if hazards else groups
            return guarded(with_states_overwritten(groups, graph) if fuse else groups, graph)
        tried = {
            state: each.weakened() if state in hazards.unsafe else each for state, each in chains.items()
        }
        chains = {state: chain for state, chain in tried.items() if chain}


def most_tensors(target: Target) -> int:
    """That one group may read and write."""
    return target.max_arguments - _RESERVED_ARGUMENTS


def _groups(lowered: NodeGraph, graph: Graph, target: Target, fuse: bool, tf32: bool) -> list[Group]:
    max_tensors = most_tensors(target)

    def reducible_columns(anchor: Anchor) -> list[int]:
        own_tf32 = graph.tf32.get(lowered.origins[anchor.output.name].name, tf32)
        return anchor.reducible_columns(target.widest_tile, target.compute_units, own_tf32)

    def partitioned(nodes: NodeGraph) -> Partition:
        return partition(nodes, fuse, max_tensors, reducible_columns)

    def grouped(nodes: NodeGraph, parts: Partition) -> tuple[list[Group], Callable[[Group], Group]]:
        groups = inline_prologues(nodes, compose_groups(nodes, parts), max_tensors, target.launch_bytes)
        with_operations = attribution(nodes, parts, groups)
        return [*map(with_operations, groups)], with_operations

    parts = partitioned(lowered)
    if not fuse:
        return grouped(lowered, parts)[0]
    sums: list[ColumnSum] = []
    if target.widest_tile:
        lowered, parts, sums = with_column_sums(lowered, parts, partitioned)
    given, concatenations = lowered, Concatenations(lowered, parts)
    if (apart := concatenations.kept_apart()) is not lowered:
        lowered, parts = apart, partitioned(apart)
    groups, with_operations = grouped(lowered, parts)
    # Recomputing changes which groups grow, so its worth shows only once they have.
    edited = unroll_pairwise(with_partial_reductions(lowered, parts, reducible_columns))
    edited = recompute_passed_on(edited, parts if edited is lowered else partitioned(edited))
    if edited is not lowered:
        recomputing = grouped(edited, partitioned(edited))
        if _is_better(recomputing[0], groups):
            groups, with_operations = recomputing
    groups = without_twin_stores(concatenations.in_place(groups), lowered.stored)
    groups = with_skinny_products(
        groups, lowered.stored, target, constant_tensors(graph, groups), max_tensors
    )
    groups = with_forwarded_stores(groups, given, max_tensors, with_operations)
    groups = [*map(with_multiply_adds, groups)]
    return with_parts_reduced_apart(summed_in_epilogues(groups, sums), target.launch_bytes)


def _is_better(new: list[Group], old: list[Group]) -> bool:
    """It must never take more kernels, since a spec may assert their number."""
    new, old = ([group for group in groups if group.stage is Stage.RUN] for groups in (new, old))
    saved = sum(group.bytes_moved for group in old) - sum(group.bytes_moved for group in new)
    return len(new) <= len(old) and typical(saved) >= _LEAST_SAVING
