"""A spec's expectations, held against a run."""

from collections.abc import Mapping

from dynfuse import reference
from dynfuse.errors import SpecError
from dynfuse.experiments.first_mismatch import find_first_mismatch
from dynfuse.experiments.records import Check, FirstMismatch
from dynfuse.experiments.tolerances import compare_arrays, default_rtols
from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Plan
from dynfuse.runtime import Binding
from dynfuse.spec import Spec
from dynfuse.spec.models import Tolerance


def error_check(wanted: str, cause: str | None) -> Check:
    """`cause` is None if nothing was refused."""
    if cause is not None and wanted in cause:
        return Check(name="error", passed=True, detail=f"refused: {cause}")
    outcome = "it ran" if cause is None else f"the cause is: {cause}"
    return Check(name="error", passed=False, detail=f"it should be refused with '{wanted}', but {outcome}")


class Expectations:
    """The expected tensors are read at once, so that a missing file is refused before any long work."""

    def __init__(self, spec: Spec, recording: bool) -> None:
        self.rtols = default_rtols(spec.graph, spec.options.tf32)
        self._spec = spec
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
        self, plan: Plan, binding: Binding, outputs: Mapping[str, Array]
    ) -> tuple[list[Check], FirstMismatch | None]:
        """The checks and, if a tensor fails one, the search for the kernel at fault."""
        spec, expect, rtols = self._spec, self._spec.expect, self.rtols
        tolerance = expect.reference if isinstance(expect.reference, Tolerance) else Tolerance()
        comparisons: list[tuple[str, str, Array, Tolerance]] = [
            ("tensor", name, array, expect.tensors[name]) for name, array in self._wanted.items()
        ]
        if expect.reference:
            evaluated = reference.evaluate(spec.graph, _inputs(spec))
            comparisons += [("reference", name, evaluated[name], tolerance) for name in outputs]
        checks, wrong = [], []
        for kind, name, wanted, allowed in comparisons:
            agreement = compare_arrays(outputs[name], wanted, allowed, rtols[name])
            checks.append(Check(name=f"{kind} {name}", passed=agreement.passed, detail=agreement.detail))
            wrong += [] if agreement.passed else [name]
        if expect.max_kernels is not None and spec.options.fuse:
            count = len(plan.stage_kernels(Stage.RUN))
            detail = f"{count} in the run stage, of at most {expect.max_kernels}"
            checks.append(Check(name="max_kernels", passed=count <= expect.max_kernels, detail=detail))
        if expect.error is not None:
            checks.append(error_check(expect.error, None))
        if not wrong:
            return checks, None
        return checks, find_first_mismatch(spec.graph, _inputs(spec), plan, binding, wrong, tolerance, rtols)


def _inputs(spec: Spec) -> dict[str, Array]:
    return {name: spec.load(name) for name in spec.inputs}
