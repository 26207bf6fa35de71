"""Takes and gives arrays through DLPack, as PyTorch, CuPy and JAX do, with no copy."""

import ctypes
import math
from dataclasses import dataclass, field
from enum import IntEnum
from types import SimpleNamespace
from typing import Any

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.runtime.cuda.driver import open_driver

#: DLPack's number for CUDA's default stream, on which the CUDA launcher does everything.
DEFAULT_STREAM = 1
#: Its type codes: signed, unsigned, float, bfloat and bool.
_CODES = {dtype: 4 if dtype is DType.BF16 else {"i": 0, "u": 1, "f": 2, "b": 6}[dtype[0]] for dtype in DType}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DeviceType(IntEnum):
    CPU = 1
    CUDA = 2


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True, eq=False)
class DLPackArray:
    """An array on a CUDA GPU or on the host. Pass it to `torch.from_dlpack` or its like."""

    address: int = field(repr=False)
    shape: Shape
    dtype: np.dtype[Any]
    device: tuple[DeviceType, int]
    #: Keeps the memory alive.
    owner: object = field(repr=False)
    #: In bytes; None if it is C-contiguous.
    strides: Shape | None = field(default=None, repr=False)
    #: The caller's array that this one stands for.
    producer: Any = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.strides is None or self.view().flags.c_contiguous

    def view(self) -> Array:
        """The memory as a NumPy array. On a GPU, its elements must not be touched."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        described = {"shape": self.shape, "strides": self.strides, "typestr": f"=u{self.dtype.itemsize}"}
        interface = {"version": 3, "data": (self.address, False), **described}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(self.dtype)

    def await_producer(self) -> None:
        """Make the default stream wait for whatever the caller has enqueued on a stream of their own."""
        if self.producer is not None and self.device[0] is DeviceType.CUDA:
            self.producer.__dlpack__(stream=DEFAULT_STREAM)

    def get(self) -> Array:
        """A copy on the host."""
        return np.array(self._mirror()[0] if self._is_on_gpu else self.view())

    def set(self, values: Array) -> None:
        if not self._is_on_gpu:
            self.view()[...] = values
            return
        elements, span, start = self._mirror()
        elements[...] = values
        open_driver(self.device[1]).write(start, span)

    @property
    def _is_on_gpu(self) -> bool:
        return self.device[0] is DeviceType.CUDA and self.size > 0

    def _mirror(self) -> tuple[Array, Array, int]:
        """On the host: the elements, and the bytes that they lie among; and where those begin on the GPU."""
        self.await_producer()
        view = self.view()
        start, end = np.lib.array_utils.byte_bounds(view)
        span = open_driver(self.device[1]).read(start, np.empty(end - start, np.uint8))
        return np.ndarray(self.shape, self.dtype, span, self.address - start, view.strides), span, start

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.get(), dtype)

    def __dlpack_device__(self) -> tuple[DeviceType, int]:
        return self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: object = None,
        dl_device: object = None,
        copy: object = None,
    ) -> object:
        """NumPy makes the capsule, and so also its deleter, which a consumer may call from any thread."""
        if copy or dl_device not in (None, self.device):
            raise BufferError("this array can only be taken where it is, with no copy")
        if self._is_on_gpu and stream not in (None, -1, DEFAULT_STREAM):
            open_driver(self.device[1]).wait()
        capsule = self.view().view(f"u{self.dtype.itemsize}").__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.device
        tensor.code, tensor.data = _CODES[DType(self.dtype.name)], self.address
        return capsule


def on_host(array: Array) -> DLPackArray:
    return DLPackArray(array.ctypes.data, array.shape, array.dtype, (DeviceType.CPU, 0), array, array.strides)


def from_dlpack(producer: Any) -> DLPackArray:
    """Work that a GPU array's producer has enqueued comes before whatever is done with the result."""
    is_on_gpu = producer.__dlpack_device__()[0] == DeviceType.CUDA
    capsule = producer.__dlpack__(stream=DEFAULT_STREAM) if is_on_gpu else producer.__dlpack__()
    tensor = _tensor_in(capsule)
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise SpecError(
            f"its elements, of DLPack type {tensor.code} and {tensor.bits} bits, have no dtype here"
        )
    strides = (
        tuple(each * dtype.itemsize for each in tensor.strides[: tensor.rank]) if tensor.strides else None
    )
    device = DeviceType(tensor.device_type), tensor.device_id
    # A capsule that is never marked as used releases its array when it is dropped.
    address, shape = tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.rank])
    return DLPackArray(address, shape, dtype.numpy, device, capsule, strides, producer)


def _tensor_in(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
