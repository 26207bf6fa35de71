"""What indices and expressions share: interning, and traversal without recursion."""

import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, ClassVar, TypeVar, cast

_LONGEST_TEXT = 200


def sorting_text(term: object, mark: str = "") -> str:
    """Its `repr`, or a hash of that: nested terms repeat their operands, so it can grow exponentially."""
    text = repr(term)
    return text if len(text) <= _LONGEST_TEXT else f"{mark}<{hashlib.sha256(text.encode()).hexdigest()[:16]}>"


class Interning(type):
    """Equal arguments give the same object, so comparing and hashing terms takes constant time."""

    _instances: ClassVar[MutableMapping[tuple[Any, ...], Any]] = weakref.WeakValueDictionary()
    _lock = threading.RLock()

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        if (term := cls._instances.get(key)) is not None:
            return term
        term = super().__call__(*fields)
        with cls._lock:  # Another thread may have made it meanwhile.
            return cls._instances.setdefault(key, term)


class Term(metaclass=Interning):
    """An immutable node of an index or of a scalar expression."""

    #: A subclass is a dataclass, and these are its fields.
    __match_args__: ClassVar[tuple[str, ...]]
    #: The terms in its fields, in order.
    children: tuple["Term", ...]
    #: The names of the index variables that the value depends on.
    variables: frozenset[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "children", self._children())
        object.__setattr__(self, "variables", self._variables())

    def _children(self) -> tuple["Term", ...]:
        """A field that is a tuple holds only terms."""
        found: list[Term] = []
        for name in self.__match_args__:
            value = getattr(self, name)
            if isinstance(value, tuple):
                found += value
            elif isinstance(value, Term):
                found.append(value)
        return tuple(found)

    def _variables(self) -> frozenset[str]:
        return frozenset().union(*[child.variables for child in self.children])

    def rebuilt(self, children: Sequence[Any]) -> "Term":
        """This term over other children, simplified."""
        return self


TermT = TypeVar("TermT", bound=Term)


def walk(roots: Iterable[Term], enter: Callable[[Term], bool] = lambda term: True) -> Iterator[Term]:
    """Each distinct term once, children first. The children of a term that `enter` refuses are skipped."""
    seen: set[Term] = set()
    # Each term that has been entered, with those of its siblings that are still to come.
    stack: list[tuple[Term, Iterator[Term]]] = []
    terms = iter(roots)
    while True:
        for term in terms:
            if term in seen:
                continue
            seen.add(term)
            if term.children and enter(term):
                stack.append((term, terms))
                terms = iter(term.children)
                break
            yield term
        else:
            if not stack:
                return
            term, terms = stack.pop()
            yield term


def rewrite(
    root: TermT,
    replace: Callable[[Term], Term],
    enter: Callable[[Term], bool] = lambda term: True,
) -> TermT:
    """Rebuild `root` from the leaves up, passing every rebuilt term through `replace`."""
    done: dict[Term, Term] = {}
    for term in walk([root], enter):
        old = term.children
        new = tuple(map(done.get, old, old))
        done[term] = replace(term if new == old else term.rebuilt(new))
    return cast(TermT, done[root])
