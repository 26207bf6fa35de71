"""What a run keeps on the device: by kind, and in the pool from kernel to kernel."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from dynfuse.experiments.records import BufferRecord, Explanation
from dynfuse.plan.model import Lifetime

_KINDS = {
    Lifetime.INPUT: "inputs and outputs",
    Lifetime.OUTPUT: "inputs and outputs",
    Lifetime.CONSTANT: "weights as given",
    Lifetime.PERSISTENT: "packed and prepared weights",
    Lifetime.STATE: "counters and flags",
}
_STATES = "states"


def lasting_buffers(plan: Explanation) -> dict[str, list[BufferRecord]]:
    """By kind, the largest first. With the pool, they make up the plan's core and auxiliary memory."""
    states = {name for each in plan.buffers if each.next_of for name in (each.name, each.next_of)}
    first_running = plan.first_running
    kinds = defaultdict(list)
    for buffer in sorted(plan.buffers, key=lambda buffer: -buffer.bytes):
        is_running = buffer.span and buffer.span[1] >= first_running
        is_freed = buffer.lifetime in (Lifetime.CONSTANT, Lifetime.STATE) and not is_running
        if buffer.lifetime in _KINDS and not is_freed and not buffer.in_place:
            kinds[_STATES if buffer.name in states else _KINDS[buffer.lifetime]].append(buffer)
    return kinds


@dataclass(frozen=True)
class Booking:
    """A temporary in its slot, from one kernel of the run stage to another."""

    buffer: BufferRecord
    slot: int
    first: int
    last: int


class Pool:
    def __init__(self, plan: Explanation) -> None:
        start, count = plan.first_running, len(plan.run_kernels)
        self.bookings = [
            Booking(each, each.slot, each.span[0] - start, each.span[1] - start)
            for each in plan.buffers
            if each.lifetime is Lifetime.TEMPORARY and each.span and each.slot is not None
        ]
        #: By slot, in bytes.
        self.capacities: dict[int, int] = {}
        changes = [0] * (count + 1)
        for booking in sorted(self.bookings, key=lambda booking: booking.slot):
            self.capacities[booking.slot] = max(self.capacities.get(booking.slot, 0), booking.buffer.bytes)
            changes[booking.first] += booking.buffer.bytes
            changes[booking.last + 1] -= booking.buffer.bytes
        self.bytes = sum(self.capacities.values())
        #: The bytes in use while each kernel runs, and the first kernel with the most.
        self.in_use = list(accumulate(changes[:count]))
        self.peak = max(range(count), key=self.in_use.__getitem__, default=0)

    def alive_at(self, position: int) -> list[Booking]:
        alive = (each for each in self.bookings if each.first <= position <= each.last)
        return sorted(alive, key=lambda booking: -booking.buffer.bytes)
