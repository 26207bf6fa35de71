"""Weights that are inputs, since they may change between runs. What is made of them is made in every run.

A kernel reads such a weight where it is, unless packing it repays the copy. The many small packings and
folded norms go first, in a few launches, which a GPU runs beside the first layers.
"""

from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace

from dynfuse.fusion.groups import Group
from dynfuse.fusion.passes import most_tensors
from dynfuse.graph.model import Stage
from dynfuse.ir.expr import Put, run_time_sizes
from dynfuse.kernels.families import families_of
from dynfuse.plan.model import Kernel
from dynfuse.target import Target

#: Work on weights goes first if it moves no more bytes than these. A CPU overlaps nothing, and would rather
#: find a packed weight still in its cache.
_MOST_EARLY_BYTES, _MOST_EARLY_BYTES_ON_A_CPU = 32 << 20, 64 << 10
#: The first launch moves this much, so that the first layer need not wait long. Each next one is larger.
_FIRST_LAUNCH_BYTES, _GROWTH = 1 << 20, 8


def made_of_weights(groups: Sequence[Group], live: AbstractSet[str], constants: AbstractSet[str]) -> set[str]:
    """The live weights, and what the run stage stores that depends on no other input."""
    found = set(live)
    for group in groups:
        if _makes_weights(group, found, constants):
            found.update(store.tensor.name for store in group.stores)
    return found


def worth_packing(group: Group, weights: AbstractSet[str], target: Target) -> set[str]:
    """The `weights` that a group's family may treat as constants."""
    read = {load.tensor.name for load in group.loads} & weights
    return read and read - families_of(group).not_worth_packing(group, target)


class EarlyWork:
    """Collects the maps that need nothing but weights, to be launched together before the other kernels."""

    def __init__(self, live: AbstractSet[str], constants: AbstractSet[str], target: Target) -> None:
        self._constants, self._target = constants, target
        #: For each tensor, how many of these maps lie between it and the weights.
        self._depths = dict.fromkeys(live, 0)
        self._groups: dict[Group, int] = {}

    def take(self, group: Group) -> bool:
        """False if the group must stay in its place."""
        most = _MOST_EARLY_BYTES_ON_A_CPU if self._target.is_cpu else _MOST_EARLY_BYTES
        is_map = group.stage is Stage.RUN and not (group.anchor or group.reductions)
        if (
            not (is_map and _makes_weights(group, self._depths.keys(), self._constants))
            or group.bytes_moved > most
        ):
            return False
        self._groups[group] = depth = 1 + max(self._depths.get(load.tensor.name, 0) for load in group.loads)
        self._depths.update((store.tensor.name, depth) for store in group.stores)
        return True

    def launches(self, others: Sequence[Kernel]) -> Iterator[Group]:
        """In an order that they can run in, and with what the first of the `others` need first."""
        first_uses = {name: at for at, each in reversed(list(enumerate(others))) for name in each.arguments}

        def urgency(group: Group) -> int:
            return min(first_uses.get(store.tensor.name, 0) for store in group.stores)

        for depth in sorted(set(self._groups.values())):
            level = [group for group, own in self._groups.items() if own == depth]
            yield from map(_joined, self._batches(sorted(level, key=urgency)))

    def _batches(self, groups: list[Group]) -> Iterator[list[Group]]:
        batch: list[Group] = []
        tensors = nbytes = 0
        most_bytes = _FIRST_LAUNCH_BYTES
        for group in groups:
            if batch and (tensors + len(group.tensors) > most_tensors(self._target) or nbytes > most_bytes):
                yield batch
                batch, tensors, nbytes, most_bytes = [], 0, 0, most_bytes * _GROWTH
            batch.append(group)
            tensors, nbytes = tensors + len(group.tensors), nbytes + group.bytes_moved
        yield batch


def _makes_weights(group: Group, weights: AbstractSet[str], constants: AbstractSet[str]) -> bool:
    varying = {load.tensor.name for load in group.loads} - constants
    if not (varying and varying <= weights) or run_time_sizes(group.rows, group.columns, *group.expressions):
        return False
    return _fills_its_tensors(group)


def _fills_its_tensors(group: Group) -> bool:
    """The other parts of a concatenation come from other kernels, which may read any input."""
    missing = {store.tensor: store.tensor.size for store in group.stores}
    for store in group.stores:
        missing[store.tensor] -= 0 if isinstance(store.value, Put) else store.elements
    return all(each == 0 for each in missing.values())


def _joined(maps: Sequence[Group]) -> Group:
    return replace(
        maps[0],
        operations=tuple(operation for each in maps for operation in each.operations),
        rows=max(each.rows for each in maps),
        stores=tuple(store for each in maps for store in each.stores),
        boundaries={},
    )
