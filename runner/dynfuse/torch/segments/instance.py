"""A segment on a device, for inputs of any shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import fx

from dynfuse.ir.expr import Tensor
from dynfuse.pipeline import Engine
from dynfuse.pipeline.resolver import RESOLVED_SHAPES
from dynfuse.pipeline.stepper import WARM_SHAPES
from dynfuse.runtime import Device, open_device
from dynfuse.runtime.devices.selection import open_cuda_device
from dynfuse.runtime.launcher import Loan
from dynfuse.spec import Spec
from dynfuse.spec.data.sources import Held, Promised, Source
from dynfuse.torch.arrays import Layout, is_on_cuda
from dynfuse.torch.options import Options
from dynfuse.torch.segments.calls import Caller
from dynfuse.torch.segments.overwriting import OverwritingCaller
from dynfuse.torch.segments.resolver import TF32, SegmentResolver
from dynfuse.torch.segments.specs import Specialised, input_name
from dynfuse.torch.segments.streams import first_call_error, in_order_with_current_stream, is_capturing


def _current_tf32() -> TF32:
    """`torch.backends` takes six times as long to say so."""
    precision = torch._C._get_fp32_precision_getter
    products = precision("cuda", "matmul") == "tf32"
    # Without cuDNN, PyTorch computes a convolution as a product.
    return products, precision("cuda", "conv") == "tf32" if torch._C._get_cudnn_enabled() else products


class Instance:
    """For one thread at a time. Weights are inputs of every run, or else constants if they are frozen.

    It doesn't keep frozen weights alive, so its owner must drop it along with any of them.
    """

    def __init__(
        self, graph: fx.Graph, weights: Sequence[torch.Tensor], others: Sequence[Any], options: Options
    ) -> None:
        results = [each.meta["val"] for each in graph.output_node().all_input_nodes]
        devices = (x.device for x in (*weights, *others, *results) if isinstance(x, torch.Tensor))
        self._gpus = list(dict.fromkeys(filter(is_on_cuda, devices)))
        if is_capturing(self._gpus):
            raise first_call_error()
        device = _open(options, self._gpus)
        self._constants: dict[str, Source] = {}
        lent = self._freeze(weights, device) if options.freeze else {}
        self._engine = Engine(device, tune=options.tune, lent=lent)
        self._resolver = SegmentResolver(graph, len(weights), self._constants)
        self._specs = LRUCache[object, tuple[Specialised, Spec]](RESOLVED_SHAPES)
        self._callers = LRUCache[object, Caller](WARM_SHAPES)
        self._latest: tuple[object, Caller] | None = None

    def run(self, weights: Sequence[torch.Tensor], others: Sequence[Any]) -> Sequence[torch.Tensor]:
        tf32 = _current_tf32() if self._gpus else (False, False)
        # Dynamo guards the weights' shapes and strides.
        signature = tf32, *[(x.shape, x.stride()) if isinstance(x, torch.Tensor) else repr(x) for x in others]
        if self._latest is None or self._latest[0] != signature:
            if signature not in self._callers:
                if signature not in self._specs:
                    if is_capturing(self._gpus):
                        raise first_call_error()
                    self._specs[signature] = self._resolver.resolve([*weights, *others], tf32)
                _, spare = self._callers.popitem() if len(self._callers) == WARM_SHAPES else (None, None)
                self._latest = None
                self._callers[signature] = self._caller(*self._specs[signature], spare, [*weights, *others])
            self._latest = signature, self._callers[signature]
        return self._latest[1].run(weights, others)

    def _caller(
        self, specialised: Specialised, spec: Spec, spare: Caller | None, inputs: Sequence[Any]
    ) -> Caller:
        arguments = specialised, spec, self._engine, self._gpus, spare
        return OverwritingCaller(*arguments, inputs) if specialised.overwrites else Caller(*arguments)

    def _freeze(self, weights: Sequence[torch.Tensor], device: Device) -> dict[Tensor, Loan]:
        """Make constants of them. Returns those that kernels read where they are."""
        launcher, lent = device.launcher(), {}
        with in_order_with_current_stream(self._gpus):
            for position, weight in enumerate(weights):
                name, layout = input_name(position), Layout.of(weight)
                readable = layout.readable(weight)
                array = layout.array(readable, keeps_alive=readable is not weight)
                if array.size and launcher.can_borrow(array):
                    tensor = Tensor(name, array.shape, layout.dtype)
                    lent[tensor] = launcher.borrow(array, tensor, False, device.target())
                    self._constants[name] = Promised(array.shape, layout.dtype)
                else:
                    self._constants[name] = Held(array.view() if readable.is_cpu else np.asarray(array))
        return lent


def _open(options: Options, gpus: Sequence[torch.device]) -> Device:
    return open_cuda_device(gpus[0].index) if gpus and options.device is None else open_device(options.device)
