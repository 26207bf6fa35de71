"""Inputs whose values a model's import must know, so that each value has a plan of its own."""

from dataclasses import dataclass

import numpy as np

from dynfuse.errors import Location, SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.runtime import DeviceArray
from dynfuse.spec import Spec, UnboundError
from dynfuse.spec.data.conversion import convert, dtype_of
from dynfuse.spec.data.sources import Held, Promised


class ValueNeededError(UnboundError):
    def __init__(self, name: str, location: Location | None = None) -> None:
        super().__init__(f"the model's graph depends on the value of '{name}', so it must be bound", location)
        self.name = name


@dataclass(frozen=True)
class Known(Promised):
    """An array that the caller passes with each run, and its elements."""

    content: bytes

    @classmethod
    def of(cls, array: Array | DeviceArray) -> "Known":
        host = array.get() if isinstance(array, DeviceArray) else array
        dtype = dtype_of(host.dtype)
        return cls(host.shape, dtype, convert(host, dtype).tobytes())

    def _load(self, tensor: Tensor) -> Array:
        return convert(np.frombuffer(self.content, self.dtype.numpy).reshape(self.shape), tensor.dtype)


def is_compiled_for(spec: Spec, name: str, array: Array | DeviceArray) -> bool:
    """Whether a static input has this value in the spec."""
    if isinstance(array, DeviceArray):
        # It would be used in place, and a later write to it would go unseen.
        raise SpecError(f"the model's graph depends on the value of '{name}', so bind it to a host array")
    value = spec.static_inputs[name]
    return Known.of(Held(array).load(Tensor(name, array.shape, dtype_of(value.dtype)))) == Known.of(value)
