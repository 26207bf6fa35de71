"""Runs a segment's spec on PyTorch's tensors, with as little work on the host as possible."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline import Engine
from dynfuse.runtime import Binding, LauncherName
from dynfuse.runtime.dlpack import DLPackArray
from dynfuse.spec import Spec
from dynfuse.torch.arrays import Layout, addresses, in_order_with_current_stream
from dynfuse.torch.specs import Specialised, input_name


class _FaultError(SpecError, IndexError):
    """Also an IndexError, as PyTorch's is."""


class Caller:
    """For one set of shapes. Kernels keep their arguments, so only a weight that has moved is given again."""

    def __init__(
        self, specialised: Specialised, spec: Spec, engine: Engine, gpus: Sequence[torch.device]
    ) -> None:
        self._spec, self._engine, self._gpus = spec, engine, gpus
        self._launcher = engine.launcher
        self._weights, self._others = (
            [
                (position, input_name(position), layout)
                for position, layout in specialised.inputs.items()
                if input_name(position) in names
            ]
            for names in (spec.graph.live_weights, set(spec.graph.inputs) - spec.graph.live_weights)
        )
        self._outputs = specialised.outputs
        self.release()

    def release(self) -> None:
        """Free its device memory until the next run."""
        self._binding: Binding | None = None
        self._assertion: Callable[[], object] | None = None
        #: Where kernels read each weight in place. None for one that was copied for them.
        self._places: Sequence[int | None] = ()

    def run(self, weights: Sequence[torch.Tensor], others: Sequence[Any]) -> list[torch.Tensor]:
        inputs, places = self._moved_weights(weights) if self._weights else ({}, ())
        for position, name, layout in self._others:
            inputs[name] = self._array(layout, layout.readable(others[position - len(weights)]))
        results = {name: layout.empty() for name, layout in self._outputs.items()}
        outputs = {name: self._array(layout, results[name]) for name, layout in self._outputs.items()}
        with in_order_with_current_stream(self._gpus):
            is_first, self._places = self._binding is None, ()
            if self._binding is None:
                workload = self._engine.workload(self._spec, inputs)
                for warning in workload.plan.warnings:
                    warnings.warn(warning, stacklevel=1)
                self._binding = workload.bind(inputs, outputs)
            is_running = self._binding.run_on(inputs, outputs)
            self._places = places
            if is_running and self._launcher.name is LauncherName.CUDA and not is_first:
                self._assert_on_device(self._binding)
            else:
                self._check(self._binding)
        return [results[name].to(layout.device) for name, layout in self._outputs.items()]

    def _moved_weights(
        self, weights: Sequence[torch.Tensor]
    ) -> tuple[dict[str, Array | DLPackArray], Sequence[int | None]]:
        """Those that are not where kernels read them, and the `_places` once they have been given."""
        moved: dict[str, Array | DLPackArray] = {}
        if (current := addresses(weights)) == self._places:
            return moved, current
        places: list[int | None] = list(current)
        for position, name, layout in self._weights:
            if not self._places or self._places[position] != current[position]:
                moved[name] = self._array(layout, readable := layout.readable(weights[position]))
                if readable is not weights[position] or not self._launcher.can_borrow(moved[name]):
                    places[position] = None
        return moved, tuple(places)

    def _array(self, layout: Layout, tensor: torch.Tensor) -> Array | DLPackArray:
        array = layout.array(tensor)
        return array.view() if tensor.is_cpu and not self._launcher.can_borrow(array) else array

    def _check(self, binding: Binding) -> None:
        try:
            binding.check()
        except SpecError as error:
            self.release()  # The prepare stage's faults are raised only in a first run.
            raise _FaultError(error.cause) from None

    def _assert_on_device(self, binding: Binding) -> None:
        """As PyTorch's own kernels do, so that the host need not wait.

        It takes one launch, in which a flag that is set is itself an index out of range.
        """
        if self._assertion is None and (flags := binding.fault_flags) is not None:
            indices = torch.from_dlpack(flags)  # type: ignore[attr-defined]
            self._assertion = partial(torch.index_select, indices[:1], 0, indices)
        if self._assertion:
            self._assertion()
