"""Reads a stored report of any format as one of the current format."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from dynfuse.errors import Location, SpecError
from dynfuse.experiments.records import FirstStep, Report
from dynfuse.tuning.format1 import in_current_words

_Plan = TypeVar("_Plan", Report, FirstStep)


def read_report(path: Path) -> Report:
    try:
        stored = json.loads(path.read_bytes())
        if isinstance(stored, dict) and stored.get("format") == 1:
            return _from_format_1(stored)
        return Report.model_validate(stored)
    except OSError as error:
        raise SpecError(f"cannot read the report: {error.strerror}", Location(str(path))) from error
    except ValidationError as error:
        first = error.errors()[0]
        fault = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
    except (ValueError, RecursionError) as error:
        fault = f"it is not JSON: {error}"
    raise SpecError(f"not a report that this release reads: {fault}", Location(str(path)))


def _from_format_1(stored: dict[str, object]) -> Report:
    """Format 1 had other words for tilings. The keys that its earliest reports lack take their defaults."""
    report = Report.model_validate({**stored, "format": 2})
    first_step = report.first_step and _reworded(report.first_step)
    return _reworded(report).model_copy(update={"first_step": first_step})


def _reworded(plan: _Plan) -> _Plan:
    kernels = [
        kernel.model_copy(update={"configuration": in_current_words(kernel.configuration)})
        for kernel in plan.kernels
    ]
    return plan.model_copy(update={"kernels": kernels})
