"""Specs with run-time sizes: that one plan serves their ranges, and that it is right throughout them."""

from dynfuse.plan import Planner
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.target import TargetName
from tests.support.kernels import assert_close, reference_values, spec_of


def sized_spec(declarations, *formulas, bounds, values=None, **keys):
    """As `spec_of`, with shapes such as [$n, 64]. `bounds` has each size's least and greatest value."""
    params = values or {name: high for name, (_, high) in bounds.items()}
    buckets = {name: [low - 1, high] for name, (low, high) in bounds.items()}
    return spec_of(declarations, *formulas, params=params, buckets=buckets, **keys)


def ranged_plan(spec, target):
    """It raises `OpenSizeError`, from the line that asks, unless one plan serves the whole ranges."""
    assert not spec.ranges.narrowed_by and spec.ranged.has_sizes, spec.ranges
    return Planner(spec.ranged.graph, target, tf32=spec.options.tf32).plan()


def check_range(declarations, *formulas, bounds, placement, rtol=1e-4, **keys):
    """At both ends of the ranges, and at two places between. Returns the plan."""
    device, plan = open_device(placement["device"]), None
    for share in (1, 0, 0.37, 0.7):
        values = {name: round(low + (high - low) * share) for name, (low, high) in bounds.items()}
        spec = sized_spec(declarations, *formulas, bounds=bounds, values=values, **keys)
        plan = plan or ranged_plan(spec, device.target(TargetName(placement["target"])))
        workload = Workload(device, plan.at(spec.ranges), ConstantStore(device, spec.load))
        executor = workload.bind({name: spec.load(name) for name in spec.graph.inputs})
        executor.launch(2)
        assert_close(executor.outputs(), reference_values(spec), rtol, f"at {values}")
    return plan
