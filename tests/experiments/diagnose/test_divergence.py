"""A run that diverges stops and fails, names its cause, and spoils no weights."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from dynfuse.experiments.records import schema_text
from tests.support.commands import report_in, write
from tests.support.regression import SLOPE, X, losses

#: The root's gradient is infinite in step 100, when the clock reaches 0. The loss may not show that.
LATE = """
    params: {steps: 300}
    steps: $steps
    train: {loss: loss, optimizer: sgd, lr: 0.001}
    tensors:
      w: {shape: [], trainable: true, data: {fill: 1}}
      clock: {shape: [], dtype: f32, data: {fill: 99}, next: later}
      %s
    operators:
      - later = clock - 1
      - loss = sqrt(abs(clock) + (w - w))
"""


def failure(done):
    assert done.status == 1 and done.json["status"] == "failed"
    (check,) = done.json["checks"]
    assert (check["name"], check["passed"]) == ("diverged", False)
    return check["detail"], done.json["departure"]


def test_a_run_stops_soon_and_names_the_step_and_the_tensor(cli):
    step = 1 + int(np.argmax(np.array(losses(100)[0]) > np.finfo(np.float32).max))
    done = cli("run --json --set rate=100 --set epochs=100000 --out o", write("s.yaml", SLOPE))
    detail, cause = failure(done)
    assert f"step {cause['step']}" in detail and cause["step"] in (step - 1, step)
    assert cause["tensor"] == "squared" and "overflows f32" in cause["detail"]
    assert done.json["steps"]["taken"] <= step + 2
    jsonschema.validate(report_in("o"), json.loads(schema_text()))
    assert not Path("o/weights.safetensors").exists()


def test_the_weights_of_an_earlier_run_stay(cli):
    assert cli("run --out o", write("s.yaml", SLOPE)).status == 0
    good = Path("o/weights.safetensors").read_bytes()
    for _ in range(2):
        done = cli("run s.yaml --set rate=100 --out o")
        assert done.status == 1 and "still that of an earlier run" in done.out
        assert Path("o/weights.safetensors").read_bytes() == good
    assert cli("run s.yaml --set epochs=1 --out o").status == 0
    assert Path("o/weights.safetensors").read_bytes() != good


@pytest.mark.parametrize(
    ("example", "step", "place"), [(9, 3, "in step 3"), (11, 3, "validation after step 3")]
)
def test_a_bad_example_is_traced_to_its_input(cli, example, step, place):
    np.save("x.npy", np.where(np.arange(len(X)) == example, np.nan, X))
    detail, cause = failure(cli("run --json --input x=x.npy", write("s.yaml", SLOPE)))
    assert place in detail and place in cause["detail"]
    assert (cause["step"], cause["tensor"]) == (step, "x")


@pytest.mark.parametrize(("declared", "steps"), [("loss: {}", 300), ("loss: {}", 100), ("", 300)])
def test_bad_weights_are_traced_to_the_step_that_made_them(cli, declared, steps):
    _, cause = failure(cli(f"run --json --set steps={steps}", write("s.yaml", LATE % declared)))
    assert cause["step"] == 100 and "#grad" in cause["tensor"]


def test_the_infinities_of_a_mask_are_not_blamed(cli):
    spec = """
        tensors:
          mask: {constant: true, data: {values: [0, -.inf]}}
          x: {dtype: f32, data: {values: [1, 2]}}
          score: {metric: min}
        operators: [masked = x + mask, root = sqrt(-x), score = sum(softmax(masked + root))]
    """
    detail, cause = failure(cli("run --json", write("s.yaml", spec)))
    assert (detail, cause["tensor"]) == ("'score' is nan in step 1", "root")
