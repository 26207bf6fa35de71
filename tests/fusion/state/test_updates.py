"""An update or a scatter of a state writes in place, unless the old value is still needed."""

from dataclasses import replace

import numpy as np
import pytest

from dynfuse import SpecError
from dynfuse.graph import Stage
from dynfuse.plan import Planner
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.target import TargetName, typical_target
from tests.support.kernels import assert_close, reference_values, spec_of
from tests.support.sized import sized_spec

TENSORS = """s: f32[3, 40, 8]; x: f32[3, 2, 24]; const w: f32[24, 8]; v: f32[3, 2, 8]; p: i32[]; each: i64[3];
    rows: i32[3, 2, 2]; cells: i64[3, 2, 8]; many: i32[4200, 3]"""

#: Whether the state is overwritten, the number of kernels, and the spec. `new` is the state's next value.
CASES = {
    "a product's epilogue": (True, 2, "new = update(s, x @ w, p, axis=1)", "y = sum(new, axis=1)"),
    "a row kernel": (True, 2, "new = update(s, softmax(v), each, each, axis=1)", "y = sum(new, axis=1)"),
    "along the vectors": (
        True,
        3,
        "new = update(s, exp(s[:, :, 2:7]), p, each, axis=2)",
        "y = s[:, :, 2:7] * 2",
    ),
    "the old value is read first": (True, 2, "new = update(s, v, p, axis=1)", "y = max(s, axis=1)"),
    "values from the state": (True, 3, "new = update(s, s[:, 1:3] * 2, p, axis=1)", "y = sum(new)"),
    "a chain": (
        True,
        4,
        "t = update(s, v, p, axis=1)",
        "new = update(t, -v, 1, axis=1)",
        "y = sum(t, axis=1)",
    ),
    "old and new together": (False, 1, "new = update(s, v, p, axis=1)", "y = new - s"),
    "a scatter as a product's epilogue": (
        True,
        3,
        "new = scatter_nd(s, rows - 1, x @ w)",
        "y = sum(new, axis=1)",
    ),
    "a scatter of one row": (True, 2, "new = scatter_nd(s, each[:2], x[0, 0] @ w)", "y = sum(new, axis=1)"),
    "scattered elements": (True, 3, "new = scatter_elements(s, cells, v, axis=1)", "y = max(s, axis=1)"),
    "a scatter that adds": (True, 4, "new = scatter_nd(s, rows, v, reduce=add)", "y = sum(new, axis=1)"),
    "a scatter of many indices": (
        True,
        7,
        "new = scatter_nd(s, many, cast(arange(stop=4200), to=f32))",
        "y = v * 2",
    ),
    "a scatter that adds many": (True, 12, "new = scatter_nd(s, many[:40], 1, reduce=add)", "y = v * 2"),
    "a scatter of the state's own rows": (True, 4, "new = scatter_nd(s, rows, s[:, :2])", "y = sum(new)"),
}


def step(formulas, placement, fuse=True, **fields):
    """The spec, its plan, and a binding in which an output that is written in place begins as its state."""
    spec = spec_of(TENSORS, *formulas, outputs="y new " + "left" * ("guard" in fields))
    graph = replace(spec.graph, **{"states": {"s": "new"}, **fields})
    device = open_device(placement["device"])
    plan = Planner(graph, device.target(TargetName(placement["target"])), fuse).plan()
    return spec, plan, Workload(device, plan, ConstantStore(device, spec.load))


@pytest.mark.parametrize("name", CASES)
def test_an_update_costs_what_it_writes(name, placement):
    is_in_place, count, *formulas = CASES[name]
    spec, plan, workload = step(formulas, placement)
    kernels = plan.stage_kernels(Stage.RUN)
    assert plan.in_place == ({"new": "s"} if is_in_place else {})
    assert len(kernels) <= count
    binding = workload.bind({name: spec.load(name) for name in spec.graph.inputs})
    binding.launch()
    assert_close(binding.outputs(), reference_values(spec), 1e-4)


