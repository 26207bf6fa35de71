"""A plan on a device: its programs built and its prepare stage run."""

from copy import copy
from functools import cached_property

from dynfuse.errors import DeviceError, SpecError
from dynfuse.graph.model import Stage
from dynfuse.ir.bounded import highest
from dynfuse.plan.model import Kernel, Plan, SizedPlan
from dynfuse.runtime.compilation.programs import Progress
from dynfuse.runtime.devices.capacity import check_work_groups
from dynfuse.runtime.devices.device import Device
from dynfuse.runtime.execution.constant_store import ConstantStore
from dynfuse.runtime.execution.executor import Executor, Values
from dynfuse.runtime.execution.prepare import PrepareStage
from dynfuse.runtime.launcher import LoadedProgram


class Workload:
    """Never changes once made, so threads can share it; each takes an executor of its own."""

    def __init__(
        self, device: Device, plan: Plan, constants: ConstantStore, progress: Progress | None = None
    ) -> None:
        device.check_fits(plan, constants.launcher)
        self.device = device
        self.launcher = constants.launcher
        self.plan = plan
        #: The same for all the sizes that its kernels serve.
        self.identity = object()
        with constants.lock:
            stage = PrepareStage(plan, constants)
            forms = (form for each in plan.for_all_sizes.stage_kernels(Stage.RUN) for form in each.forms)
            self.programs = self._build([*stage.kernels, *forms], progress)
            #: Keeps the buffers in the constant store.
            self._residents = stage.run(self.programs)
        #: Microseconds by kernel name; 0 for a kernel whose results another workload had made.
        self.prepare_times = stage.times
        self.faults = stage.faults
        #: Constants and persistent buffers.
        self.buffers = {name: resident.buffer for name, resident in self._residents.items()}

    def resized(self, plan: Plan) -> "Workload":
        """For the same plan at other run-time sizes. It shares the programs and all that was prepared."""
        if not self._fits_every_size:
            self.device.check_fits(plan, self.launcher)
        workload = copy(self)
        workload.plan = plan
        return workload

    @cached_property
    def _fits_every_size(self) -> bool:
        assert isinstance(self.plan, SizedPlan)
        try:
            self.device.check_fits(self.plan.ranged.with_sizes(highest), self.launcher)
        except SpecError:
            return False
        return True

    def bind(self, values: Values) -> Executor:
        """`values` has every input and state, in exactly its tensor's shape and dtype, and any outputs."""
        executor = Executor(self)
        assert values.keys() >= set(executor.inputs), "an input is not bound"
        executor.bind(values)
        return executor

    def _build(self, kernels: list[Kernel], progress: Progress | None) -> dict[str, LoadedProgram]:
        failures = self.launcher.build_all((kernel.source for kernel in kernels), progress)
        for kernel in kernels:
            if failure := failures.get(kernel.source):
                raise DeviceError(f"kernel '{kernel.name}' ({kernel.schedule}): {failure.cause}")
        programs = {}
        for source, kernel in {kernel.source: kernel for kernel in kernels}.items():
            programs[source] = self.launcher.load(source)
            check_work_groups(kernel, programs[source], self.device.info)
        return programs
