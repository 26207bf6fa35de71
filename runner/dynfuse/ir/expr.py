"""Scalar expressions: what one element of a tensor is, in terms of its indices.

An expression's dtype is never f16 or bf16: those are widened when loaded and rounded when stored.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np

from dynfuse.ir.bounded import Bounded, at_most
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.index import Atom, Index, Indices, as_index, flatten, sign_equivalent
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.terms import Term, rewrite, walk


class Expr(Term):
    """Python's arithmetic and bitwise operators build expressions; a number takes its partner's dtype."""

    dtype: DType

    def with_rounding(self, dtype: DType) -> "Expr | None":
        """This value rounded to f16 or bf16, if it can do that itself."""
        return None

    def __add__(self, other: "Operand") -> "Expr":
        return apply(Primitive.ADD, self, other)

    def __radd__(self, other: float) -> "Expr":
        return apply(Primitive.ADD, other, self)

    def __sub__(self, other: "Operand") -> "Expr":
        return apply(Primitive.SUB, self, other)

    def __rsub__(self, other: float) -> "Expr":
        return apply(Primitive.SUB, other, self)

    def __mul__(self, other: "Operand") -> "Expr":
        return apply(Primitive.MUL, self, other)

    def __rmul__(self, other: float) -> "Expr":
        return apply(Primitive.MUL, other, self)

    def __truediv__(self, other: "Operand") -> "Expr":
        return apply(Primitive.DIV, self, other)

    def __rtruediv__(self, other: float) -> "Expr":
        return apply(Primitive.DIV, other, self)

    def __neg__(self) -> "Expr":
        return apply(Primitive.NEG, self)

    def __abs__(self) -> "Expr":
        return apply(Primitive.ABS, self)

    def __lt__(self, other: "Operand") -> "Expr":
        return apply(Primitive.LT, self, other)

    def __le__(self, other: "Operand") -> "Expr":
        return apply(Primitive.LE, self, other)

    def __gt__(self, other: "Operand") -> "Expr":
        return apply(Primitive.LT, other, self)

    def __ge__(self, other: "Operand") -> "Expr":
        return apply(Primitive.LE, other, self)

    def __and__(self, other: "Operand") -> "Expr":
        return apply(Primitive.AND, self, other)

    def __or__(self, other: "Operand") -> "Expr":
        return apply(Primitive.OR, self, other)

    def __invert__(self) -> "Expr":
        return apply(Primitive.NOT, self)


Operand = Expr | float


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    dtype: DType
    #: Held as text, which tells -0.0 from 0.0 and makes NaN equal to itself.
    text: str

    @property
    def value(self) -> float:
        return float(self.text) if self.dtype.is_float else int(self.text)


@dataclass(frozen=True, eq=False)
class SizeValue(Expr):
    """A number that follows from the run-time sizes. The host computes it, and the kernel is given it."""

    number: Bounded
    dtype: DType


def constant(value: float, dtype: DType) -> Expr:
    dtype = dtype.computed
    if isinstance(value, Bounded):
        return constant(bool(value), dtype) if dtype is DType.BOOL else SizeValue(value, dtype)
    with np.errstate(over="ignore"):
        return Constant(dtype, repr(float(dtype.numpy.type(value)) if dtype.is_float else int(value)))


TRUE = constant(True, DType.BOOL)
FALSE = constant(False, DType.BOOL)


@dataclass(frozen=True, eq=False)
class Symbol(Expr):
    """A value that a kernel's template supplies, such as an accumulator."""

    name: str
    dtype: DType
    depends_on: frozenset[str]

    def _variables(self) -> frozenset[str]:
        return self.depends_on


