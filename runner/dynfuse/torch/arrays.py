"""PyTorch's tensors as the runtime's arrays, with no copy where they are dense."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ops.rules import inverse_order
from dynfuse.runtime.cuda.driver import STREAM
from dynfuse.runtime.cuda.launcher import CudaLauncher
from dynfuse.runtime.dlpack import HOST, DeviceType, DLPackArray
from dynfuse.torch.tensors import TORCH_DTYPES, memory_order, read_dtype


def is_on_cuda(device: torch.device) -> bool:
    """AMD's GPUs go by that name too."""
    return device.type == "cuda" and torch.version.hip is None


def addresses(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Quick enough for hundreds of weights in each call, since no Python code runs for them."""
    return tuple(map(torch.Tensor.data_ptr, tensors))


class Layout:
    """A tensor as kernels see it: contiguous, with its axes in the order in which PyTorch stores them."""

    def __init__(self, shape: Shape, dtype: DType, device: torch.device, order: Sequence[int]) -> None:
        """`order` has the outermost axis first."""
        self.shape, self.dtype, self.device, self.order = shape, dtype, device, order
        self.stored_shape = tuple(shape[axis] for axis in order)
        #: Where each of PyTorch's axes is among the stored ones.
        self.places = inverse_order(order)
        sizes = [max(size, 1) for size in self.stored_shape]
        self.strides = tuple(math.prod(sizes[place + 1 :]) for place in self.places)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), read_dtype(tensor.dtype), tensor.device, memory_order(tensor))

    def empty(self) -> torch.Tensor:
        """Where the runtime can write it: a device that it doesn't know is reached through the host."""
        device = self.device if is_on_cuda(self.device) else "cpu"
        return torch.empty_strided(self.shape, self.strides, dtype=TORCH_DTYPES[self.dtype], device=device)

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself, if the runtime can read it where it is."""
        is_aligned = tensor.is_cpu or (
            is_on_cuda(tensor.device) and tensor.data_ptr() % CudaLauncher.alignment == 0
        )
        is_dense = tensor.stride() == self.strides or tensor.permute(list(self.order)).is_contiguous()
        return (
            tensor if is_aligned and is_dense and not tensor.is_neg() else self.empty().copy_(tensor.detach())
        )

    def array(self, tensor: torch.Tensor, keeps_alive: bool = True) -> DLPackArray:
        """The memory of a tensor from `empty` or `readable`."""
        place = HOST if tensor.is_cpu else (DeviceType.CUDA, tensor.device.index)
        owner = tensor.untyped_storage() if keeps_alive else None
        return DLPackArray(tensor.data_ptr(), self.stored_shape, self.dtype.numpy, place, owner)


def to_numpy(tensor: torch.Tensor) -> Array:
    """A copy."""
    layout = Layout(tuple(tensor.shape), read_dtype(tensor.dtype), torch.device("cpu"), range(tensor.dim()))
    return layout.array(layout.empty().copy_(tensor.detach())).view()


@contextmanager
def in_order_with_current_stream(devices: Sequence[torch.device]) -> Iterator[None]:
    """The runtime works on the default stream, which PyTorch's other streams don't wait for."""
    apart = [
        (torch.cuda.current_stream(each), torch.cuda.default_stream(each))
        for each in devices
        if torch._C._cuda_getCurrentRawStream(each.index) != STREAM  # It makes no object, and so is quick.
    ]
    if apart and torch.cuda.is_current_stream_capturing():
        raise SpecError("torch.cuda.graph cannot capture a call to dynfuse, which is one CUDA graph already")
    for current, default in apart:
        default.wait_stream(current)
    try:
        yield
    finally:
        for current, default in apart:
            current.wait_stream(default)
