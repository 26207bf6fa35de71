"""A device's abilities as plain data, so that a plan needs no device."""

from dataclasses import dataclass
from enum import Flag, StrEnum, auto
from functools import partial

#: What both launchers give a work-group on an H100, so that they run the same kernels. No card gets more.
HOPPER_LOCAL_BYTES = 226 << 10


class TargetName(StrEnum):
    PORTABLE = "portable"
    MMA = "mma"
    WGMMA = "wgmma"
    CPU = "cpu"


class HalfConversion(StrEnum):
    """How f16 converts. `vload_half` takes a pointer, which registers have only through a forbidden cast."""

    BIT_ARITHMETIC = auto()
    #: Only where it keeps denormals, which the extension leaves to the device.
    FP16_EXTENSION = auto()
    PTX = auto()


class ByteDot(StrEnum):
    """How a GPU's schedule takes the dot product of two words of four bytes."""

    ARITHMETIC = auto()
    #: cl_khr_integer_dot_product
    EXTENSION = auto()
    PTX = auto()


class Workaround(Flag):
    """For faults of a device's compiler. tests/kernels/test_compiler_faults.py has a kernel for each."""

    NONE = 0
    #: Intel's CPU compiler reads the wrong elements of a private array in loops that it vectorises.
    NO_VECTORIZER = auto()
    #: It also mixes up work-items' negated floats at a barrier, so it must not see a negation.
    HIDE_NEGATION = auto()
    #: And it can loop for ever on `convert_half_rte` of a float2's elements. Its cast rounds the same way.
    CAST_TO_HALF = auto()
    #: Mesa folds `x * 0`, `0 / x` and `x + 0` as if there were no NaN and no -0, so it must not see a zero.
    HIDE_ZERO = auto()
    #: It also miscompares a constant with an int that it knows to be widened to 64 bits, in built-ins too.
    HIDE_WIDENING = auto()
    #: Its llvmpipe can crash on a choice between a constant and an int that it knows to be a widened byte.
    HIDE_BYTES = auto()


@dataclass(frozen=True)
class Target:
    name: TargetName
    compute_units: int
    #: Rounded down to a power of two.
    max_work_group: int
    #: Bytes of local memory that a kernel may declare.
    local_memory: int
    #: Buffers that one kernel may take.
    max_arguments: int = 128
    #: The memory traffic that takes as long as a launch.
    launch_bytes: int = 1 << 20
    #: Floats in one of the CPU's vector registers.
    native_floats: int = 8
    #: Of the CPU's last cache.
    cache_bytes: int = 32 << 20
    #: PTX instructions are emulated in plain OpenCL C, so `mma` runs on any device.
    emulated: bool = False
    #: Without hardware for it, `fma` is a long routine, and `mad` takes its place.
    has_fast_fma: bool = True
    half_conversion: HalfConversion = HalfConversion.BIT_ARITHMETIC
    byte_dot: ByteDot = ByteDot.ARITHMETIC
    workarounds: Workaround = Workaround.NONE
    #: Of an NVIDIA card, and its driver's major version. They decide which matrix instructions it has.
    capability: tuple[int, int] = (9, 0)
    driver: int = 580

    def __post_init__(self) -> None:
        # Work-items combine their results in pairs, but a device may allow 192 or 384 of them.
        object.__setattr__(self, "max_work_group", 1 << self.max_work_group.bit_length() - 1)

    @property
    def is_cpu(self) -> bool:
        return self.name is TargetName.CPU

    @property
    def has_tensor_cores(self) -> bool:
        return self.name in (TargetName.MMA, TargetName.WGMMA)

    @property
    def widest_tile(self) -> int:
        """The most columns of a product that one warp can hold for an epilogue to reduce; 0 if it can't."""
        on_mma = (64, 32) if self.emulated else (128, 48)
        columns, kilobytes = (256, 192) if self.name is TargetName.WGMMA else on_mma
        return columns if self.has_tensor_cores and self.local_memory >= kilobytes << 10 else 0

    @property
    def has_ptx(self) -> bool:
        return self.has_tensor_cores and not self.emulated


def typical_target(name: TargetName) -> Target:
    """The abilities assumed without a device. `mma` has only what every such card offers."""
    nvidia = partial(
        Target, name, max_work_group=1024, half_conversion=HalfConversion.PTX, byte_dot=ByteDot.PTX
    )
    match name:
        case TargetName.PORTABLE:
            return Target(name, compute_units=32, max_work_group=256, local_memory=32 * 1024)
        case TargetName.MMA:
            return nvidia(capability=(8, 0), compute_units=108, local_memory=99 * 1024)
        case TargetName.WGMMA:
            return nvidia(compute_units=132, local_memory=HOPPER_LOCAL_BYTES)
        case TargetName.CPU:
            return Target(name, compute_units=8, max_work_group=256, local_memory=32 * 1024)
