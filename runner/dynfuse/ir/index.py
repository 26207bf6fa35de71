"""Integer index expressions that know their bounds.

An index is a constant plus a weighted sum of atoms. The bounds remove most divisions and remainders
that views introduce, prove vector accesses aligned, and tell when an offset needs 64 bits.
Any of its numbers may be a run-time size, and so may its bounds.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, cast

from dynfuse.ir.bounded import Bounded, at_most, divide, gcd, is_multiple, known_divisor, lowest, typical
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.sizes import minimum
from dynfuse.ir.terms import Term, TermT, rewrite, sorting_text


class Atom(Term):
    """A summand of an index. Rebuilding one gives an `Index`, since it may simplify to a sum."""

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        raise NotImplementedError

    @cached_property
    def text(self) -> str:
        """Orders the atoms of a sum, the same way in every process."""
        return sorting_text(self)


@dataclass(frozen=True, eq=False)
class Variable(Atom):
    name: str
    extent: int

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    def _variables(self) -> frozenset[str]:
        return frozenset([self.name])

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Quotient(Atom):
    """Like a remainder's, its operand is never negative, so C's division gives the floor."""

    operand: "Index"
    divisor: int

    def rebuilt(self, children: Sequence[Any]) -> "Index":
        return _quotient(children[0], self.divisor)

    @property
    def bounds(self) -> tuple[int, int]:
        return self.operand.low // self.divisor, self.operand.high // self.divisor

    def __repr__(self) -> str:
        return f"(({self.operand}) // {self.divisor})"


@dataclass(frozen=True, eq=False)
class Remainder(Atom):
    operand: "Index"
    modulus: int

    def rebuilt(self, children: Sequence[Any]) -> "Index":
        return _remainder(children[0], self.modulus)

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.modulus - 1

    def __repr__(self) -> str:
        return f"(({self.operand}) % {self.modulus})"


@dataclass(frozen=True, eq=False)
class Minimum(Atom):
    left: "Index"
    right: "Index"

    def rebuilt(self, children: Sequence[Any]) -> "Index":
        return least(*children)

    @property
    def bounds(self) -> tuple[int, int]:
        # Either is an upper bound, and the right one is the limit that callers mean.
        high = self.left.high if at_most(self.left.high, self.right.high) else self.right.high
        return minimum(self.left.low, self.right.low), high

    def __repr__(self) -> str:
        return f"min({self.left}, {self.right})"


@dataclass(frozen=True, eq=False)
class Index(Term):
    summands: tuple[tuple[Atom, int], ...]
    constant: int

    def _children(self) -> tuple[Term, ...]:
        return tuple(atom for atom, _ in self.summands)

    def rebuilt(self, children: Sequence[Any]) -> "Index":
        weights = (weight for _, weight in self.summands)
        return weighted_sum(zip(children, weights, strict=True), self.constant)

    @cached_property
    def low(self) -> int:
        return self.constant + sum(weight * atom.bounds[weight < 0] for atom, weight in self.summands)

    @cached_property
    def high(self) -> int:
        return self.constant + sum(weight * atom.bounds[weight > 0] for atom, weight in self.summands)

    @property
    def alignment(self) -> int:
        """A number that divides every value; 0 if the index is always 0."""
        return known_divisor(self.constant, *(weight for _, weight in self.summands))

    @property
    def atom(self) -> Atom | None:
        """The atom that this index consists of, if it is no more than that."""
        is_bare = len(self.summands) == 1 and self.summands[0][1] == 1 and self.constant == 0
        return self.summands[0][0] if is_bare else None

    def stride(self, name: str) -> int | None:
        """How far the index moves when a variable grows by one, or None if that varies."""
        found = [(atom, weight) for atom, weight in self.summands if name in atom.variables]
        if not all(isinstance(atom, Variable) for atom, _ in found):
            return None
        return sum(weight for _, weight in found)

    def clamped(self, low: int, high: int) -> "Index":
        return least(greatest(self, low), high)

    def __add__(self, other: "Index | int") -> "Index":
        if not isinstance(other, Term):
            return Index(self.summands, self.constant + _plain(other))
        return weighted_sum([(self, 1), (other, 1)])

    def __sub__(self, other: "Index | int") -> "Index":
        return weighted_sum([(self, 1), (other, -1)])

    def __rsub__(self, other: int) -> "Index":
        return weighted_sum([(self, -1)], other)

    def __mul__(self, factor: int) -> "Index":
        return weighted_sum([(self, factor)])

    def __neg__(self) -> "Index":
        return self * -1

    def __floordiv__(self, divisor: int) -> "Index":
        return _quotient(self, divisor)

    def __mod__(self, modulus: int) -> "Index":
        return _remainder(self, modulus)

    def __abs__(self) -> "Index":
        return greatest(self, -self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        parts = [atom.text if weight == 1 else f"{weight}*{atom.text}" for atom, weight in self.summands]
        return " + ".join([*parts, str(self.constant)] if self.constant != 0 or not parts else parts)


Indices = tuple[Index, ...]


def as_index(value: Index | Atom | int) -> Index:
    return value if isinstance(value, Index) else weighted_sum([(value, 1)])


@lru_cache(maxsize=4096)
def variable(name: str, extent: int) -> Index:
    """A variable that takes the values 0 to `extent` - 1."""
    return as_index(0 if at_most(extent, 1) else Variable(name, _plain(extent)))


def _plain(number: int) -> int:
    """Not one of NumPy's."""
    return number if isinstance(number, Bounded) else int(number)


