"""Let kernels that differ only in constant offsets, as those that read `past[$index]` do, be one kernel.

Each such offset becomes a scalar that the prepare stage stores.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

from dynfuse.fusion.groups import Group, Store
from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Load, Tensor, constant, lookup
from dynfuse.ir.index import Index, as_index
from dynfuse.ir.sizes import is_symbolic
from dynfuse.ir.terms import walk

#: A few copies build quickly, and each saves a load.
_FEWEST_COPIES = 4
#: Leaves room for the arguments that a kernel family adds.
_MOST_TENSORS = 48


class SharedOffsets:
    """`key` is equal for groups that have the same kernel."""

    def __init__(self, groups: Sequence[Group], key: Callable[[Group], str]) -> None:
        #: For each group that has a shared form, that form.
        self.shared: dict[Group, Group] = {}
        self._values: dict[Tensor, int] = {}
        alike: dict[Hashable, list[Group]] = defaultdict(list)
        for group in groups:
            tensors = tuple((load.tensor.shape, load.tensor.dtype) for load in group.loads)
            alike[group.stage, group.rows, group.columns, tensors].append(group)
        for candidates in filter(_are_many, alike.values()):
            # The first pass finds those that could share, so that the second frees no more than they need.
            sharing: dict[str, list[Group]] = defaultdict(list)
            for group, general in zip(candidates, self._generalized(candidates), strict=True):
                sharing[key(general)].append(group)
            for copies in filter(_are_many, sharing.values()):
                generals = list(self._generalized(copies))
                if len(generals[0].tensors) <= _MOST_TENSORS:
                    self.shared.update(zip(copies, generals, strict=True))

    @property
    def preparation(self) -> list[Group]:
        """Stores the offsets."""
        used = {
            each: None for group in self.shared.values() for each in group.tensors if each in self._values
        }
        stores = [Store(each, as_index(0), constant(self._values[each], DType.I64)) for each in used]
        batches = (stores[start : start + _MOST_TENSORS] for start in range(0, len(stores), _MOST_TENSORS))
        return [Group(Stage.PREPARE, (), 1, 1, None, (), tuple(each), {}) for each in batches]

    def _generalized(self, groups: list[Group]) -> Iterator[Group]:
        columns = list(map(_from_least, zip(*map(_constants, groups), strict=True)))
        varying = [each for each in dict.fromkeys(columns) if any(each)]

        def shift(distances: tuple[int, ...], member: int) -> Index:
            """From a member's own constant to one that it looks up."""
            if not any(distances):
                return as_index(0)
            step = math.gcd(*distances)
            steps = distances[member] // step
            scalar = Tensor(f"#offset{varying.index(distances)}={steps}", (), DType.I64)
            self._values[scalar] = steps
            return lookup(scalar.at(()), max(distances) // step + 1) * step - distances[member]

        for member, group in enumerate(groups):
            shifts = (shift(column, member) for column in columns)
            yield _shifted(group, {load: [next(shifts) for _ in load.indices] for load in group.loads})


def _constants(group: Group) -> tuple[int, ...]:
    return tuple(index.constant for load in group.loads for index in load.indices)


def _from_least(column: tuple[int, ...]) -> tuple[int, ...]:
    """All zeros if they differ by a run-time size, which the prepare stage can't store."""
    distances = [each - column[0] for each in column]
    if is_symbolic(distances):
        return (0,) * len(column)
    least = min(distances)
    return tuple(each - least for each in distances)


def _are_many(groups: list[Group]) -> bool:
    return len(groups) >= _FEWEST_COPIES and len(set(map(_constants, groups))) >= _FEWEST_COPIES


def _shifted(group: Group, shifts: dict[Load, list[Index]]) -> Group:
    def shifted(root: Expr) -> Expr:
        done: dict[object, Any] = {}
        for term in walk([root]):
            children = [done[child] for child in term.children]
            for axis, shift in enumerate(shifts[term] if isinstance(term, Load) else ()):
                children[axis] += shift
            done[term] = term if children == list(term.children) else term.rebuilt(children)
        return cast(Expr, done[root])

    return group.transformed(shifted)
