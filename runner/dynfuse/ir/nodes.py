"""What every operator lowers to: maps, reductions, and anchors, whose kinds are in `anchors`.

A node defines one tensor by expressions over index variables: `i0`, `i1`, ... run over the tensor's
axes, and `r0`, `r1`, ... over whatever the node sums or searches.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import StrEnum, auto
from functools import cached_property, reduce
from typing import ClassVar, NamedTuple, Self

from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import Expr, Load, Tensor, apply, constant, loads
from dynfuse.ir.index import Indices, as_index, substitute, unflatten, variable
from dynfuse.ir.primitives import Primitive


def axis_names(rank: int, prefix: str = "i") -> list[str]:
    return [f"{prefix}{axis}" for axis in range(rank)]


def axes(shape: Shape, prefix: str = "i") -> Indices:
    return tuple(map(variable, axis_names(len(shape), prefix), shape))


def each_term(body: Expr, extents: Shape) -> list[Expr]:
    """`body` at every value of the reduced indices."""
    names = axis_names(len(extents), "r")
    positions = (unflatten(as_index(term), extents) for term in range(math.prod(extents)))
    return [substitute(body, dict(zip(names, position, strict=True))) for position in positions]


#: See `Anchor.sums_columns`.
SUMMED_ROWS = 64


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


class Evaluation(NamedTuple):
    """What it costs to compute one of an expression's loads in the kernel, as a prologue."""

    expression: Expr
    #: How often the kernel evaluates the expression.
    times: int
    #: The instructions that a computed load costs each time, beside its own.
    overhead: int = 0


class Problem(NamedTuple):
    """What a tuning knows a kernel by. Users keep these words, so they are permanent."""

    kind: str
    sizes: Mapping[str, object]
    #: Each has its expressions, and by name the variables of the axes that it may be contiguous along.
    operands: Mapping[str, tuple[Sequence[Expr], Mapping[str, str]]]


@dataclass(frozen=True, eq=False)
class Node:
    """Its properties are the rules by which fusion treats it. A kind overrides those that don't suit it."""

    output: Tensor

    #: Its result has one efficient order in memory, which the tensors that are computed from it keep.
    sets_memory_order: ClassVar[bool] = False
    #: Its output's axes mean nothing special, and so may be put in any order.
    takes_any_memory_order: ClassVar[bool] = False
    #: With no more `terms` than this, it may be replaced by a map of `unrolled`.
    most_unrolled_terms: ClassVar[int] = 0

    @property
    def expressions(self) -> list[Expr]:
        return list(self._expressions().values())

    def _expressions(self) -> dict[str, Expr]:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {name: value for name, value in values if isinstance(value, Expr)}

    @cached_property
    def loads(self) -> list[Load]:
        return loads(*self.expressions)

    @cached_property
    def inputs(self) -> list[str]:
        """The names of the tensors that it reads, each once."""
        return list(dict.fromkeys(load.tensor.name for load in self.loads))

    def transformed(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, **{name: change(body) for name, body in self._expressions().items()})  # type: ignore[arg-type]

    @property
    def terms(self) -> int:
        """How many values it combines into each result."""
        return 1

    @property
    def is_selection(self) -> bool:
        """Whether it combines values by choosing one of them."""
        return False

    @property
    def evaluations(self) -> list[Evaluation]:
        return [Evaluation(body, self.output.size * self.terms) for body in self.expressions]

    def evaluations_reading(self, tensor: Tensor) -> Iterator[Evaluation]:
        """One for each distinct load of `tensor`."""
        for each in self.evaluations:
            yield from (each for load in loads(each.expression) if load.tensor == tensor)

    def unrolled(self) -> Expr:
        """One result, with all its terms written out."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Map(Node):
    """output[i] = body(i). A view is a map whose body only loads."""

    body: Expr

    takes_any_memory_order = True


@dataclass(frozen=True, eq=False)
class Combination(Node):
    """output[i] = body(i, r), combined over every r in `extents`."""

    body: Expr
    extents: Shape
    combiner: Combiner

    takes_any_memory_order = True

    @property
    def terms(self) -> int:
        return math.prod(self.extents)

    @property
    def is_selection(self) -> bool:
        return self.combiner in (Combiner.MAX, Combiner.MIN)


@dataclass(frozen=True, eq=False)
class Reduce(Combination):
    """A combination whose terms are the columns of a group, so that maps and other reductions can join it."""

    #: One point's coordinates stay in registers.
    most_unrolled_terms = 32

    def unrolled(self) -> Expr:
        return reduce(self.combiner.combine, each_term(self.body, self.extents))


@dataclass(frozen=True, eq=False)
class Anchor(Node, ABC):
    """A node with a main loop of its own. Maps can join it, as prologues of its loads and as its epilogue."""

    #: Its group's stores are in no special order, so more may be added once the group is made.
    takes_later_stores: ClassVar[bool] = True

    @property
    @abstractmethod
    def flops(self) -> int:
        """A multiply-add is two."""

    @property
    @abstractmethod
    def problem(self) -> Problem: ...

    @property
    def work_varies(self) -> bool:
        """Whether data decides how much of its `flops` it does."""
        return False

    @property
    def may_skip_loads(self) -> bool:
        """Whether it may leave out some of its expressions' indices, where a prologue would miss a fault."""
        return False

    @property
    def matrix_dtype(self) -> DType | None:
        """If it multiplies tiles of matrices, as tensor cores can, the type of their elements."""
        return None

    @property
    def multiplies_codes(self) -> bool:
        """Whether its operands are 8-bit codes, which some tensor cores take whatever `matrix_dtype` is."""
        return False

    @property
    def may_use_tf32(self) -> bool:
        return False

    @property
    def stores_once(self) -> bool:
        """Whether the families that suit it never repeat an element's epilogue, as overlapping tiles do."""
        return False

    @property
    def sums_columns(self) -> bool:
        """Whether, on tensor cores, its epilogue can sum runs of `SUMMED_ROWS` down its result's columns."""
        return False

    def reducible_columns(self, widest_tile: int, compute_units: int, tf32: bool) -> list[int]:
        """The lengths of the runs of adjacent results that its epilogue can reduce, the best first."""
        return []


@dataclass(frozen=True, eq=False)
class SideResult(Node):
    """A further result of an anchor's main loop, with a shape and an epilogue of its own.

    If nothing reads it, it dies like any other node, and the anchor's kernel doesn't compute it.
    """

    #: A load of the anchor's output. It only makes this node depend on the anchor.
    anchor: Expr
    #: What the anchor's kind calls this result.
    name: str
