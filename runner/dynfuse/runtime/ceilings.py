"""Measures the limits that a roofline draws."""

import json
from dataclasses import asdict, dataclass

from dynfuse.kernels.code import Launch
from dynfuse.runtime import self_checks
from dynfuse.runtime.cache import DiskCache
from dynfuse.runtime.device import Device
from dynfuse.runtime.probe import probe_source

_ROUNDS = 2048


@dataclass(frozen=True)
class Ceilings:
    #: Bytes read and written by a copy that is larger than any cache.
    bytes_per_second: float
    #: Operations per second, a multiply-add counting as two.
    f32_flops: float
    #: The same for f16 products on tensor cores, if the device has any.
    tensor_flops: float | None


def measure_ceilings(device: Device) -> Ceilings:
    """Measured once for each device and driver, in under a second on a GPU."""
    cache = DiskCache("ceilings", device.info.identity)
    if known := cache.read("ceilings"):
        return Ceilings(**json.loads(known))
    ceilings = Ceilings(*_vector_rates(device), _tensor_rate(device))
    cache.write("ceilings", json.dumps(asdict(ceilings)).encode())
    return ceilings


def _vector_rates(device: Device) -> tuple[float, float]:
    is_gpu = device.type == "gpu"
    width = 4 if is_gpu else 16
    chains = 4 if is_gpu else max(device.target().native_floats * 12 // width, 3)
    source = probe_source("ceilings", VECTOR=f"float{width}", CHAINS=chains, ROUNDS=_ROUNDS)
    group_size = min(device.target().max_work_group, 256)
    group_bytes = group_size * width * 4
    nbytes = min(1 << 30 if is_gpu else 1 << 28, device.memory // 8, device.info.handle.max_mem_alloc_size)
    buffers = [device.buffers.allocate(nbytes) for _ in range(2)]
    for buffer in buffers:
        device.buffers.fill(buffer, 0x3E, nbytes)  # As a float, about 0.19.

    groups = nbytes // group_bytes
    seconds = device.prober.best_seconds(source, Launch("stream", groups, group_size), buffers)
    bandwidth = 2 * groups * group_bytes / seconds

    groups = min(groups, device.info.compute_units * (64 if is_gpu else 8))
    seconds = device.prober.best_seconds(source, Launch("multiply_add", groups, group_size), buffers)
    return bandwidth, 2 * groups * group_size * width * chains * _ROUNDS / seconds


def _tensor_rate(device: Device) -> float | None:
    target = device.target()
    if not target.has_ptx:
        return None
    rows, columns, depth = self_checks.PRODUCT_SHAPE
    groups = 12 * target.compute_units
    buffers = [device.buffers.upload(operand) for operand in self_checks.product_operands()]
    buffers.append(device.buffers.allocate(groups * rows * columns * 4))
    source = self_checks.product_source(target.name, _ROUNDS)
    seconds = device.prober.best_seconds(
        source, Launch("product", groups, self_checks.PRODUCT_WORK_ITEMS), buffers
    )
    return 2 * groups * rows * columns * depth * _ROUNDS / seconds
