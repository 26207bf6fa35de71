"""Specs with steps and buckets, on the command line."""

import csv
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dynfuse.runtime import Executor
from tests.support.commands import environment, report_in, write
from tests.support.kernels import spoil_results

HALVING = """
    params: {limit: 0.1}
    steps: {count: 100, until: small}
    tensors:
      x: {data: {values: 1}, next: half}
      half: {record: true}
    operators:
      - half = x / 2
      - small = half < $limit
"""
#: Three values in a bucket of four, and then their sum. The first step needs one kernel more.
SHRINKING = """
    params: {n: null}
    buckets: {n: [4, 8]}
    steps: 3
    tensors:
      x: {shape: [$n], data: {file: x.npy}, next: total}
      scale: {shape: [], constant: true, data: {random: normal}}
      total: {record: true}
    operators:
      - ordered, order = sort(x)
      - total = sum(ordered * scale, keepdims=true) + cast(size(x, axis=0), to=f32)
"""
PLAIN_MEAN = """
    params: {n: null}
    tensors: {x: {shape: [$n]}, y: {}}
    operators: [y = x - mean(x)]
"""


@pytest.fixture
def shrinking(cli):
    np.save("x.npy", np.float32([1, 2, 4]))
    return write("s.yaml", SHRINKING)


def test_the_report_counts_the_steps_and_the_flag_overrides_them(cli):
    write("s.yaml", HALVING)
    done = cli("run s.yaml --check --keep small --out a")
    steps = report_in("a")["steps"]
    assert (done.status, steps["taken"]) == (0, 4)
    assert steps["first_us"] > 0 and steps["median_us"] > 0
    assert "steps    4: the first in" in done.out and "4 taken, and 4 by the reference" in done.out
    assert {name: array.tolist() for name, array in np.load("a/outputs.npz").items()} == {
        "half": [0.5, 0.25, 0.125, 0.0625],
        "small": True,
        "x": 0.0625,
    }
    assert cli("run s.yaml --steps 2 --check --out b").status == 0
    assert np.load("b/outputs.npz")["half"].tolist() == [0.5, 0.25]
    assert cli("run b/spec.lock.yaml --json").json["steps"]["taken"] == 2
    assert "steps taken" in cli("compare a b").out
    assert cli("run s.yaml --steps 0").status == 2


def test_a_long_run_is_repeated_only_if_that_is_asked_for(cli, monkeypatch):
    enqueued = []

    def enqueue(steps, count, *arguments, original=Executor.launch):
        enqueued.append(count)
        original(steps, count, *arguments)

    monkeypatch.setattr(Executor, "launch", enqueue)
    monkeypatch.setattr("dynfuse.experiments.run.measurement._LONGEST_REPEATED_SECONDS", 0)
    write("s.yaml", HALVING)
    assert len(cli("run s.yaml --steps 3 --json").json["timing"]["samples_us"]) == 1
    assert sum(enqueued) == 3
    assert len(cli("run s.yaml --steps 3 --repeat 2 --json").json["timing"]["samples_us"]) == 2


def test_a_first_step_with_its_own_plan_is_reported_explained_and_locked(cli, shrinking):
    assert cli("run s.yaml --check --out a").status == 0
    report = report_in("a")
    first, later = report["first_step"], report
    assert [step["states"][0]["shape"] for step in (first, later)] == [[3], [1]]
    assert report["buckets"] == {"n": 4}
    assert report["sizes"] == [{"name": "n", "low": 2, "high": 4, "step": 1, "narrowed_by": []}]
    assert all(Path("a", kernel["source_file"]).is_file() for kernel in first["kernels"] + later["kernels"])
    assert all(kernel["time_us"] for kernel in later["kernels"] if kernel["stage"] == "run")

    again = cli("run a/spec.lock.yaml --check --json").json
    assert (again["status"], again["warnings"], again["outputs"]) == ("passed", [], report["outputs"])
    assert {kernel["origin"] for kernel in again["first_step"]["kernels"] + again["kernels"]} == {"lock"}

    explained = cli("explain s.yaml --source").out
    assert explained.index("The first step") < explained.index("x: f32[3] <- total")
    assert explained.index("The later steps") < explained.index("x: f32[1] <- total")

    only = cli("run s.yaml --steps 1 --check --json").json
    assert (only["status"], only["first_step"], only["states"][0]["shape"]) == ("passed", None, [3])


