"""Which point of a sweep won, and what each setting was worth."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dynfuse.report.rows import Row


@dataclass(frozen=True)
class Setting:
    """A value of a param, over the comparisons in which every other param is held fixed."""

    value: str
    wins: int
    comparisons: int
    #: The geometric mean of its time over that of each comparison's winner.
    ratio: float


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
        comparisons = defaultdict(list)
        for row in self._passed:
            others = row.settings
            value = others.pop(param)
            comparisons[tuple(others.values())].append((value, _microseconds(row)))
        ratios = defaultdict(list)
        for rivals in comparisons.values():
            least = min(time for _, time in rivals)
            for value, time in rivals if rivals[1:] else ():
                ratios[value].append(time / least)
        found = (
            Setting(value, each.count(1), len(each), statistics.geometric_mean(each))
            for value, each in ratios.items()
        )
        return sorted(found, key=lambda setting: setting.ratio)