def weighted_sum(parts: Iterable[tuple[Index | Atom | int, int]], constant: int = 0) -> Index:
    return _sum(tuple(parts), constant)


@lru_cache(maxsize=4096)
def _sum(parts: tuple[tuple[Index | Atom | int, int], ...], constant: int) -> Index:
    weights: dict[Atom, int] = {}
    for part, factor in parts:
        if isinstance(part, Index):
            constant += part.constant * factor
            for atom, weight in part.summands:
                weights[atom] = weights.get(atom, 0) + weight * factor
        elif isinstance(part, Atom):
            weights[part] = weights.get(part, 0) + factor
        else:
            constant += part * factor
    summands = sorted(
        ((atom, _plain(weight)) for atom, weight in weights.items() if weight != 0),
        key=lambda summand: (-abs(typical(summand[1])), summand[0].text),
    )
    return _rejoined(Index(tuple(summands), _plain(constant)))


@lru_cache(maxsize=4096)
def _rejoined(index: Index) -> Index:
    """Undo a split into digits: m * (x // m) + x % m is x, and likewise below a further remainder."""
    weights = dict(index.summands)
    for atom, weight in reversed(index.summands):
        if not isinstance(atom, Remainder) or len(weights) < 2:
            continue
        upper_weight = weight * atom.modulus
        upper = atom.operand // atom.modulus
        pairs = [(upper, atom.operand)]
        for other, other_weight in index.summands:
            if isinstance(other, Remainder) and other_weight == upper_weight:
                # The lower digit has dropped the multiples of its modulus from x's constant.
                carried = other.operand - upper
                carry = 0 if carried.summands else carried.constant
                joined = (atom.operand + carry * atom.modulus) % (atom.modulus * other.modulus)
                pairs.append(((upper + carry) % other.modulus, joined))
        for digits, whole in pairs:
            if digits.summands and all(weights.get(a) == w * upper_weight for a, w in digits.summands):
                parts = [(index, 1), (atom, -weight), (digits, -upper_weight), (whole, weight)]
                return weighted_sum(parts)  # type: ignore[arg-type]
    return index


