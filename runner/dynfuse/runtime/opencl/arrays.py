"""Checks that kernels can use a caller's pyopencl array in place."""

from typing import cast

import numpy as np
import pyopencl as cl

from dynfuse.errors import SpecError
from dynfuse.ir.expr import Tensor
from dynfuse.runtime.arrays import OpenClArray, place_of
from dynfuse.runtime.failures import reporting
from dynfuse.target import Target

#: In bytes: eight 64-bit elements.
_WIDEST_ACCESS = 64


def buffer_in_place(
    tensor: Tensor, array: OpenClArray, queue: cl.CommandQueue, is_written: bool, target: Target
) -> cl.Buffer:
    """The memory of a device array that is not empty, as a buffer. The caller keeps the array alive."""
    subject = f"the device array for '{tensor.name}'"
    data = cast(cl.Buffer, array.base_data)
    if not isinstance(array.base_data, cl.MemoryObjectHolder):
        raise SpecError(f"{subject} must be held in an OpenCL buffer")
    if data.context != queue.context:
        raise SpecError(f"{subject} belongs to another context; create it on the pipeline's queue")
    if not array.flags.c_contiguous:
        raise SpecError(f"{subject} must be C-contiguous")
    if array.offset + tensor.nbytes > data.size:
        raise SpecError(f"{subject} is larger than its buffer")
    with reporting(f"use {subject}"):
        if data.flags & (cl.mem_flags.READ_ONLY if is_written else cl.mem_flags.WRITE_ONLY):
            raise SpecError(
                f"{subject} is in a buffer that kernels may not {'write' if is_written else 'read'}"
            )
        # A device that shares the host's memory may use it as it is, and GPU schedules read aligned vectors.
        if data.flags & cl.mem_flags.USE_HOST_PTR and queue.device.host_unified_memory and not target.is_cpu:
            address = data.get_host_array((1,), np.dtype(np.uint8)).ctypes.data
            if address % _WIDEST_ACCESS:
                raise SpecError(f"{subject} uses host memory that is not aligned to {_WIDEST_ACCESS} bytes")
        if any(event.command_queue != queue for event in array.events):
            array.finish()
        # OpenCL forbids using a whole buffer beside a part of it, which another array may be.
        if data.size == tensor.nbytes:
            return data
        parent, start = place_of(array)
        alignment = queue.device.mem_base_addr_align // 8
        if start % alignment:
            raise SpecError(f"{subject} must start at a multiple of {alignment} bytes in its buffer; copy it")
        # pyopencl's pooled buffers lack this method.
        whole = cast(cl.Buffer, cl.Buffer.from_int_ptr(parent))
        return whole.get_sub_region(start, tensor.nbytes)
