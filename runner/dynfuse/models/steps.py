"""Takes a model's steps on the device.

    tokens, starts, pages -> model -> logits -> filters, if a row has any -> sampling -> tokens, starts

The plans of a chain share the tensors that have one name, so a burst of steps needs nothing from the host.
"""

from collections.abc import Mapping
from weakref import WeakValueDictionary

import numpy as np

from dynfuse.ir.dtypes import Array
from dynfuse.ir.expr import Tensor
from dynfuse.models.pages import SPARE
from dynfuse.models.plans import BURST, Plans, RowPlan
from dynfuse.pipeline.faults import settle
from dynfuse.runtime import Executor
from dynfuse.runtime.execution.variables import Variable
from dynfuse.spec import Spec

#: Pages are cleared in multiples of this, which also keeps each part of a buffer aligned.
_CLEARED_AT_ONCE = 128


class Chain:
    """`load` some rows, and then `launch` and `collect` bursts of steps on them."""

    def __init__(self, model: RowPlan, plans: Plans, cache: Mapping[Tensor, Variable]) -> None:
        self._model, self._filters, self._sampling = model, plans.filters, plans.sampling
        self._variables = WeakValueDictionary[Tensor, Variable](cache)
        self._executors: dict[RowPlan, Executor] = {}
        self._loaded: list[tuple[Executor, Spec]] = []
        self._positions: Array = np.empty(0, np.int64)
        self._launched = 0

    def load(self, inputs: Mapping[str, Array]) -> None:
        """`inputs` are those of all three plans. Without `top_k`, the filters are skipped."""
        rows, unwritten = len(inputs["tokens"]), dict(inputs)
        self._loaded, self._positions = [], inputs["positions"]
        for plan in self._model, *([self._filters] if "top_k" in inputs else []), self._sampling:
            spec, workload = plan.at(rows)
            if plan not in self._executors:
                self._executors[plan] = Executor(workload, self._variables)
            executor = self._executors[plan]
            executor.bind({x: unwritten.pop(x) for x in executor.inputs if x in unwritten}, workload)
            self._loaded.append((executor, spec))

    def launch(self, count: int) -> None:
        for _ in range(count):
            for executor, _ in self._loaded:
                executor.launch()
        self._launched += count

    def collect(self) -> tuple[Array, Array]:
        """Waits. The tokens of the launched steps and their log-probabilities, each shaped [rows, steps]."""
        for executor, spec in self._loaded:
            settle(executor, spec)
        positions = self._positions[:, None] + np.arange(self._launched)
        self._positions, self._launched = positions[:, -1] + 1, 0
        places = np.arange(len(positions))[:, None], positions % BURST
        variables = self._executors[self._sampling].variables
        return variables["drawn"].read()[places], variables["log_probabilities"].read()[places]


class Chains:
    """All those of a model, and the cache of keys and values that they share."""

    def __init__(self, plans: Plans) -> None:
        self._plans, spec = plans, plans.decoding.spec
        self._launcher = plans.decoding.workload.launcher
        self.cache = {x: Variable(self._launcher, x) for x in (spec.inputs[y].tensor for y in spec.states)}
        self._chains: dict[tuple[RowPlan, int], Chain] = {}
        self._cleared = 0

    def of(self, model: RowPlan, rows: int) -> Chain:
        key = model, 0 if model.is_resized else rows
        if key not in self._chains:
            self._chains[key] = Chain(model, self._plans, self.cache)
        return self._chains[key]

    def reset(self) -> None:
        self._launcher.wait()
        self._chains, self._cleared = {}, 0
        self.clear_up_to(SPARE)

    def clear_up_to(self, page: int) -> None:
        """`attention` ignores the values that no step wrote, but an edited spec may multiply them by 0.

        Pages are cleared only when they are first needed, since until then a CPU's take no memory.
        """
        if page >= self._cleared:
            start, pool = self._cleared, self._plans.pool
            self._cleared = min(page - page % _CLEARED_AT_ONCE + _CLEARED_AT_ONCE, pool)
            for variable in self.cache.values():
                offset, nbytes = (variable.nbytes // pool * x for x in (start, self._cleared - start))
                self._launcher.fill(self._launcher.part(variable.buffer(), offset, nbytes), 0, nbytes)
