"""The prototypes of NVIDIA's driver library, as in cuda.h. It comes with the driver, and needs no toolkit."""

import ctypes
import functools
import sys
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p

from dynfuse.errors import DeviceError

#: A context, module, function, stream, event, graph or node. Each is an opaque pointer, held as a number.
Handle = c_size_t
DevicePointer = c_uint64


class KernelNodeParams(ctypes.Structure):
    _fields_ = (
        ("function", Handle),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("dynamic_shared_bytes", c_uint),
        ("arguments", POINTER(c_void_p)),
        ("unused", c_void_p * 3),
    )


#: The types of each function's arguments. All of them return a status.
PROTOTYPES: dict[str, tuple[type, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(Handle), c_int),
    "cuCtxGetCurrent": (POINTER(Handle),),
    "cuCtxPushCurrent_v2": (Handle,),
    "cuCtxPopCurrent_v2": (POINTER(Handle),),
    "cuStreamCreate": (POINTER(Handle), c_uint),
    "cuStreamSynchronize": (Handle,),
    "cuStreamIsCapturing": (Handle, POINTER(c_int)),
    # Its results are the status, the capture's number, its graph, and the nodes that the next one follows.
    "cuStreamGetCaptureInfo_v2": (
        Handle,
        POINTER(c_int),
        POINTER(c_uint64),
        POINTER(Handle),
        *[c_void_p] * 2,
    ),
    "cuUserObjectCreate": (POINTER(Handle), c_void_p, c_void_p, c_uint, c_uint),
    "cuGraphRetainUserObject": (Handle, Handle, c_uint, c_uint),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuMemAlloc_v2": (POINTER(DevicePointer), c_size_t),
    "cuMemFree_v2": (DevicePointer,),
    "cuMemsetD8Async": (DevicePointer, c_ubyte, c_size_t, Handle),
    "cuMemcpyHtoD_v2": (DevicePointer, c_void_p, c_size_t),
    "cuMemcpyHtoDAsync_v2": (DevicePointer, c_void_p, c_size_t, Handle),
    "cuMemcpyDtoH_v2": (c_void_p, DevicePointer, c_size_t),
    "cuMemcpyDtoDAsync_v2": (DevicePointer, DevicePointer, c_size_t, Handle),
    "cuModuleLoadData": (POINTER(Handle), c_void_p),
    "cuModuleUnload": (Handle,),
    "cuModuleGetFunction": (POINTER(Handle), Handle, c_char_p),
    "cuFuncSetAttribute": (Handle, c_int, c_int),
    # The seven numbers are the grid, the block and the bytes of dynamic shared memory.
    "cuLaunchKernel": (Handle, *[c_uint] * 7, Handle, POINTER(c_void_p), POINTER(c_void_p)),
    "cuEventCreate": (POINTER(Handle), c_uint),
    "cuEventDestroy_v2": (Handle,),
    "cuEventElapsedTime": (POINTER(c_float), Handle, Handle),
    "cuGraphCreate": (POINTER(Handle), c_uint),
    "cuGraphDestroy": (Handle,),
    "cuGraphAddKernelNode_v2": (POINTER(Handle), Handle, c_void_p, c_size_t, POINTER(KernelNodeParams)),
    "cuGraphAddEventRecordNode": (POINTER(Handle), Handle, c_void_p, c_size_t, Handle),
    "cuGraphAddDependencies": (Handle, POINTER(Handle), POINTER(Handle), c_size_t),
    "cuGraphAddDependencies_v2": (Handle, POINTER(Handle), POINTER(Handle), c_void_p, c_size_t),
    "cuGraphInstantiateWithFlags": (POINTER(Handle), Handle, c_uint64),
    "cuGraphExecDestroy": (Handle,),
    "cuGraphExecKernelNodeSetParams_v2": (Handle, Handle, POINTER(KernelNodeParams)),
    "cuGraphLaunch": (Handle, Handle),
}


@functools.cache
def cuda_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"NVIDIA's driver library did not load: {error}") from None


@functools.cache
def cuda_function(name: str) -> "ctypes._NamedFuncPointer":
    """Looked up on first use, so that an older driver may lack a function that it is never asked for."""
    if not hasattr(cuda_library(), name):
        raise DeviceError(f"NVIDIA's driver is too old: it lacks {name}")
    function: ctypes._NamedFuncPointer = getattr(cuda_library(), name)
    function.argtypes = PROTOTYPES[name]
    return function
