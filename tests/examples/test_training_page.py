"""The whole programs on the manual's page on training."""

import re
from pathlib import Path

import numpy as np

from tests.support.commands import write

PAGE = (Path(__file__).parents[2] / "docs" / "training.md").read_text()


def test_the_line_is_fitted_and_then_used(cli):
    specs = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert cli("run --repeat 1 --out trained", write("line.yaml", specs[0])).status == 0
    assert cli("run --repeat 1 --out used", write("use.yaml", specs[-1])).status == 0
    assert np.load("used/outputs.npz")["loss"] < 1e-8


def test_the_loop_learns_from_its_batches(cli):
    (program,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(program, names := {})
    assert names["results"]["loss"] < 1e-3
