"""The kinds of anchor that operators lower to. Each states the rules by which fusion treats it."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

from dynfuse.ir.bounded import at_most, is_multiple, typical
from dynfuse.ir.codes import Codes
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Symbol, apply, loads, operation_count
from dynfuse.ir.nodes import Anchor, Combination, Combiner, Evaluation, Problem, each_term
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import maximum

#: The names and extents of what an index unflattens to. They are only for readers of the generated code.
NamedAxes = tuple[tuple[str, int], ...]

#: A tiled kernel reads an operand again for each tile of about this many results along the other axis.
_TILE = 128
#: A computed operand can't be copied to its tile asynchronously, which costs about this many instructions.
_SYNCHRONOUS_COPY = 16
#: Thinner products, and convolutions with so few output channels, have faster kernels that can't reduce.
_THINNEST_TILED, _NARROW_CONVOLUTION = 5, 64
_TILE_DIVISORS = (64, 128, 32, 256)
_RUNS_PER_UNIT, _BRIEF_RUN = 32, 1 << 15


@dataclass(frozen=True, eq=False)
class Window(Combination, Anchor):
    """A short reduction whose neighbouring results read the same elements: pooling, direct convolution."""

    @property
    def flops(self) -> int:
        return self.output.size * self.terms * (2 if len(self.loads) > 1 else 1)

    @property
    def problem(self) -> Problem:
        sizes = {"shape": self.output.shape, "taps": self.terms}
        axes = {f"axis{axis}": f"i{axis}" for axis in range(len(self.output.shape))}
        return Problem("window", sizes, {"in": ([self.body], axes)})


@dataclass(frozen=True, eq=False)
class Scan(Anchor):
    """output[i] = body(j), combined over every j up to i along `axis`."""

    body: Expr
    axis: int
    combiner: Combiner
    #: Whether i itself is left out, and whether j starts from the end of the axis.
    is_exclusive: bool
    is_reversed: bool

    @property
    def flops(self) -> int:
        return self.output.size * (operation_count(self.body) + 1)

    @property
    def problem(self) -> Problem:
        length = self.output.shape[self.axis]
        sizes = {"rows": self.output.size // length, "columns": length}
        return Problem("scan", sizes, {"in": ([self.body], {"columns": f"i{self.axis}"})})


@dataclass(frozen=True, eq=False)
class Sort(Anchor):
    """output[i] = the entry of rank i along `axis`, among `length` distinct unsigned integers.

    An output that is shorter than that holds the least of them. Each entry is evaluated once.
    """

    entry: Expr
    #: Entries of more than 64 bits have their upper word here. It decides the order, and is not output.
    upper: Expr
    axis: int
    length: int
    #: How many bits the entries have, and how many of the lowest already ascend along the axis.
    bits: int
    ordered_bits: int

    @property
    def flops(self) -> int:
        """Its comparisons."""
        kept = self.output.shape[self.axis]
        return self.output.size // kept * self.length * int(typical(kept)).bit_length()

    @property
    def problem(self) -> Problem:
        kept = self.output.shape[self.axis]
        sizes = {"rows": self.output.size // kept, "columns": self.length, "kept": kept}
        return Problem("sort", sizes, {"in": (self.expressions, {"columns": f"i{self.axis}"})})


@dataclass(frozen=True, eq=False)
class Contraction(Anchor):
    """output[i0, i1, i2] = the sum over r0 < k of a(i0, i1, r0) * b(i0, i2, r0). It is batches by M by N."""

    a: Expr
    b: Expr
    k: int
    #: The type that the operands may be rounded to before they are multiplied.
    operand_dtype: DType
    #: By batch, if data decides: how many of its first rows are ever read. After a 0, all are 0.
    needed_rows: Expr | None = None
    m_axes: NamedAxes = field(default=(), repr=False)
    k_axes: NamedAxes = field(default=(), repr=False)

    sets_memory_order = True
    #: A longer product is faster in tiles.
    most_unrolled_terms = 8

    @property
    def terms(self) -> int:
        return self.k

    @cached_property
    def codes(self) -> tuple[Codes, Codes] | None:
        """Its operands, if 8-bit units can multiply them. Integers sum to i32, whole or block by block."""
        a, b = (Codes.of_operand(operand, self.k) for operand in (self.a, self.b))
        if not (a and b) or a.format.is_float != b.format.is_float:
            return None
        is_summed_in_floats = a.format.is_float or a.scale or b.scale
        return (a, b) if self.output.dtype is (DType.F32 if is_summed_in_floats else DType.I32) else None

    @property
    def evaluations(self) -> list[Evaluation]:
        batches, m, n = self.output.shape
        return [
            Evaluation(self.a, batches * m * self.k * math.ceil(typical(n) / _TILE), _SYNCHRONOUS_COPY),
            Evaluation(self.b, batches * n * self.k * math.ceil(typical(m) / _TILE), _SYNCHRONOUS_COPY),
        ]

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.k

    @property
    def math(self) -> str:
        """What it multiplies in, such as "f16", "e4m3", or "u8xi8" for two formats of codes."""
        return "x".join(dict.fromkeys(each.format for each in self.codes or ())) or self.operand_dtype

    @property
    def multiplies_codes(self) -> bool:
        return self.codes is not None

    @property
    def problem(self) -> Problem:
        batches, m, n = self.output.shape
        sizes = {"batches": batches, "m": m, "n": n, "k": self.k, "math": self.math}
        operands = {"a": ([self.a], {"k": "r0", "m": "i1"}), "b": ([self.b], {"k": "r0", "n": "i2"})}
        return Problem("contraction", sizes, operands)

    @property
    def matrix_dtype(self) -> DType:
        return self.operand_dtype

    @property
    def may_skip_loads(self) -> bool:
        return self.work_varies

    @property
    def work_varies(self) -> bool:
        return self.needed_rows is not None

    @property
    def may_use_tf32(self) -> bool:
        return self.operand_dtype is DType.F32 and not self.codes

    @property
    def stores_once(self) -> bool:
        return not self._is_thin

    @property
    def _is_thin(self) -> bool:
        return any(at_most(side + 1, _THINNEST_TILED) for side in self.output.shape[1:])

    @property
    def sums_columns(self) -> bool:
        """Fewer columns suit other families, and fewer rows are summed as soon by one kernel."""
        batches, m, n = self.output.shape
        is_wide = isinstance(n, int) and n >= _NARROW_CONVOLUTION and n % 8 == 0
        return self.operand_dtype.is_half and is_wide and at_most(64, m) and typical(batches * m) >= 1024

    def reducible_columns(self, widest_tile: int, compute_units: int, tf32: bool) -> list[int]:
        batches, m, n = self.output.shape
        is_narrow = self.operand_dtype.is_half or (tf32 and self.may_use_tf32)
        elements_of_a = typical(m * self.k * (batches if "i0" in self.a.variables else 1))
        repeats_a = all(2 * typical(load.tensor.size) <= elements_of_a for load in loads(self.a))
        if not is_narrow or self._is_thin or (repeats_a and typical(n) <= _NARROW_CONVOLUTION):
            return []
        # Whole runs make fewer tiles, which must still fill the device unless each is brief.
        return [
            columns
            for columns in (n, *_TILE_DIVISORS)
            if at_most(columns, widest_tile) and is_multiple(n, columns)
            if typical(self.output.size // columns) >= _RUNS_PER_UNIT * compute_units
            or typical(columns * self.k) <= _BRIEF_RUN
        ]

    def unrolled(self) -> Expr:
        a, b = (each_term(operand, (self.k,)) for operand in (self.a, self.b))
        total = a[0] * b[0]
        for left, right in zip(a[1:], b[1:], strict=True):
            total = apply(Primitive.FMA, left, right, total)
        return total


#: The scaled product of one query and one key, in an attention's `score`.
RAW_SCORE = Symbol("score", DType.F32, frozenset())
#: An attention's side result, shaped (heads, queries): the logarithm of its softmax's denominator.
LOG_SUM_EXP = "log_sum_exp"


class AttentionFactors(NamedTuple):
    """Factors that can't join the scale, since the scores might then overflow."""

    query: float = 1
    key: float = 1
    #: The softmax's, which applies once the highest score is subtracted.
    beta: float = 1


