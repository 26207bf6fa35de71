"""Rewrites that turn a graph into a cheaper one with the same outputs. Each takes linear time."""

from dynfuse.graph import Graph
from dynfuse.transforms import idioms
from dynfuse.transforms.attention import with_attention_recognised, with_log_sum_exps_shared
from dynfuse.transforms.batch_norm import with_batch_norms_folded
from dynfuse.transforms.code_chunks import with_codes_in_chunks
from dynfuse.transforms.dead_code import without_dead_code
from dynfuse.transforms.duplicates import without_duplicates
from dynfuse.transforms.gradients import with_attention_differentiated_whole
from dynfuse.transforms.permuted_weights import with_inputs_permuted
from dynfuse.transforms.pooled_codes import with_codes_pooled, without_requantization
from dynfuse.transforms.siblings import with_siblings_merged
from dynfuse.transforms.unsigned_codes import with_codes_unsigned

__all__ = ["rewrite_graph", "with_codes_in_chunks", "without_dead_code"]

_PASSES = (
    # It needs each `grad`'s operands, which the others may drop or merge.
    with_attention_differentiated_whole,
    # Dead and repeated readers would hide that a tensor has a single use, so they go early.
    without_dead_code,
    with_log_sum_exps_shared,
    without_duplicates,
    idioms.with_gelus,
    idioms.with_shared_divisors,
    idioms.with_layer_norms,
    idioms.with_softmaxes,
    idioms.with_softmaxes_narrowed,
    idioms.with_scales_and_biases,
    with_batch_norms_folded,
    with_attention_recognised,
    with_codes_unsigned,
    with_codes_pooled,
    without_requantization,
    with_inputs_permuted,
    with_siblings_merged,
)


def rewrite_graph(graph: Graph) -> Graph:
    for rewrite in _PASSES:
        graph = rewrite(graph)
    return graph
