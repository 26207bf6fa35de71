"""Device copies of constants, and of what the prepare stage makes of them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

import pyopencl as cl

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.runtime.arrays import check_array
from dynfuse.runtime.device import Device


@dataclass(frozen=True)
class Prepared:
    """A persistent buffer that holds its final bytes."""

    buffer: cl.Buffer


class ConstantStore:
    """Shared by all plans over the same constants."""

    def __init__(self, device: Device, load: Callable[[str], Array]) -> None:
        self._device = device
        self._load = load
        self._constants: dict[Tensor, cl.Buffer] = {}
        #: By content key, for as long as some workload uses them.
        self.prepared: WeakValueDictionary[str, Prepared] = WeakValueDictionary()
        #: Held through a prepare stage, so that two plans don't both make the same buffer.
        self.lock = threading.RLock()

    def buffer(self, tensor: Tensor) -> cl.Buffer:
        """The constant's copy, loaded and uploaded on first use."""
        with self.lock:
            if tensor not in self._constants:
                array = self._load(tensor.name)
                check_array(tensor, array)
                self._constants[tensor] = self._device.buffers.upload(array)
            return self._constants[tensor]
