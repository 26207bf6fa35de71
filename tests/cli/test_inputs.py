"""What the command line binds and sets is what the run uses, and nothing stands in for what it forgets."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.support.commands import write

MASKED = """
    params: {gain: 1}
    tensors:
      x: {shape: [2], data: {random: normal}}
      mask: {shape: [2], data: {random: normal}}
      w: {shape: [2], constant: true, data: {random: normal}}
      total: {shape: [2], data: {random: normal}, next: y}
      y: {}
    operators: [y = total + x * mask * w * $gain]
"""


@pytest.fixture(autouse=True)
def files(cli):
    write("s.yaml", MASKED)
    np.save("a.npy", np.float32([1, 2]))
    np.save("b.npy", np.float32([3, 4]))


@pytest.mark.parametrize("flags", ["--input x=a.npy", "--input x=a.npy --sweep gain=1,2"])
def test_a_forgotten_input_is_refused_by_name(cli, flags):
    done = cli(f"run s.yaml {flags}")
    assert (done.status, "the input 'mask' is not bound" in done.err) == (2, True)


@pytest.mark.parametrize(
    "command",
    [
        "run s.yaml --input x=a.npy --input mask=b.npy",
        "run s.yaml --input w=a.npy",
        "explain s.yaml --input x=a.npy",
    ],
)
def test_constants_and_states_may_stay_random_and_a_plan_needs_no_data(cli, command):
    assert cli(command).status == 0


def test_a_lock_with_a_file_beside_random_data_runs_even_if_the_file_has_moved(cli):
    write("s.yaml", MASKED.replace("{random: normal}", "{file: a.npy}", 1))
    first = cli("run s.yaml --out first --json").json
    tensors = yaml.safe_load(Path("first/spec.lock.yaml").read_text())["tensors"]
    assert ("file" in tensors["x"]["data"], "random" in tensors["mask"]["data"]) == (True, True)
    assert cli("run first/spec.lock.yaml --json").json["outputs"] == first["outputs"]
    Path("a.npy").rename("moved.npy")
    assert cli("run first/spec.lock.yaml --input x=moved.npy --json").json["outputs"] == first["outputs"]
    assert "'mask' is not bound" in cli("run first/spec.lock.yaml --input x=b.npy").err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run s.yaml --input x=a.npy --input x=b.npy", "--input gives 'x' twice: as 'a.npy', and as 'b.npy'"),
        ("explain s.yaml --input x=a.npy --input x=b.npy", "--input gives 'x' twice"),
        ("run s.yaml --set gain=2 --set gain=3", "--set gives 'gain' twice"),
        ("run s.yaml --set gain=2 --sweep gain=3,4", "both --set and --sweep"),
        ("import m.onnx --set n=2 --set n=3", "--set gives 'n' twice"),
    ],
)
def test_no_value_replaces_another(cli, command, cause):
    done = cli(command)
    assert (done.status, cause in done.err) == (2, True)


@pytest.mark.parametrize("flag", [("--set", "note=caf\udce9"), ("--input", "x=caf\udce9.npy")])
def test_a_flag_that_is_not_utf_8_is_refused_before_the_run(cli, flag):
    write("s.yaml", "params: {note: hi}\ntensors: {x: {data: {values: 1}}, y: {}}\noperators: [y = x + 1]")
    np.save("caf\udce9.npy", np.float32(3))
    finished = cli("run s.yaml --json", *flag)
    assert finished.status == 2
    assert "is not valid UTF-8" in finished.json["error"]["cause"]
