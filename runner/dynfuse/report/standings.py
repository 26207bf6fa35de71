"""Which point of a sweep won, and what each setting was worth."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from dynfuse.report.rows import Row
from dynfuse.spec.language.sections import Goal


@dataclass(frozen=True)
class Setting:
    """A value of a param, over the comparisons in which every other param is held fixed."""

    value: str
    wins: int
    comparisons: int
    #: The mean of its cost less the best value's, where both count. None if they never do.
    behind: float | None

    @property
    def ratio(self) -> float | None:
        """In a ranking by time, the geometric mean of its time over the best value's."""
        return None if self.behind is None else math.exp(self.behind)


def _microseconds(row: Row, measure: str = "median_us") -> float:
    """A language model's are for each token, since its points may generate more or fewer."""
    return float(row.measures[measure] or 0) / (row.generation.new_tokens if row.generation else 1)


def goals_of(rows: Sequence[Row]) -> dict[str, Goal]:
    return {name: metric.goal for row in rows for name, metric in row.metrics.items()}


class Standings:
    """Of one spec's points, by its first metric, or else by time. Only one that passed can win."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.params = list(rows[0].job.point)
        self.metric = next(iter(goals_of(rows)), None)
        #: As they were run, and as they are listed.
        self.points, self.rows = rows, sorted(rows, key=self._rank) if self.metric else rows
        measured = [row for row in rows if self._cost(row) < math.inf]
        passed = [row for row in measured if row.result.status == "passed"]
        self.best = min(passed, key=self._cost, default=None)
        # A metric that falls short still says what a setting is worth. A wrong result's time doesn't.
        self._compared = measured if self.metric else passed

    def _cost(self, row: Row) -> float:
        """Less is better. Times count by their logarithms, so that a difference stands for a ratio."""
        if self.metric is None:
            return math.log(_microseconds(row) or math.inf)
        has_score = self.metric in row.metrics and not row.has_diverged
        return row.metrics[self.metric].cost if has_score else math.inf

    def _rank(self, row: Row) -> tuple[bool, bool, float]:
        return row.has_diverged, row.result.status != "passed", self._cost(row)

    def ratio(self, row: Row) -> float | None:
        return _microseconds(row) / _microseconds(self.best) if self.best and _microseconds(row) else None

    def is_tied(self, row: Row) -> bool:
        """Whether it passed, and a sample of it was as fast as one of the best's."""
        if self.best is None or row is self.best or row.result.status != "passed" or not _microseconds(row):
            return False
        return _microseconds(row, "min_us") <= _microseconds(self.best, "max_us")

    def settings(self, param: str) -> list[Setting]:
        """The best first."""
        costs: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
        for row in self._compared:
            others = row.settings
            value = others.pop(param)
            costs[tuple(others.values())][value] = self._cost(row)
        comparisons = [rivals for rivals in costs.values() if len(rivals) > 1]
        behind = defaultdict(list)
        for rivals in comparisons:
            for value, cost in rivals.items():
                behind[value].append(cost - min(rivals.values()))
        order = sorted(behind, key=lambda value: statistics.fmean(behind[value]))
        return [
            Setting(value, behind[value].count(0), len(behind[value]), _behind(comparisons, value, order[0]))
            for value in order
        ]


def _behind(comparisons: Sequence[Mapping[str, float]], value: str, best: str) -> float | None:
    gaps = [costs[value] - costs[best] for costs in comparisons if value in costs and best in costs]
    return statistics.fmean(gaps) if gaps else None


def _by_spec(rows: Sequence[Row]) -> list[list[Row]]:
    return [list(own) for _, own in groupby(rows, lambda row: id(row.job.document))]


def sweeps_of(rows: Sequence[Row]) -> list[Standings]:
    return [Standings(own) for own in _by_spec(rows) if own[0].job.point]


def ranked(rows: Sequence[Row]) -> list[Row]:
    """The specs stay in their order."""
    return [row for own in _by_spec(rows) for row in Standings(own).rows]
