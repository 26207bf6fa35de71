import re

import pytest

from tests.support.commands import DOUBLE, python, write

SCORE = """
    tensors: {x: {shape: [], dtype: f32, data: {fill: 4}}, score: {metric: max}}
    operators: [score = sqrt(x)]
"""


def run_pytest(*arguments):
    """With only the plugins that are named, so that it starts quickly."""
    command = ["-m", "pytest", "-p", "dynfuse.pytest_plugin", "--strict-markers", "-rA", *arguments]
    done = python(*command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", COLUMNS="200")
    return done, {
        name: outcome for outcome, name in re.findall(r"^(PASSED|FAILED) (\S+)", done.out, re.MULTILINE)
    }


@pytest.fixture
def project(cli):
    write("pytest.ini", "[pytest]", "testpaths = tests", "dynfuse_specs = specs")
    write("tests/test_swept.yaml", DOUBLE, "tags: [smoke, needs gpu]", "sweep: {factor: [1, 2]}")
    write("tests/test_wrong.yaml", DOUBLE, "expect: {tensors: {y: {values: [-1, -1, -1]}}}")
    write("tests/test_short.yaml", SCORE, "expect: {metrics: {score: {at_least: 3}}}")
    write("tests/test_nan.yaml", SCORE.replace("4", "-4"))
    write("tests/test_typo.yaml", DOUBLE.replace("operators", "operator"))
    write("tests/test_broken.yaml", "tensors: {x: [")
    write("tests/unmarked.yaml", DOUBLE)
    write("tests/test_pipeline.yaml", "stages: [build]", "include: other.yaml", "variables: {}")
    write("tests/test_api.yaml", "test_name: !custom x", "stages: []")
    write("specs/blocks.yaml", "blocks: {}")
    write("specs/deep/any.yml", DOUBLE).write_text(DOUBLE.replace("\n    ", "\n"), encoding="utf-16")


OUTCOMES = {
    "tests/test_swept.yaml::test_swept[factor=1]": "PASSED",
    "tests/test_swept.yaml::test_swept[factor=2]": "PASSED",
    "tests/test_wrong.yaml::test_wrong": "FAILED",
    "tests/test_short.yaml::test_short": "FAILED",
    "tests/test_nan.yaml::test_nan": "FAILED",
    "tests/test_typo.yaml::test_typo": "FAILED",
    "tests/test_broken.yaml::test_broken": "FAILED",
    "specs/deep/any.yml::any": "PASSED",
}


def test_specs_are_collected_and_fail_readably(project):
    done, outcomes = run_pytest("--dynfuse-target", "portable")
    assert outcomes == OUTCOMES
    for part in (
        "3 of 3 elements miss",
        "metric score: 2, but it should be at least 3",
        "diverged: 'score' is nan in step 1",
        "target portable",
        "test_typo.yaml:5:1: error: unknown key 'operator'",
    ):
        assert part in done.out
    assert "Traceback" not in done.out and "items.py" not in done.out


def test_xdist_runs_the_same_tests(project):
    pytest.importorskip("xdist")
    done, outcomes = run_pytest("-p", "xdist.plugin", "-n", "2")
    assert (outcomes, "5 failed, 3 passed" in done.out) == (OUTCOMES, True)


def test_tags_select_and_the_device_is_an_option(project):
    done, outcomes = run_pytest("-m", "smoke and needs_gpu", "--dynfuse-device", "abacus")
    assert list(outcomes.values()) == ["FAILED"] * 2
    assert "no OpenCL device matches 'abacus'" in done.out


def test_a_project_without_specs_never_imports_the_compiler(cli):
    write("test_other.yaml", "stages: []")
    write(
        "test_light.py",
        "import sys",
        "def test(): assert not {'numpy', 'pydantic', 'yaml'} & set(sys.modules)",
    )
    assert run_pytest()[1] == {"test_light.py::test": "PASSED"}