def test_a_lock_keeps_the_sized_state_of_a_block(cli):
    np.save("x.npy", np.float32([1, 2, 4]))
    write(
        "s.yaml",
        """
        params: {n: 3}
        buckets: {n: [4]}
        steps: 2
        blocks:
          growing:
            inputs: [by]
            tensors: {x: {shape: [$n], data: {file: x.npy}, memory: auxiliary, next: y}}
            operators: [y = x * by]
            output: y
        tensors: {two: {data: {values: 2}}, y: {shape: [$n]}}
        operators: [y = growing(two)]
        expect: {tensors: {y: {values: [4, 8, 16]}}}
        """,
    )
    assert cli("run s.yaml --out a").status == 0
    again = cli("run a/spec.lock.yaml --json").json
    assert (again["status"], again["warnings"]) == ("passed", [])


def test_max_kernels_counts_the_last_step(cli, shrinking):
    report = cli("explain s.yaml --json").json
    first, later = (len(step["kernels"]) for step in (report["first_step"], report))
    assert first > later
    write("s.yaml", SHRINKING, f"expect: {{max_kernels: {later}}}")
    assert [cli(f"run s.yaml --steps {count}").status for count in (1, 2)] == [1, 0]


def test_an_auxiliary_state_counts_as_auxiliary_memory(cli):
    write(
        "s.yaml",
        "params: {memory: core}",
        "tensors: {x: {shape: [100], memory: $memory, next: y}, z: {}}",
        "operators:\n- y = x + 1\n- z = x[0]",
    )
    core, auxiliary = (
        cli(f"explain s.yaml --set memory={each} --json").json for each in ("core", "auxiliary")
    )
    assert auxiliary["memory"]["core_bytes"] == 4
    assert sum(auxiliary["memory"].values()) == sum(core["memory"].values())
    assert [buffer["name"] for buffer in auxiliary["buffers"] if buffer["memory"] == "core"] == ["z"]


def test_a_sweep_lists_its_steps(cli):
    done = cli("run --sweep limit=0.3,0.01 --out o", write("s.yaml", HALVING))
    rows = list(csv.DictReader(Path("o/summary.csv").read_text().splitlines()))
    assert [row["steps"] for row in rows] == ["2", "7"]
    assert "per step" in done.out and "Per step" in Path("o/summary.html").read_text()
    assert "2 runs had finished" in cli("run s.yaml --sweep limit=0.3,0.01 --out o --resume").out
    assert "had finished" not in cli("run s.yaml --sweep limit=0.3,0.01 --out o --resume --steps 5").out


def test_a_lock_repeats_the_bits_of_a_size_that_an_array_gave(cli):
    np.save("x.npy", np.random.default_rng(0).standard_normal(700, np.float32))
    write("s.yaml", PLAIN_MEAN)
    first = cli("run s.yaml --input x=x.npy --check --out a --json").json
    again = cli("run a/spec.lock.yaml --json").json
    assert (first["status"], first["sizes"][0]["low"], first["sizes"][0]["high"]) == ("passed", 257, 1024)
    assert (again["warnings"], again["sizes"], again["outputs"]) == ([], first["sizes"], first["outputs"])
    assert {kernel["origin"] for kernel in again["kernels"]} == {"lock"}


def test_explain_names_the_operator_that_narrows_a_range(cli):
    np.save("x.npy", np.zeros(40, np.float32))
    write("s.yaml", PLAIN_MEAN.replace("y = x - mean(x)", "'y = reshape(x, shape=[-1, 8])'"))
    assert "n from 24 to 64 in steps of 8, because of y" in cli("explain s.yaml --input x=x.npy").out


def test_a_kernel_that_goes_wrong_in_a_later_step_is_named(cli, monkeypatch):
    def in_the_third_step(stage, kernel):
        return ["half"] if stage.read("x") == 0.25 and "half" in kernel.results else []

    write("s.yaml", HALVING, "expect: {tensors: {x: {values: 7}}}")
    assert cli("run s.yaml --json").json["departure"]["detail"].startswith("each step agrees")
    spoil_results(monkeypatch, in_the_third_step)
    departure = cli("run s.yaml --json").json["departure"]
    assert departure["detail"].startswith("in step 3, ") and "in 'half'" in departure["detail"]


def test_a_long_run_shows_its_progress_and_ends_at_ctrl_c(cli):
    write("s.yaml", "steps: 2000000000", "tensors: {x: {shape: [], next: y}}", "operators: [y = x + 1]")
    command = [sys.executable, "-m", "dynfuse.cli", "run", "s.yaml", "--out", "o"]
    variables = environment(FORCE_COLOR="1", TERM="xterm")
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE) as process:
        try:
            seen = b""
            while not re.search(rb"Steps.*[1-9]\d*/2000000000", seen) and process.poll() is None:
                seen += process.stderr.read1()
            process.send_signal(signal.SIGINT)
            assert b"interrupted" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and not Path("o/report.json").exists()
