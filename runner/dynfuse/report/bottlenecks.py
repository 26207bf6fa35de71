"""Each kernel against the device's limits, and what closing its gap would save."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from dynfuse.experiments.records import Ceilings, DeviceRecord, KernelRecord, Report
from dynfuse.plan.model import Arithmetic
from dynfuse.report.text import counted, rate

#: No device starts and ends a kernel in less.
_LAUNCH_MICROSECONDS = 1
#: A share of the compute units.
_FEW_GROUPS = 0.75
_WIDEST_GAPS = 5
_LARGEST_CACHE_BYTES = 1 << 29
_BANDWIDTH = "memory bandwidth"


@dataclass(frozen=True)
class Roof:
    name: str
    flops: float


def roof_of(kernel: KernelRecord, ceilings: Ceilings) -> Roof:
    """Rates are measured for f32 and f16. The others follow from how many operands fit an instruction."""
    match kernel.arithmetic, ceilings.tensor_flops:
        case Arithmetic.TENSOR_BYTE, float(flops):
            return Roof("8-bit tensor cores", flops * 2)
        case Arithmetic.TENSOR_HALF, float(flops):
            return Roof("f16 tensor cores", flops)
        case Arithmetic.TENSOR_TF32, float(flops):
            return Roof("tf32 tensor cores", flops / 2)
        case Arithmetic.VECTOR_BYTE, _:
            return Roof("8-bit dot products", ceilings.f32_flops * 4)
    return Roof("f32 arithmetic", ceilings.f32_flops)


@dataclass(frozen=True)
class Limit:
    """A timed kernel, and the least time that the roofline allows it."""

    kernel: KernelRecord
    time_us: float
    least_us: float
    #: Why it takes as long as it does, as far as its figures tell.
    causes: list[str]
    #: What it exceeds, of the rates that no cache can raise.
    exceeded: list[str]

    @property
    def share(self) -> float:
        """Over 1 if its data stays in a cache."""
        return self.least_us / self.time_us

    @property
    def gap_us(self) -> float:
        return max(self.time_us - self.least_us, 0)


def _limit(kernel: KernelRecord, time_us: float, device: DeviceRecord, ceilings: Ceilings) -> Limit:
    roof = roof_of(kernel, ceilings)
    least_us, bound, amount, peak, unit = max(
        (1e6 * amount / peak, bound, amount, peak, unit)
        for bound, amount, peak, unit in [
            (_BANDWIDTH, kernel.bytes_moved, ceilings.bytes_per_second, "B"),
            (roof.name, kernel.flops, roof.flops, "FLOP"),
        ]
    )
    reached = f"{'at most ' * kernel.work_varies}{rate(1e6 * amount / time_us, unit)}"
    causes = [f"Its limit is {bound}: it reaches {reached} of {rate(peak, unit)}."]
    exceeded = [] if kernel.work_varies else _exceeded(kernel, time_us, ceilings)
    if kernel.work_varies:
        causes.append(
            "That counts every key, but data decides how many it visits, so its true gap is unknown."
        )
    elif exceeded:
        causes.append(f"The limit of {' and '.join(exceeded)} was measured too low.")
    elif least_us > time_us:
        causes.append("Either its data stays in a cache, or that limit was measured too low.")
    if least_us < _LAUNCH_MICROSECONDS < time_us / 2:
        causes.append("It has less work than a launch costs, so its time is mostly overhead.")
    groups = max(kernel.work_groups, default=device.compute_units)
    if groups <= _FEW_GROUPS * device.compute_units:
        causes.append(f"It has {counted(groups, 'work-group')} for {device.compute_units} compute units.")
    if kernel.launches > 1:
        causes.append(f"It takes {kernel.launches} launches.")
    return Limit(kernel, time_us, least_us, causes, exceeded)


def _exceeded(kernel: KernelRecord, time_us: float, ceilings: Ceilings) -> list[str]:
    roof, seconds = roof_of(kernel, ceilings), time_us / 1e6
    is_exceeded = {
        roof.name: kernel.flops > roof.flops * seconds,
        _BANDWIDTH: kernel.bytes_moved - _LARGEST_CACHE_BYTES > ceilings.bytes_per_second * seconds,
    }
    return [name for name in is_exceeded if is_exceeded[name]]


@dataclass(frozen=True)
class Alike:
    """Identical kernels, which one change would speed up together."""

    #: The one with the median time. It stands for all, so that one disturbed timing can't lead the page.
    typical: Limit
    count: int

    @property
    def time_us(self) -> float:
        return self.typical.time_us * self.count

    @property
    def gap_us(self) -> float:
        return self.typical.gap_us * self.count


def _alike(limits: Iterable[Limit]) -> list[Alike]:
    """The widest gap first."""
    by_key = defaultdict(list)
    for limit in sorted(limits, key=lambda limit: limit.time_us):
        by_key[limit.kernel.key].append(limit)
    sets = (Alike(each[(len(each) - 1) // 2], len(each)) for each in by_key.values())
    return sorted(sets, key=lambda alike: (-alike.gap_us, -alike.time_us))


class Budget:
    """Where the time of a run goes; of a loop or a language model, that of a step."""

    def __init__(self, report: Report) -> None:
        device = report.device
        #: By kernel. Empty if nothing was measured.
        self.limits = {
            kernel.name: _limit(kernel, kernel.time_us, device, device.ceilings)
            for kernel in report.run_kernels
            if kernel.time_us and device and device.ceilings
        }
        self.alike = _alike(self.limits.values())
        self.whole_us = report.loop.median_us if report.loop else report.timing.median_us or 0
        if report.generation:
            self.whole_us = report.generation.step_us or 0
        self.kernels_us = sum(each.time_us for each in self.alike)
        gaps_us = sum(each.gap_us for each in self.alike)
        self.least_us = min(self.kernels_us - gaps_us, self.whole_us)
        #: Kernels are timed one at a time. In a run they overlap, and part of their gaps is hidden already.
        self.exposed = min((self.whole_us - self.least_us) / gaps_us, 1) if gaps_us else 1

    @property
    def too_low(self) -> list[str]:
        """The device's limits that a kernel of this run shows to be wrong."""
        return list(dict.fromkeys(name for limit in self.limits.values() for name in limit.exceeded))

    @property
    def between_us(self) -> float:
        """What no kernel accounts for."""
        return max(self.whole_us - self.kernels_us, 0)

    def saving_us(self, kernels: Limit | Alike) -> float:
        return kernels.gap_us * self.exposed

    def widest_gaps(self) -> tuple[list[Alike], list[Alike]]:
        """Those, and the others. A gap that is unknown is listed too if it could be as wide."""
        widest, others = self.alike[:_WIDEST_GAPS], self.alike[_WIDEST_GAPS:]
        unknown = [
            each for each in others if each.typical.kernel.work_varies and each.time_us > widest[-1].gap_us
        ]
        widest += sorted(unknown, key=lambda each: -each.time_us)[:1]
        return widest, [each for each in others if each is not widest[-1]]
