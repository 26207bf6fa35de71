"""Device copies of constants, and of what the prepare stage makes of them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.runtime.arrays import check_array
from dynfuse.runtime.device import Device
from dynfuse.runtime.launcher import Buffer, LauncherName


@dataclass(frozen=True)
class Prepared:
    """A persistent buffer that holds its final bytes."""

    buffer: Buffer


class ConstantStore:
    """Shared by all plans over the same constants."""

    def __init__(
        self, device: Device, load: Callable[[str], Array], launcher: LauncherName | None = None
    ) -> None:
        #: Its memory holds them, so it is the one that runs those plans.
        self.launcher = device.launcher(launcher)
        self._load = load
        self._constants: dict[Tensor, Buffer] = {}
        #: By content key, for as long as some workload uses them.
        self.prepared: WeakValueDictionary[str, Prepared] = WeakValueDictionary()
        #: Held through a prepare stage, so that two plans don't both make the same buffer.
        self.lock = threading.RLock()

    def buffer(self, tensor: Tensor) -> Buffer:
        """The constant's copy, loaded and uploaded on first use."""
        with self.lock:
            if tensor not in self._constants:
                array = self._load(tensor.name)
                check_array(tensor, array)
                self._constants[tensor] = self.launcher.upload(array)
            return self._constants[tensor]
