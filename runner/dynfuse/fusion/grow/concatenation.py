"""Write a concatenation's parts in place, so that no kernel copies them.

The concatenation is grouped as if it were a copy, which orders its readers after all its parts. Then the
copy is dropped, and each part becomes a range of the whole. So does a concatenation of adjacent parts of a
longer one, as in a DenseNet.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dynfuse.fusion.groups import Group, Store
from dynfuse.fusion.grow.partition import Partition
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.reasons import Reason
from dynfuse.graph.model import Operation, Stage
from dynfuse.ir.bounded import at_most, is_multiple, typical
from dynfuse.ir.expr import TRUE, Apply, Constant, Expr, Load, Tensor, replace_loads
from dynfuse.ir.index import Index, as_index, flatten, substitute, unflatten, variable
from dynfuse.ir.nodes import Map, axes
from dynfuse.ir.primitives import Primitive
from dynfuse.ops.rules import replaced
from dynfuse.ops.views import Concat


@dataclass(frozen=True)
class Home:
    """Where a tensor's elements are: in `whole`, from `start` on along `axis`."""

    whole: Tensor
    axis: int
    start: int

    def length_of(self, part: Tensor) -> int:
        return part.size * self.whole.shape[self.axis] // self.whole.size

    def indices(self, part: Tensor, offset: Index) -> tuple[Index, ...]:
        return self._shifted(unflatten(offset, self._shape_of(part)))

    def read(self, load: Load) -> Expr:
        if load.tensor.shape == self._shape_of(load.tensor):
            return self.whole.at(self._shifted(load.indices), load.mask)
        return self.whole.at(self.indices(load.tensor, load.offset), load.mask)

    def _shape_of(self, part: Tensor) -> tuple[int, ...]:
        return replaced(self.whole.shape, self.axis, self.length_of(part))

    def _shifted(self, at: tuple[Index, ...]) -> tuple[Index, ...]:
        return replaced(at, self.axis, at[self.axis] + self.start)


