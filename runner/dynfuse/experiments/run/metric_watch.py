"""Follows a run's metrics while it takes its steps, and ends it if it diverges."""

import time
from collections.abc import Callable, Mapping

from dynfuse.experiments.diagnose.divergence import Divergence, diverged_metric, diverged_weights
from dynfuse.experiments.records import Metric
from dynfuse.experiments.store.metric_records import describe_metrics
from dynfuse.pipeline import StepCounter, Stepper
from dynfuse.spec import Spec

#: Called with the metrics so far, the epoch and the number of epochs. Without batches, those two are 0.
OnMetrics = Callable[[Mapping[str, Metric], int, int], None]

#: The weights must be copied to the host to be checked, so the steps get this many times as long.
_WORK_PER_CHECK = 100
_LEAST_SECONDS = 1
#: The mean over a long epoch takes time too.
_SECONDS_SHOWN = 0.2


class MetricWatch:
    def __init__(self, spec: Spec, stepper: Stepper, on_metrics: OnMetrics | None) -> None:
        self._spec, self._stepper, self._on_metrics = spec, stepper, on_metrics
        self._checked_steps, self._showing_due = 0, 0.0
        self._weights_due = time.perf_counter() + _LEAST_SECONDS
        self.divergence: Divergence | None = None

    def look(self, counter: StepCounter) -> None:
        """After each burst of steps."""
        spec, history = self._spec, self._stepper.history
        if self._on_metrics and (counter.is_over or time.perf_counter() >= self._showing_due):
            self._showing_due = time.perf_counter() + _SECONDS_SHOWN
            epochs = [-(-steps // history.steps_per_epoch) for steps in (counter.taken, counter.count)]
            epoch, last = epochs if spec.batches else (0, 0)
            self._on_metrics(describe_metrics(spec, history), epoch, last)
        self._check(with_weights=time.perf_counter() >= self._weights_due)
        counter.has_ended |= self.divergence is not None

    def finish(self) -> None:
        """After the last step, which a resumed run may have taken earlier."""
        self._check(with_weights=True)

    def _check(self, with_weights: bool) -> None:
        history = self._stepper.history
        self.divergence = self.divergence or diverged_metric(history, self._checked_steps)
        self._checked_steps = history.length
        if with_weights and not self.divergence:
            start = time.perf_counter()
            self.divergence = diverged_weights(self._spec, self._stepper)
            now = time.perf_counter()
            self._weights_due = now + max(_LEAST_SECONDS, _WORK_PER_CHECK * (now - start))
