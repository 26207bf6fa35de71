"""Runs the command line in this process, in a folder of the test's own."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

import dynfuse
from dynfuse.cli.app import main

DOUBLE = """
    params: {n: 3, factor: 2}
    tensors:
      x: {shape: [$n], data: {random: normal}}
      y: {memory: core}
    operators:
      - scaled = x * $factor
      - y = relu(scaled)
"""


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Takes a command split at spaces, and then any arguments that must stay whole."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DYNFUSE_DEVICE", os.environ.get("DYNFUSE_TEST_CPU", "cpu"))
    monkeypatch.setenv("COLUMNS", "120")

    def call(command, *arguments):
        capsys.readouterr()  # A fixture may have printed, if this test was the first to need it.
        status = main([*command.split(), *map(str, arguments)])
        return Finished(status, *capsys.readouterr())

    return call


def write(path, *texts):
    """Each text is dedented on its own."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(textwrap.dedent(text).strip("\n") for text in texts) + "\n", encoding="utf-8")
    return path


def report_in(folder):
    return json.loads(Path(folder, "report.json").read_text())


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def environment(**variables):
    """For another process, which finds the package whether or not it is installed."""
    return {**os.environ, "PYTHONPATH": str(Path(dynfuse.__file__).parents[1]), **variables}


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], env=environment(**variables), capture_output=True, text=True
    )
    return Finished(done.returncode, done.stdout, done.stderr)
