"""The sizes and integers that Dynamo has made symbolic, as run-time sizes."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves
from torch.utils._sympy import functions

from dynfuse.ir.bounded import call, lowest, require_values
from dynfuse.ir.ranges import Ranges
from dynfuse.ir.sizes import equal, is_symbolic, maximum, minimum

#: No tiling depends on an integer that is in no shape, so its ranges are wide.
_WIDE_ENDS = 1 << 30, 1 << 60
#: Each tensor of a cache has a symbol of its own. So many of one shape are no coincidence, and share a size.
_LEAST_ALIKE = 4
#: What a derived size is made of. Any other expression is a run-time size of its own.
_FOLDS: Mapping[type, Callable[[Any, Any], Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    **dict.fromkeys((functions.FloorDiv, functions.CleanDiv), operator.floordiv),
    **dict.fromkeys((functions.Mod, functions.PythonMod), operator.mod),
    **dict.fromkeys((sympy.Pow, functions.PowByNatural), operator.pow),
    functions.Max: maximum,
    functions.Min: minimum,
}


def _extreme(choose: Callable[..., Any], *numbers: Any) -> Any:
    """It is a float if either number is."""
    is_float = any(isinstance(lowest(each), float) for each in numbers)
    return choose(*(call("f64", each) if is_float else each for each in numbers))


_ON_RUN_TIME_SIZES: Mapping[Any, Callable[..., Any]] = {
    **{(each := getattr(operator, name)): each for name in "add sub mul truediv floordiv mod pow".split()},  # noqa: SIM905
    **{each: each for each in (operator.neg, operator.lt, operator.le, operator.gt, operator.ge)},
    **{each: each for each in (operator.abs, math.floor, math.ceil)},
    **dict.fromkeys((math.trunc, torch.sym_int), partial(call, "trunc")),
    round: lambda x, digits=None: call("round", x) if digits is None else round(float(x), digits),
    operator.eq: equal,
    operator.ne: lambda a, b: not equal(a, b),
    torch.sym_float: partial(call, "f64"),
    torch.sym_max: partial(_extreme, maximum),
    torch.sym_min: partial(_extreme, minimum),
    torch.sym_sum: lambda *terms: sum(tree_leaves(terms)),
    torch._sym_sqrt: partial(call, "sqrt"),  # type: ignore[attr-defined]
}

#: For each of Dynamo's sizes, its sign and the run-time size that is its magnitude.
Roles = Mapping[str, tuple[int, str]]


def calculated(function: Any, *numbers: Any, **named: Any) -> Any:
    """One of the Python functions that a graph applies to sizes."""
    if is_symbolic(numbers) and function in _ON_RUN_TIME_SIZES:
        return _ON_RUN_TIME_SIZES[function](*numbers)
    require_values(numbers)
    return function(*numbers, **named)


class Sizes:
    """Those of a graph's inputs."""

    def __init__(self, graph: fx.Graph) -> None:
        examples = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
        #: By an input's position, and its axis unless it is an integer.
        self._terms = {
            (position, axis): number.node.expr
            for position, example in enumerate(examples)
            for axis, number in _numbers(example)
            if isinstance(number, torch.SymInt) and not number.node.expr.is_number
        }
        places = {term: place for place, term in self._terms.items()}
        sources = [term for term in places if term.is_Symbol or not _is_derived(term, places)]
        self._names = {term: f"size_{number}" for number, term in enumerate(sources)}
        self._places = {name: places[term] for term, name in self._names.items()}
        tensors = tree_leaves([node.meta.get("val") for node in graph.nodes if sources])
        in_shapes = free_symbols([x.shape for x in tensors if isinstance(x, torch.Tensor)])
        self._ends = {
            name: _WIDE_ENDS for term, name in self._names.items() if term.free_symbols.isdisjoint(in_shapes)
        }
        self._positions = {position for position, _ in self._terms}

    def read(self, inputs: Sequence[Any]) -> tuple[Ranges, Roles]:
        """The ranges around a call's sizes, and what each of Dynamo's is in terms of them."""
        values, alike = {}, defaultdict[object, list[str]](list)
        for name, (position, axis) in self._places.items():
            x = inputs[position]
            values[name] = x if axis is None else x.shape[axis]
            alike[name if axis is None else (axis, x.shape)].append(name)
        roles = {
            name: (-1 if values[name] < 0 else 1, names[0] if len(names) >= _LEAST_ALIKE else name)
            for names in alike.values()
            for name in names
        }
        magnitudes = {name: abs(values[name]) for _, name in roles.values()}
        # Beyond the widest range, arithmetic would overflow 64 bits.
        alone = {name: (each - 1, each) for name, each in magnitudes.items() if each > _WIDE_ENDS[-1]}
        return Ranges.around(magnitudes, {**self._ends, **alone}), roles

    def is_ranged(self, position: int) -> bool:
        return position in self._positions

    def within(self, inputs: Sequence[Any], ranges: Ranges, roles: Roles) -> dict[int, Any]:
        """The shape or the value of each input that has run-time sizes, by its position."""

        def number(term: Any) -> Any:
            if name := self._names.get(term):
                sign, source = roles[name]
                return sign * ranges.sizes[source]
            return int(term) if term.is_Integer else reduce(_FOLDS[term.func], map(number, term.args))

        found = {at: list(getattr(inputs[at], "shape", ())) for at in self._positions}
        for (position, axis), term in self._terms.items():
            if axis is None:
                found[position] = number(term)
            else:
                found[position][axis] = number(term)
        return found


def _numbers(example: Any) -> Iterator[tuple[int | None, Any]]:
    return enumerate(example.shape) if isinstance(example, torch.Tensor) else iter([(None, example)])


def _is_derived(term: Any, given: Mapping[Any, object]) -> bool:
    """Whether it can be computed from other sizes that are given."""
    return term.func in _FOLDS and all(
        each.is_Integer or each in given or _is_derived(each, given) for each in term.args
    )
