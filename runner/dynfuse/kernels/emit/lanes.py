"""Laying vectors along an axis, and placing a group's expressions at a template's variables."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dynfuse.fusion.groups import MAIN_RESULT, ROW, Group, Store
from dynfuse.ir.bounded import Bounded, highest, is_multiple, lowest, typical
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.expr import Expr, Symbol, Tensor, non_negative
from dynfuse.ir.index import Index, Variable, as_index, least, substitute, unflatten, variable
from dynfuse.ir.nodes import axis_names
from dynfuse.ir.sizes import minimum
from dynfuse.ir.terms import Term, rewrite
from dynfuse.kernels.emit.types import LANE
from dynfuse.target import Target


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def power_of_two_below(count: int) -> int:
    return 1 << count.bit_length() - 1


def even_side(extent: int, wanted: int, multiple: int) -> int:
    """A tile's side: the whole axis, or else a multiple that leaves little of the last tile idle."""
    side: int = minimum(extent, round_up(ceil_div(extent, ceil_div(extent, wanted)), multiple))
    return side


def longest_side(extent: int, wanted: int, multiple: int) -> int:
    """The most that `even_side` can be at run time."""
    if isinstance(extent, Bounded):
        return min(highest(extent), round_up(wanted, multiple))
    return even_side(extent, wanted, multiple)


@dataclass(frozen=True)
class Strips:
    """An axis cut into equal strips. If they don't divide it, the last one overlaps its neighbour."""

    extent: int
    size: int

    @property
    def count(self) -> int:
        return ceil_div(self.extent, self.size)

    def start(self, strip: Index) -> Index:
        """Strips past the end repeat the last, so that no load needs a guard."""
        if not is_multiple(self.extent, self.size):
            return least(strip * self.size, self.extent - self.size)
        return least(strip, self.count - 1) * self.size

    def lanes(self, strip: Index) -> Index:
        return self.start(strip) + variable(LANE, self.size)

    def exists(self, strip: Index) -> Expr:
        return non_negative(self.count - 1 - strip)

    def is_fresh(self, strip: Index, element: Index) -> Expr:
        """Whether no earlier strip covers this element of a strip."""
        return (
            self.exists(strip)
            if is_multiple(self.extent, self.size)
            else non_negative(element - strip * self.size)
        )


@dataclass(frozen=True)
class Rows:
    """A shape as the rows that run along one axis: `outer` by `inner` of them, each `length` long."""

    shape: Shape
    axis: int

    @property
    def outer(self) -> int:
        return math.prod(self.shape[: self.axis])

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    @property
    def inner(self) -> int:
        return math.prod(self.shape[self.axis + 1 :])

    def offset(self, outer: Index, position: Index, inner: Index) -> Index:
        return (outer * self.length + position) * self.inner + inner

    def element(self, body: Expr, outer: Index, position: Index, inner: Index) -> Expr:
        """A node's `body` at one position of one row."""
        before, after = self.shape[: self.axis], self.shape[self.axis + 1 :]
        indices = (*unflatten(outer, before), position, *unflatten(inner, after))
        return substitute(body, dict(zip(axis_names(len(indices)), indices, strict=True)))


def natural_width(tensors: Iterable[Tensor], target: Target, most: int = 8) -> int:
    """Lanes that make 16-byte accesses to the large tensors; on a CPU, always 16."""
    if target.is_cpu:
        return 16
    sizes = [(typical(tensor.size), tensor.dtype.itemsize) for tensor in tensors]
    largest, _ = max(sizes)
    return min(most, 16 // min(itemsize for size, itemsize in sizes if 4 * size >= largest))


def width_along(extent: int, limit: int, target: Target) -> int:
    """A GPU's vectors must be aligned, so they divide the axis. A CPU's only need to fit in it."""
    width = limit
    while width > lowest(extent) or not (target.is_cpu or is_multiple(extent, width)):
        width //= 2
    return width


def tight_width(extent: int) -> int:
    """A CPU's widest vector that fits in an axis, or half of it if the last would mostly be overlap."""
    width, extent = min(16, power_of_two_below(lowest(extent))), typical(extent)
    return 8 if width == 16 and 4 * round_up(extent, 16) > 5 * round_up(extent, 8) else width


def lanes_from(name: str, extent: int, width: int, is_aligned: bool) -> Index:
    """The elements of the vector that begins at a variable, which may be a known multiple of `width`."""
    first = variable(name, extent - width + 1)
    return (first // width * width if is_aligned else first) + variable(LANE, width)


def real_first_step(offset: Index, name: str) -> int:
    """How far an offset moves when one variable goes from 0 to 1, with the others at 0."""
    origin = dict.fromkeys(offset.variables, as_index(0))
    step = substitute(offset, origin | {name: as_index(1)}) - substitute(offset, origin)
    return step.high if step.summands else step.constant


def first_step(offset: Index, name: str) -> int:
    """With run-time sizes it is the typical step, which is 0 or 1 only if the real one always is."""
    distance = real_first_step(offset, name)
    return distance if isinstance(distance, int) else max(typical(distance), 2, key=abs)


def symbol(name: str, like: Expr, is_vector: bool) -> Symbol:
    return Symbol(name, like.dtype, frozenset([LANE] if is_vector else []))


def placed(root: Expr, values: Mapping[str, Index], replacements: Mapping[Expr, Expr]) -> Expr:
    """`root` with variables and symbols replaced."""

    def replace(term: Term) -> Term:
        if isinstance(term, Variable):
            return values.get(term.name, term)
        return replacements.get(term, term) if isinstance(term, Expr) else term

    return rewrite(root, replace)


def placed_store(store: Store, values: Mapping[str, Index], replacements: Mapping[Expr, Expr]) -> Store:
    return Store(store.tensor, substitute(store.offset, values), placed(store.value, values, replacements))


def stores_at(
    group: Group, row: Index, replacements: Mapping[Expr, Expr] | None = None, result: str = MAIN_RESULT
) -> list[Store]:
    """With an anchor, those in the epilogue of one of its results."""
    stores = (store for store in group.stores if store.follows == result)
    return [placed_store(store, {ROW: row}, replacements or {}) for store in stores]
