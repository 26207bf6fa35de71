"""The roofline's geometry. Both axes are logarithmic, and positions are percentages of them."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from dynfuse.experiments.records import Ceilings
from dynfuse.report.bottlenecks import Limit, Roof, roof_of

_MOST_TICKS = 6
#: How far below the least intensity a kernel with no arithmetic is put.
_APART = 4


@dataclass(frozen=True)
class Axis:
    #: Powers of ten.
    low: float
    high: float

    def at(self, value: float) -> float:
        return 100 * (math.log10(value) - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[float]:
        powers = range(math.ceil(self.low), math.floor(self.high) + 1)
        return [10.0**power for power in powers[:: len(powers) // (_MOST_TICKS + 1) + 1]]


class Roofline:
    """A kernel with no arithmetic has no place on these axes, so it gets a column of its own.

    There it lies as far below the slope as its bandwidth is below the device's.
    """

    def __init__(self, limits: Collection[Limit], ceilings: Ceilings) -> None:
        self.bandwidth = ceilings.bytes_per_second
        roofs = {roof_of(limit.kernel, ceilings) for limit in limits}
        self.roofs = sorted(roofs, key=lambda roof: -roof.flops)
        intensities = {each.kernel.name: each.kernel.flops / each.kernel.bytes_moved for each in limits}
        shown = [*filter(None, intensities.values()), *(roof.flops / self.bandwidth for roof in roofs)]
        least = min(*shown, 1)
        #: Where the column of kernels with no arithmetic ends, as an intensity.
        self.column_end = 0 if all(intensities.values()) else least / math.sqrt(_APART)
        places = {name: intensity or least / _APART for name, intensity in intensities.items()}
        rates = {
            each.kernel.name: places[each.kernel.name] * each.kernel.bytes_moved / each.time_us * 1e6
            for each in limits
        }
        self.x = _around([least, *shown, *places.values()])
        self.y = _around([*rates.values(), self.bandwidth * least, *(roof.flops for roof in roofs)])
        self.points = {name: (self.x.at(places[name]), self.y.at(rates[name])) for name in places}

    def outline(self, roof: Roof) -> list[tuple[float, float]]:
        """Up the slope of the bandwidth, and along the roof."""
        corners = 10**self.x.low, roof.flops / self.bandwidth, 10**self.x.high
        return [(self.x.at(each), self.y.at(min(each * self.bandwidth, roof.flops))) for each in corners]


def _around(values: list[float]) -> Axis:
    return Axis(math.log10(min(values) / 2), math.log10(max(values) * 3))
