"""The values that a run's metrics have taken, in its steps and in its validations."""

from collections.abc import Iterable, Mapping

import numpy as np

from dynfuse.ir.dtypes import Array

_LEAST_ROOM = 1024


class MetricHistory:
    def __init__(self, names: Iterable[str], steps_per_epoch: int = 1) -> None:
        self.names = tuple(names)
        self.steps_per_epoch = steps_per_epoch
        #: The steps that have been taken.
        self.length = 0
        #: For each validation, the steps that came before it and each metric's mean.
        self.validations: list[tuple[int, dict[str, float]]] = []
        #: A row for each step: its number of examples, and then its metrics.
        self._rows = np.empty((0, 1 + len(self.names)))

    def add_steps(self, values: Mapping[str, Array], count: int, examples: int = 1) -> None:
        """`values` has an element for each of `count` steps, each of which saw so many examples."""
        start, self.length = self.length, self.length + count
        if not self.names:
            return
        if self.length > len(self._rows):
            self._rows = np.resize(self._rows, (max(2 * self.length, _LEAST_ROOM), self._rows.shape[1]))
        self._rows[start : self.length, 0] = examples
        for column, name in enumerate(self.names, start=1):
            self._rows[start : self.length, column] = values[name].reshape(count)

    def saved(self) -> dict[str, Array]:
        validations = [[step, *values.values()] for step, values in self.validations]
        return {"history": self._rows[: self.length].copy(), "validations": np.array(validations, np.float64)}

    def restore(self, saved: Mapping[str, Array], length: int) -> None:
        self._rows, self.length = saved["history"].copy(), length
        rows = saved["validations"].tolist()
        self.validations = [(int(step), dict(zip(self.names, means, strict=False))) for step, *means in rows]

    def curve(self, name: str) -> Array:
        """Its value in each step."""
        return self._rows[: self.length, 1 + self.names.index(name)]

    def value(self, name: str) -> float:
        """The mean over the latest epoch's examples. Without batches, an epoch is one step."""
        start = (self.length - 1) // self.steps_per_epoch * self.steps_per_epoch
        return self.mean(name, start, self.length)

    def mean(self, name: str, start: int, end: int) -> float:
        """Over the examples of these steps."""
        with np.errstate(all="ignore"):
            return float(np.average(self.curve(name)[start:end], weights=self._rows[start:end, 0]))

    def validation(self, name: str) -> float | None:
        """That of the latest validation, if there has been one."""
        return self.validations[-1][1][name] if self.validations else None
