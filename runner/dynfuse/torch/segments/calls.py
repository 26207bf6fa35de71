"""Runs a segment's spec on PyTorch's tensors, with as little work on the host as possible."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress, count
from typing import Any

import torch

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline import Engine
from dynfuse.runtime import Executor, FaultError
from dynfuse.runtime.cuda.launcher import CudaLauncher
from dynfuse.runtime.dlpack import HOST, DLPackArray
from dynfuse.runtime.launcher import Launcher
from dynfuse.spec import Spec
from dynfuse.torch.arrays import Layout, addresses, allocate, picker
from dynfuse.torch.segments import streams
from dynfuse.torch.segments.specs import Specialised, input_name


class _FaultError(SpecError, IndexError):
    """Also an IndexError, as PyTorch's is."""


class Caller:
    """For one set of shapes. Kernels keep their arguments, so only a tensor that has moved is given again.

    It keeps no tensor beyond the end of a call.
    """

    def __init__(
        self,
        specialised: Specialised,
        spec: Spec,
        engine: Engine,
        gpus: Sequence[torch.device],
        spare: "Caller | None" = None,
    ) -> None:
        """A `spare` will never run again. If it has the same kernels, this takes over its executor."""
        self._spec, self._engine, self._gpus = spec, engine, gpus
        self._launcher, self._ordinals = engine.launcher, [gpu.index for gpu in gpus]
        read = set(spec.ranged.graph.inputs)
        inputs = {at: layout for at, layout in specialised.inputs.items() if input_name(at) in read}
        self._pick_inputs = picker(list(inputs))
        self._outputs = specialised.outputs
        self._layouts = {input_name(at): layout for at, layout in inputs.items()} | dict(self._outputs)
        self._names = list(self._layouts)
        #: The tensors that kernels can't use where they are, and that are copied in each call.
        self._unreached = {name for name, each in self._layouts.items() if each.place != self._launcher.place}
        self._allocators = [layout.empty for layout in self._outputs.values()]
        self._has_remote_outputs = any(layout.is_remote for layout in self._outputs.values())
        self._may_run_ahead = isinstance(self._launcher, CudaLauncher) and self._unreached.isdisjoint(
            self._outputs
        )
        self._executor: Executor | None = None
        self._spare = spare._executor if spare else None
        self._spare_ran_ahead = bool(spare and spare._runs_ahead)
        #: Whether calls need not wait. The first does, which also clears the prepare stage.
        self._runs_ahead: bool = False
        self._assertion: Callable[[], object] | None = None
        #: All that such a call does if no tensor has moved, unless it has faults to check.
        self._repeat: Callable[[], None] | None = None
        #: Where kernels use each tensor in place. None for one that must be given again.
        self._addresses: Sequence[int | None] = [None] * len(self._names)
        self._no_addresses = self._addresses

    def run(self, weights: Sequence[torch.Tensor], others: Sequence[Any]) -> Sequence[torch.Tensor]:
        results = list(map(operator.call, self._allocators))
        tensors = [*self._pick_inputs((*weights, *others)), *results]
        is_apart = any(map(streams.current_stream, self._ordinals))
        if is_apart and torch.cuda.is_current_stream_capturing():
            self._capture(tensors)
            return results
        current: list[int | None] = list(map(torch.Tensor.data_ptr, tensors))
        if self._repeat and current == self._addresses and not is_apart:
            self._repeat()
            return results
        moved = {} if current == self._addresses else self._moved(tensors, current)
        self._addresses = self._no_addresses  # In case of a failure.
        if is_apart:
            with streams.in_order_with_current_stream(self._gpus):
                self._launch(moved)
        else:
            self._launch(moved)
        self._addresses = current
        if self._assertion:
            self._assertion()
        if self._has_remote_outputs:
            return [
                each.to(layout.device) for each, layout in zip(results, self._outputs.values(), strict=True)
            ]
        return results

    def _moved(self, tensors: Sequence[torch.Tensor], current: list[int | None]) -> dict[str, torch.Tensor]:
        """Those that are not where kernels expect them. One that is copied loses its `current` address."""
        moved = {}
        for at in compress(count(), map(operator.ne, current, self._addresses)):
            name, tensor = self._names[at], tensors[at]
            moved[name] = tensor if name in self._outputs else self._layouts[name].readable(tensor)
            if moved[name] is not tensor or name in self._unreached:
                current[at] = None
        return moved

    def _launch(self, moved: Mapping[str, torch.Tensor]) -> None:
        executor = self._executor or self._first_executor(moved)
        for name, tensor in moved.items():
            if name not in self._unreached:
                executor.bind_address(name, tensor.data_ptr())
            elif name not in self._outputs:
                executor.variables[name].write(self._array(name, tensor))
        executor.launch()
        if not self._runs_ahead:
            self._settle(executor, moved)

    def _first_executor(self, tensors: Mapping[str, torch.Tensor]) -> Executor:
        inputs = {name: self._array(name, tensors[name]) for name in tensors.keys() - self._outputs}
        workload, executor, self._spare = self._engine.workload(self._spec, inputs), self._spare, None
        if executor and executor.workload.identity is workload.identity:
            executor.resize(workload)
        else:
            executor, self._spare_ran_ahead = Executor(workload, swaps=False), False
        self._executor = executor
        return executor

    def _array(self, name: str, tensor: torch.Tensor) -> Array | DLPackArray:
        return runtime_array(tensor, self._layouts[name], self._launcher)

    def _settle(self, executor: Executor, moved: Mapping[str, torch.Tensor]) -> None:
        try:
            if not (self._may_run_ahead and self._spare_ran_ahead):
                executor.settle()
        except FaultError as error:
            raise _FaultError(error.cause) from None
        for name in self._unreached.intersection(self._outputs):
            executor.variables[name].read_into(self._array(name, moved[name]))
        if self._may_run_ahead:
            self._runs_ahead, self._assertion = True, _assertion(executor)
            self._repeat = None if self._assertion else executor.launch

    def _capture(self, tensors: Sequence[torch.Tensor]) -> None:
        """With temporaries of its own, so that a replay may run beside other calls and other replays."""
        if self._unreached or not isinstance(self._launcher, CudaLauncher):
            raise SpecError(
                "torch.cuda.graph can capture a call only if the cuda launcher runs it,"
                " and all its tensors are on that launcher's GPU"
            )
        workload = self._executor.workload if self._executor else self._engine.loaded(self._spec)
        if workload is None:
            raise streams.first_call_error()
        if workload.faults:
            raise _FaultError(FaultError(workload.faults).cause)
        gpu = self._gpus[0]
        launcher = self._launcher.capturing(
            streams.current_stream(gpu.index), partial(allocate, gpu), workload
        )
        executor = Executor(workload, launcher=launcher, swaps=False)
        readable = [self._layouts[name].readable(x) for name, x in zip(self._names, tensors, strict=True)]
        for name, address in zip(self._names, addresses(readable), strict=True):
            executor.bind_address(name, address)
        executor.launch()
        if assertion := _assertion(executor):
            assertion()


def runtime_array(tensor: torch.Tensor, layout: Layout, launcher: Launcher) -> Array | DLPackArray:
    """It doesn't keep the tensor alive."""
    array = layout.array(tensor, keeps_alive=False)
    return array.view() if array.device == HOST and layout.place != launcher.place else array


def _assertion(executor: Executor) -> Callable[[], object] | None:
    """Checks the fault flags on the device, as PyTorch's own kernels do, so that the host need not wait.

    It takes one launch, in which a flag that is set is itself an index out of range.
    """
    if not isinstance(flags := executor.stage.flags.as_array(), DLPackArray):
        return None
    # Given the array itself, PyTorch would have it wait for the default stream, which a capture can't.
    indices = torch.from_dlpack(flags.__dlpack__())  # type: ignore[attr-defined]
    return partial(torch.index_select, indices[:1], 0, indices)
