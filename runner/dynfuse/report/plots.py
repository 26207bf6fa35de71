"""The geometry of the metrics' charts. Positions are percentages of the axes."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from dynfuse.experiments.records import Curve, Point
from dynfuse.report.text import score

_MOST_TICKS = 6
#: Positive values that span this ratio get a logarithmic axis.
_LOGARITHMIC_RATIO = 30
#: The share of the values' range that is left free at each end of an axis: for lines, and for dots.
_MARGIN, DOT_MARGIN = 0.05, 0.15
#: Fewer epochs than this make too coarse a line.
_LEAST_EPOCHS = 5
#: Larger values are left off a chart, since their differences could overflow.
_LARGEST = 1e300


@dataclass(frozen=True)
class Scale:
    #: Powers of ten, if it is logarithmic.
    low: float
    high: float
    is_logarithmic: bool = False
    #: Whether it counts something, and so has no fractions among its ticks.
    is_whole: bool = False

    @classmethod
    def around(
        cls, values: Iterable[float], share: float = _MARGIN, logarithmic_ratio: float = _LOGARITHMIC_RATIO
    ) -> "Scale":
        shown = [value for value in values if abs(value) < _LARGEST] or [0]
        low, high = min(shown), max(shown)
        if is_logarithmic := 0 < low * logarithmic_ratio <= high:
            low, high = math.log10(low), math.log10(high)
        margin = max((high - low) * share, abs(high) * 1e-6) if high > low else abs(high) * share
        margin = margin if margin > 1 / _LARGEST else 1
        return cls(low - margin, high + margin, is_logarithmic)

    def at(self, value: float) -> float:
        """A value far outside is brought nearer, for a browser to draw the line that leads to it."""
        if self.is_logarithmic:
            value = math.log10(value) if value > 0 else -math.inf
        return round(min(max(100 * (value - self.low) / (self.high - self.low), -1e4), 1e4), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The positions of some round numbers, with their labels."""
        values = self._powers() if self.is_logarithmic else self._multiples()
        return [(self.at(value), self._label(value)) for value in values]

    def _label(self, value: float) -> str:
        if self.is_whole and self.high >= 1e4 and value:
            return f"{value / 1e6:g}M" if self.high >= 1e6 else f"{value / 1e3:g}k"
        return f"{value:,.9g}" if abs(value) < 1e7 else f"{value:.6g}"

    def _powers(self) -> list[float]:
        powers = range(math.floor(self.low), min(math.ceil(self.high), 300) + 1)
        factors = (1, 3) if self.high - self.low < _MOST_TICKS / 2 else (1,)
        values = [factor * 10.0**power for power in powers for factor in factors]
        inside = [value for value in values if 0 <= self.at(value) <= 100]
        return inside[:: len(inside) // (_MOST_TICKS + 1) + 1]

    def _multiples(self) -> list[float]:
        least = max((self.high - self.low) / _MOST_TICKS, self.is_whole)
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= least)
        return [count * step for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


class CurvePlot:
    """Values over the steps, or over the epochs if there are several."""

    def __init__(self, values: Iterable[float], steps: int, steps_per_epoch: int | None) -> None:
        self.steps_per_unit = steps_per_epoch if steps_per_epoch and steps >= 2 * steps_per_epoch else 1
        self.unit = "epoch" if self.steps_per_unit > 1 else "step"
        self.x = Scale(0, steps / self.steps_per_unit, is_whole=True)
        self.y = Scale.around(values)

    def across(self, step: int) -> float:
        return self.x.at(step / self.steps_per_unit)

    def places(self, points: Iterable[Point]) -> list[tuple[float, float]]:
        return [(self.across(step), self.y.at(value)) for step, value in points]

    def path(self, points: Iterable[Point]) -> str:
        """For SVG. It ends with a stroke of no length, which shows a lone point as a dot."""
        corners = " ".join(f"{x:g},{y:g}" for x, y in self.places(points))
        return corners and f"M{corners}h0"

    def readings(self, training: Iterable[Point], validation: Sequence[Point]) -> list[tuple[float, str]]:
        """For each step that has a point, its position and what to say of it."""
        lines = defaultdict(list)
        for label, points in (("training " if validation else "", training), ("validation ", validation)):
            for step, value in points:
                lines[step].append(f"{label}{score(value)}")
        return [(self.across(step), "\n".join([self._moment(step), *lines[step]])) for step in sorted(lines)]

    def _moment(self, step: int) -> str:
        epoch = f"epoch {math.ceil(step / self.steps_per_unit):,}, " if self.unit == "epoch" else ""
        return f"{epoch}step {step:,}"


def training_line(curve: Curve) -> list[Point]:
    """The means of the epochs if there are enough of them, since single batches are noisy."""
    return curve.epochs if len(curve.epochs) >= _LEAST_EPOCHS else curve.training


def plot_of_run(curve: Curve, steps: int, steps_per_epoch: int | None) -> CurvePlot:
    """The steps before the line starts may leave it, since they would flatten the rest."""
    start = training_line(curve)[0][0]
    later = (point for point in curve.training if point[0] >= start)
    points = (*training_line(curve), *later, *curve.validation)
    return CurvePlot((value for _, value in points), steps, steps_per_epoch)


@dataclass(frozen=True)
class Choices:
    """An axis for a param's values: to scale if they are numbers, and otherwise evenly spaced."""

    positions: dict[str, float]
    ticks: list[tuple[float, str]]

    @classmethod
    def of(cls, texts: Collection[str]) -> "Choices":
        if (numbers := _as_numbers(list(texts))) is None:
            positions = {text: 100 * (index + 0.5) / len(texts) for index, text in enumerate(texts)}
            ticks = [(position, text) for text, position in positions.items()]
            return cls(positions, ticks[:: len(ticks) // (_MOST_TICKS + 1) + 1])
        scale = Scale.around(numbers, DOT_MARGIN, logarithmic_ratio=8)
        positions = {text: scale.at(number) for text, number in zip(texts, numbers, strict=True)}
        ticks = sorted((position, text) for text, position in positions.items())
        gaps = (right - left for (left, _), (right, _) in pairwise(ticks))
        return cls(positions, ticks if min(gaps, default=100) > 100 / (_MOST_TICKS + 2) else scale.ticks)


def _as_numbers(texts: Sequence[str]) -> list[float] | None:
    try:
        numbers = list(map(float, texts))
    except ValueError:
        return None
    return numbers if all(abs(number) < _LARGEST for number in numbers) else None
