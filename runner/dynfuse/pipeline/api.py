"""The public Python interface."""

import warnings
from collections.abc import Mapping
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dynfuse import reference, runtime
from dynfuse.errors import SpecError, check_argument
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline.arrays import Arrays, fit_inputs, load_constants, load_inputs, on_host, read_arrays
from dynfuse.pipeline.engine import Engine, locked_target, read_target
from dynfuse.pipeline.models import ModelDefinition, read_spec_or_model
from dynfuse.pipeline.resolver import Resolver
from dynfuse.pipeline.routes import Routes
from dynfuse.runtime import LauncherName, dlpack
from dynfuse.spec import Spec, SpecSource
from dynfuse.tuning import read_tuning


def compile(
    spec: SpecSource,
    params: Mapping[str, Any] | None = None,
    device: str | int | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    target: str | None = None,
    fuse: bool | None = None,
    tune: bool = False,
    tuning: str | PathLike[str] | None = None,
    launcher: str | None = None,
) -> "Pipeline":
    """Compile a spec, given as a path or a mapping. Any other shape compiles when it is first run."""
    check_argument("device", device, str | Integral | None, "text or an index")
    check_argument("target", target, str | None, "text")
    check_argument("tuning", tuning, str | PathLike | None, "a path")
    check_argument("launcher", launcher, str | None, "text")
    _check_flags(fuse=fuse, tune=tune)
    resolver = _resolver(spec, params, constants)
    early = resolver.resolve_early()
    target_name, forced = read_target(target), runtime.read_launcher(launcher)
    choices = None if tuning is None else read_tuning(Path(tuning))
    opened = runtime.open_device(device)
    target_name = target_name or locked_target(resolver.definition, opened)
    routes = Routes(
        opened, forced, lambda name: Engine(opened, target_name, fuse, tune, choices, launcher=name)
    )
    # Tuning measures on real inputs, so without data it waits for them.
    if early and not (tune and any(entry.source is None for entry in early.inputs.values())):
        routes.for_arrays().workload(early, {})
    return Pipeline(resolver, routes)


def run_reference(
    spec: SpecSource,
    inputs: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
) -> dict[str, Array]:
    """Evaluate a spec as written, in NumPy. It needs no device."""
    arrays = on_host(_arrays("inputs", inputs))
    resolved = _resolver(spec, params, constants).resolve(arrays)
    for warning in resolved.warnings:
        warnings.warn(warning, stacklevel=2)
    loaded = on_host(load_inputs(resolved, arrays)) | load_constants(resolved)
    return resolved.aliased(reference.evaluate(resolved.graph, loaded))


def _resolver(
    spec: SpecSource, params: Mapping[str, Any] | None, constants: Mapping[str, Any] | None
) -> Resolver:
    check_argument("spec", spec, str | PathLike | Mapping, "a path or a mapping")
    check_argument("params", params, Mapping | None, "a mapping from names to values")
    # Copies, since a constant may be uploaded only when a later shape first needs it.
    copies = {name: np.array(array) for name, array in on_host(_arrays("constants", constants)).items()}
    return Resolver(ModelDefinition(read_spec_or_model(spec), params), copies)


def _arrays(name: str, given: Mapping[str, Any] | None) -> Arrays:
    check_argument(name, given, Mapping | None, "a mapping of arrays, bound by name as in {'x': x}")
    return read_arrays(given or {})


def _check_flags(**flags: object) -> None:
    """Text such as "false" would count as true."""
    for name, flag in flags.items():
        check_argument(name, flag, Integral | np.bool_ | None, "True or False")


class Pipeline:
    """A compiled spec, made by `compile`. Any number of threads may share it."""

    def __init__(self, resolver: Resolver, routes: Routes) -> None:
        self._resolver = resolver
        self._routes = routes

    @property
    def queue(self) -> Any:
        """The `pyopencl.CommandQueue` that runs the kernels from now on. Arrays on it are used in place."""
        self._routes.turn_to_opencl()
        return self._routes.device.opencl.queue

    def run(self, inputs: Mapping[str, Any] | None = None, on_device: bool = False) -> dict[str, Any]:
        """The outputs, as new NumPy arrays or else DLPack ones. An input that is not given takes its data."""
        _check_flags(on_device=on_device)
        arrays = _arrays("inputs", inputs)
        spec, route = self._resolver.resolve(arrays), self._routes.for_arrays(arrays.values())
        if binding := route.take_idle(spec):
            binding.update(fit_inputs(spec, arrays))
        else:
            binding = route.workload(spec, arrays).bind(load_inputs(spec, arrays))
        binding.launch()
        if on_device and binding.launcher.name is not LauncherName.CUDA:
            outputs: Arrays = {name: dlpack.on_host(array) for name, array in binding.outputs().items()}
        else:
            outputs = binding.outputs(on_device)
        # An idle binding's OpenCL arguments would keep the caller's arrays alive.
        if not any(isinstance(array, runtime.OpenClArray) for array in arrays.values()):
            binding.release()
            route.leave_idle(spec, binding)
        return spec.aliased(outputs)

    def bind(
        self, inputs: Mapping[str, Any] | None = None, outputs: Mapping[str, Any] | None = None
    ) -> "Binding":
        """Upload the inputs, for repeated launches. `outputs` may name arrays to write to."""
        arrays, written = _arrays("inputs", inputs), _arrays("outputs", outputs)
        for name, given in (outputs or {}).items():
            if not isinstance(given, runtime.DeviceArray) and not hasattr(given, "__dlpack__"):
                raise SpecError(
                    f"output '{name}' can only be bound to a pyopencl array, or one with __dlpack__"
                )
        return Binding(self._resolver.resolve(arrays), self._routes, arrays, written)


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
        arrays = fit_inputs(self._spec, _arrays("inputs", inputs))
        if any(isinstance(array, runtime.OpenClArray) for array in arrays.values()):
            self._follow_pipeline(to_opencl=True)
        self._binding.update(arrays)
        self._may_move &= not self._binding.borrows

    def outputs(self, on_device: bool = False) -> dict[str, Any]:
        """Wait, and return new NumPy arrays, or else the device arrays that each launch writes."""
        _check_flags(on_device=on_device)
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
