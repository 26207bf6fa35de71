"""What the attention families have in common."""

import math
from dataclasses import replace
from typing import Any

from dynfuse.fusion.groups import Group, anchor_result
from dynfuse.ir.anchors import LOG_SUM_EXP, RAW_SCORE, Attention
from dynfuse.ir.bounded import at_most, highest, known_divisor, require_values, typical
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Constant, Expr, Load, Tensor, apply, constant, index_value, select
from dynfuse.ir.index import Index, as_index, least, substitute, variable
from dynfuse.ir.nodes import axes
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.terms import Term, rewrite
from dynfuse.kernels.code import FamilyName, KernelCode, Launch, Schedule
from dynfuse.kernels.emit.block import Block, write_function
from dynfuse.kernels.emit.lanes import Strips, ceil_div, placed, round_up, stores_at, symbol
from dynfuse.kernels.emit.operands import Operand, lanes_of
from dynfuse.kernels.emit.partials import write_results
from dynfuse.kernels.emit.types import literal, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family, TilingT
from dynfuse.target import Target

#: Heads that share their keys are packed into one tile, if each has no more queries than this.
_FEW_QUERIES = 32
#: Below this a split saves less than the launch that merges it costs.
_FEWEST_SPLIT_KEYS = 768
_LEAST_KEYS_PER_SPLIT = 128
_BAND_BYTES = 16 << 20


