"""Brings a data set's batches to the device before the steps that need them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.pipeline.arrays import Arrays
from dynfuse.pipeline.epochs import Epochs, Window
from dynfuse.runtime import Executor, Workload
from dynfuse.runtime.compilation.workers import usable_cores
from dynfuse.runtime.execution.variables import Variable, with_headroom
from dynfuse.runtime.launcher import Buffer, Launcher
from dynfuse.spec import Definition, Spec, read_document

#: The threads that read and decode, each a window at a time.
_MOST_READERS = 8
#: What they may hold together. Each row that they read takes the GIL, so many would hold up the launches.
_READ_AHEAD_BYTES = 192 << 20
#: Of the device's memory beside the plan, what a data set may take, with its shuffled copy.
_RESIDENT_SHARE = 1 / 2
#: A data set passes through the host in pieces of this size.
_UPLOAD_BYTES = 64 << 20

WorkloadOf = Callable[[Spec, Arrays], Workload]


class Feed(ABC):
    def __init__(self, launcher: Launcher, epochs: Epochs) -> None:
        self.epochs = epochs
        self._launcher = launcher

    def filler(self, window: Window, step: int, variables: Mapping[str, Variable]) -> Callable[[int], None]:
        """What enqueues the batch of a step that comes so many after `step`. No step may be pending."""
        buffers, first_example = self._rows(window)
        skipped = first_example + (step - window.steps.start) * window.batch.size
        copies = [
            (variables[name].buffer(), buffer, variables[name].nbytes)
            for name, buffer in buffers.items()
            if variables[name].nbytes
        ]

        def fill(later: int) -> None:
            for destination, source, nbytes in copies:
                start = skipped * (nbytes // window.batch.size) + later * nbytes
                self._launcher.copy(destination, source, nbytes, source_offset=start)

        return fill

    @abstractmethod
    def _rows(self, window: Window) -> tuple[Mapping[str, Buffer], int]:
        """By input, a buffer in which the window's examples lie in a row, and the first one's place there."""


class StreamedFeed(Feed):
    """Other threads read and upload the next windows while the device works. Each keeps a window's memory."""

    def __init__(self, launcher: Launcher, epochs: Epochs, steps: int) -> None:
        """It reads no further ahead than to the last of these `steps`."""
        super().__init__(launcher, epochs)
        self._steps = steps
        self._depth = min(usable_cores(), _MOST_READERS, _READ_AHEAD_BYTES // epochs.window_bytes)
        self._readers = ThreadPoolExecutor(self._depth, thread_name_prefix="dynfuse-feed")
        self._coming: dict[Window, Future[dict[str, tuple[Buffer, int]]]] = {}

    def _rows(self, window: Window) -> tuple[Mapping[str, Buffer], int]:
        wanted = [window]
        while len(wanted) <= self._depth and wanted[-1].steps.stop < self._steps:
            wanted.append(self.epochs.window(wanted[-1].steps.stop))
        spent = [self._coming.pop(each) for each in list(self._coming) if each not in wanted]
        spare = [each.result() for each in spent if not each.exception()]
        for each in wanted:
            if each not in self._coming:
                positions = self.epochs.positions(each.steps)
                self._coming[each] = self._readers.submit(self._load, positions, spare.pop() if spare else {})
        return {name: buffer for name, (buffer, _) in self._coming[window].result().items()}, 0

    def _load(self, positions: Array, memory: dict[str, tuple[Buffer, int]]) -> dict[str, tuple[Buffer, int]]:
        for name, rows in self.epochs.take(positions).items():
            if rows.nbytes > (room := memory.setdefault(name, (None, 0))[1]):
                nbytes = with_headroom(rows.nbytes) if room else rows.nbytes
                memory[name] = self._launcher.allocate(nbytes), nbytes
            if rows.nbytes:
                self._launcher.write_beside(memory[name][0], rows)
        return memory


class ResidentFeed(Feed):
    """The device holds the whole data set, and shuffles a copy of it before each epoch."""

    def __init__(self, launcher: Launcher, epochs: Epochs, workload_of: WorkloadOf) -> None:
        super().__init__(launcher, epochs)
        split = epochs.split
        count = len(split.positions)
        tensors = {
            name: replace(entry.tensor, shape=(count, *entry.tensor.shape[1:]))
            for name, entry in split.inputs.items()
        }
        self._shuffler = Executor(workload_of(_shuffling(tensors), {})) if epochs.is_shuffled else None
        self._epoch: int | None = None
        self._sets = {
            name: self._shuffler.variables[f"set{number}"] if self._shuffler else Variable(launcher, tensor)
            for number, (name, tensor) in enumerate(tensors.items())
        }
        for name, variable in self._sets.items():
            self._upload(name, variable)

    def _upload(self, name: str, variable: Variable) -> None:
        positions = self.epochs.split.positions
        row_bytes = variable.nbytes // len(positions)
        count = max(_UPLOAD_BYTES // max(row_bytes, 1), 1)
        for start in range(0, len(positions), count) if row_bytes else ():
            rows = self.epochs.examples[name].take(np.array(positions[start : start + count]))
            self._launcher.write_beside(variable.buffer(), rows, start * row_bytes)

    def _rows(self, window: Window) -> tuple[Mapping[str, Buffer], int]:
        if not (shuffler := self._shuffler):
            return {name: variable.buffer() for name, variable in self._sets.items()}, window.offset
        if (epoch := window.steps.start // self.epochs.split.steps) != self._epoch:
            shuffler.bind({"order": self.epochs.order(epoch)})
            shuffler.launch()
            shuffler.settle()
            self._epoch = epoch
        buffers = {name: shuffler.variables[f"shuffled{x}"].buffer() for x, name in enumerate(self._sets)}
        return buffers, window.offset


def _shuffling(sets: Mapping[str, Tensor]) -> Spec:
    """It takes `order` and `set0`, `set1` and so on, and gives `shuffled0`, `shuffled1` and so on."""
    tensors: dict[str, object] = {}
    for number, tensor in enumerate(sets.values()):
        tensors[f"set{number}"] = {"shape": tensor.shape, "dtype": tensor.dtype.value, "data": {"fill": 0}}
        tensors[f"shuffled{number}"] = {}
        tensors["order"] = {"shape": tensor.shape[:1], "dtype": "i64", "data": {"fill": 0}}
    operators = [f"shuffled{number} = gather(set{number}, order)" for number in range(len(sets))]
    return Definition(read_document({"tensors": tensors, "operators": operators})).resolve()


def open_feed(epochs: Epochs, passes: int, beside: Workload, workload_of: WorkloadOf) -> Feed:
    """A data set stays on the device if it fits there, and is read more than once.

    A CPU would only hold it twice.
    """
    plan, launcher = beside.plan, beside.launcher
    room = (beside.device.memory - plan.core_bytes - plan.auxiliary_bytes) * _RESIDENT_SHARE
    fits = epochs.nbytes * (1 + epochs.is_shuffled) <= room and epochs.nbytes <= launcher.largest_allocation
    if fits and epochs.are_arrays and passes > 1 and not plan.target.is_cpu:
        return ResidentFeed(launcher, epochs, workload_of)
    return StreamedFeed(launcher, epochs, passes * epochs.split.steps)
