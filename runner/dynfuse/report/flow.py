"""The graph that a page draws: kernels, the tensors that enter and leave them, and the layers that fold."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from dynfuse.experiments.records import BufferRecord, Explanation
from dynfuse.graph.model import Stage
from dynfuse.plan.model import Lifetime
from dynfuse.report.layers import repeated_layers

#: A tensor with more readers, such as a mask, is drawn beside each: its long edges would hide the rest.
_MOST_READERS = 4
_FIXED = (Lifetime.CONSTANT, Lifetime.PERSISTENT, Lifetime.PREPARE_ONLY)


@dataclass(frozen=True)
class Box:
    #: The position of the kernel that it is, or that it is drawn beside.
    kernel: int
    tensor: BufferRecord | None
    #: A constant, or a part of the prepare stage.
    is_fixed: bool


class Flow:
    """The first boxes are the plan's kernels, in order. A tensor between two kernels is only an edge."""

    def __init__(self, plan: Explanation) -> None:
        self._plan = plan
        self.boxes = [Box(at, None, each.stage is Stage.PREPARE) for at, each in enumerate(plan.kernels)]
        self.edges: list[tuple[int, int]] = []
        buffers = {buffer.name: buffer for buffer in plan.buffers}
        readers = Counter(name for kernel in plan.kernels for name in kernel.reads)
        #: For each tensor, the boxes that hold its value so far.
        sources: dict[str, list[int]] = defaultdict(list)
        for position, kernel in enumerate(plan.kernels):
            for name in kernel.reads:
                if len(sources[name]) != 1:
                    # An input, or a concatenation that several kernels write in place.
                    sources[name] = [self._tensor(buffers[name], position, sources[name])]
                    source = sources[name][0]
                elif readers[name] > _MOST_READERS and self._is_far(sources[name][0], position):
                    source = self._tensor(buffers[name], position, [])
                else:
                    source = sources[name][0]
                self.edges.append((source, position))
            for name in kernel.writes:
                sources[name].append(position)
        for name, last in sources.items():
            is_result = buffers[name].lifetime is Lifetime.OUTPUT or not readers[name]
            if is_result and not self.boxes[last[-1]].tensor:
                self._tensor(buffers[name], last[-1], last)

    def _is_far(self, source: int, reader: int) -> bool:
        return reader - self.boxes[source].kernel > _MOST_READERS

    def _tensor(self, buffer: BufferRecord, beside: int, sources: list[int]) -> int:
        self.edges += [(source, len(self.boxes)) for source in sources]
        self.boxes.append(Box(beside, buffer, buffer.lifetime in _FIXED or self.boxes[beside].is_fixed))
        return len(self.boxes) - 1

    @cached_property
    def homes(self) -> list[int]:
        """For each kernel, its position; for one of the prepare stage, that of the first that it serves."""
        kernels = self._plan.kernels
        homes = list(range(len(kernels)))
        first_readers: dict[str, int] = {}
        for position, kernel in reversed(list(enumerate(kernels))):
            if kernel.stage is Stage.PREPARE:
                homes[position] = min(first_readers.get(name, len(kernels)) for name in kernel.writes)
            for name in kernel.reads:
                first_readers[name] = min(first_readers.get(name, len(kernels)), homes[position])
        return homes

    def layers(self) -> list[list[list[int]]]:
        """For each stretch of repeated layers, each layer's kernels, with those that prepare for them."""
        start, running = self._plan.first_running, self._plan.run_kernels
        served = defaultdict(list)
        for position, home in enumerate(self.homes):
            served[home - start].append(position)
        return [
            [sorted(each for position in layer for each in served[position]) for layer in stretch]
            for stretch in repeated_layers([kernel.key for kernel in running])
        ]
