"""Short ways to write a spec of random tensors, to plan it, and to run any of its plans."""

import re
from dataclasses import replace

import numpy as np

from dynfuse import reference
from dynfuse.graph import Stage
from dynfuse.plan import Planner
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.runtime.execution.stage import BoundStage
from dynfuse.target import TargetName, typical_target
from tests.support.specs import load

_DECLARATION = re.compile(r"(const )?(\w+): (\w+)\[([^\]]*)\]")


def spec_of(declarations, *formulas, outputs="y", **keys):
    """`declarations` reads as "x: f16[2, 3]; const w: f16[3]". Floats are normal, integers 0 to 2."""
    tensors = {name: {"memory": "core"} for name in outputs.split()}
    for constant, name, dtype, shape in _DECLARATION.findall(declarations):
        data = (
            {"random": "normal"}
            if "f" in dtype
            else {"random": "uniform", "high": 2 if dtype == "bool" else 3}
        )
        dimensions = [size.strip() if "$" in size else int(size) for size in shape.split(",") if size]
        tensors[name] = {"shape": dimensions, "dtype": dtype, "constant": bool(constant), "data": data}
    return load({"tensors": tensors | keys.pop("tensors", {}), "operators": list(formulas), **keys})


def plan_of(spec, target="portable", **options):
    return Planner(spec.graph, typical_target(TargetName(target)), **options).plan()


def run_kernels(spec, target="portable", **options):
    return plan_of(spec, target, **options).stage_kernels(Stage.RUN)


def run_plan(spec, device, plan, runs=2):
    """The last of several runs, so that counters and scratch memory are used again."""
    inputs = {name: spec.load(name) for name in spec.graph.inputs}
    binding = Workload(device, plan, ConstantStore(device, spec.load)).bind(inputs)
    for _ in range(runs):
        binding.launch()
    return binding.outputs()


def run(spec, placement, **limits):
    """The default plan, and its results. `limits` replace the target's own, as another device would."""
    device = open_device(placement["device"])
    plan = Planner(spec.graph, replace(device.target(TargetName(placement["target"])), **limits)).plan()
    return plan, run_plan(spec, device, plan)


def reference_values(spec):
    return reference.evaluate(spec.graph, {name: spec.load(name) for name in spec.inputs})


def assert_close(got, wanted, rtol, context=""):
    for name, array in wanted.items():
        if np.array_equal(got[name], array):
            continue  # Many times faster than the comparisons below.
        if array.dtype.kind in "iub":
            np.testing.assert_array_equal(got[name], array, err_msg=f"{name} {context}")
            continue
        want = array.astype(np.float64)
        finite = want[np.isfinite(want)]
        atol = rtol * np.sqrt(np.mean(finite**2)) if finite.size else 0
        np.testing.assert_allclose(
            got[name].astype(np.float64), want, rtol, atol, err_msg=f"{name} {context}"
        )


def spoil_results(monkeypatch, spoilt_by):
    """`spoilt_by(stage, kernel)` is asked before each kernel, and the results that it names become NaNs."""
    make = BoundStage.__init__

    def make_spoiling(stage, launcher, plan, which, *rest):
        make(stage, launcher, plan, which, *rest)
        enqueue = stage.launches.enqueue

        def one_by_one(name=None):
            for kernel in (each for each in stage.kernels if name in (None, each.name)):
                names = spoilt_by(stage, kernel)
                enqueue(kernel.name)
                stage.poison(names, slots=False)

        stage.launches.enqueue = one_by_one

    monkeypatch.setattr(BoundStage, "__init__", make_spoiling)
