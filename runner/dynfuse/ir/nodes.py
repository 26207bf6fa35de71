"""The few kinds of node that every operator lowers to.

A node defines one tensor by expressions over index variables: `i0`, `i1`, ... run over the tensor's
axes, and `r0`, `r1`, ... over whatever the node sums or searches.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import Expr, Load, Symbol, Tensor, apply, constant, loads
from dynfuse.ir.index import Indices, variable
from dynfuse.ir.primitives import Primitive

#: The names and extents of what an index unflattens to. They are only for readers of the generated code.
NamedAxes = tuple[tuple[str, int], ...]


def axis_names(rank: int, prefix: str = "i") -> list[str]:
    return [f"{prefix}{axis}" for axis in range(rank)]


def axes(shape: Shape, prefix: str = "i") -> Indices:
    return tuple(map(variable, axis_names(len(shape), prefix), shape))


class Combiner(StrEnum):
    SUM = auto()
    PROD = auto()
    MAX = auto()
    MIN = auto()

    def identity(self, dtype: DType) -> Expr:
        values = {Combiner.SUM: 0, Combiner.PROD: 1, Combiner.MAX: dtype.lowest, Combiner.MIN: dtype.highest}
        return constant(values[self], dtype)

    def combine(self, left: Expr, right: Expr) -> Expr:
        if left.dtype is DType.BOOL:
            return left | right if self in (Combiner.SUM, Combiner.MAX) else left & right
        return apply(_COMBINING_PRIMITIVES[self], left, right)


_COMBINING_PRIMITIVES = {
    Combiner.SUM: Primitive.ADD,
    Combiner.PROD: Primitive.MUL,
    Combiner.MAX: Primitive.MAX,
    Combiner.MIN: Primitive.MIN,
}


@dataclass(frozen=True, eq=False)
class Node:
    output: Tensor

    #: The fields that hold expressions.
    expression_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def expressions(self) -> list[Expr]:
        return list(self._expressions().values())

    def _expressions(self) -> dict[str, Expr]:
        return {name: body for name in self.expression_fields if (body := getattr(self, name)) is not None}

    @cached_property
    def loads(self) -> list[Load]:
        return loads(*self.expressions)

    def transformed(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, **{name: change(body) for name, body in self._expressions().items()})  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Map(Node):
    """output[i] = body(i). A view is a map whose body only loads."""

    body: Expr

    expression_fields = ("body",)


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    """output[i] = body(i, r), combined over every r in `extents`."""

    body: Expr
    extents: Shape
    combiner: Combiner

    expression_fields = ("body",)


@dataclass(frozen=True, eq=False)
class Window(Reduce):
    """A short reduction whose neighbouring results read the same elements: pooling, direct convolution."""


@dataclass(frozen=True, eq=False)
class Scan(Node):
    """output[i] = body(j), combined over every j up to i along `axis`."""

    body: Expr
    axis: int
    combiner: Combiner
    #: Whether i itself is left out, and whether j starts from the end of the axis.
    is_exclusive: bool
    is_reversed: bool

    expression_fields = ("body",)


@dataclass(frozen=True, eq=False)
class Sort(Node):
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

    expression_fields = ("entry", "upper")


@dataclass(frozen=True, eq=False)
class Contraction(Node):
    """output[i0, i1, i2] = the sum over r0 < k of a(i0, i1, r0) * b(i0, i2, r0). It is batches by M by N."""

    a: Expr
    b: Expr
    k: int
    #: The type that the operands may be rounded to before they are multiplied.
    operand_dtype: DType
    m_axes: NamedAxes = field(default=(), repr=False)
    k_axes: NamedAxes = field(default=(), repr=False)

    expression_fields = ("a", "b")


#: The scaled product of one query and one key, in an attention's `score`.
RAW_SCORE = Symbol("score", DType.F32, frozenset())


class AttentionFactors(NamedTuple):
    """Factors that can't join the scale, since the scores might then overflow."""

    query: float = 1
    key: float = 1
    #: The softmax's, which applies once the highest score is subtracted.
    beta: float = 1


NO_FACTORS = AttentionFactors()


@dataclass(frozen=True, eq=False)
class Attention(Node):
    """output[i0, i1, i2] = the sum over r0 < keys of softmax(score)(i0, i1, r0) * value(i0, r0, i2).

    i0 counts heads over the whole batch and i1 queries. RAW_SCORE is `scale` times the sum over
    r1 < head_dim of query(i0, i1, r1) * key(i0, r0, r1).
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
    #: By head, as `causal_offset` but from data: an i32 from -queries to keys. Keys that no query sees, and
    #: their values, may hold anything.
    offset: Expr | None = None

    expression_fields = ("query", "key", "value", "score", "key_limit", "offset")

    #: The longest query and value that the kernels hold in registers.
    MAX_HEAD_DIM: ClassVar[int] = 256

    @property
    def skips_keys(self) -> bool:
        return self.causal_offset is not None or self.key_limit is not None or self.offset is not None
