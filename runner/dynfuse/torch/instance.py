"""A segment on a device, with one set of weights."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx

from dynfuse.errors import SpecError
from dynfuse.ir.expr import Tensor
from dynfuse.pipeline import Engine
from dynfuse.runtime import Binding, Device, open_device
from dynfuse.runtime.selection import open_cuda_device
from dynfuse.spec import Definition, Spec, read_document
from dynfuse.spec.data.sources import Held, Promised, Source
from dynfuse.torch.arrays import Layout, in_order_with_current_stream, is_on_cuda
from dynfuse.torch.options import Options
from dynfuse.torch.specs import Specialised, input_name, specialise

#: Device buffers are kept for this many of the latest shapes.
_WARM_SHAPES = 4


class _FaultError(SpecError, IndexError):
    """Also an IndexError, as PyTorch's is."""


class Instance:
    """For one thread at a time. All shapes share its constants, and CUDA weights are read where they are.

    It doesn't keep the weights alive, so its owner must drop it along with any of them.
    """

    def __init__(
        self, graph: fx.Graph, inputs: Sequence[Any], constants: Sequence[int], options: Options
    ) -> None:
        self._graph = graph
        self._variables = sorted(set(range(len(inputs))).difference(constants))
        results = graph.output_node().all_input_nodes
        tensors = [
            x for x in (*inputs, *(each.meta["val"] for each in results)) if isinstance(x, torch.Tensor)
        ]
        self._gpus = list(dict.fromkeys(x.device for x in tensors if is_on_cuda(x.device)))
        device = _open(options, self._gpus)
        launcher, lent = device.launcher(), {}
        self._sources: dict[str, Source] = {}
        for position in constants:
            name, layout = input_name(position), Layout.of(inputs[position])
            weight = layout.readable(inputs[position])
            array = layout.array(weight, keeps_alive=weight is not inputs[position])
            if array.size and launcher.can_borrow(array):
                tensor = Tensor(name, array.shape, layout.dtype)
                lent[tensor] = launcher.borrow(array, tensor, False, device.target())
                self._sources[name] = Promised(array.shape, layout.dtype)
            else:
                with in_order_with_current_stream(self._gpus):
                    self._sources[name] = Held(np.asarray(array))
        self._engine = Engine(device, tune=options.tune, lent=lent)
        self._shapes: dict[object, _Shape] = {}
        self._warm: OrderedDict[_Shape, None] = OrderedDict()

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        signature = self._signature(inputs)
        if signature not in self._shapes:
            specialised = specialise(self._graph, inputs)
            self._shapes[signature] = _Shape(
                specialised, self._resolved(specialised), self._engine, self._gpus
            )
        shape = self._shapes[signature]
        self._warm[shape] = None
        self._warm.move_to_end(shape)
        if len(self._warm) > _WARM_SHAPES:
            self._warm.popitem(last=False)[0].release()
        return shape.finish(shape.launch(inputs))

    def start(self, inputs: Sequence[Any]) -> Callable[[], list[torch.Tensor]]:
        """Launch if that needs no compiling and no wait. What it returns does the rest, faults included."""
        shape = self._shapes.get(self._signature(inputs))
        if shape is None or not shape.is_asynchronous:
            return partial(self.run, inputs)
        self._warm.move_to_end(shape)
        return partial(shape.finish, shape.launch(inputs))

    def _signature(self, inputs: Sequence[Any]) -> object:
        variables = (inputs[position] for position in self._variables)
        return tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else repr(x) for x in variables)

    def _resolved(self, specialised: Specialised) -> Spec:
        traced = specialised.traced
        for name, array in traced.weights.items():
            self._sources.setdefault(name, Held(array))
        spec = traced.spec()
        bound = {name: source for name, source in self._sources.items() if name in spec["tensors"]}
        spec["tensors"] |= {name: {"constant": True} for name in bound}
        spec["options"] = {"tf32": bool(self._gpus) and torch.backends.cuda.matmul.fp32_precision == "tf32"}
        return Definition(read_document(spec)).resolve(bound)


def _open(options: Options, gpus: Sequence[torch.device]) -> Device:
    return open_cuda_device(gpus[0].index) if gpus and options.device is None else open_device(options.device)


class _Shape:
    """What runs the inputs of one set of shapes."""

    def __init__(
        self, specialised: Specialised, spec: Spec, engine: Engine, gpus: Sequence[torch.device]
    ) -> None:
        self._spec, self._engine, self._gpus = spec, engine, gpus
        self._inputs = [
            (position, input_name(position), layout)
            for position, layout in specialised.inputs.items()
            if input_name(position) in spec.graph.inputs
        ]
        self._outputs = specialised.outputs
        self._binding: Binding | None = None
        self._assertion: Callable[[], object] | None = None
        #: Whether it is bound, and a launch leaves the work to a CUDA stream.
        self.is_asynchronous = False

    def release(self) -> None:
        self._binding = self._assertion = None
        self.is_asynchronous = False

    def launch(self, given: Sequence[Any]) -> dict[str, torch.Tensor]:
        inputs = {name: layout.array(layout.readable(given[at])) for at, name, layout in self._inputs}
        results = {name: layout.empty() for name, layout in self._outputs.items()}
        outputs = {name: layout.array(results[name]) for name, layout in self._outputs.items()}
        with in_order_with_current_stream(self._gpus):
            is_first = self._binding is None
            if self._binding is None:
                workload = self._engine.workload(self._spec, inputs)
                for warning in workload.plan.warnings:
                    warnings.warn(warning, stacklevel=1)
                self._binding = workload.bind(inputs, outputs)
            is_running = self._binding.run_on(inputs, outputs)
            if is_first or not is_running:
                self._check(self._binding)
        self.is_asynchronous = is_running and bool(self._gpus)
        return results

    def finish(self, results: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        if self._binding and self.is_asynchronous:
            self._assert_on_device(self._binding)
        return [results[name].to(layout.device) for name, layout in self._outputs.items()]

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
