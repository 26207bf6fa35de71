"""OpenCL's kernel objects. pyopencl's generate Python code, which makes each take forty times as long."""

import ctypes
import weakref
from ctypes import byref, c_size_t, c_void_p

import pyopencl as cl

from dynfuse.runtime.failures import status_error
from dynfuse.runtime.opencl.library import opencl_library

_HANDLE_BYTES = c_size_t(ctypes.sizeof(c_void_p))


class KernelObject:
    """One entry point of a program, with its arguments. `name` is for errors."""

    def __init__(self, program: cl.Program, entry: str, name: str) -> None:
        self.name, status = name, ctypes.c_int()
        self.handle = c_void_p(
            opencl_library().clCreateKernel(c_void_p(program.int_ptr), entry.encode(), byref(status))
        )
        self._check(status.value, "create")
        weakref.finalize(self, opencl_library().clReleaseKernel, self.handle).atexit = False

    def set_argument(self, position: int, buffer: cl.Buffer) -> None:
        value = byref(c_void_p(buffer.int_ptr))
        status = opencl_library().clSetKernelArg(self.handle, position, _HANDLE_BYTES, value)
        self._check(status, "set the arguments of")

    def set_scalar(self, position: int, value: bytes) -> None:
        status = opencl_library().clSetKernelArg(self.handle, position, c_size_t(len(value)), value)
        self._check(status, "set the arguments of")

    def work_group_limit(self, device: cl.Device) -> int:
        limit, wanted = c_size_t(), cl.kernel_work_group_info.WORK_GROUP_SIZE
        status = opencl_library().clGetKernelWorkGroupInfo(
            self.handle,
            c_void_p(device.int_ptr),
            int(wanted),
            c_size_t(ctypes.sizeof(limit)),
            byref(limit),
            None,
        )
        self._check(status, "describe")
        return limit.value

    def _check(self, status: int, action: str) -> None:
        if status:
            raise status_error(status, f"{action} kernel '{self.name}'")