NO_FACTORS = AttentionFactors()


def _twice_the_scores(queries: int, keys: int, causal_offset: int | None) -> int:
    """Of one head, without those that a causal mask hides."""

    def with_endless_keys(offset: int) -> int:
        """Each query would see one more than the query before it."""
        before: int = maximum(offset, 0)
        last: int = maximum(offset + queries, 0)
        return last * (last + 1) - before * (before + 1)

    if causal_offset is None:
        return 2 * queries * keys
    return with_endless_keys(causal_offset) - with_endless_keys(causal_offset - keys)


@dataclass(frozen=True, eq=False)
class Attention(Anchor):
    """output[i0, i1, i2] = the sum over r0 < keys of softmax(score)(i0, i1, r0) * value(i0, r0, i2).

    i0 counts heads over the whole batch and i1 queries. RAW_SCORE is `scale` times the sum over
    r1 < head_dim of query(i0, i1, r1) * key(i0, r0, r1).

    The output is f32, no size is 0, and no operand is f64.
    """

    query: Expr
    key: Expr
    value: Expr
    score: Expr
    keys: int
    head_dim: int
    scale: float
    #: Query i sees the keys up to i + causal_offset; None if it sees them all.
    causal_offset: int | None
    #: The result for a query whose scores are all -inf: 0 or NaN.
    masked_row_value: float
    operand_dtype: DType
    factors: AttentionFactors = NO_FACTORS
    #: A query whose softmax is NaN gets weights of 0 instead.
    is_guarded: bool = False
    #: By head and query, if known: the score hides every key from this one on. It never falls along i1.
    key_limit: Expr | None = None
    #: By head, as `causal_offset` but from data, as an i32. The keys after a query's last, and their values,
    #: may hold anything.
    offset: Expr | None = None
    #: With either offset: a query sees at most this many keys, which end with the one at its own position.
    window: int | None = None

    #: The longest query and value that the kernels hold in registers.
    MAX_HEAD_DIM: ClassVar[int] = 256

    @property
    def evaluations(self) -> list[Evaluation]:
        heads, queries, value_dim = self.output.shape
        key_reads, scores = heads * self.keys * math.ceil(queries / _TILE), heads * queries * self.keys
        return [
            Evaluation(self.query, heads * queries * self.head_dim),
            Evaluation(self.key, key_reads * self.head_dim, _SYNCHRONOUS_COPY),
            Evaluation(self.value, key_reads * value_dim, _SYNCHRONOUS_COPY),
            Evaluation(self.score, scores),
            *([Evaluation(self.offset, scores)] if self.offset else []),
        ]

    @property
    def flops(self) -> int:
        heads, queries, value_dim = self.output.shape
        scores = _twice_the_scores(queries, self.keys, self.causal_offset)
        if self.window and self.causal_offset is not None:
            scores -= _twice_the_scores(queries, self.keys, self.causal_offset - self.window)
        return heads * scores * (self.head_dim + value_dim)

    @property
    def problem(self) -> Problem:
        heads, queries, value_dim = self.output.shape
        sizes: dict[str, object] = {"heads": heads, "queries": queries, "keys": self.keys}
        sizes |= {"head_dim": self.head_dim, "value_dim": value_dim, "math": self.operand_dtype}
        sizes["causal"] = "no" if self.causal_offset is None and self.offset is None else "yes"
        return Problem("attention", sizes, _attention_operands(self))

    @property
    def matrix_dtype(self) -> DType:
        return self.operand_dtype

    @property
    def may_skip_loads(self) -> bool:
        return self.causal_offset is not None or self.work_varies

    @property
    def work_varies(self) -> bool:
        return self.key_limit is not None or self.offset is not None


