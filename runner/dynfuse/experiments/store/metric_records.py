"""A run's metrics as records, in a size that doesn't grow with the run."""

import math
from collections.abc import Iterable

import numpy as np

from dynfuse.experiments.records import Curve, Metric, Point
from dynfuse.pipeline.metrics import MetricHistory
from dynfuse.spec import Spec

_MOST_POINTS = 500


def describe_metrics(spec: Spec, history: MetricHistory, is_final: bool = False) -> dict[str, Metric]:
    """A run that was stopped within an epoch has no final validation."""
    is_stale = is_final and history.validations and history.validations[-1][0] < history.length
    return {
        name: Metric(
            goal=goal, value=history.value(name), validation=None if is_stale else history.validation(name)
        )
        for name, goal in spec.metrics.items()
    }


def describe_curves(history: MetricHistory) -> dict[str, Curve]:
    return {name: _curve(history, name) for name in history.names if history.length > 1}


def _curve(history: MetricHistory, name: str) -> Curve:
    # The last mean of a run that diverged should hold the steps up to there.
    is_finite = np.isfinite(history.curve(name))
    steps = history.length if is_finite.all() else int(is_finite.argmin())
    # Counted from the end, so that the last one stays.
    validations = history.validations[:: -math.ceil(len(history.validations) / _MOST_POINTS) or 1]
    return Curve(
        training=_means(history, name, steps, 1),
        epochs=_means(history, name, steps, history.steps_per_epoch) if history.steps_per_epoch > 1 else [],
        validation=_finite((step, values[name]) for step, values in reversed(validations) if name in values),
    )


def _means(history: MetricHistory, name: str, steps: int, unit: int) -> list[Point]:
    """Each is over a whole number of units of steps."""
    if not steps:
        return []
    span = unit * math.ceil(steps / unit / _MOST_POINTS)
    ends = [*range(span, steps, span), steps]
    return _finite((end, history.mean(name, (end - 1) // span * span, end)) for end in ends)


def _finite(points: Iterable[Point]) -> list[Point]:
    """To f32's seven digits, which keeps the report short."""
    return [(step, float(f"{value:.7g}")) for step, value in points if math.isfinite(value)]
