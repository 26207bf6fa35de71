"""Kernels with known answers. A driver can build and run a kernel, report nothing, and still be wrong."""

import numpy as np

from dynfuse.errors import DeviceError
from dynfuse.ir.dtypes import Array
from dynfuse.kernels.code import Launch
from dynfuse.kernels.ptx_marks import HOPPER_MARK
from dynfuse.runtime.devices.probes.prober import Prober, probe_source
from dynfuse.runtime.opencl.launcher import OpenClLauncher
from dynfuse.target import HOPPER_LOCAL_BYTES, TargetName

#: M, N and K of the product in product.cl, and the work-items that compute it.
PRODUCT_SHAPE = (64, 128, 64)
PRODUCT_WORK_ITEMS = 128


def check_arithmetic(prober: Prober) -> None:
    values = np.arange(8, dtype=np.int32)
    got = prober.result(
        probe_source("square"), Launch("square", values.size, 1), [values], np.zeros_like(values)
    )
    _expect(got, values * values + 1)


def works_in_host_memory(launcher: OpenClLauncher) -> bool:
    """OpenCL lets a runtime keep a copy instead, and some do so for memory that is not aligned."""
    x, y = (np.zeros(9, np.int32)[1:] for _ in range(2))
    buffers = [launcher.at(each.ctypes.data, each.nbytes) for each in (x, y)]
    launches = Prober(launcher).launch_list(probe_source("square"), Launch("square", x.size, 1), buffers)
    for value in (2, 3):
        x[:] = value
        launches.enqueue()
        launcher.wait()
    return bool((y == 10).all())


def inverts_a_maximum(prober: Prober) -> bool:
    x = np.arange(6, dtype=np.int32)
    got = prober.result(probe_source("inverted_maximum"), Launch("run", 2, 1), [x], np.zeros(2, np.int32))
    return np.array_equal(got, ~x[4:])


def stores_through_a_local_pointer(prober: Prober) -> bool:
    at = np.arange(8, dtype=np.int32)
    got = prober.result(probe_source("local_pointer"), Launch("run", 1, at.size), [at], np.zeros_like(at))
    return bool((got == 3).all())


def check_byte_dot(prober: Prober) -> None:
    x = np.array([[255, 128, 127, 3], [128, 255, 130, 5]], np.uint8)
    a, b = ([row.view(dtype).astype(np.int32) for dtype in (np.uint8, np.int8)] for row in x)
    got = prober.result(probe_source("byte_dot"), Launch("run", 1, 1), [x], np.zeros(4, np.int32))
    _expect(got, np.array([left @ right for left in a for right in b]))


def check_order(prober: Prober) -> None:
    """Two launches in one list, of which the second reads what the first writes."""
    values = np.arange(1 << 12, dtype=np.int32) % 8
    buffers = [prober.launcher.upload(values) for _ in range(3)]
    launch = Launch("square", values.size // 32, 32)
    prober.launch_list(probe_source("square"), launch, buffers[:2], buffers[1:]).enqueue()
    _expect(prober.launcher.read(buffers[2], np.empty_like(values)), (values**2 + 1) ** 2 + 1)


def likely_local_memory(capability: tuple[int, int]) -> list[int]:
    """The bytes that a work-group may have on NVIDIA cards since sm_80, the likeliest first."""
    if capability[0] in (9, 10, 11):
        return [HOPPER_LOCAL_BYTES, 163 << 10, 99 << 10]
    return [163 << 10, 99 << 10] if capability in ((8, 0), (8, 7)) else [99 << 10]


def check_local_memory(prober: Prober, nbytes: int) -> None:
    values = np.arange(nbytes // 4, dtype=np.uint32)
    source = probe_source("reverse", WORDS=values.size)
    _expect(
        prober.result(source, Launch("reverse_words", 1, 256), [values], np.zeros_like(values)), values[::-1]
    )


def product_source(target: TargetName, rounds: int) -> str:
    if target is TargetName.MMA:
        return probe_source("product", ROUNDS=rounds)
    count = PRODUCT_SHAPE[1] // 2
    return probe_source(
        "product",
        ROUNDS=rounds,
        HOPPER=f'"{HOPPER_MARK}"',
        SUM_REGISTERS='"{' + ",".join(f"%{index}" for index in range(count)) + '}"',
        SUM_OPERANDS=",".join(f'"+f"(sums[{index}])' for index in range(count)),
    )


def product_operands() -> tuple[Array, Array]:
    """Small integers, whose products and sums are exact."""
    m, n, k = PRODUCT_SHAPE
    values = np.random.default_rng(0).integers(-4, 5, (m + n, k)).astype(np.float16)
    return values[:m], values[m:]


def check_product(prober: Prober, target: TargetName) -> None:
    a, b = product_operands()
    wanted = a.astype(np.float32) @ b.astype(np.float32).T
    launch = Launch("product", 1, PRODUCT_WORK_ITEMS)
    _expect(prober.result(product_source(target, 1), launch, [a, b], np.full_like(wanted, np.nan)), wanted)


def _expect(got: Array, wanted: Array) -> None:
    if wrong := np.count_nonzero(got != wanted):
        raise DeviceError(f"a kernel with a known answer got {wrong} of {wanted.size} values wrong")