class AttentionFamily(Family[TilingT]):
    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor]) -> None:
        assert isinstance(group.anchor, Attention)
        require_values((group.anchor.head_dim, group.anchor.output.shape[2]))
        self.node = node = _with_heads_packed(group.anchor)
        super().__init__(replace(group, anchor=node), target, constants)
        self._head_queries = group.anchor.output.shape[1]
        self.is_causal = node.causal_offset is not None or node.offset is not None
        #: Whether the kernel must keep a cache's values that are not finite from the queries before them.
        self.isolates_values = node.offset is not None and self._head_queries != 1
        self.heads, self.queries, self.value_dim = node.output.shape
        self.typical_heads, self.typical_queries = typical(self.heads), typical(self.queries)
        dtype = node.operand_dtype
        query, key = _scaled(node.query, node.factors.query), _scaled(node.key, node.factors.key)
        self.query = Operand.of(query, {"i0": self.heads, "i1": self.queries, "r1": node.head_dim}, dtype)
        self.key = Operand.of(key, {"i0": self.heads, "r0": node.keys, "r1": node.head_dim}, dtype)
        self.value = self.value_operand(node.value if self.isolates_values else _zero_if_unseen(node))
        self.head = variable("batch", self.heads)
        self.stores_log_sum_exp = any(store.follows == LOG_SUM_EXP for store in group.stores)

    def value_operand(self, body: Expr) -> Operand:
        extents = {"i0": self.heads, "i2": self.value_dim, "r0": self.node.keys}
        return Operand.of(body, extents, self.node.operand_dtype)

    @property
    def deferred_scale(self) -> float:
        """The part of the scale that the scores in registers lack, and the exponential applies."""
        return 1

    def key_in_tile(self, tile_keys: int) -> Index:
        return variable("kv_tile", ceil_div(self.node.keys, tile_keys)) * tile_keys + variable(
            "key", tile_keys
        )

    def write_key_and_value_loads(
        self, writer: Writer, tile_keys: int, width: int, value_vectors: int
    ) -> None:
        """A hook takes the tile apart from the key in it, so that the keys of a page share their lookup."""
        key, indices = self.key_in_tile(tile_keys), ["batch", "kv_tile", "key", "vector"]
        along = lanes_of("vector", ceil_div(self.node.head_dim, width), width)
        self.key.write_load(writer, "key", indices, (self.head, key, along), width)
        columns = lanes_of("vector", value_vectors, width)
        self.value.write_load(writer, "value", indices, (self.head, columns, key), width)

    def write_score(
        self,
        writer: Writer,
        query: Index,
        key_tile: int,
        width: int = 1,
        key_width: int = 1,
        name: str = "masked_score",
    ) -> None:
        """The hook `masked_score(batch, query, key, dot_product)`: the scale, then any mask.

        Its `width` lanes are queries, or else `key_width` keys, which `key` then counts in.
        """
        product = symbol("dot_product", RAW_SCORE, width > 1)
        key = Strips(self.node.keys, key_width).lanes(
            variable("key", round_up(self.node.keys, key_tile) // key_width)
        )
        values = {"i0": self.head, "i1": least(query, self.queries - 1), "r0": key}
        block = Block(writer, width)
        block.add(
            f"return {block.vector(placed(self.node.score, values, {RAW_SCORE: product * self.node.scale}))};"
        )
        kind = value_type(DType.F32, width)
        writer.hook(name, ["batch", "query", "key"], block.take(), returns=kind, extra=f"{kind} dot_product")

    def _write_key_limit(self, writer: Writer, tile_queries: int) -> None:
        """The hook `key_limit(batch, query, offset)`: how many keys a tile needs, by its last query."""
        block = Block(writer)
        if self.node.key_limit is None:
            block.add("return LAST_KEY(LATEST(query)) + 1;")
        else:
            query = least(variable("query", round_up(self.queries, tile_queries)), self.queries - 1)
            limit = substitute(self.node.key_limit, {"i0": self.head, "i1": query})
            block.add(f"return {block.value(limit)};")
        writer.hook("key_limit", ["batch", "query", "offset"], block.take(), returns="index_t")

    def _write_causal_offset(self, writer: Writer) -> None:
        """The hook `causal_offset(batch)`. Kernels keep its result as `offset`, for the mask's macros."""
        block, offset = Block(writer), self.node.offset
        fixed = writer.size(0 if self.node.causal_offset is None else self.node.causal_offset)
        block.add(f"return {block.value(substitute(offset, {'i0': self.head})) if offset else fixed};")
        writer.hook("causal_offset", ["batch"], block.take(), returns="index_t")

    def _write_log_sum_exp(self, writer: Writer) -> None:
        """The hook `store_log_sum_exp(batch, query, row_max, row_sum)`, for a query that exists."""
        row_max, row_sum = (symbol(name, RAW_SCORE, False) for name in ("row_max", "row_sum"))
        value = row_max * (self.node.factors.beta * self.deferred_scale) + apply(Primitive.LOG, row_sum)
        row, block = self.head * self.queries + variable("query", self.queries), Block(writer)
        for store in stores_at(self.group, row, {anchor_result(DType.F32, LOG_SUM_EXP): value}, LOG_SUM_EXP):
            block.store(store)
        writer.hook(
            "store_log_sum_exp", ["batch", "query"], block.take(), extra="float row_max, float row_sum"
        )

    def write_softmax(self, writer: Writer, tile_queries: int, width: int = 1) -> None:
        """What every online softmax calls. `power_of_two` takes `width` lanes."""
        x = symbol("x", RAW_SCORE, width > 1)
        write_function(writer, "power_of_two", [x], apply(Primitive.FAST_EXP2, x), width)
        self._write_causal_offset(writer)
        self._write_key_limit(writer, tile_queries)
        if self.stores_log_sum_exp:
            self._write_log_sum_exp(writer)

    def _mask(self, writer: Writer) -> dict[str, str]:
        """Which keys a query sees. EARLIEST and LATEST turn a tile's ends into its outermost queries."""
        is_packed, window = self._head_queries != self.queries, self.node.window
        count = writer.size(self._head_queries)
        position = f"(index_t)((uint)(query) % {count})" if is_packed else "(index_t)(query)"
        return {
            "EARLIEST(query)": "0" if is_packed else "(query)",
            "LATEST(query)": f"({count} - 1)" if is_packed else "min((index_t)(query), (index_t)QUERIES - 1)",
            "FIRST_KEY(query)": f"max((index_t)0, {position} + offset + 1 - {writer.size(window)})"
            if window
            else "0",
            "LAST_KEY(query)": f"min((index_t)KEYS - 1, {position} + offset)"
            if self.is_causal
            else "(KEYS - 1)",
            "IS_HIDDEN(key, query)": "(((key) > LAST_KEY(query)) | ((key) < FIRST_KEY(query)))"
            if window
            else "((key) > LAST_KEY(query))",
        }

    def defines(self, writer: Writer) -> dict[str, Any]:
        return {
            "HEADS": writer.size(self.heads),
            "QUERIES": writer.size(self.queries),
            "KEYS": writer.size(self.node.keys),
            **self._mask(writer),
            "TO_EXPONENT": float_literal(math.log2(math.e) * self.node.factors.beta * self.deferred_scale),
            # A guarded row's NaN reaches its sum but not its accumulators, which then count for nothing.
            "GUARDED(weight)": "fmax(weight, 0.0f)" if self.node.is_guarded else "(weight)",
            "NORMALIZER(sum)": "((sum) > 0 ? 1 / (sum) : 0)"
            if self.node.is_guarded
            else f"((sum) == 0 ? {float_literal(self.node.masked_row_value)} : 1 / (sum))",
        }

    def splits_to_fill(self, tile_queries: int, tile_keys: int, resident_groups: int) -> int:
        """How many work-groups should share the keys of one tile of queries."""
        queries, keys = self.typical_queries, self.node.keys
        groups = self.typical_heads * ceil_div(queries, tile_queries)
        # Many queries have large partial results, which pay only on a device that is mostly idle.
        is_busy = queries > 2 * _FEW_QUERIES and 4 * groups > self.target.compute_units
        # A cache's splits follow the keys in use, and their merge is launched early.
        fewest, least_per_split = (
            (4 * tile_keys, 0) if self.node.offset else (_FEWEST_SPLIT_KEYS, _LEAST_KEYS_PER_SPLIT)
        )
        # With few queries, a split that wasn't needed costs less than one that is missing.
        if (highest(keys) if queries <= _FEW_QUERIES else typical(keys)) < fewest or is_busy:
            return 1
        # A split that has no keys costs little.
        most: int = highest(keys) // max(least_per_split, tile_keys, 2 * min(queries, tile_queries))
        return max(1, min(resident_groups * self.target.compute_units // groups, most))

    def releases_successors(self, splits: int) -> bool:
        """If it leaves most of the device idle, the product after it may as well fetch its weights."""
        groups: int = self.typical_heads * splits
        return groups <= self.target.compute_units and at_most(self.typical_queries, _FEW_QUERIES)

    def finish(
        self,
        writer: Writer,
        template: str,
        details: str,
        *,
        tile: tuple[int, int, int],
        width: int,
        threads: int,
        splits: int,
        defines: dict[str, Any],
        **values: Any,
    ) -> KernelCode:
        """For the GPU families. `tile` has its queries, keys and padded values."""
        queries, keys, value_dim = tile
        self.write_softmax(writer, queries)
        merge = write_results(writer, self.group, width, queries, value_dim, splits, threads)
        statistics = merge and writer.scratch("statistics", (splits, self.heads, self.queries, 2), DType.F32)
        query_tiles = ceil_div(self.queries, queries)
        sizes = {"TILE_QUERIES": queries, "TILE_KEYS": keys, "QUERY_TILES": writer.size(query_tiles)}
        sizes |= {"SPLIT_KV": splits, "BAND": writer.size(self._heads_in_band())}
        return writer.finish(
            template,
            Schedule(FamilyName.ATTENTION, f"{details} {queries}x{keys}", splits),
            [Launch("run", self.heads * query_tiles * splits, threads), *([merge.launch] if merge else [])],
            {"THREADS": threads, **sizes, **defines},
            width=width,
            merge=merge,
            statistics=statistics,
            has_window=bool(self.node.window),
            isolates_values=self.isolates_values,
            is_reversed=self.node.offset is not None,
            stores_log_sum_exp=self.stores_log_sum_exp,
            releases=self.releases_successors(splits),
            **values,
        )

    def _heads_in_band(self) -> int:
        """Under a causal mask, as many as have their keys and values in the L2 cache together."""
        head_bytes = self.node.keys * (self.node.head_dim + self.value_dim) * self.node.operand_dtype.itemsize
        return heads_in_band(self.heads, head_bytes) if self.node.may_skip_loads else 1


def heads_in_band(heads: int, head_bytes: int) -> int:
    most = max(1, _BAND_BYTES // typical(head_bytes))
    counts = _divisors(heads, most)
    # A band may span a run-time batch too.
    counts += [count * heads // known_divisor(heads) for count in counts]
    return max((count for count in counts if typical(count) <= most), key=typical)


def _divisors(number: int, most: int) -> list[int]:
    """The plain numbers up to `most` that surely divide it, from the greatest down to 1."""
    known = known_divisor(number)
    return [count for count in range(min(known, most), 0, -1) if known % count == 0]


def only_where(is_read: Expr, operand: Expr) -> Expr:
    """Zero elsewhere. A page's number is loaded in any case, so that all its keys share that load."""

    def restricted(term: Term) -> Term:
        return term.tensor.at(term.indices, term.mask & is_read) if isinstance(term, Load) else term

    return select(is_read, rewrite(operand, restricted, lambda term: not isinstance(term, Index)), 0)


def _zero_if_unseen(node: Attention) -> Expr:
    """The value, for one query in each head. The rest of a cache may hold anything."""
    if node.offset is None:
        return node.value
    return only_where(index_value(variable("r0", node.keys), DType.I32) <= node.offset, node.value)


def _with_heads_packed(node: Attention) -> Attention:
    """Adjacent heads that have the same keys and values become one head, with all their queries."""
    heads, queries, value_dim = node.output.shape
    offset, shared = node.causal_offset, list(filter(None, (node.key, node.value, node.offset)))
    if typical(queries) > _FEW_QUERIES or not (offset is None or at_most(node.keys - queries, offset)):
        return node

    def is_shared(count: int) -> bool:
        head = {"i0": variable("i0", heads // count) * count + variable("within", count)}
        return not any("within" in substitute(each, head).variables for each in shared)

    if not (count := next(filter(is_shared, _divisors(heads, 128)[:-1]), None)):
        return node
    if node.key_limit is not None:
        node = replace(node, key_limit=substitute(node.key_limit, {"i1": as_index(queries - 1)}))
    output = replace(node.output, shape=(heads // count, count * queries, value_dim))
    head, row, _ = axes(output.shape)
    values = {"i0": head * count + row // queries, "i1": row % queries}
    return replace(node.transformed(lambda body: substitute(body, values)), output=output)


def _scaled(operand: Expr, factor: float) -> Expr:
    return operand if factor == 1 else operand * factor


def float_literal(value: float) -> str:
    require_values(value)
    number: Expr = constant(value, DType.F32)
    assert isinstance(number, Constant)
    return literal(number)
