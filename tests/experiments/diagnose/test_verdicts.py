"""A run that passes has been shown to be right, and one that fails is told why."""

import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dynfuse.experiments.run import cluster
from tests.support.commands import report_in, write

#: Only the first row of `big` is beyond f16.
HALVES = """
    tensors:
      x: {dtype: f16, data: {values: [[300, 1], [1, 2]]}}
      w: {dtype: f16, constant: true, data: {values: [[300, 1], [1, 2]]}}
      y: {}
    expect: {reference: true}
"""
STORED = "operators: ['big = linear(x, w)', 'active = relu(big)', 'y = softmax(active, axis=0)']"
FUSED_AWAY = "operators: ['big = x * w', 'y = big / 1000']"


def failed(report):
    return [check["name"] for check in report["checks"] if not check["passed"]]


@pytest.mark.parametrize("flags", ["", "--no-fuse", "--keep active", "--keep big", "--steps 2"])
def test_an_overflow_fails_and_is_blamed_on_its_operator(cli, flags):
    write("s.yaml", HALVES, STORED)
    report = cli(f"run s.yaml --json --out o {flags}").json
    assert (failed(report), report["departure"]["operator"]) == (["reference y"], "big")
    assert "'big' (linear) overflows f16, which ends at 65504: 1 of 4" in report["departure"]["detail"]
    assert "overflows f16" in Path("o/report.html").read_text()


def test_an_overflow_that_is_fused_away_is_not_blamed_for_another_failure(cli):
    write("s.yaml", HALVES.replace("reference: true", "tensors: {y: {values: [[1, 1], [1, 1]]}}"), FUSED_AWAY)
    assert "the expected values are not" in cli("run s.yaml --json").json["departure"]["detail"]


def test_keeping_a_tensor_that_would_overflow_leaves_the_result_right(cli):
    write(
        "s.yaml", HALVES.replace("reference: true", "tensors: {y: {values: [[90, 0], [0, 0]]}}"), FUSED_AWAY
    )
    assert cli("run s.yaml --keep big --out o").status == 0
    outputs = np.load("o/outputs.npz")
    assert (outputs["y"][0, 0], outputs["big"].tolist()) == (90, [[np.inf, 1], [1, 4]])
    assert "a second run gave 'big'" in report_in("o")["warnings"][0]
    assert cli("run o/spec.lock.yaml").status == 0


@pytest.mark.parametrize("flags", ["", "--cluster stand-in"])
def test_a_kept_tensor_costs_no_kernel_of_max_kernels(cli, monkeypatch, flags):
    def remote(**resources):
        return lambda function: SimpleNamespace(remote=lambda *given: lambda: function(*given))

    ray = SimpleNamespace(
        cluster_resources=dict,
        remote=remote,
        wait=lambda tasks, timeout: (tasks[:1], []),
        get=lambda task: task(),
    )
    context = SimpleNamespace(get_accelerator_ids=lambda: {"GPU": []}, get_node_id=str)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get_runtime_context=lambda: context))
    monkeypatch.setattr(cluster, "_connected", lambda address: nullcontext(ray))
    write(
        "s.yaml",
        "tensors: {x: {shape: [8, 8], data: {random: normal}}, y: {}}",
        "operators: [y = -x, unused = x @ x]",
        "expect: {max_kernels: 1}",
    )
    report = cli(f"run s.yaml --keep unused --json {flags}").json
    assert (report["status"], [output["name"] for output in report["outputs"]]) == ("passed", ["y", "unused"])


def test_a_spec_whose_only_output_is_kept_is_checked(cli):
    write("s.yaml", "tensors: {x: {data: {values: [1]}}}", "operators: [y = -x]")
    (check,) = cli("run s.yaml --keep y --check --json").json["checks"]
    assert (check["name"], check["passed"]) == ("reference y", True)


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("log(-x)", "computes infinities or NaNs"),
        ("log(x - x)", "computes infinities or NaNs"),
        ("exp(x) + 1", "(exp) overflows f32"),
        ("exp(x * 10)", "(exp) overflows f32"),
        ("cast(x * x * x, to=f16)", "(cast) overflows f16"),
    ],
)
def test_a_reference_with_nothing_finite_fails(cli, formula, cause):
    write(
        "s.yaml",
        "tensors: {x: {dtype: f32, data: {values: [100, 200]}}, y: {}}",
        f"operators: ['y = {formula}']",
    )
    done = cli("run s.yaml --check --json")
    assert (done.status, "proves nothing" in done.json["checks"][0]["detail"]) == (1, True)
    assert cause in done.json["departure"]["detail"]


def test_a_reference_that_is_partly_finite_says_how_much_is_not(cli):
    write("s.yaml", "tensors: {x: {data: {values: [1.0, 0.0, 1.0]}}, y: {}}", "operators: [y = log(x)]")
    done = cli("run s.yaml --check")
    assert (done.status, "1 of 3 wanted elements are not finite" in done.out) == (0, True)


def test_a_state_that_overflows_is_blamed_with_its_step(cli):
    write(
        "s.yaml",
        "steps: 9",
        "tensors: {x: {dtype: f16, data: {values: [1]}, next: y}}",
        "operators: [y = x * 20]",
    )
    found = cli("run s.yaml --check --json").json["departure"]
    assert (found["step"], found["operator"], "overflows f16" in found["detail"]) == (4, "y", True)


NOTHING_FINITE = "tensors: {x: {data: {values: [-1.0]}}, y: {}}\noperators: [y = log(x)]"


def test_files_and_earlier_runs_with_nothing_finite_prove_nothing_either(cli):
    write("s.yaml", NOTHING_FINITE)
    assert [cli("run s.yaml --out a").status, cli("compare a a").status] == [0, 1]
    write("s.yaml", NOTHING_FINITE, "expect: {tensors: {y: {file: y.npy}}}")
    assert "nothing was recorded" in cli("run s.yaml --update-expected").err
    assert not Path("y.npy").exists()
    np.save("y.npy", np.float32([np.nan]))
    assert cli("run s.yaml").status == 1


def test_a_spec_may_say_that_it_wants_nothing_finite(cli):
    write("s.yaml", NOTHING_FINITE, "expect: {tensors: {y: {values: [.nan]}}}")
    assert [cli("run s.yaml --check --out a").status, cli("compare a a").status] == [0, 0]
