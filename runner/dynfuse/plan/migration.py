"""Reads what release 0.1.0 stored in locks and tuning files: its words for tilings, and its kernels' keys."""

from dataclasses import replace

from dynfuse.fusion.groups import Group, anchor_result
from dynfuse.ir.anchors import NO_FACTORS, RAW_SCORE, Attention, Contraction, Window
from dynfuse.ir.expr import Apply, Load
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.terms import Term, rewrite
from dynfuse.kernels.code import Configuration

_TILE = {"rows": "tile_m", "columns": "tile_n"}
#: For each family whose words have changed, the released ones and today's.
_WORDS: list[dict[str, str]] = [
    {"width": "width", "threads": "threads", "vectors": "vectors_per_thread"},
    {"parts": "threads_per_row", "slots": "rows_per_group", "splits": "splits"},
    {"width": "width", "tall": "patch_height", "wide": "patch_width", "threads": "threads"},
    {"vectors": "query_vectors", "keys": "keys"},
    {"queries": "queries", "keys": "keys", "rows": "queries_per_thread"},
    _TILE | {"depth": "tile_k", "vectors": "micro_vectors"},
    _TILE | {"depth": "tile_k", "block_rows": "thread_m", "block_columns": "thread_n", "splits": "split_k"},
    _TILE
    | {
        "row_warps": "warps_m",
        "column_warps": "warps_n",
        "chunks": "tile_k_bytes",
        "stages": "pipeline_depth",
    }
    | {"splits": "split_k", "resident": "resident_groups", "in_flight": "overlaps_mma"}
    | {
        "persistent": "is_persistent",
        "cached": "copies_through_l1",
        "teams": "consumers",
        "staged": "repacks",
    },
]
_UNITS = {"chunks": 16}
_ADDED = {"split_kv"}


def in_current_words(stored: Configuration) -> Configuration:
    words = next((each for each in _WORDS if each.keys() == stored.keys() - _ADDED), {})
    return {words.get(old, old): value * _UNITS.get(old, 1) for old, value in stored.items()}


def as_released(group: Group) -> Group:
    """The group that 0.1.0 made of the same operators. Its key is the one that was stored."""
    anchor = group.anchor
    if isinstance(anchor, Attention):
        return replace(group, anchor=_with_one_scale(anchor))
    if not isinstance(anchor, Contraction | Window):
        return group
    total = anchor_result(anchor.output.dtype)
    dtype = anchor.operand_dtype if isinstance(anchor, Contraction) else anchor.loads[-1].tensor.dtype

    def as_bias(term: Term) -> Term:
        """A batch norm's factor was in the weights, and its offset had their dtype."""
        match term:
            case Apply(Primitive.FMA, _, (value, Load(), Load() as offset)) if value is total:
                return total + replace(offset.tensor, dtype=dtype).at(offset.indices)
        return term

    return group.transformed(lambda body: rewrite(body, as_bias))


def _with_one_scale(node: Attention) -> Attention:
    """Every factor was applied to the scores."""
    query, key, beta = node.factors
    if node.score is not RAW_SCORE and beta != 1:
        node, beta = replace(node, score=node.score * beta), 1
    return replace(node, scale=node.scale * beta * query * key, factors=NO_FACTORS)
