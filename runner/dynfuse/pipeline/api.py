"""The public Python interface."""

from collections.abc import Mapping
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dynfuse import runtime
from dynfuse.errors import SpecError, check_argument
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline.arguments import check_flags, named_arrays
from dynfuse.pipeline.arrays import on_host, without_static
from dynfuse.pipeline.binding import Binding
from dynfuse.pipeline.collector import collector_paused
from dynfuse.pipeline.engine import Engine, locked_target, read_target
from dynfuse.pipeline.engines import Engines
from dynfuse.pipeline.evaluation import evaluate_spec
from dynfuse.pipeline.loop import Loop
from dynfuse.pipeline.models import ModelDefinition, read_spec_or_model
from dynfuse.pipeline.resolver import Resolver
from dynfuse.spec import Definition, Spec, SpecSource
from dynfuse.tuning import read_tuning

__all__ = ["Binding", "Loop", "Pipeline", "compile", "run_reference"]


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
    """Compile a spec, given as a path or a mapping. Sizes that arrays decide compile when first run."""
    check_argument("device", device, str | Integral | None, "text or an index")
    check_argument("target", target, str | None, "text")
    check_argument("tuning", tuning, str | PathLike | None, "a path")
    check_argument("launcher", launcher, str | None, "text")
    check_flags(fuse=fuse, tune=tune)
    runtime.start_opening(device)
    resolver = _resolver(spec, params, constants)
    early = resolver.resolve_early()
    target_name, forced = read_target(target), runtime.read_launcher(launcher)
    choices = None if tuning is None else read_tuning(Path(tuning))
    opened = runtime.open_device(device)
    target_name = target_name or locked_target(resolver.definition.lock, opened)
    engines = Engines(
        opened, forced, lambda name: Engine(opened, target_name, fuse, tune, choices, launcher=name)
    )
    if early:
        _build_default(resolver.definition, early, engines.for_arrays(), tune)
    return Pipeline(resolver, engines)


def _build_default(definition: Definition, default: Spec, engine: Engine, tune: bool) -> None:
    """Unless arrays may bring other sizes. Tuning builds it anyway, once all its inputs have data."""
    if tune and any(entry.source is None for entry in default.inputs.values()):
        return
    is_wanted = tune or not definition.has_free_sizes(default)
    for step in default.distinct_steps:
        for name in step.ranged.graph.constants:
            step.source(name)  # It refuses one that is not bound.
        if is_wanted:
            engine.workload(step, {})


def run_reference(
    spec: SpecSource,
    inputs: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
) -> dict[str, Array]:
    """Evaluate a spec as written, in NumPy. It needs no device."""
    arrays = on_host(named_arrays("inputs", inputs))
    resolved = _resolver(spec, params, constants).resolve(arrays)
    return resolved.aliased(evaluate_spec(resolved, arrays))


@collector_paused()
def _resolver(
    spec: SpecSource, params: Mapping[str, Any] | None, constants: Mapping[str, Any] | None
) -> Resolver:
    check_argument("spec", spec, str | PathLike | Mapping, "a path or a mapping")
    check_argument("params", params, Mapping | None, "a mapping from names to values")
    # Copies, since a constant may be uploaded only when a later shape first needs it.
    copies = {name: np.array(array) for name, array in on_host(named_arrays("constants", constants)).items()}
    return Resolver(ModelDefinition(read_spec_or_model(spec), params), copies)


class Pipeline:
    """A compiled spec, made by `compile`. Any number of threads may share it."""

    def __init__(self, resolver: Resolver, engines: Engines) -> None:
        self._resolver = resolver
        self._engines = engines

    @property
    def queue(self) -> Any:
        """The `pyopencl.CommandQueue` that runs the kernels from now on. Arrays on it are used in place."""
        self._engines.turn_to_opencl()
        return self._engines.device.opencl.queue

    def run(self, inputs: Mapping[str, Any] | None = None, on_device: bool = False) -> dict[str, Any]:
        """The outputs, as new NumPy arrays or else DLPack ones. An input that is not given takes its data."""
        check_flags(on_device=on_device)
        arrays = named_arrays("inputs", inputs)
        spec = self._resolver.resolve(arrays)
        return spec.aliased(self._engines.run(spec, without_static(spec, arrays), on_device))

    def loop(self, inputs: Mapping[str, Any] | None = None) -> Loop:
        """A new set of states, at their start. Inputs and core states that are not given take their data."""
        return Loop(self._resolver, self._engines, named_arrays("inputs", inputs))

    def bind(
        self, inputs: Mapping[str, Any] | None = None, outputs: Mapping[str, Any] | None = None
    ) -> Binding:
        """Upload the inputs, for repeated launches. `outputs` may name arrays to write to."""
        arrays, written = named_arrays("inputs", inputs), named_arrays("outputs", outputs)
        for name, given in (outputs or {}).items():
            if not isinstance(given, runtime.DeviceArray) and not hasattr(given, "__dlpack__"):
                raise SpecError(
                    f"output '{name}' can only be bound to a pyopencl array, or one with __dlpack__"
                )
        return Binding(self._resolver.resolve(arrays), self._engines, arrays, written)
