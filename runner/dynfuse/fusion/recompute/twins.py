"""Store a value once, where a group would store it under two names, as it would `x` and a cast of `x`."""

from collections.abc import Container
from dataclasses import replace

from dynfuse.fusion.groups import ROW, Group, Store
from dynfuse.ir.digits import invert
from dynfuse.ir.expr import Expr, Load, Put, Tensor, cast, replace_loads
from dynfuse.ir.index import substitute, unflatten


def without_twin_stores(groups: list[Group], stored: Container[str]) -> list[Group]:
    """`stored` are the tensors that must reach memory."""
    #: For each tensor that is dropped, its own store and its twin's.
    dropped: dict[Tensor, tuple[Group, Store, Store]] = {}

    def from_twin(load: Load) -> Expr:
        if load.tensor not in dropped:
            return load
        group, store, twin = dropped[load.tensor]
        if store.offset is not twin.offset:
            row = invert(store.offset, group.rows, load.offset)
            assert row is not None
            return twin.tensor.at(
                unflatten(substitute(twin.offset, {ROW: row}), twin.tensor.shape), load.mask
            )
        is_alike = store.tensor.shape == twin.tensor.shape
        return twin.tensor.at(
            load.indices if is_alike else unflatten(load.offset, twin.tensor.shape), load.mask
        )

    edited = []
    for group in groups:
        if not dropped.keys().isdisjoint(group.tensors):
            names = {each.name: dropped[each][-1].tensor.name for each in group.tensors if each in dropped}
            boundaries = {names.get(name, name): reason for name, reason in group.boundaries.items()}
            group = replace(
                group.transformed(lambda body: replace_loads(body, from_twin)), boundaries=boundaries
            )
        twins: dict[object, Store] = {}
        # A later store is the more likely to have the order that a product wants.
        for store in sorted(group.stores, key=lambda each: each.tensor.name in stored)[::-1]:
            tensor = store.tensor
            if isinstance(store.value, Put) or store.elements != tensor.size:
                continue
            twin = twins.setdefault(
                (cast(store.value, tensor.dtype), tensor.dtype, tensor.size, store.follows), store
            )
            if twin is not store and tensor.name not in stored and _can_follow(group, store, twin):
                dropped[tensor] = group, store, twin
        kept = tuple(store for store in group.stores if store.tensor not in dropped)
        edited.append(group if kept == group.stores else replace(group, stores=kept))
    return edited


def _can_follow(group: Group, store: Store, twin: Store) -> bool:
    is_by_row = store.offset.variables == twin.offset.variables == {ROW} and store.tensor.size == group.rows
    return store.offset is twin.offset or (
        is_by_row and invert(store.offset, group.rows, store.offset) is not None
    )
