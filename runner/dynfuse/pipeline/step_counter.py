"""How far a run has come, and how many steps it enqueues before the host looks again."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from dynfuse.ir.dtypes import Array

#: Steps are enqueued in bursts of about this length at most, and Ctrl-C and progress wait only for its end.
_BURST_SECONDS = 0.05
#: With `until`, the steps after the last are wasted, so a burst is only this share of those taken so far.
_SHARE_AHEAD = 1 / 4
#: But it is at least this long, or the device would idle for much of the time while the host looks.
_LEAST_STEPS, _LEAST_SECONDS = 8, 0.001


@dataclass
class StepCounter:
    #: The most steps that it may take.
    count: int
    taken: int = 0
    #: Whether `until` has held.
    has_ended: bool = False
    #: Each burst's number of steps, and the host's microseconds for one of them.
    batches: list[tuple[int, float]] = field(default_factory=list)

    @property
    def is_over(self) -> bool:
        return self.has_ended or self.taken == self.count

    @property
    def first_us(self) -> float:
        """The first step's own time, if the run was watched."""
        return self.batches[0][1]

    @property
    def median_us(self) -> float:
        """Of the steps after the first burst, if there are any."""
        counts, times = zip(*self.batches[1:] or self.batches, strict=True)
        return float(np.quantile(times, 0.5, weights=counts, method="inverted_cdf"))

    def add(self, taken: int, has_ended: bool, step_seconds: float) -> None:
        self.taken += taken
        self.has_ended = has_ended
        self.batches.append((taken, step_seconds * 1e6))

    def saved(self) -> dict[str, Array]:
        return {
            "taken": np.array(self.taken),
            "ended": np.array(self.has_ended),
            "times": np.array(self.batches),
        }

    @classmethod
    def restored(cls, count: int, saved: Mapping[str, Array]) -> "StepCounter":
        times = [(int(steps), time) for steps, time in saved["times"].tolist()]
        return cls(count, saved["taken"].item(), saved["ended"].item(), times)

    def next_burst(self, step_seconds: float, may_end: bool) -> int:
        sizes = [self.count - self.taken, max(int(_BURST_SECONDS / step_seconds), 1)]
        if may_end:
            sizes.append(int(max(self.taken * _SHARE_AHEAD, _LEAST_STEPS, _LEAST_SECONDS / step_seconds)))
        return min(sizes)
