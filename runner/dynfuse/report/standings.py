"""Which point of a sweep won, and what each setting was worth."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dynfuse.report.rows import Row


@dataclass(frozen=True)
class Setting:
    """A value of a param, over the comparisons in which every other param is held fixed."""

    value: str
    wins: int
    comparisons: int
    #: The geometric mean of its time over the best value's, where both passed. None if they never did.
    ratio: float | None


def _microseconds(row: Row) -> float:
    return float(row.measures["median_us"] or 0)


class Standings:
    """Of one spec's points. Only one that passed can win."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.params = list(rows[0].job.point)
        self._passed = [row for row in rows if row.result.status == "passed" and _microseconds(row)]
        self.best = min(self._passed, key=_microseconds, default=None)

    def ratio(self, row: Row) -> float | None:
        return _microseconds(row) / _microseconds(self.best) if self.best and _microseconds(row) else None

    def is_tied(self, row: Row) -> bool:
        """Whether it passed, and a sample of it was as fast as one of the best's."""
        if self.best is None or row is self.best or row.result.status != "passed" or not _microseconds(row):
            return False
        return bool(row.measures["min_us"] <= self.best.measures["max_us"])

    def settings(self, param: str) -> list[Setting]:
        """The best first."""
        times: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
        for row in self._passed:
            others = row.settings
            value = others.pop(param)
            times[tuple(others.values())][value] = _microseconds(row)
        comparisons = [rivals for rivals in times.values() if len(rivals) > 1]
        behind = defaultdict(list)
        for rivals in comparisons:
            for value, time in rivals.items():
                behind[value].append(time / min(rivals.values()))
        ranked = sorted(behind, key=lambda value: statistics.geometric_mean(behind[value]))
        return [
            Setting(value, behind[value].count(1), len(behind[value]), _ratio(comparisons, value, ranked[0]))
            for value in ranked
        ]


def _ratio(comparisons: Sequence[Mapping[str, float]], value: str, best: str) -> float | None:
    ratios = [times[value] / times[best] for times in comparisons if value in times and best in times]
    return statistics.geometric_mean(ratios) if ratios else None
