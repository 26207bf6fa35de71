"""Give every buffer a lifetime, and pack the short-lived ones into shared slots."""

import bisect
from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace

from dynfuse.graph.model import Graph, Stage
from dynfuse.ir.bounded import typical
from dynfuse.ir.expr import Tensor
from dynfuse.plan.model import Buffer, Kernel, Lifetime

#: The buffers that a stage pools, if it is the last to use them.
_POOLED = {Stage.PREPARE: (Lifetime.CONSTANT, Lifetime.PREPARE_ONLY), Stage.RUN: (Lifetime.TEMPORARY,)}


def assign_memory(
    graph: Graph,
    kernels: Sequence[Kernel],
    tensors: Mapping[str, Tensor],
    state: AbstractSet[str],
    content_keys: Mapping[str, str],
) -> dict[str, Buffer]:
    spans: dict[str, tuple[int, int]] = {}
    for position, kernel in enumerate(kernels):
        for name in (name for form in kernel.forms for name in form.arguments):
            spans[name] = (spans.get(name, (position,))[0], position)

    lifetimes = dict.fromkeys(graph.inputs, Lifetime.INPUT) | dict.fromkeys(
        graph.constants, Lifetime.CONSTANT
    )
    lifetimes |= {
        name: Lifetime.PERSISTENT if name in content_keys else Lifetime.OUTPUT for name in graph.outputs
    }
    for name, (first, last) in spans.items():
        if name in state:
            lifetimes[name] = Lifetime.STATE
        elif kernels[first].stage is Stage.RUN:
            lifetimes.setdefault(name, Lifetime.TEMPORARY)
        else:
            lifetimes.setdefault(
                name, Lifetime.PERSISTENT if kernels[last].stage is Stage.RUN else Lifetime.PREPARE_ONLY
            )

    buffers = {
        name: Buffer(tensors[name], lifetime, spans.get(name), content_key=content_keys.get(name))
        for name, lifetime in lifetimes.items()
    }
    for stage, short_lived in _POOLED.items():
        pooled = {
            name: typical(buffer.tensor.nbytes)
            for name, buffer in buffers.items()
            if buffer.lifetime in short_lived and buffer.span and kernels[buffer.span[1]].stage is stage
        }
        # Neither direction always packs better.
        packings = (_pool(pooled, spans, direction) for direction in (1, -1))
        _, slot_of = min(packings, key=lambda packing: sum(packing[0]))
        buffers |= {name: replace(buffers[name], slot=slot) for name, slot in slot_of.items()}
    return buffers


def _pool(
    sizes: Mapping[str, int], spans: Mapping[str, tuple[int, int]], direction: int
) -> tuple[tuple[int, ...], dict[str, int]]:
    """Largest first, each into the first slot that is free for its whole span.

    Equal sizes are taken forwards in time, or backwards if `direction` is -1.
    """
    capacities: list[int] = []
    bookings: list[list[tuple[int, int]]] = []
    slot_of = {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], direction * spans[name][0])):
        slot = next(
            (slot for slot, booked in enumerate(bookings) if _is_free(booked, spans[name])), len(bookings)
        )
        if slot == len(bookings):
            capacities.append(sizes[name])
            bookings.append([])
        bisect.insort(bookings[slot], spans[name])
        slot_of[name] = slot
    return tuple(capacities), slot_of


def _is_free(booked: list[tuple[int, int]], span: tuple[int, int]) -> bool:
    position = bisect.bisect(booked, span)
    starts_after_previous = position == 0 or booked[position - 1][1] < span[0]
    return starts_after_previous and (position == len(booked) or span[1] < booked[position][0])
