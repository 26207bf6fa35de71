"""A group: what one kernel computes.

Its domain is `rows` by `columns`, and its expressions are over the variables ROW and COLUMN. Only a group
with reductions has more than one column. In a group with an anchor, ROW is the offset in the anchor's result,
or in the side result that a store is the epilogue of. If the epilogue reduces, that offset is
ROW * columns + COLUMN.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from dynfuse.fusion.reasons import Reason
from dynfuse.graph.model import Graph, Operation, Stage
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import TRUE, Expr, Load, Put, Symbol, Tensor, loads, operation_count, with_tensors
from dynfuse.ir.footprint import elements_reached
from dynfuse.ir.index import Index, Variable, substitute
from dynfuse.ir.nodes import Anchor, Combiner
from dynfuse.ir.terms import walk

ROW = "row"
COLUMN = "column"
#: What an anchor's output is called, among its side results.
MAIN_RESULT = "result"
#: What a store follows if its value is a term for each element of the result, and it holds their sums over
#: runs of rows. Only its offset then runs over its own tensor.
COLUMN_SUMS = "column sums"


def anchor_result(dtype: DType, name: str = MAIN_RESULT) -> Symbol:
    """Stands for the element of one of an anchor's results, in that result's epilogue."""
    return Symbol(name, dtype.computed, frozenset([ROW]))


@dataclass(frozen=True)
class Store:
    tensor: Tensor
    offset: Index
    value: Expr
    #: Which of the anchor's results it is the epilogue of.
    follows: str = MAIN_RESULT

    @property
    def put(self) -> Put:
        """What is written, where, and whether. `offset` is only the element's place in the domain."""
        return self.value if isinstance(self.value, Put) else Put(self.value, self.offset, TRUE)

    @property
    def elements(self) -> int:
        """How many it writes, which may be only a part of its tensor."""
        return math.prod(term.extent for term in walk([self.offset]) if isinstance(term, Variable))


@dataclass(frozen=True)
class Reduction:
    """`body` combined along a row. Later expressions read it as `result`."""

    result: Symbol
    combiner: Combiner
    body: Expr


@dataclass(frozen=True, eq=False)
class Group:
    stage: Stage
    operations: tuple[Operation, ...]
    rows: int
    columns: int
    #: The node that the stores are an epilogue of.
    anchor: Anchor | None
    reductions: tuple[Reduction, ...]
    stores: tuple[Store, ...]
    #: For tensors that it reads from other groups, why the two are not one.
    boundaries: Mapping[str, Reason]

    @property
    def expressions(self) -> list[Expr]:
        anchored = self.anchor.expressions if self.anchor else []
        return [*anchored, *(each.body for each in self.reductions), *(each.value for each in self.stores)]

    @property
    def reduces_result(self) -> bool:
        """Whether its anchor's epilogue has reductions."""
        terms = walk(each.body for each in self.reductions)
        return self.anchor is not None and anchor_result(self.anchor.output.dtype) in terms

    @cached_property
    def overwritten(self) -> list[Tensor]:
        """The tensors whose elements it reads and then replaces."""
        places = {(store.tensor, store.offset) for store in self.stores}
        return [load.tensor for load in self.loads if (load.tensor, load.offset) in places]

    @property
    def column_sums(self) -> list[Store]:
        return [store for store in self.stores if store.follows == COLUMN_SUMS]

    @cached_property
    def loads(self) -> list[Load]:
        return loads(*self.expressions)

    @cached_property
    def tensors(self) -> list[Tensor]:
        """Those that it reads, then those that it writes."""
        return list(dict.fromkeys(each.tensor for each in (*self.loads, *self.stores)))  # type: ignore[attr-defined]

    @cached_property
    def bytes_moved(self) -> int:
        """Each tensor once, but no more of it than the kernel's loads can reach."""
        reads: dict[Tensor, list[Load]] = {}
        for load in self.loads:
            reads.setdefault(load.tensor, []).append(load)
        read = sum(elements_reached(loads) * tensor.dtype.itemsize for tensor, loads in reads.items())
        return read + self.bytes_stored

    @property
    def bytes_stored(self) -> int:
        return sum(each.elements * each.tensor.dtype.itemsize for each in self.stores)

    @property
    def flops(self) -> int:
        """Beside an anchor's, those of its epilogue are not counted."""
        if self.anchor:
            return self.anchor.flops
        return self.rows * self.columns * (operation_count(*self.expressions) + len(self.reductions))

    def transformed(self, change: Callable[[Expr], Expr]) -> "Group":
        return replace(
            self,
            anchor=self.anchor and self.anchor.transformed(change),
            reductions=tuple(replace(each, body=change(each.body)) for each in self.reductions),
            stores=tuple(replace(each, value=change(each.value)) for each in self.stores),
        )

    def substituted(self, values: Mapping[str, Index], rows: int, columns: int) -> "Group":
        """On another domain, in whose terms `values` gives ROW and COLUMN. It must have no anchor."""
        stores = tuple(replace(each, offset=substitute(each.offset, values)) for each in self.stores)
        moved = replace(self, rows=rows, columns=columns, stores=stores)
        return moved.transformed(lambda body: substitute(body, values))

    def renamed(self, rename: Callable[[Tensor], Tensor]) -> "Group":
        """The same computation, reading and writing other tensors."""
        stores = tuple(replace(each, tensor=rename(each.tensor)) for each in self.stores)
        return replace(self, stores=stores).transformed(lambda body: with_tensors(body, rename))


def constant_tensors(graph: Graph, groups: list[Group]) -> set[Tensor]:
    """The graph's constants, and what the prepare stage stores."""
    prepared = (store.tensor for group in groups if group.stage is Stage.PREPARE for store in group.stores)
    return {*prepared, *(graph.tensors[name] for name in graph.constants)}
