"""The tutorial's commands work as they are written, in order, in an empty folder."""

import re
import shlex
from pathlib import Path

import yaml

from tests.support.commands import python

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text("utf-8")


def _blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_tutorial(cli):
    def run(command):
        program, *arguments = shlex.split(command)
        if program == "dynfuse":
            return cli("", *arguments)
        return python(*{"python": [], "pytest": ["-m", "pytest"]}[program], *arguments)

    shown_spec, regression_test = _blocks("yaml")
    Path("test_layer.yaml").write_text(regression_test)
    printed = ""
    for command in "".join(_blocks("sh")).splitlines():
        done = run(command)
        assert done.status == 0, f"{command}\n{done.out}{done.err}"
        printed += done.out

    spec = Path("layer.yaml")
    assert yaml.safe_load(spec.read_text()) == yaml.safe_load(shown_spec)
    assert "3 operators -> 2 kernels" in printed
    assert "(3, 128)" in printed
    assert Path("sizes/layer/batch=64,precision=f16/report.html").exists()
    assert "2 passed" in done.out

    spec.write_text(spec.read_text().replace("gelu", "relu"))
    assert "2 failed" in run("pytest").out
