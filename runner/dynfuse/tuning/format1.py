"""Reads tunings and locks of format 1, which named a kernel by a hash of its IR.

That hash is frozen here. If the IR or fusion changes, this file follows, so that it gives the same keys.
"""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from dynfuse.fusion.groups import Group, Reduction, Store, anchor_result
from dynfuse.ir import expr, index
from dynfuse.ir.anchors import NO_FACTORS, RAW_SCORE, Attention, Contraction, Scan, Sort, Window
from dynfuse.ir.codes import BYTE_FLOATS
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Apply, Load
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.quantized import Dequantized, Nibble
from dynfuse.ir.skinny import SkinnyProducts, WeightFormat
from dynfuse.ir.terms import Term, rewrite, walk
from dynfuse.kernels.code import Configuration
from dynfuse.plan.model import Choice

if TYPE_CHECKING:
    from dynfuse.kernels.blueprint import Blueprint
    from dynfuse.plan import Planner

_KEY = re.compile("[0-9a-f]{16}")
#: For each class, the name that was hashed and then the fields that were.
_HASHED: dict[type, str] = {
    index.Variable: "Variable name extent",
    index.Quotient: "Quotient operand divisor",
    index.Remainder: "Remainder operand modulus",
    index.Minimum: "Minimum left right",
    index.Index: "Index summands constant",
    expr.Lookup: "Lookup value extent",
    expr.Constant: "Constant dtype text",
    expr.Symbol: "Symbol name dtype depends_on",
    expr.Load: "Load tensor indices mask",
    expr.IndexValue: "IndexValue index dtype",
    expr.NonNegative: "NonNegative index",
    expr.Apply: "Apply primitive dtype operands",
    expr.Checked: "Checked value fault message dtype",
    expr.Put: "Put value offset mask",
    Nibble: "Nibble word slot",
    Dequantized: "Dequantized code zero scale stored offset",
    Reduction: "Reduction result combiner body",
    Store: "Store tensor offset value",
    Window: "Window output body extents combiner",
    Scan: "Scan output body axis combiner is_exclusive is_reversed",
    Sort: "Sort output entry upper axis length bits ordered_bits",
    Contraction: "Contraction output a b k operand_dtype",
    SkinnyProducts: "SkinnyProducts output vector weights sections operand_dtype format",
    Attention: "Attention output query key value score keys head_dim scale causal_offset masked_row_value"
    " operand_dtype factors is_guarded key_limit offset",
}
#: These fields were left out where they had these values.
_OMITTED = {"factors": NO_FACTORS, "is_guarded": False, "key_limit": None, "offset": None}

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


def is_key(key: str) -> bool:
    return bool(_KEY.fullmatch(key))


def matched(stored: Mapping[str, Choice], planner: "Planner") -> dict[str, Choice]:
    """The entries of format 1 among `stored`, by today's keys of the planner's kernels."""
    entries = {
        key: replace(each, configuration=in_current_words(each.configuration))
        for key, each in stored.items()
        if is_key(key)
    }
    if not entries:
        return {}
    released = [(key, planner.blueprint(_as_released(group))) for group, key in planner.fused_keys.items()]
    old_keys = ((key, _old_key(each)) for key, each in (*released, *planner.blueprints.items()))
    return {key: entries[old] for key, old in old_keys if old in entries}


def in_current_words(stored: Configuration) -> Configuration:
    words = next((each for each in _WORDS if each.keys() == stored.keys() - _ADDED), {})
    return {words.get(old, old): value * _UNITS.get(old, 1) for old, value in stored.items()}


def _old_key(blueprint: "Blueprint") -> str | None:
    """None for a kernel that holds something newer than format 1."""
    group = blueprint.group.transformed(lambda body: rewrite(body, _spelt_out))
    terms = list(walk([*group.expressions, *(store.offset for store in group.stores)]))
    parts = [*terms, *filter(None, [group.anchor]), *group.reductions, *group.stores]
    if not all(type(part) in _HASHED for part in parts):
        return None
    numbers = {term: position for position, term in enumerate(terms)}

    def plain(value: object) -> object:
        if isinstance(value, WeightFormat):
            return value.dtype, value.scale_dtype, value.group
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        if isinstance(value, frozenset):
            return sorted(value)
        return f"#{numbers.get(value)}" if isinstance(value, Term) else value

    def described(part: object) -> object:
        name, *fields = _HASHED[type(part)].split()
        values = ((field, getattr(part, field)) for field in fields)
        return name, [plain(value) for field, value in values if (field, value) not in _OMITTED.items()]

    constants = sorted(tensor.name for tensor in blueprint.constants)
    head = blueprint.target.name.value, blueprint.tf32, group.rows, group.columns, constants
    return hashlib.sha256(repr((*head, list(map(described, parts)))).encode()).hexdigest()[:16]


def _spelt_out(term: Term) -> Term:
    """8-bit floats were decoded in these steps."""
    if not (isinstance(term, Apply) and term.primitive in BYTE_FLOATS and term.dtype.is_float):
        return term
    bits = expr.cast(term.operands[0], DType.U16, wrap=True)
    if term.primitive is Primitive.BITCAST_E5M2:
        return expr.from_bits(bits * 256, DType.F16)
    value = expr.from_bits((bits & 0x80) * 256 | (bits & 0x7F) * 128, DType.F16) * 256
    return expr.select((bits & 0x7F) < 0x7F, value, math.nan)


def _as_released(group: Group) -> Group:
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
