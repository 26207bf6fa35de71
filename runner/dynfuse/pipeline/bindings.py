"""The public `Binding`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dynfuse import runtime
from dynfuse.errors import SpecError, suggestion
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.pipeline.arguments import check_flags, named_arrays
from dynfuse.pipeline.arrays import Arrays, fit_inputs, load_inputs, on_host, snapshot
from dynfuse.pipeline.routes import Routes
from dynfuse.runtime.arrays import check_array, check_writable
from dynfuse.spec import Spec


class Binding:
    """Inputs on the device and outputs of its own, made by `Pipeline.bind`. For one thread."""

    def __init__(self, spec: Spec, routes: Routes, inputs: Arrays, outputs: Arrays) -> None:
        self._spec = spec
        self._routes = routes
        self._outputs = outputs
        workload = routes.for_arrays([*inputs.values(), *outputs.values()]).workload(spec, inputs)
        self._binding = workload.bind(load_inputs(spec, inputs), outputs)
        #: One that has met DLPack's GPU arrays stays with them.
        self._may_move = not (routes.is_forced or self._binding.borrows)

    def launch(self) -> None:
        """Enqueue the run stage, and return at once."""
        self._follow_pipeline()
        self._binding.launch()

    def wait(self) -> None:
        """Wait for every launch so far."""
        self._binding.wait()

    def update(self, inputs: Mapping[str, Any]) -> None:
        """Give some or all inputs new data of the same shapes."""
        arrays = fit_inputs(self._spec, named_arrays("inputs", inputs))
        if any(isinstance(array, runtime.OpenClArray) for array in arrays.values()):
            self._follow_pipeline(to_opencl=True)
        self._binding.update(arrays)
        self._may_move &= not self._binding.borrows

    def outputs(self, on_device: bool = False) -> dict[str, Any]:
        """Wait, and return new NumPy arrays, or else the device arrays that each launch writes."""
        check_flags(on_device=on_device)
        if on_device:
            self._follow_pipeline(to_opencl=True)
        return self._spec.aliased(self._binding.outputs(on_device))

    def _follow_pipeline(self, to_opencl: bool = False) -> None:
        """A binding that began with host arrays moves to OpenCL when its pipeline does."""
        if self._may_move and to_opencl:
            self._routes.turn_to_opencl()
        if self._may_move and self._binding.launcher.name is not self._routes.for_host_arrays:
            inputs = {name: self._binding.read(name) for name in self._spec.graph.inputs}
            moved = self._routes.for_arrays().workload(self._spec, inputs).bind(inputs, self._outputs)
            moved.continue_from(self._binding)
            self._binding = moved


class SteppedBinding(Binding):
    """For a spec with steps or padding. Each launch is a whole run, whose results are copied out."""

    def __init__(self, spec: Spec, routes: Routes, inputs: Arrays, outputs: Arrays) -> None:
        self._spec = spec
        self._outputs = outputs
        for name, array in outputs.items():
            _check_output(spec, name, array)
        self._stepper = routes.for_arrays([*inputs.values(), *outputs.values()]).stepper()
        self._states: dict[str, Array | runtime.DeviceArray] = {}
        self._inputs: set[str] = set()
        #: Of the last launch, once they have been collected.
        self._results: Arrays | SpecError = SpecError("there are no outputs before the first launch()")
        self._is_pending = False
        self._start(inputs)

    def launch(self) -> None:
        """Run from the start. It returns once the last batch of steps is enqueued."""
        self._start({})
        self._is_pending = False
        with self._keeping_faults():
            self._stepper.launch(self._spec.steps.count)
            self._is_pending = True

    def wait(self) -> None:
        if self._outputs:
            self._collect()
        self._stepper.launcher.wait()

    def update(self, inputs: Mapping[str, Any]) -> None:
        arrays = named_arrays("inputs", inputs)
        self._collect()
        self._start(arrays)

    def outputs(self, on_device: bool = False) -> dict[str, Any]:
        check_flags(on_device=on_device)
        self._collect()
        if isinstance(self._results, SpecError):
            raise SpecError(self._results.cause, self._results.location)
        return self._spec.aliased({**self._results, **self._outputs} if on_device else on_host(self._results))

    def _start(self, arrays: Arrays) -> None:
        self._stepper.start(self._spec, {**self._states, **arrays}, self._inputs - arrays.keys())
        self._states |= snapshot({name: arrays[name] for name in self._spec.states if name in arrays})
        self._inputs |= arrays.keys() - self._states.keys()

    def _collect(self) -> None:
        if not self._is_pending:
            return
        self._is_pending = False
        with self._keeping_faults():
            self._results = self._stepper.results(on_device=True)
            for name, array in self._outputs.items():
                self._stepper.write_result(name, array)

    @contextmanager
    def _keeping_faults(self) -> Iterator[None]:
        """As for any binding, it is `outputs` that raises them."""
        try:
            yield
        except SpecError as error:
            self._results = SpecError(error.cause, error.location)


def _check_output(spec: Spec, name: str, array: Array | runtime.DeviceArray) -> None:
    if name not in spec.results:
        raise SpecError(f"'{name}' is not an output{suggestion(name, spec.results)}")
    if name in spec.recorded and spec.steps.until:
        raise SpecError(f"'{name}' cannot be bound to an array, since its length depends on 'until'")
    last = spec.later if spec.steps.count > 1 else spec
    shape = spec.later.inputs[name].shape if name in spec.states else last.output_shapes[name]
    stack = (spec.steps.count,) if name in spec.recorded else ()
    check_array(Tensor(name, (*stack, *shape), spec.graph.tensors[name].dtype), array)
    check_writable(name, array)
