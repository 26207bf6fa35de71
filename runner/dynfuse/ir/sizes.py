"""Sizes that may be symbolic, so that one shape rule serves a spec and a front end that writes one.

Arithmetic and `<` work on them as on integers. `==` says only whether two are surely equal, and a branch on
an open condition raises `UndecidedError`. So a rule checks with `agree` and `may`, and chooses with `where`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from dynfuse.errors import SpecError


class UndecidedError(SpecError):
    """The answer needs the value of a symbolic size."""

    def __init__(self, subject: str) -> None:
        hint = "give that a size, as in 'dynfuse import --set batch=1'"
        super().__init__(f"{subject} cannot depend on a symbolic dimension; {hint}")


def _methods(function: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda a, *others: compute(function, a, *others), lambda b, a: compute(function, a, b)


class Symbolic:
    """A number that depends on sizes that aren't known yet: a front end's symbols, or a plan's `Bounded`."""

    def is_simple_size(self) -> bool:
        """Whether it is a short polynomial and never negative, and so worth keeping as a tensor's size."""
        raise NotImplementedError

    def apply(self, function: str, *numbers: Any) -> Any:
        """A spec's function of numbers, of which this is one. The result is plain if it can be."""
        raise NotImplementedError

    def may_hold(self) -> bool:
        """As a condition. The spec checks an open one, once the sizes are known."""
        return True

    def __bool__(self) -> bool:
        if isinstance(is_zero := equal(self, 0), Symbolic):
            raise UndecidedError("what it does")
        return not is_zero

    __add__, __radd__ = _methods("add")
    __sub__, __rsub__ = _methods("sub")
    __mul__, __rmul__ = _methods("mul")
    __truediv__, __rtruediv__ = _methods("div")
    __floordiv__, __rfloordiv__ = _methods("floor_div")
    __mod__, __rmod__ = _methods("mod")
    __lt__, __gt__ = _methods("lt")
    __le__, __ge__ = _methods("le")
    __neg__, __abs__, __ceil__ = (_methods(function)[0] for function in ("neg", "abs", "ceil"))


Scalar: TypeAlias = float | Symbolic
Size: TypeAlias = int | Symbolic


def is_symbolic(item: object) -> bool:
    """Whether a number, or anything in a list or a mapping of them, is."""
    item = list(item.values()) if isinstance(item, dict) else item
    return any(map(is_symbolic, item)) if isinstance(item, list | tuple) else isinstance(item, Symbolic)


def map_sizes(change: Callable[[Any], Any], item: Any) -> Any:
    """`item`, with each symbolic number changed, in lists and mappings too."""
    if isinstance(item, list | tuple):
        return getattr(item, "_make", type(item))(map_sizes(change, each) for each in item)
    if isinstance(item, dict):
        return {key: map_sizes(change, each) for key, each in item.items()}
    return change(item) if isinstance(item, Symbolic) else item


def compute(function: str, *numbers: Scalar, plain: Callable[..., Any] | None = None) -> Any:
    """`plain` does it where none of the numbers is symbolic."""
    for number in numbers:
        if isinstance(number, Symbolic):
            return number.apply(function, *numbers)
    assert plain
    return plain(*numbers)


def equal(a: Scalar, b: Scalar) -> Any:
    return a == b or compute("eq", a, b, plain=lambda *_: False)


def minimum(a: Scalar, b: Scalar) -> Any:
    return compute("minimum", a, b, plain=min)


def maximum(a: Scalar, b: Scalar) -> Any:
    return compute("maximum", a, b, plain=max)


def where(condition: Scalar, a: Scalar, b: Scalar) -> Any:
    if isinstance(condition, Symbolic):
        return a if a == b else compute("where", condition, a, b)
    return a if condition else b


def may(condition: object) -> bool:
    return condition.may_hold() if isinstance(condition, Symbolic) else bool(condition)


def agree(a: Any, b: Any) -> bool:
    """Whether two sizes, or two shapes, may be equal."""
    if isinstance(a, tuple):
        return a == b or (len(a) == len(b) and all(map(agree, a, b)))
    return may(equal(a, b))
