"""A spec as pytest's nodes: a file, with a test for each point of its sweep."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from rich.console import Console

from dynfuse.errors import DynfuseError
from dynfuse.experiments.jobs import Job, Overrides, RunOptions, jobs_of, point_label
from dynfuse.experiments.records import Refusal
from dynfuse.experiments.run.outcomes import run_job
from dynfuse.pipeline import read_target
from dynfuse.report.terminal import show_error, show_findings
from dynfuse.report.text import printable, say
from dynfuse.spec import read_document
from dynfuse.spec.language.sections import LANGUAGE_MODEL, SPEC_KEYS


def is_spec(path: Path) -> bool:
    """A spec with a misspelt key or broken YAML still counts, so that it fails rather than vanishes."""
    document = read_document(path)
    keys = set(document.root.value) if isinstance(document.root.value, dict) else set()
    own, foreign = keys.intersection(SPEC_KEYS), keys.difference(SPEC_KEYS)
    if document.fault:
        return len(own) >= len(foreign)
    if own.isdisjoint(("tensors", "operators", "include", LANGUAGE_MODEL)):
        return False
    return {"tensors", "operators"} <= own or len(own) > len(foreign)


class SpecFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            jobs = jobs_of(self.path, Overrides())
        except DynfuseError as error:
            raise self.CollectError(str(error)) from None
        for job in jobs:
            point = f"[{point_label(job.point)}]" if job.point else ""
            item = SpecTest.from_parent(self, name=printable(f"{job.header.name}{point}"), job=job)
            for tag in job.header.tags:
                if marker := re.sub(r"[^\w.+-]", "_", tag).lstrip("_"):
                    self._register(marker)
                    item.add_marker(marker)
            yield item

    def _register(self, marker: str) -> None:
        if marker not in (re.split(r"[:(]", line)[0].strip() for line in self.config.getini("markers")):
            self.config.addinivalue_line("markers", f"{marker}: a tag of a dynfuse spec")


class SpecTest(pytest.Item):
    def __init__(self, *, job: Job, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._job = job

    def runtest(self) -> None:
        option = self.config.getoption
        options = RunOptions(option("dynfuse_device"), read_target(option("dynfuse_target")), repeat=0)
        result = run_job(self._job, options).result
        text = io.StringIO()
        console = Console(file=text, color_system=None, force_terminal=False)
        if isinstance(result, Refusal):
            show_error(console, result.error)
        elif not result.exit_status:
            for warning in result.warnings:
                self.warn(UserWarning(warning))
            return
        else:
            show_findings(console, result, passes=False)
            if result.device:
                say(console, "device", f"{result.device.name}, target {result.target}")
        pytest.fail(text.getvalue().rstrip(), pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, DynfuseError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
