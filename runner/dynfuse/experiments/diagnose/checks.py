"""A spec's expectations, held against a run."""

from collections.abc import Mapping

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.experiments.diagnose.first_mismatch import find_first_mismatch
from dynfuse.experiments.diagnose.first_operator import with_first_operator
from dynfuse.experiments.diagnose.overflow import find_overflow
from dynfuse.experiments.diagnose.step_mismatch import find_step_mismatch
from dynfuse.experiments.diagnose.tolerances import (
    compare_arrays,
    compare_with_baseline,
    default_rtols,
    has_nothing_finite,
)
from dynfuse.experiments.records import Check, FirstMismatch, Metric
from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import Array, DType
from dynfuse.pipeline import Engine, evaluate_spec
from dynfuse.pipeline.tally import VALIDATION
from dynfuse.runtime import Progress
from dynfuse.spec import Spec
from dynfuse.spec.language.sections import Tolerance


def error_check(wanted: str, cause: str | None) -> Check:
    """`cause` is None if nothing was refused."""
    if cause is not None and wanted in cause:
        return Check(name="error", passed=True, detail=f"refused: {cause}")
    outcome = "it ran" if cause is None else f"the cause is: {cause}"
    return Check(name="error", passed=False, detail=f"it should be refused with '{wanted}', but {outcome}")


def metric_check(spec: Spec, name: str, metric: Metric) -> Check:
    score, bounds = metric.score, spec.expect.metrics[name]
    # In f32, an accuracy of 9 in 10 is a little below 0.9.
    rounding = abs(score) * 2**-23 if spec.graph.tensors[name].dtype is DType.F32 else 0
    passed, limits = True, []
    if bounds.at_least is not None:
        passed &= score + rounding >= bounds.at_least
        limits.append(f"at least {bounds.at_least}")
    if bounds.at_most is not None:
        passed &= score - rounding <= bounds.at_most
        limits.append(f"at most {bounds.at_most}")
    found = f"{score:.7g}{' in validation' * (metric.validation is not None)}"
    detail = f"{found}, {'which is' if passed else 'but it should be'} {' and '.join(limits)}"
    return Check(name=f"metric {name}", passed=passed, detail=detail)


class Expectations:
    """The expected tensors are read at once, so that a missing file is refused before any long work."""

    def __init__(self, spec: Spec, recording: bool) -> None:
        self.rtols = default_rtols(spec.graph, spec.options.tf32)
        self.rtols |= {VALIDATION + name: self.rtols[name] for name in spec.metrics}
        self._spec = spec
        self._tolerance = given if isinstance(given := spec.expect.reference, Tolerance) else Tolerance()
        self._wanted = {
            name: self._read(name)
            for name, expected in spec.expect.tensors.items()
            if not (recording and expected.file)
        }

    def _read(self, name: str) -> Array:
        try:
            return self._spec.expected(name)
        except SpecError as error:
            is_missing = self._spec.expect.tensors[name].file and "no such file" in error.cause
            advice = "; to record it, run with --update-expected" if is_missing else ""
            raise SpecError(error.cause + advice, error.location) from None

    def check(
        self, engine: Engine, results: Mapping[str, Array], taken: int, progress: Progress
    ) -> tuple[list[Check], FirstMismatch | None]:
        """The checks of a run of `taken` steps and, if a result fails one, the search for the cause.

        The `results` are as Python returns them, with the metrics of the last validation.
        """
        spec, expect = self._spec, self._spec.expect
        comparisons: list[tuple[str, str, Array, Tolerance]] = [
            ("tensor", name, array, expect.tensors[name]) for name, array in self._wanted.items()
        ]
        checks, wrong, spoilt = [], [], []
        if expect.reference:
            evaluated, steps = _run_reference(spec, progress)
            comparisons += [("reference", name, evaluated[name], self._tolerance) for name in results]
            if spec.steps.until:
                detail = f"{taken:,} taken, and {steps:,} by the reference"
                checks.append(Check(name="steps", passed=taken == steps, detail=detail))
        for kind, name, wanted, allowed in comparisons:
            is_written = name in expect.tensors and not expect.tensors[name].file
            compare = compare_arrays if is_written else compare_with_baseline
            agreement = compare(results[name], wanted, allowed, self.rtols[name])
            checks.append(Check(name=f"{kind} {name}", passed=agreement.passed, detail=agreement.detail))
            wrong += [] if agreement.passed else [name]
            spoilt += [name] if not agreement.passed and _is_spoilt(results[name], wanted) else []
        has_failed = not all(check.passed for check in checks)
        if expect.max_kernels is not None and spec.options.fuse:
            count = len(engine.workload(spec.later if taken > 1 else spec).plan.stage_kernels(Stage.RUN))
            detail = f"{count} in the run stage, of at most {expect.max_kernels}"
            checks.append(Check(name="max_kernels", passed=count <= expect.max_kernels, detail=detail))
        if expect.error is not None:
            checks.append(error_check(expect.error, None))
        return checks, self._find_cause(engine, wrong, spoilt, taken, progress) if has_failed else None

    def _find_cause(
        self, engine: Engine, wrong: list[str], spoilt: list[str], taken: int, progress: Progress
    ) -> FirstMismatch:
        """`spoilt` are those of the `wrong` results that an overflow could explain."""
        spec = self._spec
        if spec.has_steps:
            found = find_step_mismatch(spec, engine, taken, self._tolerance, bool(spoilt), progress)
        else:
            workload = engine.workload(spec)
            data = {name: spec.load(name) for name in (*spec.graph.inputs, *spec.graph.constants)}
            executor = workload.bind({name: data[name] for name in spec.graph.inputs})
            found = find_first_mismatch(spec.graph, data, executor, wrong, self._tolerance, self.rtols)
            if not found.kernel:
                found = (
                    find_overflow(
                        spec.graph, data, workload.plan, [name for name in spoilt if name in spec.outputs]
                    )
                    or found
                )
            found = with_first_operator(found, spec, data, engine, self._tolerance)
        if found.tensor:
            return found
        suspects = {
            "the spec computes infinities or NaNs from this data": spoilt,
            "the expected values are not what the spec computes": self._wanted.keys() & wrong,
            "rounding errors have grown over the steps": taken > 1,
        }
        causes = ", or ".join(cause for cause, is_possible in suspects.items() if is_possible)
        return FirstMismatch(kernel=None, detail=f"{found.detail}, so {causes}" if causes else found.detail)


def _is_spoilt(got: Array, wanted: Array) -> bool:
    """Whether it is not finite where it should be, or anywhere at all."""
    return got.shape == wanted.shape and (
        has_nothing_finite(got) or bool((np.isfinite(wanted) & ~np.isfinite(got)).any())
    )


def _run_reference(spec: Spec, progress: Progress) -> tuple[dict[str, Array], int]:
    """Its results, and the steps that it takes."""
    taken = 0

    def count_step() -> None:
        nonlocal taken
        taken += 1
        progress("Checking", taken, spec.steps.count)

    results = evaluate_spec(spec, on_step=count_step)
    return results, taken
