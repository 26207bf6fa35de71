"""One run among several, with the figures that it is compared by."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynfuse.experiments.jobs import Job, evaluated, value_text
from dynfuse.experiments.records import GenerationRecord, Metric, Refusal, Report, StepTimes

MEASURES: dict[str, Callable[[Report], Any]] = {
    "median_us": lambda report: report.timing.median_us,
    "min_us": lambda report: min(report.timing.samples_us, default=None),
    "max_us": lambda report: max(report.timing.samples_us, default=None),
    "kernels": lambda report: len(report.run_kernels),
    "compile_s": lambda report: report.timing.compile_s,
    "core_bytes": lambda report: report.memory.core_bytes,
    "auxiliary_bytes": lambda report: report.memory.auxiliary_bytes,
    "device": lambda report: report.device and report.device.name,
}


@dataclass(frozen=True)
class Row:
    job: Job
    result: Report | Refusal
    #: None if nothing was saved.
    folder: Path | None

    @property
    def label(self) -> str:
        return self.job.label

    @property
    def settings(self) -> dict[str, str]:
        return {name: value_text(evaluated(value)) for name, value in self.job.point.items()}

    @property
    def measures(self) -> dict[str, Any]:
        report = self.result
        if isinstance(report, Refusal) or report.device is None:
            return dict.fromkeys(MEASURES)
        return {name: measure(report) for name, measure in MEASURES.items()}

    @property
    def steps(self) -> StepTimes | None:
        return self.result.loop if isinstance(self.result, Report) else None

    @property
    def generation(self) -> GenerationRecord | None:
        return self.result.generation if isinstance(self.result, Report) else None

    @property
    def metrics(self) -> dict[str, Metric]:
        return self.result.metrics if isinstance(self.result, Report) else {}

    @property
    def has_diverged(self) -> bool:
        return isinstance(self.result, Report) and self.result.has_diverged

    def score(self, metric: str) -> float | None:
        """A run that diverged has none to compare, even where a metric has stayed finite."""
        if metric not in self.metrics:
            return None
        return math.nan if self.has_diverged else self.metrics[metric].score

    @property
    def problem(self) -> str:
        if isinstance(self.result, Refusal):
            return self.result.error.cause
        return "; ".join(f"{check.name}: {check.detail}" for check in self.result.checks if not check.passed)

    def place(self, root: Path) -> str:
        return self.folder.relative_to(root).as_posix() if self.folder else ""