class Concatenations:
    """Those of a graph whose parts all come from kernels that would store them anyway."""

    def __init__(self, lowered: NodeGraph, partition: Partition) -> None:
        self._lowered = lowered
        #: For each concatenation, its axis and its parts, with nested ones flattened.
        joins: dict[Tensor, tuple[int, list[Tensor]]] = {}
        results = {
            name
            for domain in partition.domains
            if not isinstance(domain.seed, Map)
            for name in domain.members
        }
        #: Those that no epilogue can be, as of attention's gradients, and that a reduction would store too.
        self._of_several_results = {
            name
            for (_, name), reason in partition.refusals.items()
            if reason is Reason.SEVERAL_RESULTS and name in results and name in partition.stored
            if isinstance(lowered.origins[name].operator, Concat)
        }
        results -= self._of_several_results
        for name, node in lowered.nodes.items():
            origin = lowered.origins[name]
            if isinstance(origin.operator, Concat) and origin.stage is Stage.RUN and isinstance(node, Map):
                axis, direct = _parts_of(node)
                nested = {each: joins[each][1] for each in direct if each in joins and joins[each][0] == axis}
                parts = [part for each in direct for part in nested.get(each, [each])]
                if name not in results and 1 < len(set(parts)) == len(parts):
                    movable = (each.name in results and self._is_free(each) for each in parts)
                    joins |= {node.output: (axis, parts)} if all(movable) else {}

        self._homes: dict[Tensor, Home] = {}
        self._parts: dict[Tensor, list[Tensor]] = {}
        for joined in sorted(joins, key=lambda tensor: -typical(tensor.size)):
            self._place(joined, *joins[joined])

    def _is_free(self, tensor: Tensor) -> bool:
        """Whether nothing else decides where it is kept."""
        lowered = self._lowered
        return tensor.name not in lowered.stored and lowered.origins[tensor.name].stage is Stage.RUN

    def _place(self, joined: Tensor, axis: int, parts: list[Tensor]) -> None:
        first = home = self._homes.get(parts[0], Home(joined, axis, 0))
        wanted = {}
        for part in parts:
            wanted[part], home = home, replace(home, start=home.start + home.length_of(part))
        if self._homes.keys().isdisjoint(parts):
            self._homes |= wanted
        elif (
            wanted.items() <= self._homes.items()
            and joined.shape == replaced(first.whole.shape, first.axis, home.start - first.start)
            and axis == first.axis
            and self._is_free(joined)
        ):
            self._homes[joined] = first
        else:
            return
        self._parts[joined] = parts

    def kept_apart(self) -> NodeGraph:
        """The graph, with nothing fused across these concatenations. The same object if there are none."""
        lowered = self._lowered
        if not (joined := {each.name for each in self._parts} | self._of_several_results):
            return lowered
        barriers = dict.fromkeys(joined, Reason.CONCATENATED) | dict(lowered.barriers)
        stored = lowered.stored.union(barriers, (each.name for each in self._homes))
        return replace(lowered, stored=stored, barriers=barriers)

    def in_place(self, groups: list[Group]) -> list[Group]:
        if not self._parts:
            return groups
        joining: dict[Tensor, list[Operation]] = defaultdict(list)
        for joined, parts in self._parts.items():
            for part in parts:
                joining[part].append(self._lowered.origins[joined.name])
        return [moved for group in groups if (moved := self._moved(group, joining)).stores]

    def _moved(self, group: Group, joining: Mapping[Tensor, list[Operation]]) -> Group:
        homes = self._homes

        def moved(store: Store) -> Store:
            part = store.tensor
            if not (home := homes.get(part)):
                return store
            offset = flatten(home.indices(part, store.offset), home.whole.shape)
            return replace(
                store, tensor=replace(home.whole, made_for=part.made_for or part.name), offset=offset
            )

        def read(load: Load) -> Expr:
            return homes[load.tensor].read(load) if load.tensor in homes else load

        wholes = {homes[each.tensor].whole.name for each in group.loads if each.tensor in homes}
        joins = (operation for store in group.stores for operation in joining.get(store.tensor, ()))
        return replace(
            group,
            stores=tuple(moved(store) for store in group.stores if store.tensor not in self._parts),
            operations=(*group.operations, *joins),
            boundaries={**group.boundaries, **dict.fromkeys(wholes, Reason.CONCATENATED)},
        ).transformed(lambda body: replace_loads(body, read))


def _parts_of(node: Map) -> tuple[int, list[Tensor]]:
    """The axis, and the tensors that lie along it whole and in their own order; none if there are others."""
    whole = node.output
    for axis, extent in enumerate(whole.shape):
        name, parts, start = f"i{axis}", [], 0
        while at_most(start + 1, extent) and isinstance(
            first := _at(node.body, {name: as_index(start)}), Load
        ):
            if not is_multiple(first.tensor.size * extent, whole.size):
                break
            length = first.tensor.size * extent // whole.size
            shape, run = replaced(whole.shape, axis, length), variable(name, length) + start
            load = _at(node.body, {name: run})
            if not (
                isinstance(load, Load)
                and (load.mask, load.offset) == (TRUE, flatten(axes(shape), shape))
                and (load.tensor.size, load.tensor.dtype) == (math.prod(shape), whole.dtype)
            ):
                break
            parts.append(load.tensor)
            start += length
        if start == extent and len(parts) > 1:
            return axis, parts
    return 0, []


def _at(body: Expr, values: Mapping[str, Index]) -> Expr:
    """As `substitute`, but it spends no time on the many parts that these values rule out."""
    while isinstance(body, Apply) and body.primitive is Primitive.SELECT:
        condition, chosen, otherwise = body.operands
        if not isinstance(decided := substitute(condition, values), Constant):
            break
        body = chosen if decided is TRUE else otherwise
    return substitute(body, values)