@dataclass(frozen=True)
class Tensor:
    """A named array in row-major order."""

    name: str
    shape: Shape
    dtype: DType
    #: If fusion chose another memory order: for each of these axes, which of the spec's tensor it is.
    memory_order: tuple[int, ...] | None = field(default=None, repr=False)
    #: If a lowering made it: the spec's tensor that it is a step towards.
    made_for: str | None = field(default=None, repr=False, compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_sizes(self, change: Callable[[int], int]) -> "Tensor":
        return Tensor(self.name, tuple(map(change, self.shape)), self.dtype, self.memory_order, self.made_for)

    def at(self, indices: Sequence[Index | int], mask: Expr = TRUE) -> Expr:
        """One element. The indices must be in range wherever `mask` holds."""
        assert len(indices) == len(self.shape), f"{self} indexed with {indices}"
        if mask is FALSE or not self.size:
            return constant(0, self.dtype)
        return Load(self, tuple(as_index(index) for index in indices), mask)

    def broadcast_at(self, indices: Sequence[Index]) -> Expr:
        """The element that NumPy's broadcasting pairs with `indices` of a larger shape."""
        own = indices[len(indices) - len(self.shape) :]
        return self.at([0 if extent == 1 else index for index, extent in zip(own, self.shape, strict=True)])

    def padded_at(self, indices: Sequence[Index], fill: Operand) -> Expr:
        """One element, or `fill` where the indices are out of range."""
        inside = within(indices, self.shape)
        return select(inside, self.at(indices, inside), fill)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """Where the mask is false, memory is not touched and the value is unspecified."""

    tensor: Tensor
    indices: Indices
    mask: Expr

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.tensor.dtype.computed

    @cached_property
    def offset(self) -> Index:
        return flatten(self.indices, self.tensor.shape)

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return self.tensor.at(children[:-1], children[-1])


@dataclass(frozen=True, eq=False)
class IndexValue(Expr):
    index: Index
    dtype: DType

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return index_value(children[0], self.dtype)


@dataclass(frozen=True, eq=False)
class NonNegative(Expr):
    index: Index
    dtype = DType.BOOL

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return non_negative(children[0])


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    primitive: Primitive
    dtype: DType
    operands: tuple[Expr, ...]

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return _folded(self.primitive, self.dtype, tuple(children))


@dataclass(frozen=True, eq=False)
class Checked(Expr):
    """`value`; where `fault` holds, the run is reported as failed with `message`."""

    value: Expr
    fault: Expr
    message: str
    dtype: DType

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return checked(children[0], children[1], self.message)


@dataclass(frozen=True, eq=False)
class Put(Expr):
    """The whole of a store's value: `value` goes to `offset` instead, and only where `mask` holds."""

    value: Expr
    offset: Index
    mask: Expr

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.value.dtype

    def rebuilt(self, children: Sequence[Any]) -> Expr:
        return Put(*children)


@dataclass(frozen=True, eq=False)
class Lookup(Atom):
    """An index that comes from data, clamped so that it is always safe to read."""

    value: Expr
    extent: int

    def rebuilt(self, children: Sequence[Any]) -> Index:
        return lookup(children[0], self.extent)

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    def __repr__(self) -> str:
        reads = ", ".join(f"{load.tensor.name}[{load.offset}]" for load in loads(self.value))
        return f"lookup({reads}; {self.extent})"


def lookup(value: Expr, extent: int) -> Index:
    """An integer expression as an index below `extent`."""
    return as_index(0 if at_most(extent, 1) else Lookup(value, extent))


def checked(value: Expr, fault: Expr, message: str) -> Expr:
    return value if fault is FALSE else Checked(value, fault, message, value.dtype)


def index_value(index: Index, dtype: DType = DType.I64) -> Expr:
    """An index as a number of `dtype`, which must hold it."""
    return IndexValue(index, dtype.computed) if index.summands else constant(index.constant, dtype)


def non_negative(index: Index) -> Expr:
    if at_most(0, index.low):
        return TRUE
    return FALSE if at_most(index.high, -1) else NonNegative(sign_equivalent(index))


def within(indices: Sequence[Index], shape: Shape) -> Expr:
    """Whether `indices` name an element of `shape`. Tests that the bounds decide are left out."""
    tests = [
        non_negative(margin)
        for index, extent in zip(indices, shape, strict=True)
        for margin in (index, extent - 1 - index)
    ]
    return reduce(Expr.__and__, tests, TRUE) if 0 not in shape else FALSE


def apply(primitive: Primitive, *operands: Operand) -> Expr:
    """A primitive on operands of one dtype, at least one of which is an expression."""
    same = _same_dtype(operands)
    return _folded(primitive, DType.BOOL if primitive.is_predicate else same[0].dtype, same)


def select(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    branches = _same_dtype((chosen, otherwise))
    return _folded(Primitive.SELECT, branches[0].dtype, (condition, *branches))


def cast(value: Expr, dtype: DType, wrap: bool = False) -> Expr:
    """Convert, rounding to f16 and bf16 too. Integers saturate unless `wrap`; NaN gives the integer 0."""
    if dtype.is_half:
        source = value if value.dtype is DType.F64 else cast(value, DType.F32)
        rounding = Primitive.ROUND_TO_F16 if dtype is DType.F16 else Primitive.ROUND_TO_BF16
        return _folded(rounding, DType.F32, (source,))
    if dtype is value.dtype:
        return value
    if dtype is DType.BOOL:
        return apply(Primitive.NE, value, 0)
    wraps = wrap and dtype.is_integer and value.dtype.is_integer
    return _folded(Primitive.WRAP if wraps else Primitive.CONVERT, dtype, (value,))


def to_bits(value: Expr, dtype: DType) -> Expr:
    """The unsigned integer that a float is stored as in a tensor of `dtype`."""
    return Apply(_bitcast(dtype), dtype.unsigned, (value,))


def from_bits(bits: Expr, dtype: DType) -> Expr:
    return Apply(_bitcast(dtype), dtype.computed, (bits,))


def _bitcast(dtype: DType) -> Primitive:
    return Primitive(f"bitcast_{dtype}") if dtype.is_half else Primitive.BITCAST


def loads(*roots: Term) -> list[Load]:
    return [term for term in walk(roots) if isinstance(term, Load)]


def operation_count(*roots: Expr) -> int:
    """How many distinct primitives they apply."""
    return sum(isinstance(term, Apply) for term in walk(roots))


def instruction_count(*roots: Term) -> int:
    """Roughly what one evaluation costs."""
    counts = (
        term.primitive.cost if isinstance(term, Apply) else isinstance(term, Load) for term in walk(roots)
    )
    return sum(counts)


def statement_count(*roots: Term) -> int:
    """Roughly how long the source is, with its index arithmetic.

    A lookup counts as many: it is written out for each lane, and nests whatever computes its index.
    """
    return sum(
        50 if isinstance(term, Lookup) else isinstance(term, Apply | Load | Atom) for term in walk(roots)
    )


def run_time_sizes(*roots: Term | int) -> list[Bounded]:
    """Those that are among the roots, or in any term of them."""
    numbers: list[object] = list(roots)
    for term in walk(root for root in roots if isinstance(root, Term)):
        numbers += (getattr(term, name) for name in term.__match_args__)
        numbers += (weight for _, weight in term.summands) if isinstance(term, Index) else ()
        numbers += term.tensor.shape if isinstance(term, Load) else ()
    return [each for each in numbers if isinstance(each, Bounded)]


def looks_up(*roots: Term) -> bool:
    """Whether an index depends on data."""
    return any(isinstance(term, Lookup) for term in walk(roots))


def may_fault(*roots: Term) -> bool:
    return any(isinstance(term, Checked) for term in walk(roots))


def replace_loads(root: Expr, replace: Callable[[Load], Expr]) -> Expr:
    return rewrite(root, lambda term: replace(term) if isinstance(term, Load) else term)


def swapped(root: Expr, old: Expr, new: Expr) -> Expr:
    return rewrite(root, lambda term: new if term is old else term)


def with_tensors(root: Expr, replace: Callable[[Tensor], Tensor]) -> Expr:
    """`root`, reading the same elements of other tensors."""
    return replace_loads(root, lambda load: replace(load.tensor).at(load.indices, load.mask))


def masked(root: Expr, mask: Expr) -> Expr:
    """`root`, made to touch no memory and report no fault where `mask` is false."""

    def restrict(term: Term) -> Term:
        if isinstance(term, Load):
            return term.tensor.at(term.indices, term.mask & mask)
        return checked(term.value, term.fault & mask, term.message) if isinstance(term, Checked) else term

    return root if mask is TRUE else rewrite(root, restrict)


def plain_load(root: Expr, any_fill: bool = False) -> Load | None:
    """The load that `root` consists of, if it is only that, with zeros (or any constant) as padding."""
    conditions: set[Expr] = set()
    while isinstance(root, Apply) and root.primitive is Primitive.SELECT:
        condition, root, fill = root.operands
        if not (isinstance(fill, Constant) and (any_fill or fill is constant(0, fill.dtype))):
            return None
        conditions.update(conjuncts(condition))
    return root if isinstance(root, Load) and conditions == set(conjuncts(root.mask)) else None


def is_conjunction(term: Term) -> bool:
    return isinstance(term, Apply) and term.primitive is Primitive.AND and term.dtype is DType.BOOL


def conjuncts(condition: Expr) -> list[Expr]:
    terms = walk([condition], enter=is_conjunction)
    return [
        term for term in terms if isinstance(term, Expr) and not is_conjunction(term) and term is not TRUE
    ]


def _same_dtype(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    return tuple(operand if isinstance(operand, Expr) else constant(operand, dtype) for operand in operands)


_ROUNDINGS = {Primitive.ROUND_TO_F16: DType.F16, Primitive.ROUND_TO_BF16: DType.BF16}


def _folded(primitive: Primitive, dtype: DType, operands: tuple[Expr, ...]) -> Expr:
    """Fold the logic of masks, which bounds often decide. Arithmetic is left to the device's compiler."""
    first, last = operands[0], operands[-1]
    if primitive is Primitive.SELECT and isinstance(first, Constant):
        return operands[1] if first is TRUE else last
    if primitive in _ROUNDINGS and isinstance(first, Apply) and first.primitive is primitive:
        return first
    if primitive in _ROUNDINGS and (rounded := first.with_rounding(_ROUNDINGS[primitive])):
        return rounded
    if primitive is Primitive.NOT and first in (TRUE, FALSE):
        return FALSE if first is TRUE else TRUE
    if dtype is DType.BOOL and primitive in (Primitive.AND, Primitive.OR):
        neutral = TRUE if primitive is Primitive.AND else FALSE
        for one, other in ((first, last), (last, first)):
            if isinstance(one, Constant) or one is other:
                return other if one is neutral else one
    return Apply(primitive, dtype, operands)
