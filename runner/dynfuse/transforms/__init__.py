"""Rewrites that turn a graph into a cheaper one with the same outputs. Each takes linear time."""

from dynfuse.graph import Graph
from dynfuse.transforms.attention import with_attention_recognised
from dynfuse.transforms.batch_norm import with_batch_norms_folded
from dynfuse.transforms.dead_code import without_dead_code
from dynfuse.transforms.duplicates import without_duplicates
from dynfuse.transforms.siblings import with_siblings_merged

__all__ = ["rewrite_graph", "without_dead_code"]


def rewrite_graph(graph: Graph) -> Graph:
    # Dead and repeated readers would hide that a tensor has a single use, so they go first.
    graph = without_duplicates(without_dead_code(graph))
    return with_siblings_merged(with_attention_recognised(with_batch_norms_folded(graph)))
