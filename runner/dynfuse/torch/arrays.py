"""PyTorch's tensors as the runtime's arrays, with no copy where they are dense."""

import ctypes
import math
import mmap
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from dynfuse.ir.dtypes import Array, Shape
from dynfuse.ops.rules import inverse_order
from dynfuse.runtime.cuda.launcher import CudaBuffer, CudaLauncher
from dynfuse.runtime.dlpack import HOST, DeviceType, DLPackArray, Place
from dynfuse.torch.tensors import memory_order, read_dtype

#: As in NumPy.
_LEAST_BYTES_IN_HUGE_PAGES = 4 << 20


def is_on_cuda(device: torch.device) -> bool:
    """AMD's GPUs go by that name too."""
    return device.type == "cuda" and torch.version.hip is None


def place_of(device: torch.device) -> Place:
    """Where the runtime meets a device's tensors. One that it doesn't know is reached through the host."""
    return (DeviceType.CUDA, device.index) if is_on_cuda(device) else HOST


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Picks hundreds of weights out of a call's inputs with no loop in Python."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def addresses(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Quick enough for hundreds of weights in each call, since no Python code runs for them."""
    return tuple(map(torch.Tensor.data_ptr, tensors))


@cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _empty_in_huge_pages(*arguments: Any, **named: Any) -> torch.Tensor:
    """A large tensor often gets fresh memory, and faults on its small pages take longer than most kernels."""
    tensor = torch.empty_strided(*arguments, **named)
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
    _c_library().madvise(start, length, mmap.MADV_HUGEPAGE)  # It is only advice, which Linux may refuse.
    return tensor


def _allocator(
    shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    if not is_on_cuda(device):
        is_huge = math.prod(shape) * dtype.itemsize >= _LEAST_BYTES_IN_HUGE_PAGES
        empty = _empty_in_huge_pages if is_huge and hasattr(mmap, "MADV_HUGEPAGE") else torch.empty_strided
        return partial(empty, shape, strides, dtype=dtype, device="cpu")
    # Inductor's allocator passes the dispatcher by, which halves its time, but it knows only the current GPU.
    guards: Any = torch._C._dynamo.guards
    on_current = partial(guards._empty_strided_cuda, shape, strides, dtype)
    on_any = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    current, ordinal = torch._C._cuda_getDevice, device.index
    return lambda: on_current() if current() == ordinal else on_any()


class Layout:
    """A tensor as kernels see it: contiguous, with its axes in the order in which PyTorch stores them."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, order: Sequence[int]) -> None:
        """`order` has the outermost axis first."""
        self.shape, self.torch_dtype, self.device, self.order = shape, dtype, device, order
        self.dtype = read_dtype(dtype)
        self.stored_shape = tuple(shape[axis] for axis in order)
        #: Where each of PyTorch's axes is among the stored ones.
        self.places = inverse_order(order)
        sizes = [max(size, 1) for size in self.stored_shape]
        self.strides = tuple(math.prod(sizes[place + 1 :]) for place in self.places)
        self.place = place_of(device)
        is_on_gpu = is_on_cuda(device)
        #: Whether the runtime needs a copy of any such tensor on the host.
        self.is_remote = not is_on_gpu and device.type != "cpu"
        self._alignment = CudaLauncher.alignment if is_on_gpu else 1
        #: Makes a tensor that the runtime can write.
        self.empty = _allocator(shape, self.strides, dtype, device)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device, memory_order(tensor))

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself, if the runtime can read it where it is."""
        is_dense = tensor.stride() == self.strides or tensor.permute(list(self.order)).is_contiguous()
        if is_dense and not (self.is_remote or tensor.data_ptr() % self._alignment or tensor.is_neg()):
            return tensor
        return self.empty().copy_(tensor.detach())

    def array(self, tensor: torch.Tensor, keeps_alive: bool = True) -> DLPackArray:
        """The memory of a tensor from `empty` or `readable`."""
        owner = tensor.untyped_storage() if keeps_alive else None
        return DLPackArray(tensor.data_ptr(), self.stored_shape, self.dtype.numpy, self.place, owner)


def to_numpy(tensor: torch.Tensor) -> Array:
    """A copy."""
    layout = Layout(tuple(tensor.shape), tensor.dtype, torch.device("cpu"), range(tensor.dim()))
    return layout.array(layout.empty().copy_(tensor.detach())).view()


def allocate(device: torch.device, nbytes: int) -> CudaBuffer:
    """From PyTorch's allocator, which during a capture reserves the memory for that graph."""
    memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
    return CudaBuffer(memory.data_ptr(), memory)
