"""Runs plans on OpenCL devices. Nothing outside this package imports pyopencl."""

from dynfuse.runtime import _environment  # noqa: F401
from dynfuse.runtime.arrays import DeviceArray, OpenClArray
from dynfuse.runtime.compilation.cache import DiskCache
from dynfuse.runtime.compilation.programs import Progress
from dynfuse.runtime.devices.capacity import WorkGroupError
from dynfuse.runtime.devices.device import Device
from dynfuse.runtime.devices.discovery import DeviceInfo, list_devices
from dynfuse.runtime.devices.probes.ceilings import Ceilings, measure_ceilings
from dynfuse.runtime.devices.selection import open_device, start_opening
from dynfuse.runtime.execution.constant_store import ConstantStore
from dynfuse.runtime.execution.executor import Executor
from dynfuse.runtime.execution.faults import FaultError
from dynfuse.runtime.execution.workload import Workload
from dynfuse.runtime.launcher import LauncherName, read_launcher

__all__ = [
    "Ceilings",
    "ConstantStore",
    "Device",
    "DeviceArray",
    "DeviceInfo",
    "DiskCache",
    "Executor",
    "FaultError",
    "LauncherName",
    "OpenClArray",
    "Progress",
    "WorkGroupError",
    "Workload",
    "list_devices",
    "measure_ceilings",
    "open_device",
    "read_launcher",
    "start_opening",
]
