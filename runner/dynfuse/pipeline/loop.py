"""The public `Loop`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any

from dynfuse.errors import SpecError, check_argument
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.pipeline.arguments import check_flags, named_arrays
from dynfuse.pipeline.arrays import Arrays, bindable_input, exported, snapshot
from dynfuse.pipeline.engines import Engines
from dynfuse.pipeline.resolver import Resolver
from dynfuse.pipeline.static_inputs import Known, is_compiled_for
from dynfuse.pipeline.stepper import Stepper
from dynfuse.runtime import FaultError
from dynfuse.spec import Spec, UnboundError
from dynfuse.spec.data.sources import Promised
from dynfuse.spec.resolve.states import Carried, Step


class Loop:
    """A set of states that go on from one run to the next, made by `Pipeline.loop`. For one thread."""

    def __init__(self, resolver: Resolver, engines: Engines, inputs: Arrays) -> None:
        self._resolver = resolver
        self._engines = engines
        # A data set may be far too large to copy.
        sets = {name: inputs[name] for name in resolver.definition.data_sets if name in inputs}
        self._inputs = {**snapshot({x: inputs[x] for x in inputs if x not in sets}), **sets}
        #: None if it depends on arrays that the first run brings.
        self._first: Spec | None = None
        with suppress(UnboundError):
            self._first = resolver.resolve(self._inputs)
        self._stepper: Stepper | None = None
        #: The inputs, other than states, that have been bound since the start. None before the first step.
        self._bound: set[str] | None = None
        #: Why the states are no longer those of any step.
        self._failure: str | None = None

    def run(
        self, inputs: Mapping[str, Any] | None = None, steps: int | None = None, on_device: bool = False
    ) -> dict[str, Any]:
        """Replace some inputs or core states, take more steps, and return what `Pipeline.run` would."""
        check_flags(on_device=on_device)
        _check_steps(steps)
        stepper = self._ready(named_arrays("inputs", inputs))
        with self._stepping():
            stepper.run(int(steps or stepper.spec.steps.count))
        return stepper.spec.aliased(exported(stepper.returned, stepper.launcher, on_device))

    def stream(
        self, inputs: Mapping[str, Any] | None = None, steps: int | None = None
    ) -> Iterator[dict[str, Array]]:
        """As `run`, but each step is taken only when its outputs are asked for."""
        _check_steps(steps)
        stepper = self._ready(named_arrays("inputs", inputs))
        return self._stream(int(steps or stepper.spec.steps.count))

    def reset(self) -> None:
        """Go back to the inputs and states that the loop was made with."""
        self._bound = self._failure = None

    def _stream(self, count: int) -> Iterator[dict[str, Array]]:
        for _ in range(count):
            stepper = self._ready({})
            with self._stepping():
                has_ended = stepper.run(1, gathers=False).has_ended
            yield stepper.spec.aliased({name: stepper.result(name) for name in stepper.spec.outputs})
            if has_ended:
                return

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        try:
            yield
        except FaultError as error:
            self._failure = f"a step has failed: {error.cause}"
            raise
        except SpecError:
            raise  # No step was under way.
        except BaseException:
            self._failure = "it was interrupted"
            raise

    def _ready(self, arrays: Arrays) -> Stepper:
        if self._failure:
            raise SpecError(f"the loop must be reset, since {self._failure}")
        if self._stepper is None or self._bound is None:
            return self._start(arrays)
        if arrays:
            spec = self._stepper.upcoming
            _refuse_other_batches(spec, arrays)
            arrays = {**spec.static_inputs, **arrays}
            self._stepper.replace(self._continuation(spec, arrays, self._bound), arrays)
            self._bound |= arrays.keys() - self._stepper.spec.states.keys()
        return self._stepper

    def _start(self, replacements: Arrays) -> Stepper:
        arrays = {**self._inputs, **replacements}
        reshaped = self._reshaped(replacements)
        spec = self._resolver.resolve(arrays, Step(reshaped) if reshaped else None)
        engine = self._engines.for_arrays(arrays.values())
        if self._stepper is None or self._stepper.launcher is not engine.launcher:
            self._stepper = engine.stepper()
        self._stepper.start(spec, arrays)
        self._first = self._first or spec
        self._bound = arrays.keys() - {*spec.states, *spec.data_sets}
        return self._stepper

    def _continuation(self, spec: Spec, arrays: Arrays, bound: set[str]) -> Spec:
        """The spec of a step that has these arrays, and otherwise the inputs and states of `spec`."""
        static = {name: arrays[name] for name in spec.static_inputs}
        entries = {name: bindable_input(spec, name) for name in (*bound, *arrays) if name not in static}
        if all(
            is_compiled_for(spec, name, array)
            if name in static
            else array.shape == entries[name].tensor.shape
            for name, array in arrays.items()
        ):
            return spec
        promised = {
            name: Promised(arrays.get(name, entry.tensor).shape, entry.tensor.dtype)
            for name, entry in entries.items()
        } | {name: Known.of(array) for name, array in static.items()}
        carried = {
            name: spec.carried(name)
            for name in spec.states
            if name not in arrays or arrays[name].shape == spec.inputs[name].tensor.shape
        }
        step = spec.step_with(self._reshaped(arrays) | carried)
        return self._resolver.resolve_promised(promised, step, arrays)

    def _reshaped(self, arrays: Arrays) -> dict[str, Carried]:
        """A state that changes its shape may be given any, even one that its declaration does not allow."""
        if (first := self._first) is None:
            return {}
        return {
            name: Carried(
                Tensor(name, array.shape, first.inputs[name].tensor.dtype),
                first.carried(name).open_axes
                if len(array.shape) == len(first.inputs[name].tensor.shape)
                else (),
            )
            for name, array in arrays.items()
            if name in first.changed_states
            and not first.definition.fits_declaration(first, name, array.shape)
        }


def _refuse_other_batches(spec: Spec, arrays: Arrays) -> None:
    for name, array in arrays.items() if spec.batches else ():
        if name in spec.data_sets or array.shape != bindable_input(spec, name).tensor.shape:
            change = "be replaced" if name in spec.data_sets else "change its shape"
            raise SpecError(f"with 'batches', '{name}' cannot {change} once a loop has begun; reset it first")


def _check_steps(steps: int | None) -> None:
    check_argument("steps", steps, Integral | None, "a whole number")
    if steps is not None and steps < 1:
        raise SpecError(f"the argument 'steps' must be at least 1, not {steps}")
