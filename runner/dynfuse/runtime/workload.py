"""A plan on a device: its programs built and its prepare stage run."""

from collections.abc import Iterable, Mapping

from dynfuse.errors import DeviceError
from dynfuse.graph.model import Stage
from dynfuse.plan.model import Kernel, Lifetime, Plan
from dynfuse.runtime.binding import Arrays, Binding, Preparation
from dynfuse.runtime.constants import ConstantStore, Prepared
from dynfuse.runtime.device import Device
from dynfuse.runtime.launcher import Buffer, LoadedProgram
from dynfuse.runtime.limits import check_work_groups
from dynfuse.runtime.programs import Progress
from dynfuse.runtime.stage import BoundStage


class Workload:
    """Never changes once made, so threads can share it; each takes a binding of its own."""

    def __init__(
        self, device: Device, plan: Plan, constants: ConstantStore, progress: Progress | None = None
    ) -> None:
        device.check_fits(plan)
        self.device = device
        self.launcher = constants.launcher
        self.plan = plan
        self._constants = constants
        with constants.lock:
            self._persistent = self._already_prepared()
            kernels = self._still_to_prepare()
            programs = self._build([*kernels, *plan.stage_kernels(Stage.RUN)], progress)
            times, faults = self._prepare(kernels, programs)
        #: Microseconds by kernel name; 0 for a kernel whose results another workload had made.
        self.prepare_times = {
            kernel.name: times.get(kernel.name, 0.0) for kernel in plan.stage_kernels(Stage.PREPARE)
        }
        shared = self._shared_buffers(plan.stage_kernels(Stage.RUN))
        self._preparation = Preparation(
            self.launcher, programs, shared, self._persistent, self.prepare_times, faults
        )

    def bind(self, inputs: Arrays, outputs: Arrays | None = None) -> Binding:
        """Arrays have exactly their tensors' shapes and dtypes. Those within reach are used in place."""
        return Binding(self.plan, self._preparation, inputs, outputs or {})

    def _already_prepared(self) -> dict[str, Prepared]:
        keys = {name: buffer.content_key for name, buffer in self.plan.buffers.items() if buffer.content_key}
        return {name: found for name, key in keys.items() if (found := self._constants.prepared.get(key))}

    def _missing(self) -> list[str]:
        return [
            name
            for name, buffer in self.plan.buffers.items()
            if buffer.lifetime is Lifetime.PERSISTENT and buffer.tensor.size and name not in self._persistent
        ]

    def _still_to_prepare(self) -> list[Kernel]:
        wanted = set(self._missing())
        read = {name for each in self.plan.kernels for name in each.arguments if name not in each.results}
        read.update(self.plan.outputs)
        kernels = []
        for kernel in reversed(self.plan.stage_kernels(Stage.PREPARE)):
            # A kernel whose results nothing reads is there to check its indices.
            only_checks = kernel.faults and read.isdisjoint(kernel.results)
            if only_checks or wanted.intersection(kernel.results):
                kernels.append(kernel)
                wanted.update(name for name in kernel.arguments if name not in self._persistent)
        return kernels[::-1]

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

    def _prepare(
        self, kernels: list[Kernel], programs: Mapping[str, LoadedProgram]
    ) -> tuple[dict[str, float], list[str]]:
        made = self._missing()
        for name in made:
            self._persistent[name] = Prepared(self.launcher.allocate(self.plan.buffers[name].tensor.nbytes))
        stage = BoundStage(
            self.launcher, self.plan, Stage.PREPARE, kernels, programs, self._shared_buffers(kernels)
        )
        if stage.poisons:
            stage.poison(made)
        times = stage.launches.profile(passes=1) if kernels else {}
        faults = stage.collect_faults()
        # Results of a faulty stage are not shared, so that the next plan meets the fault too.
        for name in () if faults else made:
            if key := self.plan.buffers[name].content_key:
                self._constants.prepared[key] = self._persistent[name]
        return {name: passes[0] for name, passes in times.items()}, faults

    def _shared_buffers(self, kernels: Iterable[Kernel]) -> dict[str, Buffer]:
        """Every persistent buffer, and the constants that these kernels read."""
        arguments = (self.plan.buffers[name] for kernel in kernels for name in kernel.arguments)
        constants = [buffer.tensor for buffer in arguments if buffer.lifetime is Lifetime.CONSTANT]
        return {
            **{tensor.name: self._constants.buffer(tensor) for tensor in constants},
            **{name: prepared.buffer for name, prepared in self._persistent.items()},
        }
