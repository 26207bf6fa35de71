"""The public Python interface."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dynfuse import reference, runtime
from dynfuse.errors import check_argument
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline.arrays import Arrays, fit_inputs, load_constants, load_inputs, on_host, read_arrays
from dynfuse.pipeline.engine import Engine, locked_target, read_target
from dynfuse.pipeline.models import ModelDefinition, read_spec_or_model
from dynfuse.pipeline.resolver import Resolver
from dynfuse.spec import Spec, SpecSource
from dynfuse.tuning import read_tuning

#: `run` keeps its device buffers for this many of the latest shapes.
_WARM_SHAPES = 4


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
) -> "Pipeline":
    """Compile a spec, given as a path or a mapping. Any other shape compiles when it is first run."""
    check_argument("device", device, str | Integral | None, "text or an index")
    check_argument("target", target, str | None, "text")
    check_argument("tuning", tuning, str | PathLike | None, "a path")
    _check_flags(fuse=fuse, tune=tune)
    resolver = _resolver(spec, params, constants)
    early = resolver.resolve_early()
    target_name = read_target(target)
    choices = None if tuning is None else read_tuning(Path(tuning))
    opened = runtime.open_device(device)
    target_name = target_name or locked_target(resolver.definition, opened)
    pipeline = Pipeline(resolver, Engine(opened, target_name, fuse=fuse, tune=tune, tuning=choices))
    # Tuning measures on real inputs, so without data it waits for them.
    if early and not (tune and any(entry.source is None for entry in early.inputs.values())):
        pipeline._workload(early, {})
    return pipeline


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

    def __init__(self, resolver: Resolver, engine: Engine) -> None:
        self._resolver = resolver
        self._engine = engine
        #: By the identity of a spec, which the resolver keeps alive.
        self._workloads: dict[int, runtime.Workload] = {}
        self._idle: OrderedDict[int, list[runtime.Binding]] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def queue(self) -> Any:
        """The `pyopencl.CommandQueue` that runs the kernels. Arrays on it are used in place."""
        return self._engine.device.queue

    def run(self, inputs: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """The outputs, as new NumPy arrays. An input that is not given takes the spec's data."""
        arrays = _arrays("inputs", inputs)
        spec = self._resolver.resolve(arrays)
        if binding := self._take_idle(spec):
            binding.update(fit_inputs(spec, arrays))
        else:
            binding = self._bind(spec, arrays, None)
        binding.launch()
        outputs = spec.aliased(binding.outputs())
        # One that holds the caller's device arrays would keep them alive.
        if not any(isinstance(array, runtime.DeviceArray) for array in arrays.values()):
            self._leave_idle(spec, binding)
        return outputs

    def bind(
        self, inputs: Mapping[str, Any] | None = None, outputs: Mapping[str, Any] | None = None
    ) -> "Binding":
        """Upload the inputs, for repeated launches. `outputs` may name device arrays to write to."""
        arrays = _arrays("inputs", inputs)
        spec = self._resolver.resolve(arrays)
        return Binding(spec, self._bind(spec, arrays, _arrays("outputs", outputs)))

    def _bind(self, spec: Spec, arrays: Arrays, outputs: Any) -> runtime.Binding:
        return self._workload(spec, arrays).bind(load_inputs(spec, arrays), outputs)

    def _workload(self, spec: Spec, arrays: Arrays) -> runtime.Workload:
        if id(spec) not in self._workloads:
            self._workloads[id(spec)] = workload = self._engine.workload(spec, arrays)
            for warning in (*spec.warnings, *workload.plan.warnings):
                warnings.warn(warning, stacklevel=1)
        return self._workloads[id(spec)]

    def _take_idle(self, spec: Spec) -> runtime.Binding | None:
        with self._lock:
            idle = self._idle.get(id(spec))
            return idle.pop() if idle else None

    def _leave_idle(self, spec: Spec, binding: runtime.Binding) -> None:
        with self._lock:
            self._idle.setdefault(id(spec), []).append(binding)
            self._idle.move_to_end(id(spec))
            if len(self._idle) > _WARM_SHAPES:
                self._idle.popitem(last=False)


class Binding:
    """Inputs on the device and outputs of its own, made by `Pipeline.bind`. For one thread."""

    def __init__(self, spec: Spec, binding: runtime.Binding) -> None:
        self._spec = spec
        self._binding = binding

    def launch(self) -> None:
        """Enqueue the run stage, and return at once."""
        self._binding.launch()

    def wait(self) -> None:
        """Wait for every launch so far."""
        self._binding.wait()

    def update(self, inputs: Mapping[str, Any]) -> None:
        """Give some or all inputs new data of the same shapes."""
        self._binding.update(fit_inputs(self._spec, _arrays("inputs", inputs)))

    def outputs(self, on_device: bool = False) -> dict[str, Any]:
        """Wait, and return new NumPy arrays, or else the device arrays that each launch writes."""
        _check_flags(on_device=on_device)
        return self._spec.aliased(self._binding.outputs(on_device))
