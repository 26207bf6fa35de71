"""Takes a plan's steps on a device. A plain run is one step of a plan that has no states.

    even steps:  side 0 -> side 1        in place:  side 0 -> side 0
    odd steps:   side 1 -> side 0

Each parity has its own list of launches, so a step sets no arguments and copies no state.
"""

import statistics
import time
from collections.abc import Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from dynfuse.errors import SpecError
from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.plan.model import Lifetime, Plan
from dynfuse.runtime.arrays import DeviceArray, check_array, check_writable, overlap
from dynfuse.runtime.execution.faults import FaultError
from dynfuse.runtime.execution.stage import BoundStage
from dynfuse.runtime.execution.variables import Variable
from dynfuse.runtime.launcher import Buffer, Launcher, Loan

if TYPE_CHECKING:
    from dynfuse.runtime.execution.workload import Workload

#: By the name of an input, a state or an output. None stands for zeros.
Values = Mapping[str, Array | DeviceArray | None]

#: Arrays that were replaced while launches may still use them. With more than this, the host waits.
_MOST_RETIRED = 16


class Executor:
    """For one thread: `bind` arrays, `launch` some steps, `settle` them, and read the `variables`.

    It owns its launches and its temporaries. The executors of one loop share their variables, by a `pool`.
    """

    def __init__(
        self,
        workload: "Workload",
        pool: MutableMapping[Tensor, Variable] | None = None,
        launcher: Launcher | None = None,
        swaps: bool = True,
    ) -> None:
        """Another `launcher` than the workload's must be able to use its buffers and programs.

        Unless it `swaps` sides, a next value that is not written in place is an output like any other.
        """
        self._swaps = swaps
        self.launcher, self._pool = (
            launcher or workload.launcher,
            WeakValueDictionary() if pool is None else pool,
        )
        #: A state and the output that holds its next value are one variable, unless their shapes differ.
        self.variables: dict[str, Variable] = {}
        #: Steps that have been launched and not settled.
        self.pending = 0
        self._stages: dict[int, BoundStage] = {}
        self._loans: list[Loan] = []
        self._retired: list[Loan] = []
        self._take(workload)

    def resize(self, workload: "Workload") -> None:
        """Between steps, go on to the same kernels at other sizes. All that changes size must be bound."""
        assert workload.identity is self.workload.identity
        before, swapped = self.variables, self._swapped
        self._take(workload)
        for name, old in before.items():
            if old not in self.variables.values():
                self._retired += filter(None, [old.loan])
                self.variables[name].succeed(old)
        # The first list owns the temporaries, counters and flags.
        stage, self._stages = next(iter(self._stages.values()), None), {}
        if stage and swapped == self._swapped and stage.resize(self.plan):
            self._stages[0] = stage

    def _take(self, workload: "Workload") -> None:
        self.workload, self.plan, plan = workload, workload.plan, workload.plan
        self.inputs = [name for name, buffer in plan.buffers.items() if buffer.lifetime is Lifetime.INPUT]
        states = {holder: state for state, holder in plan.states.items()} if self._swaps else plan.in_place
        self.variables = {}
        for name in (*self.inputs, *plan.outputs):
            planned = plan.buffers[name].tensor
            tensor = Tensor(states.get(name, name), planned.shape, planned.dtype)
            self.variables[name] = self._pool.setdefault(tensor, Variable(self.launcher, tensor))
        self._swapped = {
            state: holder
            for state, holder in plan.states.items()
            if holder not in plan.in_place and self.variables[state] is self.variables[holder]
        }
        #: Where those states and their next values are in even steps.
        self._sides = dict.fromkeys(self._swapped, 0) | dict.fromkeys(self._swapped.values(), 1)
        filled = [name for name in plan.outputs if plan.buffers[name].tensor.size]
        #: Outputs that the prepare stage has computed.
        self._copied = [name for name in filled if plan.buffers[name].lifetime is not Lifetime.OUTPUT]
        self._written = [name for name in filled if name not in self._copied and name not in plan.in_place]

    def bind(self, values: Values, workload: "Workload | None" = None) -> None:
        """Give new values to inputs and states, and arrays to outputs. A refusal changes nothing.

        States are copied. Other arrays are used in place if they are within reach, and an output that
        is not must be filled by `read_into`. This also catches up with what other executors have done.
        The values may be for the same kernels at other sizes, if that `workload` is given.
        """
        workload = workload or self.workload
        for name, value in values.items():
            if value is not None:
                check_array(workload.plan.buffers[name].tensor, value)
                if name in self.plan.outputs:
                    check_writable(name, value)
        loans = self._borrowed(values, workload.plan)
        kept = {name: each.loan for name, each in self.variables.items() if each.loan and name not in values}
        self._refuse_overlaps(kept | loans)
        if workload is not self.workload:
            self.resize(workload)
        self._retired += filter(None, (self.variables[name].loan for name in values))
        for name, value in values.items():
            variable = self.variables[name]
            variable.loan = None if name in self.plan.states else loans.get(name)
            if not variable.loan and name not in self.plan.outputs:
                variable.write(loans.get(name, value))
        self._loans = [each.loan for each in self.variables.values() if each.loan]
        for name in self.variables:
            self._set_argument(name)
        if len(self._retired) > _MOST_RETIRED:
            self._wait()

    def bind_address(self, name: str, address: int) -> None:
        """Use memory in the launcher's place for an input or an output, at the least cost and with no check.

        It must be aligned, and be reused only in the launcher's order. It must not be mixed with `bind`.
        """
        variable = self.variables[name]
        if variable.nbytes:
            variable.adopt(self.launcher.at(address, variable.nbytes))
            self._set_argument(name)
            if name in self.plan.states:
                self._set_argument(self.plan.states[name])

    def release(self) -> None:
        """After settling, let go of the caller's arrays. They must be bound again."""
        self._loans = []
        for variable in self.variables.values():
            variable.loan = None

    def launch(
        self,
        count: int = 1,
        after_step: Callable[[Mapping[str, Buffer]], None] | None = None,
        before_step: Callable[[int], None] | None = None,
    ) -> None:
        """Enqueue so many steps, and return.

        `before_step` gets each step's place among them, and `after_step` its buffers, to enqueue more work.
        """
        for loan in self._loans:
            loan.before_run()
        for name in self._copied:
            variable = self.variables[name]
            self.launcher.copy(variable.buffer(), self.workload.buffers[name], variable.nbytes)
        try:
            for position in range(count):
                if before_step:
                    before_step(position)
                stage = self._stage(self.pending)
                self.pending += 1
                if stage.poisons:
                    stage.poison(() if self.plan.guard else self._written)
                stage.launches.enqueue()
                if after_step:
                    after_step(stage.buffers)
        except KeyboardInterrupt:
            self._wait()  # The caller is about to drop arrays that kernels may be using.
            raise
        for loan in self._loans:
            loan.after_run()

    def settle(self) -> tuple[int, bool]:
        """Wait. Returns how many of the pending steps were taken, and whether the last ended the loop.

        The guard is 0 until a step ends the loop, and then counts that step and those after it, which
        store nothing. So the host learns afterwards which side holds each state.
        """
        overrun = 0
        if self.plan.guard and self.pending:
            overrun = int(self._stage(self.pending - 1).read(self.plan.states[self.plan.guard]))
            self._retired.clear()
        else:
            self._wait()
        taken = self.pending - max(overrun - 1, 0)
        if taken % 2 and self._swapped:
            self._stages = {1 - parity: stage for parity, stage in self._stages.items()}
            for state in self._swapped:
                self.variables[state].swap()
        faults = [fault for stage in self._stages.values() for fault in stage.flags.collect()]
        self.pending = 0
        if faults := [*self.workload.faults, *faults]:
            raise FaultError(faults)
        return taken, overrun > 0

    def abandon(self) -> None:
        """Forget the steps that were not settled. The states must be given new values."""
        for stage in self._stages.values() if self.pending else ():
            stage.flags.clear()
        self.pending = 0

    def outputs(self) -> dict[str, Array]:
        """Settle, and return new arrays."""
        self.settle()
        return {name: self.variables[name].read() for name in self.plan.outputs}

    def take(self, output: str) -> DeviceArray:
        """The output's memory, which is the caller's from now on. Later steps write to other memory."""
        array = self.variables[output].given_away()
        self._set_argument(output)
        return array

    @property
    def stage(self) -> BoundStage:
        """The launches and buffers of the next step."""
        return self._stage(self.pending)

    def time_runs(self, count: int, batch: int = 20) -> list[float]:
        """After a warm-up, `count` samples of microseconds per step.

        Each is the host clock over `batch` steps back to back and one wait. Steps that are too slow for
        a wait to matter come in smaller batches, of about a tenth of a second.
        """

        def sample(steps: int) -> float:
            start = time.perf_counter()
            self.launch(steps)
            self._wait()
            return (time.perf_counter() - start) / steps * 1e6

        sample(1)  # Some drivers compile, or allocate, at the first launch.
        batch = max(1, min(batch, int(100_000 / sample(1))))
        if batch > 1:
            sample(batch)
        return [sample(batch) for _ in range(count)]

    def profile(self, repeats: int = 5) -> dict[str, float]:
        """Microseconds by kernel name: the prepare stage's one run, and the run stage's median."""
        medians = {name: statistics.median(times) for name, times in self.stage.profile(repeats).items()}
        return {**self.workload.prepare_times, **medians}

    def _wait(self) -> None:
        self.launcher.wait()
        self._retired.clear()

    def _borrowed(self, values: Values, plan: Plan) -> dict[str, Loan]:
        launcher = self.launcher
        return {
            name: launcher.borrow(value, plan.buffers[name].tensor, name in plan.outputs, plan.target)
            for name, value in values.items()
            if value is not None and value.size and launcher.can_borrow(value)
        }

    def _refuse_overlaps(self, loans: Mapping[str, Loan]) -> None:
        for output in filter(loans.__contains__, self.plan.outputs):
            for name, loan in loans.items():
                if name != output and overlap(loan.array, loans[output].array):
                    raise SpecError(
                        f"'{name}' shares device memory with output '{output}'; give each its own"
                    )

    def _buffer(self, name: str, parity: int) -> Buffer:
        return self.variables[name].buffer(self._sides[name] ^ parity if name in self._sides else 0)

    def _set_argument(self, name: str) -> None:
        if name not in self._copied:
            for parity, stage in self._stages.items():
                stage.replace(name, self._buffer(name, parity))

    def _stage(self, step: int) -> BoundStage:
        parity = step % 2 if self._swapped else 0
        if parity not in self._stages:
            # The second list shares the temporaries, counters and flags of the first.
            first = self._stages.get(1 - parity)
            buffers = (first or self.workload).buffers | {
                name: self._buffer(name, parity) for name in self.variables if name not in self._copied
            }
            kernels = self.plan.stage_kernels(Stage.RUN)
            self._stages[parity] = BoundStage(
                self.launcher, self.plan, Stage.RUN, kernels, self.workload.programs, buffers
            )
        return self._stages[parity]
