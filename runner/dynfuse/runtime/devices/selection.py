"""Chooses a device and opens it, once in each process."""

import os
import threading
from contextlib import suppress

from dynfuse.errors import DeviceError
from dynfuse.runtime.cuda.driver import device_uuid, reclaim_idle_memory
from dynfuse.runtime.devices.device import Device
from dynfuse.runtime.devices.discovery import DeviceInfo, list_devices

_WHAT_TO_INSTALL = (
    "For a GPU, install its maker's driver with OpenCL support. To run on the CPU, "
    "pip install 'dynfuse[cpu]' (x86-64 Linux and Windows), or install PoCL (apt install pocl-opencl-icd)."
)

# Contexts are costly, and arrays pass between pipelines only if they share one.
_opened: dict[object, Device] = {}
_lock = threading.Lock()


def open_device(selector: str | int | None = None) -> Device:
    """The best working match for `gpu`, `cpu`, an index, or part of a device's or platform's name."""
    wanted = str(os.environ.get("DYNFUSE_DEVICE", "") if selector is None else selector).strip()
    with _lock:
        devices = list_devices()
        if not devices:
            raise DeviceError(f"no OpenCL device was found. {_WHAT_TO_INSTALL}")
        matches = [info for index, info in enumerate(devices) if _matches(wanted.casefold(), index, info)]
        if not matches:
            found = "; ".join(
                f"{index}: {info.name} ({info.type}, {info.platform})" for index, info in enumerate(devices)
            )
            advice = f" {_WHAT_TO_INSTALL}" if wanted.casefold() in ("gpu", "cpu") else ""
            raise DeviceError(f"no OpenCL device matches '{wanted}'. The devices are {found}.{advice}")
        problems: list[str] = []
        for info in matches:
            try:
                device = _opened.get(info.address) or _opened.setdefault(info.address, _new_device(info))
            except DeviceError as error:
                problems.append(f"{info.name} ({info.platform}) does not work: {error.cause}")
                continue
            device.notes.extend(problem for problem in problems if problem not in device.notes)
            return device
        raise DeviceError("\n".join([*problems, _WHAT_TO_INSTALL]))


def start_opening(selector: str | int | None) -> None:
    """Lets the driver start while the caller does other work. `open_device` waits, and tells of failure."""

    def attempt() -> None:
        with suppress(DeviceError):
            open_device(selector)

    if not _opened:
        threading.Thread(target=attempt).start()


def _new_device(info: DeviceInfo) -> Device:
    if info.compute_capability:
        reclaim_idle_memory()  # A context, and each build worker's, takes about half a gigabyte.
    return Device(info)


def open_cuda_device(ordinal: int) -> Device:
    """The GPU that CUDA knows by this number, unless DYNFUSE_DEVICE names a device."""
    if os.environ.get("DYNFUSE_DEVICE", "").strip():
        return open_device()
    uuid = device_uuid(ordinal)
    for index, info in enumerate(list_devices()):
        if info.compute_capability and info.uuid == uuid:
            return open_device(index)
    raise DeviceError(f"OpenCL does not list the GPU cuda:{ordinal}. {_WHAT_TO_INSTALL}")


def _matches(wanted: str, index: int, info: DeviceInfo) -> bool:
    if wanted in ("gpu", "cpu"):
        return info.type == wanted
    # A longer number is part of a name, as in "4090".
    if wanted.isdecimal() and len(wanted) <= 2:
        return int(wanted) == index
    names = (info.name, info.platform, "pocl" if info.is_pocl else "")
    return any(wanted in name.casefold() for name in names)
