"""The charts of one metric over the points of a sweep."""

from collections.abc import Callable
from dataclasses import dataclass

from dynfuse.experiments.records import Curve, Point, Report
from dynfuse.report.plots import DOT_MARGIN, Choices, CurvePlot, Scale, training_line
from dynfuse.report.rows import Row
from dynfuse.report.standings import Standings

#: More curves than this would hide each other, so only the best points get one.
_MOST_CURVES = 24


@dataclass(frozen=True)
class Mark:
    """A point of the sweep, and its place in the ranking."""

    rank: int
    row: Row
    report: Report


@dataclass(frozen=True)
class Scatter:
    title: str
    ticks: list[tuple[float, str]]
    #: Each with its position along the axis.
    marks: list[tuple[Mark, float]]
    unit: str = ""


class MetricCharts:
    def __init__(self, sweep: Standings, name: str) -> None:
        self._sweep, self._name = sweep, name
        # The best come last, and so lie on top.
        self._marks = [
            Mark(rank, row, row.result)
            for rank, row in reversed(list(enumerate(sweep.rows)))
            if isinstance(row.result, Report) and name in row.metrics
        ]
        self.scores = Scale.around(
            [mark.report.metrics[name].score for mark in _sound(self._marks)], DOT_MARGIN
        )
        curved = [mark for mark in self._marks if name in mark.report.curves]
        self.curved, self.left_out = curved[-_MOST_CURVES:], len(curved[:-_MOST_CURVES])

    def overlays(self) -> dict[str, list[tuple[Mark, list[Point]]]]:
        kinds: dict[str, Callable[[Curve], list[Point]]] = {
            "Training": training_line,
            "Validation": lambda curve: curve.validation,
        }
        lines = {
            title: [(mark, line_of(mark.report.curves[self._name])) for mark in self.curved]
            for title, line_of in kinds.items()
        }
        return {title: own for title, own in lines.items() if any(line for _, line in own)}

    def plot(self) -> CurvePlot:
        """One for both overlays. A curve that diverges leaves it, or it would flatten all the others."""
        scaled = {mark.rank for mark in _sound(self.curved) or self.curved}
        lines = [line for own in self.overlays().values() for mark, line in own if mark.rank in scaled]
        epochs = {each.steps_per_epoch if (each := mark.report.batches) else None for mark in self.curved}
        return CurvePlot(
            (value for line in lines for _, value in line),
            max(mark.report.steps.taken for mark in self.curved if mark.report.steps),
            epochs.pop() if len(epochs) == 1 else None,
        )

    def scatters(self) -> list[Scatter]:
        """Against each swept param, and then against time."""
        scatters = []
        for param in self._sweep.params:
            axis = Choices.of(dict.fromkeys(row.settings[param] for row in self._sweep.points))
            marks = [(mark, axis.positions[mark.row.settings[param]]) for mark in self._marks]
            scatters.append(Scatter(param, axis.ticks, marks))
        timed = [(mark, time / 1e6) for mark in _sound(self._marks) if (time := mark.report.timing.median_us)]
        scale = Scale.around([seconds for _, seconds in timed], DOT_MARGIN)
        marks = [(mark, scale.at(seconds)) for mark, seconds in timed]
        return [*scatters, Scatter("time", scale.ticks, marks, "seconds")] if marks else scatters


def _sound(marks: list[Mark]) -> list[Mark]:
    return [mark for mark in marks if not mark.row.has_diverged]