#: The side result of attention's backward pass by key, shaped as its output but for the last size.
VALUE_GRADIENT = "value_gradient"


@dataclass(frozen=True, eq=False)
class AttentionBackward(Anchor):
    """The gradient of attention's queries, or `by_key` that of its keys, without the factor `scale`.

    Its variables are those of `Attention`, whatever its own output's axes are. With the weights
    P = exp(score - log_sum_exp), the scores' gradient is dS = P * (gradient @ value^T - delta). The output is
    dS @ key, or else dS^T @ query, and VALUE_GRADIENT is P^T @ gradient.

    By key, the output may have fewer heads. Each then sums adjacent heads that share their keys and values.
    """

    query: Expr
    key: Expr
    value: Expr
    #: That of attention's result.
    gradient: Expr
    log_sum_exp: Expr
    delta: Expr
    score: Expr
    heads: int
    queries: int
    keys: int
    value_dim: int
    scale: float
    causal_offset: int | None
    operand_dtype: DType
    by_key: bool
    #: Whether dS is 0 wherever P is, even if the value there is NaN.
    reads_cache: bool

    #: For heads that are wider, the registers hold only one of the two gradients by key.
    MAX_DIM_OF_BOTH: ClassVar[int] = 128

    @property
    def head_dim(self) -> int:
        return self.output.shape[2]

    @property
    def evaluations(self) -> list[Evaluation]:
        rows, columns = (self.keys, self.queries) if self.by_key else (self.queries, self.keys)
        held = self.output.shape[0] * rows, 0
        streamed = self.heads * columns * math.ceil(typical(rows) / _TILE), _SYNCHRONOUS_COPY
        of_queries, of_keys = (streamed, held) if self.by_key else (held, streamed)
        operands = [
            (self.query, self.head_dim, of_queries),
            (self.key, self.head_dim, of_keys),
            (self.value, self.value_dim, of_keys),
            (self.gradient, self.value_dim, of_queries),
            (self.log_sum_exp, 1, of_queries),
            (self.delta, 1, of_queries),
        ]
        return [
            *(Evaluation(body, width * times, overhead) for body, width, (times, overhead) in operands),
            Evaluation(self.score, self.heads * self.queries * self.keys),
        ]

    @property
    def flops(self) -> int:
        widths = 2 * self.head_dim + (1 + self.by_key) * self.value_dim
        return self.heads * _twice_the_scores(self.queries, self.keys, self.causal_offset) * widths

    @property
    def problem(self) -> Problem:
        sizes: dict[str, object] = {"heads": self.heads, "queries": self.queries, "keys": self.keys}
        sizes |= {"head_dim": self.head_dim, "value_dim": self.value_dim, "math": self.operand_dtype}
        sizes["causal"] = "no" if self.causal_offset is None else "yes"
        operands = _attention_operands(self) | {"dy": ([self.gradient], {"dim": "i2", "queries": "i1"})}
        return Problem("attention_dkv" if self.by_key else "attention_dq", sizes, operands)

    @property
    def matrix_dtype(self) -> DType:
        return self.operand_dtype

    @property
    def may_skip_loads(self) -> bool:
        return self.causal_offset is not None


def _attention_operands(node: Attention | AttentionBackward) -> dict[str, tuple[list[Expr], dict[str, str]]]:
    return {
        "q": ([node.query], {"dim": "r1", "queries": "i1"}),
        "k": ([node.key], {"dim": "r1", "keys": "r0"}),
        "v": ([node.value], {"dim": "i2", "keys": "r0"}),
        "mask": ([node.score], {"keys": "r0", "queries": "i1"}),
    }