@pytest.mark.parametrize(("start", "count"), [(39, 2), (-1, 1), (0, 3), (0, -1), (2**31 - 1, 2)])
def test_a_write_outside_the_state_is_an_error_and_writes_nothing(start, count, placement):
    spec, _, workload = step(["new = update(s, v, p, each, axis=1)", "y = v * 2"], placement)
    inputs = {name: spec.load(name) for name in spec.graph.inputs}
    binding = workload.bind(inputs | {"p": np.array(start, np.int32), "each": np.full(3, count)})
    binding.launch()
    with pytest.raises(SpecError, match="update"):
        binding.outputs()
    np.testing.assert_array_equal(binding.variables["new"].read(), inputs["s"])


def test_a_scatter_outside_the_state_is_an_error(placement):
    spec, _, workload = step(["new = scatter_nd(s, rows * 40, v)", "y = v * 2"], placement)
    binding = workload.bind({name: spec.load(name) for name in spec.graph.inputs})
    binding.launch()
    with pytest.raises(SpecError, match="out of range"):
        binding.outputs()


@pytest.mark.parametrize(("rows", "kernels"), [(1, 3), (3, 4)])
def test_the_layers_of_a_paged_cache_share_the_work_on_their_slots(rows, kernels):
    tensors = f"x: f16[{rows}, 64]; const w: f16[3, 64, 64]; slots: i32[{rows}, 1]"
    formulas, caches = ["h0 = x * 2"], {}
    for layer in range(3):
        tensors += f"; old{layer}: f16[99, 64]"
        caches[f"old{layer}"] = f"new{layer}"
        formulas += [f"h{layer + 1} = linear(h{layer}, w[{layer}])"]
        formulas += [f"new{layer} = scatter_nd(old{layer}, slots, h{layer + 1})"]
    graph = replace(spec_of(tensors, *formulas, outputs=" ".join(caches.values())).graph, states=caches)
    plan = Planner(graph, typical_target(TargetName.WGMMA)).plan()
    assert len(plan.in_place) == 3 and len(plan.stage_kernels(Stage.RUN)) == kernels


@pytest.mark.parametrize("rows", [2, 40])
def test_a_scatter_of_a_run_time_number_of_rows_is_an_epilogue(rows, placement):
    tensors = "s: f32[5, 32]; x: f32[$n, 24]; const w: f32[24, 32]; slots: i32[$n, 1]"
    formula, sizes = "new = scatter_nd(s, slots, x @ w)", {"bounds": {"n": (2, 40)}, "values": {"n": rows}}
    spec, device = sized_spec(tensors, formula, outputs="new", **sizes), open_device(placement["device"])
    graph = replace(spec.ranged.graph, states={"s": "new"})
    plan = Planner(graph, device.target(TargetName(placement["target"]))).plan()
    assert plan.in_place == {"new": "s"} and len(plan.stage_kernels(Stage.RUN)) == 2
    workload = Workload(device, plan.at(spec.ranges), ConstantStore(device, spec.load))
    binding = workload.bind({name: spec.load(name) for name in spec.graph.inputs})
    binding.launch()
    assert_close(binding.outputs(), reference_values(spec), 1e-4)


def test_a_guarded_step_stores_only_its_guard_and_flags_no_fault(placement):
    formulas = ["new = update(s, x @ w, p * 50, axis=1)", "y = sum(v, axis=1)", "left = p + 1"]
    spec, _, workload = step(formulas, placement, states={"s": "new", "p": "left"}, guard="p")
    inputs = {name: spec.load(name) for name in spec.graph.inputs}
    binding = workload.bind(inputs | {"p": np.array(1, np.int32)})
    binding.stage.poison(["y"])
    binding.launch()
    assert binding.settle() == (0, True)
    outputs = binding.outputs()
    assert np.isnan(outputs["y"]).all()
    np.testing.assert_array_equal(outputs["new"], inputs["s"])
