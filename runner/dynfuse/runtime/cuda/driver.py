"""Calls NVIDIA's driver library in a GPU's context, and turns its statuses into errors."""

import ctypes
import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from dynfuse.errors import DeviceError, DynfuseError, SpecError
from dynfuse.runtime.cuda.api import Handle, cuda_function
from dynfuse.runtime.cuda.signals import Signal

if TYPE_CHECKING:  # Build workers import this file, and have no use for dtypes.
    from dynfuse.ir.dtypes import Array

_OUT_OF_MEMORY = 2
_RELAXED_CAPTURE_MODE = 2
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
_CAPTURE_IS_ACTIVE = _NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = _NON_BLOCKING_STREAM = 1
#: CUDA's default stream, which is PyTorch's and CuPy's too, so their work and ours stay in order.
STREAM = 0


def reclaim_idle_memory() -> None:
    """PyTorch and CuPy keep the memory that they have freed, until they are asked for it."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()


def _call(function: str, *arguments: object, action: str | None = None) -> None:
    status = cuda_function(function)(*arguments)
    if status == _OUT_OF_MEMORY:
        reclaim_idle_memory()
        status = cuda_function(function)(*arguments)
    if status:
        action = action or f"call {function}"
        if status == _OUT_OF_MEMORY:
            raise SpecError(f"the device has too little free memory to {action}")
        name = ctypes.c_char_p()
        cuda_function("cuGetErrorName")(status, name)
        raise DeviceError(f"the device failed to {action}: {(name.value or b'').decode()}")


def _number(function: str, *arguments: object) -> int:
    """Call a function whose first argument receives an `int`."""
    number = ctypes.c_int()
    _call(function, number, *arguments)
    return number.value


def device_uuid(ordinal: int) -> bytes:
    _call("cuInit", 0)
    found = ctypes.create_string_buffer(16)
    _call("cuDeviceGetUuid_v2", found, _number("cuDeviceGet", ordinal))
    return found.raw


def find_ordinal(uuid: bytes) -> int:
    """CUDA's number for the GPU that OpenCL knows by this UUID."""
    _call("cuInit", 0)
    for ordinal in range(_number("cuDeviceGetCount")):
        if device_uuid(ordinal) == uuid:
            return ordinal
    raise DeviceError("CUDA does not list this GPU")


class Driver:
    """Calls in one GPU's primary context, which is also that of PyTorch, CuPy and JAX."""

    def __init__(self, ordinal: int) -> None:
        _call("cuInit", 0)
        self.ordinal = ordinal
        self.version = _number("cuDriverGetVersion")
        device = _number("cuDeviceGet", ordinal)
        #: What a work-group may have, if its kernel asks for it.
        self.most_shared_bytes = _number("cuDeviceGetAttribute", _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device)
        self._context = Handle()
        _call("cuDevicePrimaryCtxRetain", self._context, device)
        #: Destructors that are still to be called, with their handles.
        self._dropped: deque[tuple[str, int]] = deque()
        #: By the number of a capture: the signal that its graph is gone, and what that graph uses.
        self._captures: dict[int, tuple[Signal, set[object]]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """A build worker opens the same GPU for itself."""
        return open_driver, (self.ordinal,)

    def __enter__(self) -> None:
        """The thread's own context comes back afterwards, since other libraries take it for their device."""
        _call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        cuda_function("cuCtxPopCurrent_v2")(None)

    def call(self, function: str, *arguments: object, action: str | None = None) -> None:
        current = Handle()
        cuda_function("cuCtxGetCurrent")(current)
        if current.value == self._context.value:  # As it is in a thread where PyTorch uses this GPU.
            _call(function, *arguments, action=action)
        else:
            with self:
                _call(function, *arguments, action=action)

    def prepared(self, function: str, *arguments: object, action: str) -> Callable[[], None]:
        """A `call` that one thread at a time makes again and again, at the least cost."""
        current, own = Handle(), self._context.value
        find_current = functools.partial(cuda_function("cuCtxGetCurrent"), current)
        fails = functools.partial(cuda_function(function), *arguments)

        def call() -> None:
            find_current()
            if current.value != own or fails():  # A call that fails has done nothing.
                self.call(function, *arguments, action=action)

        return call

    def create(self, function: str, *arguments: object, action: str | None = None) -> int:
        """Call a function whose first argument receives a handle."""
        handle = Handle()
        self.call(function, handle, *arguments, action=action)
        return handle.value

    def release_with(self, owner: object, function: str, handle: int) -> None:
        """Call a destructor once `owner` is dropped. At exit the driver cleans up by itself."""
        weakref.finalize(owner, self._release, function, handle).atexit = False

    def keep_for_capture(self, stream: int, resource: object) -> None:
        """Keep it alive for as long as the graph that the stream is capturing, or a copy of it, may run."""
        self._forget_destroyed_captures()
        status, number, graph = ctypes.c_int(), ctypes.c_uint64(), Handle()
        self.call("cuStreamGetCaptureInfo_v2", stream, status, number, graph, None, None)
        if status.value != _CAPTURE_IS_ACTIVE:
            raise DeviceError("the capture of this CUDA graph has already failed")
        if number.value not in self._captures:
            gone = Signal()
            witness = self.create("cuUserObjectCreate", gone.argument, gone.callback, 1, _NO_DESTRUCTOR_SYNC)
            self.call("cuGraphRetainUserObject", graph, witness, 1, _MOVE_REFERENCE)
            self._captures[number.value] = gone, set()
        self._captures[number.value][1].add(resource)

    def _forget_destroyed_captures(self) -> None:
        for number, (gone, _) in self._captures.copy().items():
            if gone.take():
                del self._captures[number]

    def _release(self, function: str, handle: int) -> None:
        """It may run at any moment, even while the user captures a graph, which it must not disturb."""
        self._dropped.append((function, handle))
        self._forget_destroyed_captures()
        mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
        # A kernel's fault fails every later call, and has been reported. Another thread may empty the queue.
        with suppress(DynfuseError, IndexError), self:
            # This fails if waiting would break a capture, and the next release then does the work.
            _call("cuStreamIsCapturing", STREAM, ctypes.c_int())
            _call("cuThreadExchangeStreamCaptureMode", mode)
            try:
                while self._dropped:
                    destructor = self._dropped.popleft()
                    self.wait()
                    _call(*destructor)
            finally:
                _call("cuThreadExchangeStreamCaptureMode", mode)

    def wait(self) -> None:
        self.call("cuStreamSynchronize", STREAM, action="finish its work")

    def write(self, address: int, array: "Array") -> None:
        self.call("cuMemcpyHtoD_v2", address, array.ctypes.data, array.nbytes, action="take an array")

    def write_beside(self, address: int, array: "Array") -> None:
        stream, action = self._upload_stream, "take an array"
        self.call("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes, stream, action=action)
        self.call("cuStreamSynchronize", stream, action=action)

    @functools.cached_property
    def _upload_stream(self) -> int:
        return self.create("cuStreamCreate", _NON_BLOCKING_STREAM)

    def read(self, address: int, array: "Array") -> "Array":
        self.call("cuMemcpyDtoH_v2", array.ctypes.data, address, array.nbytes, action="return an array")
        return array


@functools.cache
def open_driver(ordinal: int) -> Driver:
    return Driver(ordinal)
