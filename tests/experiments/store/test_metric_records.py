import numpy as np
import pytest

from dynfuse.experiments.store.metric_records import describe_curves
from dynfuse.pipeline.metrics import MetricHistory


def test_the_curves_of_millions_of_steps_are_short_and_reach_the_end():
    steps, history = 3_000_007, MetricHistory(["loss"], steps_per_epoch=10)
    history.add_steps({"loss": np.arange(steps, dtype=np.float32)}, steps)
    history.validations = [(step, {"loss": step}) for step in (*range(10, steps, 10), steps)]
    curve = describe_curves(history)["loss"]
    for points in (curve.training, curve.epochs, curve.validation):
        assert 250 < len(points) <= 500 and points[-1][0] == steps
    for points in (curve.training, curve.epochs):
        ends, means = np.array(points).T
        assert means == pytest.approx((np.append(0, ends[:-1]) + ends - 1) / 2)
    assert all(step % 10 == 0 for step, _ in curve.epochs[:-1])


def test_a_curve_ends_before_its_first_value_that_is_not_finite():
    history = MetricHistory(["loss", "never"])
    history.add_steps({"loss": np.array([1, 2, np.inf, 3]), "never": np.full(4, np.nan)}, 4)
    curves = describe_curves(history)
    assert (curves["loss"].training, curves["never"].training) == ([(1, 1), (2, 2)], [])
