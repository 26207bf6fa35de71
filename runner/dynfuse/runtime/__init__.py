"""Runs plans on OpenCL devices. Nothing outside this package imports pyopencl."""

from dynfuse.runtime import _environment  # noqa: F401
from dynfuse.runtime.arrays import DeviceArray, OpenClArray
from dynfuse.runtime.binding import Binding
from dynfuse.runtime.cache import DiskCache
from dynfuse.runtime.ceilings import Ceilings, measure_ceilings
from dynfuse.runtime.constants import ConstantStore
from dynfuse.runtime.device import Device
from dynfuse.runtime.discovery import DeviceInfo, list_devices
from dynfuse.runtime.launcher import LauncherName, read_launcher
from dynfuse.runtime.limits import WorkGroupError
from dynfuse.runtime.loop import DeviceLoop
from dynfuse.runtime.programs import Progress
from dynfuse.runtime.selection import open_device
from dynfuse.runtime.workload import Workload

__all__ = [
    "Binding",
    "Ceilings",
    "ConstantStore",
    "Device",
    "DeviceArray",
    "DeviceInfo",
    "DeviceLoop",
    "DiskCache",
    "LauncherName",
    "OpenClArray",
    "Progress",
    "WorkGroupError",
    "Workload",
    "list_devices",
    "measure_ceilings",
    "open_device",
    "read_launcher",
]
