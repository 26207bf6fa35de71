"""Recompute a group of maps inside its readers, where that is cheaper than storing it.

Costs are in bytes of memory traffic. Only distinct (tensor, index) loads count, since equal ones are shared.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

from dynfuse.fusion.dependencies import Dependencies
from dynfuse.fusion.groups import COLUMN, ROW, Group, Store
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.reasons import Reason
from dynfuse.fusion.recompute.single_values import compared_tensors, is_reproducible
from dynfuse.ir.bounded import typical
from dynfuse.ir.codes import quantizes
from dynfuse.ir.digits import invert
from dynfuse.ir.expr import (
    TRUE,
    Expr,
    Load,
    Put,
    Tensor,
    cast,
    instruction_count,
    loads,
    masked,
    may_fault,
    replace_loads,
    statement_count,
)
from dynfuse.ir.footprint import reads_everything
from dynfuse.ir.index import flatten, substitute
from dynfuse.ir.nodes import Evaluation, axes, axis_names
from dynfuse.ir.terms import walk

INSTRUCTIONS_PER_BYTE = 10
#: How far inlining may grow a kernel's source.
_MOST_INSTRUCTIONS = 1000
#: A masked load is a branch, or one for each lane, and compilers take quadratic time over those.
_MOST_LOADS = 96
#: An address is simplified again at each inlining, so a long one would make planning quadratic.
_LONGEST_ADDRESS = 120
#: However small a tensor is, each reader waits while it is computed, as every layer would for a cosine.
_MANY_READERS, _FEW_INSTRUCTIONS = 4, 24


def inline_prologues(
    lowered: NodeGraph, groups: list[Group], max_tensors: int, launch_bytes: int
) -> list[Group]:
    groups, compared = list(groups), compared_tensors(lowered)
    limits = max_tensors, launch_bytes
    readers = Dependencies(groups).readers

    for position, group in enumerate(groups):
        if group.anchor or group.reductions:
            continue
        kept, originals = [], group.stores
        group = replace(group, stores=tuple(_as_stored(each, compared) for each in originals))
        # A group's stores have terms in common, so they are counted together.
        fragile = [
            each
            for each in group.stores
            if each.tensor.name in compared and not is_reproducible(each.tensor, each.value)
        ]
        evaluations = sum(
            load.tensor == store.tensor
            for store in fragile
            for reader in readers[store.tensor.name]
            for load in groups[reader].loads
        )
        positions_of = {store.tensor: sorted(readers[store.tensor.name]) for store in group.stores}
        fixed = [
            store
            for store in group.stores
            if store.tensor.name in lowered.stored
            or any(groups[each].stage is not group.stage for each in positions_of[store.tensor])
        ]
        staying = fixed + [
            store
            for store in group.stores
            if len(group.stores) > 1
            and store not in fixed
            and _objection(group, store, [groups[each] for each in positions_of[store.tensor]], [], *limits)
        ]
        for store, original in zip(group.stores, originals, strict=True):
            name, positions = store.tensor.name, positions_of[store.tensor]
            others = [each for each in staying if each is not store]
            if store in fixed:
                kept.append(original)
            elif reason := (
                Reason.COMPARED
                if evaluations > 1 and store in fragile
                else _objection(group, store, [groups[each] for each in positions], others, *limits)
            ):
                kept.append(original)
                for each in positions:
                    groups[each] = replace(groups[each], boundaries={**groups[each].boundaries, name: reason})
            else:
                for each in positions:
                    groups[each] = with_prologue(groups[each], group, store)
                for load in loads(store.value):
                    readers[load.tensor.name].update(positions)
        groups[position] = replace(group, stores=tuple(kept))
    return [group for group in groups if group.stores]


def _as_stored(store: Store, compared: Container[str]) -> Store:
    """With the rounding that memory would do, if that gives a tensor that is compared a single value."""
    tensor = store.tensor
    if tensor.name not in compared or isinstance(store.value, Put) or is_reproducible(tensor, store.value):
        return store
    rounded = cast(store.value, tensor.dtype)
    return replace(store, value=rounded) if is_reproducible(tensor, rounded) else store


def with_prologue(reader: Group, producer: Group, store: Store) -> Group:
    makes_codes = any(map(quantizes, walk([store.value])))

    def recompute(load: Load) -> Expr:
        if load.tensor != store.tensor:
            return load
        # Padding's indices leave their ranges, which would keep the offset's divisions from cancelling.
        # Other prologues keep those divisions, since the keys of tunings in format 1 hash them.
        shape, is_padded = load.tensor.shape, makes_codes and load.mask is not TRUE
        row = invert(store.offset, producer.rows, flatten(axes(shape), shape) if is_padded else load.offset)
        assert row is not None
        value = substitute(store.value, {ROW: row})
        if is_padded:
            value = substitute(value, dict(zip(axis_names(len(shape)), load.indices, strict=True)))
        return masked(value, load.mask)

    return replace(
        reader.transformed(lambda body: replace_loads(body, recompute)),
        boundaries={**producer.boundaries, **reader.boundaries},
    )


def _objection(
    producer: Group,
    store: Store,
    readers: list[Group],
    staying: list[Store],
    max_tensors: int,
    launch_bytes: int,
) -> Reason | None:
    """`staying` are the producer's other stores that need its kernel in any case."""
    tensor, sources = store.tensor, {load.tensor for load in loads(store.value)}
    if invert(store.offset, producer.rows, store.offset) is None:
        return Reason.OTHER_ORDER
    if may_fault(store.value) and not any(_reads_all_of(reader, tensor) for reader in readers):
        return Reason.INDICES_CHECKED
    if any(statement_count(load.offset) > _LONGEST_ADDRESS for load in loads(store.value)):
        return Reason.TOO_LONG
    multiplied = (each.anchor for each in readers if each.anchor and each.anchor.multiplies_codes)
    if any(tensor.name in each.inputs for each in multiplied) and any(map(quantizes, walk([store.value]))):
        return Reason.MULTIPLIED
    instructions = instruction_count(store.value)
    if len(readers) > _MANY_READERS and instructions > _FEW_INSTRUCTIONS:
        return Reason.COSTLY
    size, nbytes = typical(tensor.size), typical(tensor.nbytes)

    def source_bytes(beside: Iterable[Load]) -> int:
        unread = sources.difference(load.tensor for load in beside)
        return sum(min(typical(source.size), size) * source.dtype.itemsize for source in unread)

    values = [each.value for each in staying]
    own_instructions = instruction_count(store.value, *values) - instruction_count(*values)
    stored_cost = source_bytes(loads(*values)) + nbytes + own_instructions * size / INSTRUCTIONS_PER_BYTE
    stored_cost += 0 if staying else launch_bytes
    inlined_cost, more_loads = 0.0, max(len(loads(store.value)) - 1, 0)
    for reader in readers:
        uses = list(_uses(reader, tensor))
        if _length(*reader.expressions) + _length(store.value) * len(uses) > _MOST_INSTRUCTIONS:
            return Reason.TOO_LONG
        if more_loads and len(reader.loads) + more_loads * len(uses) > _MOST_LOADS:
            return Reason.TOO_LONG
        if len(sources.union(reader.tensors)) > max_tensors:
            return Reason.TOO_MANY_ARGUMENTS
        fraction = min(1.0, sum(typical(use.times) for use in uses) / size)
        work = sum(typical(use.times) * (instructions + use.overhead) for use in uses)
        stored_cost += fraction * nbytes
        inlined_cost += (
            fraction * source_bytes(reader.loads if staying else ()) + work / INSTRUCTIONS_PER_BYTE
        )
    return Reason.COSTLY if inlined_cost > stored_cost else None


def _length(*roots: Expr) -> int:
    return max(instruction_count(*roots), statement_count(*roots))


def _reads_all_of(group: Group, tensor: Tensor) -> bool:
    if group.anchor and group.anchor.may_skip_loads:
        return False
    return any(load.tensor == tensor and reads_everything(load) for load in group.loads)


def _uses(group: Group, tensor: Tensor) -> Iterator[Evaluation]:
    """One for each distinct load of `tensor`."""
    if group.anchor:
        yield from group.anchor.evaluations_reading(tensor)
    for load in loads(*(each.body for each in group.reductions), *(each.value for each in group.stores)):
        if load.tensor == tensor:
            yield Evaluation(load, group.rows * (group.columns if COLUMN in load.variables else 1))
