"""What a run gathers on the host as its steps go by: its metrics, and the rows of its collected outputs."""

from collections.abc import Iterable, Mapping

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline.metrics import MetricHistory
from dynfuse.spec import Spec

#: Starts the name under which Python returns a metric's value on the validation examples.
VALIDATION = "validation/"


class Tally:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        loss = (
            [spec.training.fields.loss] if spec.training and spec.training.fields.loss in spec.outputs else []
        )
        steps_per_epoch = spec.batches.steps_per_epoch if spec.batches else 1
        self.history = MetricHistory(dict.fromkeys([*spec.metrics, *loss]), steps_per_epoch)
        self._rows: dict[str, Array] = {}
        #: For each example, whether the latest epoch has reached it.
        self._seen = np.zeros(spec.batches.count if spec.batches and spec.collected else 0, bool)

    def add_steps(self, stacks: Mapping[str, Array], count: int, positions: Array | None = None) -> None:
        """`stacks` have a row for each of so many steps, which saw the examples at these `positions`."""
        if self.history.length % self.history.steps_per_epoch == 0:
            self._seen[:] = False
        self.history.add_steps(stacks, count, 1 if positions is None else len(positions) // count)
        for name in stacks.keys() & self._spec.collected:
            assert positions is not None
            rows = self._rows_of(name)
            rows[positions] = stacks[name].reshape(len(positions), *rows.shape[1:])
            self._seen[positions] = True

    def add_validation(self, parts: Iterable[tuple[Mapping[str, Array], int, int]]) -> None:
        """Each part has the metrics of some steps, their number, and the size of their batches."""
        steps = MetricHistory(self._spec.metrics, steps_per_epoch=2**62)
        for part in parts:
            steps.add_steps(*part)
        self.history.validations.append((self.history.length, {x: steps.value(x) for x in steps.names}))

    def results(self) -> dict[str, Array]:
        """The outputs that are not those of the last step: collected ones, and with batches the metrics."""
        spec = self._spec
        means = [name for name in spec.metrics if spec.batches and name not in spec.recorded]
        results = {name: self._rows_of(name)[self._seen] for name in spec.collected}
        return results | {name: self._as_output(name, self.history.value(name)) for name in means}

    def validation_results(self) -> dict[str, Array]:
        latest = self.history.validations[-1][1] if self.history.validations else {}
        return {VALIDATION + name: self._as_output(name, mean) for name, mean in latest.items()}

    def saved(self) -> dict[str, Array]:
        rows = {f"collected/{name}": array.copy() for name, array in self._rows.items()}
        return {**self.history.saved(), **rows, "seen": self._seen.copy()}

    def restore(self, saved: Mapping[str, Array], taken: int) -> None:
        self.history.restore(saved, taken)
        self._seen[:] = saved["seen"]
        for name in self._spec.collected:
            if (rows := saved.get(f"collected/{name}")) is not None:
                self._rows_of(name)[:] = rows

    def _rows_of(self, name: str) -> Array:
        if name not in self._rows:
            tensor = self._spec.graph.tensors[name]
            try:
                self._rows[name] = np.zeros((len(self._seen), *tensor.shape[1:]), tensor.dtype.numpy)
            except MemoryError:
                cause = f"tensor '{name}': a row for each example is too much for this computer's memory"
                raise SpecError(cause, self._spec.place_of(name, "collect")) from None
        return self._rows[name]

    def _as_output(self, name: str, mean: float) -> Array:
        """A mean of integers is not one."""
        tensor = self._spec.graph.tensors[name]
        with np.errstate(over="ignore"):
            return np.full(tensor.shape, mean, tensor.dtype.numpy if tensor.dtype.is_float else np.float64)