def _split(index: Index, unit: int) -> tuple[Index, Index]:
    """(whole, rest) with index = unit * whole + rest, and rest's least value in [0, unit)."""
    rest = Index(tuple(each for each in index.summands if not is_multiple(each[1], unit)), index.constant)
    carry = _whole_units(rest.low, unit)
    parts = tuple((atom, weight // unit) for atom, weight in index.summands if is_multiple(weight, unit))
    whole = weighted_sum(parts, carry) if isinstance(unit, Bounded) else Index(parts, carry)
    return whole, Index(rest.summands, rest.constant - carry * unit)


def _whole_units(number: int, unit: int) -> int:
    """The floor of their quotient. With run-time sizes it may be less, so that it needs no division."""
    if not (isinstance(number, Bounded) or isinstance(unit, Bounded)):
        return number // unit
    whole, rest = divide(number, unit)
    return int(min(lowest(rest), 0) // lowest(unit)) + cast(int, whole)


def _is_below(index: Index, limit: int) -> bool:
    return at_most(index.high + 1, limit)


def _clean_split(index: Index, divisor: int) -> tuple[int, Index, Index] | None:
    """A factor of `divisor` at which `index` splits with no carry, and the two parts."""
    units = [gcd(weight, divisor) for _, weight in index.summands]
    for unit in sorted(dict.fromkeys([*units, gcd(*units)]), key=typical, reverse=True):
        if unit not in (0, 1):
            whole, rest = _split(index, unit)
            if _is_below(rest, unit):
                return unit, whole, rest
    return None


@lru_cache(maxsize=4096)
def _quotient(index: Index, divisor: int) -> Index:
    whole, rest = _split(index, divisor)
    if _is_below(rest, divisor):
        return whole
    if split := _clean_split(rest, divisor):
        unit, upper, _ = split
        return whole + upper // (divisor // unit)
    if isinstance(digit := rest.atom, Remainder) and is_multiple(digit.modulus, divisor):
        return whole + digit.operand // divisor % (digit.modulus // divisor)
    if isinstance(digit := rest.atom, Quotient):
        return whole + digit.operand // (digit.divisor * divisor)
    return whole + as_index(Quotient(rest, divisor))


@lru_cache(maxsize=4096)
def _remainder(index: Index, modulus: int) -> Index:
    _, rest = _split(index, modulus)
    if _is_below(rest, modulus):
        return rest
    if split := _clean_split(rest, modulus):
        unit, upper, lower = split
        return upper % (modulus // unit) * unit + lower
    for atom, weight in rest.summands:
        # It holds for other weights too, but under stacked views they would multiply past 64 bits.
        if isinstance(atom, Remainder) and weight in (1, -1) and is_multiple(atom.modulus, modulus):
            return weighted_sum([(rest, 1), (atom, -weight), (atom.operand, weight)]) % modulus
    return as_index(Remainder(rest, modulus))


@lru_cache(maxsize=4096)
def sign_equivalent(index: Index) -> Index:
    """A simpler index that is negative exactly when `index` is: 8 * i + lane - 64 becomes i - 8."""
    split = _clean_split(index, 0)
    return sign_equivalent(split[1]) if split else index


def least(left: Index | int, right: Index | int) -> Index:
    left, right = as_index(left), as_index(right)
    difference = left - right
    if at_most(difference.high, 0):
        return left
    return right if at_most(0, difference.low) else as_index(Minimum(left, right))


def greatest(left: Index | int, right: Index | int) -> Index:
    return -least(-left, -right)


def flatten(indices: Sequence[Index], shape: Shape) -> Index:
    """The row-major offset of an element."""
    return weighted_sum((index, math.prod(shape[axis + 1 :])) for axis, index in enumerate(indices))


def unflatten(offset: Index, shape: Shape) -> Indices:
    """The element at a row-major offset."""
    digits = [offset // math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple(digit % shape[axis] if axis else digit for axis, digit in enumerate(digits))


def substitute(root: TermT, values: Mapping[str, Index]) -> TermT:
    """Replace variables, all at once, by name."""
    if isinstance(root, Index | Atom):
        relevant = [(name, values[name]) for name in root.variables if name in values]
        return cast(TermT, _substituted_index(root, *relevant)) if relevant else root
    return rewrite(
        root,
        lambda term: substitute(term, values) if isinstance(term, Index) else term,
        enter=lambda term: not (isinstance(term, Index) or term.variables.isdisjoint(values)),
    )


@lru_cache(maxsize=4096)
def _substituted_index(index: Term, *pairs: tuple[str, Index]) -> Term:
    """Layers that differ only in their tensors have the same indices, so most of these are asked again."""
    values = dict(pairs)
    return rewrite(
        index,
        lambda term: values.get(term.name, term) if isinstance(term, Variable) else term,
        enter=lambda term: not term.variables.isdisjoint(values),
    )
