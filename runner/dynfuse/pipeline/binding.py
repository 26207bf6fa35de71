"""The public `Binding`."""

from collections.abc import Mapping
from typing import Any

from dynfuse.errors import SpecError, suggestion
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.pipeline.arguments import check_flags, named_arrays
from dynfuse.pipeline.arrays import Arrays, fit_inputs, on_host, snapshot
from dynfuse.pipeline.engines import Engines
from dynfuse.runtime import DeviceArray, OpenClArray
from dynfuse.runtime.arrays import check_array, check_writable
from dynfuse.spec import Spec


class Binding:
    """Inputs on the device and outputs of its own, made by `Pipeline.bind`. For one thread.

    A plain spec's kernels write its outputs in place. With steps, the results are copies.
    """

    def __init__(self, spec: Spec, engines: Engines, inputs: Arrays, outputs: Arrays) -> None:
        if spec.batches:
            raise spec.batches.refusal("a binding cannot feed them; use run() or loop()")
        for name, array in outputs.items():
            _check_output(spec, name, array)
        self._spec, self._engines, self._outputs = spec, engines, outputs
        self._is_plain = not spec.has_steps
        self._stepper = engines.for_arrays([*inputs.values(), *outputs.values()]).stepper()
        #: The arrays that the caller gave for states, and the names of the other inputs that it gave.
        self._states: dict[str, Array | DeviceArray] = {}
        self._inputs: set[str] = set()
        #: Why the last launch has no results, and else the copies of them.
        self._error: SpecError | None = SpecError("there are no outputs before the first launch()")
        self._copies: Arrays = {}
        self._start(inputs)

    def launch(self) -> None:
        """Run from the start. It returns once the last batch of steps is enqueued."""
        self._error = None
        if self._is_plain:
            self._follow_pipeline()
            self._stepper.executor.launch()
            return
        self._start({})
        try:
            self._stepper.run(self._spec.steps.count, waits=False)
        except SpecError as error:
            self._error = SpecError(error.cause, error.location)
        else:
            if not self._stepper.executor.pending:  # `until` has ended the run.
                self._collect()

    def wait(self) -> None:
        """Wait for every launch so far."""
        if not self._stepper.executor.pending:
            return
        try:
            self._stepper.settle()
        except SpecError as error:
            self._error = SpecError(error.cause, error.location)
        self._collect()

    def update(self, inputs: Mapping[str, Any]) -> None:
        """Give some or all inputs new data of the same shapes."""
        arrays = named_arrays("inputs", inputs)
        if not self._is_plain:
            self.wait()
            self._start(arrays)
            return
        arrays = fit_inputs(self._spec, arrays)
        if any(isinstance(array, OpenClArray) for array in arrays.values()):
            self._follow_pipeline(to_opencl=True)
        self._stepper.executor.bind(arrays)

    def outputs(self, on_device: bool = False) -> dict[str, Any]:
        """Wait, and return new NumPy arrays, or else the device arrays that each launch writes."""
        check_flags(on_device=on_device)
        if on_device and self._is_plain:
            self._follow_pipeline(to_opencl=True)
        self.wait()
        if self._error:
            raise SpecError(self._error.cause, self._error.location)
        if not on_device:
            return self._spec.aliased(self._stepper.results() if self._is_plain else on_host(self._copies))
        if self._is_plain and not self._copies:
            self._copies = {name: self._stepper.variable(name).as_array() for name in self._spec.results}
        return self._spec.aliased({**self._copies, **self._outputs})

    def _start(self, arrays: Arrays) -> None:
        self._stepper.start(self._spec, {**self._states, **arrays}, self._inputs - arrays.keys())
        self._states |= snapshot({name: arrays[name] for name in self._spec.states if name in arrays})
        self._inputs |= arrays.keys() - self._states.keys()
        if self._is_plain:
            self._stepper.executor.bind(self._outputs)

    def _collect(self) -> None:
        if self._error and not self._is_plain:
            return
        for name, array in self._outputs.items():
            self._stepper.write_result(name, array)
        if not self._is_plain:
            self._copies = self._stepper.results(on_device=True)

    def _follow_pipeline(self, to_opencl: bool = False) -> None:
        """A binding that has only host arrays moves to OpenCL when its pipeline does."""
        engines, before = self._engines, self._stepper
        if not to_opencl and before.launcher.name is engines.for_host_arrays:
            return
        # The device arrays that the caller has bound, or has been given, must go on being used.
        if engines.is_forced or self._copies or any(each.loan for each in before.executor.variables.values()):
            return
        if to_opencl:
            engines.turn_to_opencl()
        if before.launcher.name is not engines.for_host_arrays:
            self.wait()
            self._stepper, self._inputs = engines.for_arrays().stepper(), set()
            self._start(before.next_inputs())
            for name, array in before.results().items():
                self._stepper.variable(name).write(array)


def _check_output(spec: Spec, name: str, array: Array | DeviceArray) -> None:
    if name not in spec.results:
        raise SpecError(f"'{name}' is not an output{suggestion(name, spec.results)}")
    if name in spec.recorded and spec.steps.until:
        raise SpecError(f"'{name}' cannot be bound to an array, since its length depends on 'until'")
    last = spec.later if spec.steps.count > 1 else spec
    shape = (spec.later if name in spec.states else last).graph.tensors[name].shape
    stack = (-(-spec.steps.count // spec.recorded[name]),) if name in spec.recorded else ()
    check_array(Tensor(name, (*stack, *shape), spec.graph.tensors[name].dtype), array)
    check_writable(name, array)
