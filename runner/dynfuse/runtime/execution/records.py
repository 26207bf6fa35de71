"""Outputs that are stacked over a run's steps, on the device."""

from collections.abc import Mapping

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.runtime.devices.capacity import check_records
from dynfuse.runtime.execution.variables import Variable
from dynfuse.runtime.execution.workload import Workload
from dynfuse.runtime.launcher import Buffer, Launcher


class Records:
    """The stacks are kept from run to run, and grow when a run needs more room."""

    def __init__(self, launcher: Launcher) -> None:
        #: By name, the recorded outputs as one step gives them.
        self.tensors: dict[str, Tensor] = {}
        #: The number of the next step.
        self.step = self._first = 0
        self._launcher = launcher
        self._intervals: Mapping[str, int] = {}
        self._stacks: dict[str, tuple[Buffer, int]] = {}

    def begin(self, workload: Workload, intervals: Mapping[str, int], steps: range) -> None:
        """Stack each output in those of these steps whose numbers are multiples of its interval."""
        self.tensors, self._intervals = {}, intervals
        self.step = self._first = steps.start
        tensors = {name: workload.plan.buffers[name].tensor for name in intervals}
        sizes = {name: self._height(name, steps.stop) * each.nbytes for name, each in tensors.items()}
        if wanted := {name: size for name, size in sizes.items() if size > self._stacks.get(name, (0, 0))[1]}:
            device, largest = workload.device, self._launcher.largest_allocation
            check_records(sizes, len(steps), workload.plan, device.info, device.memory, largest)
            self._stacks |= {name: (self._launcher.allocate(size), size) for name, size in wanted.items()}
        self.tensors = tensors

    def append(self, buffers: Mapping[str, Buffer]) -> None:
        """Enqueue the copies that follow a step."""
        for name, tensor in self.tensors.items():
            if (nbytes := tensor.nbytes) and self.step % self._intervals[name] == 0:
                offset = self._height(name, self.step) * nbytes
                self._launcher.copy(self._stacks[name][0], buffers[name], nbytes, offset)
        self.step += 1

    def stack(self, name: str) -> Variable:
        tensor = self._stacked(name, 0)
        return Variable(self._launcher, tensor, self._stacks[name][0] if tensor.size else None)

    def since(self, step: int) -> dict[str, Array]:
        """What the steps from this one on have recorded."""
        rows = {}
        for name, tensor in self.tensors.items():
            start, (buffer, _) = self._height(name, step), self._stacks.get(name, (None, 0))
            rows[name] = self._launcher.download(buffer, self._stacked(name, start), start * tensor.nbytes)
        return rows

    def _height(self, name: str, step: int) -> int:
        """The rows that come before this step."""
        interval = self._intervals[name]
        return (step - 1) // interval - (self._first - 1) // interval

    def _stacked(self, name: str, start: int) -> Tensor:
        tensor = self.tensors[name]
        return Tensor(name, (self._height(name, self.step) - start, *tensor.shape), tensor.dtype)
