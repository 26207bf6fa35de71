"""Calls the compiler of a device's OpenCL driver."""

import ctypes
from typing import Any

import pyopencl as cl

from dynfuse.errors import DeviceError
from dynfuse.runtime.compilation import ptx_edits
from dynfuse.runtime.opencl.library import Address, addressed_devices, opencl_library


class OpenClCompiler:
    """Opens a context on the device. A copy that is sent to a build worker opens its own."""

    def __init__(self, address: Address, options: str, gives_binaries: bool) -> None:
        self._address = address
        self._options = options
        self.gives_binaries = gives_binaries
        self.context = cl.Context([addressed_devices()[address]])
        self._makes_ptx = "NVIDIA" in self.context.devices[0].platform.name
        self.settings: tuple[str, ...] = (options, ptx_edits.REVISION) if self._makes_ptx else (options,)

    def __reduce__(self) -> tuple[object, ...]:
        return OpenClCompiler, (self._address, self._options, self.gives_binaries)

    def build(self, source: str) -> tuple[cl.Program, bytes | None]:
        if self._makes_ptx:
            # Building the PTX now also leaves its machine code in the driver's cache, for later loads.
            ptx = self.ptx(source)
            return self.load(ptx), ptx
        program = self._from_source(source)
        return program, _binary_of(program) if self.gives_binaries else None

    def ptx(self, source: str) -> bytes:
        """NVIDIA's binaries are PTX text."""
        ptx = ptx_edits.without_inversions(_binary_of(self._from_source(source)))
        return ptx_edits.with_marks_applied(ptx, source)

    def load(self, binary: bytes) -> cl.Program:
        try:
            program = cl.Program(self.context, self.context.devices, [binary])
        except cl.Error as error:
            raise DeviceError(str(error)) from error
        return self._built(program)

    def _from_source(self, source: str) -> cl.Program:
        context, text = ctypes.c_void_p(self.context.int_ptr), ctypes.c_char_p(source.encode())
        handle = opencl_library().clCreateProgramWithSource(context, 1, ctypes.byref(text), None, None)
        if not handle:
            raise DeviceError("the driver could not create a program")
        return self._built(cl.Program.from_int_ptr(handle, retain=False))

    def _built(self, program: cl.Program) -> cl.Program:
        """`Program.build` would add its own cache, options from the environment, and a warning for a log."""
        handle = ctypes.c_void_p(program.int_ptr)
        if status := opencl_library().clBuildProgram(handle, 0, None, self._options.encode(), None, None):
            log = str(program.get_build_info(self.context.devices[0], cl.program_build_info.LOG))  # type: ignore[no-untyped-call]
            raise DeviceError(log.strip() or f"clBuildProgram gave status {status}")
        return program


def _binary_of(program: cl.Program) -> bytes:
    binaries: Any = program.get_info(cl.program_info.BINARIES)
    return bytes(binaries[0])
