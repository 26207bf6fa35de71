import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest

import dynfuse
from dynfuse.pipeline import Engine, plan_without_device
from dynfuse.pipeline.plan_cache import CachedPlanner
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice, Origin
from dynfuse.runtime import open_device
from dynfuse.runtime.compilation import source_digest
from dynfuse.runtime.compilation.cache import cache_folder
from dynfuse.runtime.compilation.programs import Programs
from dynfuse.target import TargetName, Workaround, typical_target
from tests.support.differential import wide_indices
from tests.support.random_graphs import RandomGraph
from tests.support.specs import load, with_operators

TARGET = typical_target(TargetName.MMA)
PRODUCT = with_operators("y = relu(x @ x)", tensors={"x": {"shape": [64, 64], "data": {"fill": 1}}})


@pytest.fixture(autouse=True)
def planners(monkeypatch, tmp_path):
    """Those that have been made, since the cache was empty."""
    made, make = [], Planner.__init__
    monkeypatch.setenv("DYNFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Planner, "__init__", lambda *given: made.append(make(*given)))
    return made


@pytest.mark.parametrize("name", TargetName)
def test_a_cached_plan_equals_a_fresh_one(name, planners):
    target = replace(typical_target(name), workarounds=Workaround.HIDE_ZERO | Workaround.HIDE_BYTES)
    for seed in range(5):
        graph = RandomGraph(10 * list(TargetName).index(name) + seed).graph
        fresh = Planner(graph, target)
        choices = {each.key: Choice(each.candidates[-1], Origin.FILE) for each in fresh.plan().kernels}
        choices |= {key: Choice({"bygone": 1}, Origin.LOCK) for key in list(choices)[:1]}
        CachedPlanner(graph, target).plan(choices)
        planners.clear()
        cached = CachedPlanner(graph, target).plan(choices)
        assert not planners
        # The text also shows types and orders.
        assert repr(cached) == repr(fresh.plan(choices))
        assert cached.warnings or not cached.kernels


def test_whatever_shapes_a_plan_is_in_its_key(planners):
    spec = load(PRODUCT)
    kernel = plan_without_device(spec, TARGET).kernels[-1]
    other = dict(kernel.candidates[-1])
    variants = [
        (spec, TARGET),
        (load(PRODUCT | {"operators": ["y = exp(x @ x)"]}), TARGET),
        (spec, replace(TARGET, compute_units=1)),
        (spec, TARGET, False),
        (load(PRODUCT | {"options": {"tf32": True}}), TARGET),
        (spec, TARGET, None, {kernel.key: Choice(other, Origin.FILE)}),
        (spec, TARGET, None, {kernel.key: Choice(kernel.candidates[0], Origin.FILE)}),
        (load(PRODUCT | {"lock": {"kernels": {kernel.key: other}}}), TARGET),
    ]
    cold = [plan_without_device(*each) for each in variants]
    assert len(set(map(repr, cold))) == len(planners) == len(variants)
    assert [plan_without_device(*each) for each in variants] == cold
    assert len(planners) == len(variants)


def test_a_tuning_is_heeded_by_later_starts(planners):
    def origins(**options):
        plan = Engine(open_device("cpu"), **options).workload(load(PRODUCT)).plan
        return {kernel.choice.origin for kernel in plan.kernels}

    assert [origins(), origins(tune=True), origins()] == [{"default"}, {"tuned"}, {"cache"}]
    planners.clear()
    assert origins() == {"cache"}
    assert not planners


def test_compiling_and_then_binding_plans_once(planners):
    pipeline = dynfuse.compile(PRODUCT, device="cpu")
    pipeline.bind({"x": load(PRODUCT).load("x")})
    assert (dynfuse.compile(PRODUCT, device="cpu").run()["y"] == 64).all()
    assert len(planners) == 1


def test_builds_are_expected_only_while_a_large_graph_is_planned(monkeypatch):
    expected = []
    monkeypatch.setattr(Programs, "expecting_builds", lambda _: expected.append(True) or nullcontext())
    chain = ["h0 = -x", *(f"h{n + 1} = -h{n}" for n in range(200)), "y = -h200"]
    for spec, count in [
        (PRODUCT, 0),
        (PRODUCT | {"operators": chain}, 1),
        (PRODUCT | {"operators": chain}, 1),
    ]:
        dynfuse.compile(spec, device="cpu")
        assert len(expected) == count


def test_a_new_process_does_not_even_import_the_planner():
    code = (
        f"import sys, dynfuse; y = dynfuse.compile({PRODUCT}, device='cpu').run()['y']\n"
        "print(y[0, 0], 'dynfuse.plan.planner' in sys.modules)"
    )
    dynfuse.compile(PRODUCT, device="cpu")
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["64.0", "False"]


def test_the_command_line_starts_without_the_planner_or_the_families_of_models():
    code = "import sys, dynfuse.cli.app, dynfuse.cli.batch; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"dynfuse.transforms", "dynfuse.plan.planner", "dynfuse.models.families"}


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"?", lambda _: b""])
def test_a_damaged_entry_is_planned_again(damage, planners):
    plan = plan_without_device(load(PRODUCT), TARGET)
    (entry,) = cache_folder("plans").iterdir()
    entry.write_bytes(damage(entry.read_bytes()) + b"!")
    assert plan_without_device(load(PRODUCT), TARGET) == plan_without_device(load(PRODUCT), TARGET) == plan
    assert len(planners) == 2


def test_an_entry_under_another_name_is_planned_again(planners):
    specs = [load(PRODUCT), load(PRODUCT | {"operators": ["y = exp(x @ x)"]})]
    plans = [plan_without_device(spec, TARGET) for spec in specs]
    first, second = cache_folder("plans").iterdir()
    first.write_bytes(second.read_bytes())
    assert [plan_without_device(spec, TARGET) for spec in specs] == plans
    assert len(planners) == 3


def test_another_users_entry_is_planned_again(monkeypatch, planners):
    plan = plan_without_device(load(PRODUCT), TARGET)
    (entry,) = cache_folder("plans").iterdir()
    if os.geteuid() == 0:
        os.chown(entry, 1, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert plan_without_device(load(PRODUCT), TARGET) == plan
    assert len(planners) == 2


def test_a_plan_that_cannot_be_stored_is_still_made():
    tensors = {"\ud800": {"shape": [2]}, "y": {}}
    spec = load({"tensors": tensors, "operators": [{"op": "exp", "inputs": ["\ud800"], "output": "y"}]})
    assert "\ud800" in plan_without_device(spec, TARGET).buffers


def test_an_edited_compiler_gets_no_older_plan_and_stores_none_until_it_restarts(
    tmp_path, monkeypatch, planners
):
    template = tmp_path / "package/templates/map.cl"
    template.parent.mkdir(parents=True)
    template.write_text("before")

    def plans_made(restart):
        if restart:
            monkeypatch.setattr(source_digest, "COMPILER", source_digest.SourceDigest(tmp_path / "package"))
        planners.clear()
        for target in (TARGET, TARGET) if restart else [typical_target(TargetName.CPU)] * 2:
            plan_without_device(load(PRODUCT), target)
        return len(planners)

    assert [plans_made(restart=True), plans_made(restart=True)] == [1, 0]
    template.write_text("after")
    os.utime(template, (1, 1))
    assert [plans_made(restart=False), plans_made(restart=True)] == [2, 1]


def test_patched_kernels_are_kept_apart():
    def source():
        return plan_without_device(load(PRODUCT), TARGET).kernels[-1].source

    narrow = source()
    with wide_indices():
        assert "typedef long index_t;" in source()
    assert source() == narrow
