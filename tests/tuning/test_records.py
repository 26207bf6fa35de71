"""Tilings that are stored by problem find their kernels again, and only ever give right results."""

import json
from dataclasses import replace

import pytest
import yaml

from dynfuse.kernels.code import CODE_FIELD
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice, Origin
from dynfuse.runtime import open_device
from dynfuse.target import TargetName, typical_target
from dynfuse.tuning import pinned_choices, records_of
from tests.support.commands import report_in, write
from tests.support.kernels import spec_of

PORTABLE = typical_target(TargetName.PORTABLE)
OPERANDS = "a: f32[96, 512]; b: f32[512, 128]; c: f32[96, 512]"
TWO_OF_ONE_PROBLEM = ["y = relu(a @ b)", "z = tanh(c @ b)"]


def planner_of(*formulas, outputs="y", declarations=OPERANDS, target=PORTABLE):
    return Planner(spec_of(declarations, *formulas, outputs=outputs).graph, target)


def saved(planner, *picks):
    """Each kernel takes the candidate at its pick."""
    kernels = zip(planner.plan().kernels, picks, strict=True)
    return records_of({each.key: Choice(each.candidates[pick], Origin.TUNED) for each, pick in kernels})


def plan_with(planner, records):
    stored = {name: Choice(tiling, Origin.FILE) for name, tiling in records.items()}
    return planner.plan(pinned_choices(planner, stored))


def picks_in(plan):
    return [each.candidates.index(each.choice.configuration) for each in plan.kernels]


def test_a_record_serves_its_problem_and_no_other():
    records = saved(planner_of("y = relu(a @ b)"), 2)
    assert list(records) == [
        "portable contraction batches=1 m=96 n=128 k=512 math=f32 a=f32[49152]:k b=f32[65536]:n"
        " epilogue=activation out=f32[12288]"
    ]
    assert picks_in(plan_with(planner_of("y = tanh(c @ b)"), records)) == [2]
    for other in (
        planner_of("y = a @ b"),
        planner_of("y = relu(a @ b)", declarations=OPERANDS.replace("b:", "const b:")),
        planner_of("y = relu(linear(a, b))", declarations="a: f32[96, 512]; b: f32[128, 512]"),
        planner_of("y = relu(a @ b)", target=typical_target(TargetName.MMA)),
    ):
        assert {each.choice.origin for each in plan_with(other, records).kernels} == {Origin.DEFAULT}


@pytest.mark.parametrize(("picks", "count"), [([1, 1], 1), ([1, 2], 2), ([2, 0], 2)])
def test_kernels_of_one_problem_keep_their_own_tilings(picks, count):
    records = saved(planner_of(*TWO_OF_ONE_PROBLEM, outputs="y z"), *picks)
    assert len(records) == count
    # A later release has other hashes, and a person may sort the file.
    rehashed = {name.replace(CODE_FIELD, f"{CODE_FIELD}0"): tiling for name, tiling in records.items()}
    for each in (records, rehashed, dict(reversed(records.items()))):
        assert picks_in(plan_with(planner_of(*TWO_OF_ONE_PROBLEM, outputs="y z"), each)) == picks


def test_a_new_choice_supersedes_the_record_of_its_problem():
    older, newer = Choice({"tile": 1}, Origin.FILE), Choice({"tile": 2}, Origin.TUNED)
    choices = {"p": older, "q": older, "0123456789abcdef": older, f"p{CODE_FIELD}1": newer}
    assert records_of(choices) == {"0123456789abcdef": {"tile": 1}, "p": {"tile": 2}, "q": {"tile": 1}}


def test_a_lock_repeats_two_tilings_of_one_problem(cli):
    tensor = {"dtype": "f32", "data": {"random": "normal"}}
    tensors = {"a": [96, 512], "b": [512, 128], "c": [96, 512]}
    tensors = {name: tensor | {"shape": shape} for name, shape in tensors.items()} | {"y": {}, "z": {}}
    write("s.yaml", yaml.safe_dump({"tensors": tensors, "operators": TWO_OF_ONE_PROBLEM}))
    target = open_device().target(TargetName.PORTABLE)
    records = saved(planner_of(*TWO_OF_ONE_PROBLEM, outputs="y z", target=target), 1, 2)
    write("t.json", json.dumps({"format": 2, "kernels": records}))
    assert cli("run s.yaml --target portable --tuning t.json --repeat 1 --out first").status == 0
    assert cli("run first/spec.lock.yaml --repeat 1 --out second").status == 0
    first, second = report_in("first"), report_in("second")
    assert [each["origin"] for each in first["kernels"] + second["kernels"]] == ["file"] * 2 + ["lock"] * 2
    assert [each["configuration"] for each in second["kernels"]] == list(records.values())
    assert (second["outputs"], second["warnings"]) == (first["outputs"], [])


@pytest.mark.parametrize("target", TargetName)
@pytest.mark.parametrize("formula", ["a @ transpose(a)", "softmax(a)", "cumsum(a)", "attention(q, q, q)"])
def test_an_edited_tiling_gives_the_default_and_a_warning(target, formula):
    planner = planner_of(
        f"y = {formula}", declarations="a: f16[96, 512]; q: f16[1, 2, 96, 64]", target=typical_target(target)
    )
    default = planner.plan()
    (kernel,) = default.kernels
    tiling = dict(kernel.choice.configuration)
    first = next(iter(tiling))
    edits = [tiling | {first: value} for value in (0, -8, 1001)]
    edits += [tiling | {"unknown": 1}, {name: tiling[name] for name in tiling.keys() - {first}}]
    for edited in edits:
        plan = plan_with(planner, records_of({kernel.key: Choice(edited, Origin.FILE)}))
        assert "is stale; using the default" in plan.warnings[0]
        assert replace(plan, warnings=()) == default
