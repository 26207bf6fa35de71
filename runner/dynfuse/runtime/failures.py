"""Turns OpenCL's errors into dynfuse's."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from dynfuse.errors import DeviceError, DynfuseError, SpecError

_STATUS_NAMES = {status: name for name, status in vars(cl.status_code).items() if name.isupper()}
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.INVALID_BUFFER_SIZE)


def status_error(status: int, action: str) -> DynfuseError:
    """The error for an OpenCL status. `action` completes "failed to"."""
    if status in _OUT_OF_MEMORY:
        return SpecError(f"the device has too little free memory to {action}")
    return DeviceError(f"the device failed to {action}: {_STATUS_NAMES.get(status, f'status {status}')}")


@contextmanager
def reporting(action: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise status_error(error.code, action) from error
