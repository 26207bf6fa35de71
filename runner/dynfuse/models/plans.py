"""Compiles a model: one plan that reads prompts, one that decodes, and two that draw tokens for both."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.models import SPECS
from dynfuse.models.checkpoint import Checkpoint
from dynfuse.models.pages import PAGE, pages_for
from dynfuse.models.settings import ModelSettings
from dynfuse.pipeline.arrays import Arrays
from dynfuse.pipeline.collector import collector_paused
from dynfuse.pipeline.engine import Engine
from dynfuse.runtime import Workload
from dynfuse.spec import Definition, Spec, read_document
from dynfuse.spec.data.files import Files
from dynfuse.spec.language.params import escaped
from dynfuse.spec.resolve.states import Step
from dynfuse.target import Target

if TYPE_CHECKING:
    from dynfuse.models.calibration import Calibration

#: The most steps in a burst.
BURST = 64
#: The most pages that one step reads, on a CPU and on a GPU. More would be no faster, and delay Ctrl-C.
_CPU_PREFILL_ROWS, _GPU_PREFILL_ROWS = 16, 64
#: A GPU's steps have a power of 2 of rows, or a multiple of this.
_ROW_STEP = 16
#: The cache takes at most this share of the memory that the weights leave. Other programs need a CPU's.
_CPU_CACHE_SHARE, _GPU_CACHE_SHARE = 1 / 8, 1 / 2


class RowPlan:
    """A spec whose one plan serves from 1 to `rows` rows with the same bits, or else exactly `rows`."""

    def __init__(
        self,
        path: Path,
        params: Mapping[str, Any],
        rows: int,
        is_exact: bool,
        lock: Mapping[str, Any] | None,
        files: Files | None = None,
    ) -> None:
        """Plans share their weights on the device only if they share their `files`."""
        self.rows, self.is_exact = rows, is_exact
        root = {"name": path.stem, "include": [escaped(str(path))], "lock": lock}
        root["invariant"] = {"rows": None if is_exact else rows}
        self._definition = Definition(read_document(root), {**params, "rows": rows})
        self._definition.files = files or self._definition.files
        self.spec = self._definition.resolve()
        self._sized: dict[int, tuple[Spec, Workload]] = {}
        self._calibration: Calibration | None = None

    def calibrate(self, calibration: "Calibration") -> None:
        """Before it is built."""
        self._calibration, self.spec = calibration, calibration.applied(self.spec)

    def build(self, engine: Engine, typical: Arrays | None = None) -> None:
        """Tuning measures on the `typical` inputs, and on zeros for the others."""
        tensors = (self.spec.inputs[name].tensor for name in self.spec.graph.inputs)
        zeros = {x.name: np.zeros(x.shape, x.dtype.numpy) for x in tensors if x.name not in self.spec.states}
        self._engine = engine
        self._sized[self.rows] = self.spec, engine.workload(self.spec, {**zeros, **(typical or {})})

    @property
    def is_resized(self) -> bool:
        """Idle rows cost a CPU their arithmetic, and a GPU less than it would to set its launches anew."""
        return self._engine.target.is_cpu and not self.is_exact

    def rows_for(self, count: int) -> int:
        """The rows of a step that has work for so many. On a GPU, each size has its launches ready."""
        if self.is_exact or self.is_resized:
            return self.rows if self.is_exact else count
        return min(self.rows, 1 << (count - 1).bit_length(), -(-count // _ROW_STEP) * _ROW_STEP)

    @property
    def workload(self) -> Workload:
        return self._sized[self.rows][1]

    def at(self, rows: int) -> tuple[Spec, Workload]:
        if rows not in self._sized:
            spec = self._definition.resolve(step=Step(overrides={"rows": rows}))
            spec = self._calibration.applied(spec) if self._calibration else spec
            self._sized[rows] = spec, self._engine.workload(spec)
        return self._sized[rows]


def measured_calibration(
    checkpoint: Checkpoint,
    params: Mapping[str, Any],
    engine: Engine,
    lock: Mapping[str, Any] | None = None,
    files: Files | None = None,
) -> "Calibration":
    from dynfuse.models.calibration import STEP_PARAMS, STEP_ROWS, Calibration

    step = RowPlan(checkpoint.spec, {**params, **STEP_PARAMS}, STEP_ROWS, True, lock, files)
    return Calibration.measured(step.spec, checkpoint, engine)


class Plans:
    """All that a model ever runs. A `lock` is as a spec's."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: ModelSettings,
        engine: Engine | Target,
        lock: Mapping[str, Any] | None = None,
        builds: bool = True,
    ) -> None:
        """Unless it `builds`, it has only the specs, and needs only a target."""
        # It loads the graph's transforms, which a spec whose plan is cached never needs.
        from dynfuse.models.calibration import Calibration, can_be_calibrated

        target = engine.target if isinstance(engine, Engine) else engine
        self.batch, self.context = int(settings.batch), min(int(settings.context), checkpoint.context)
        #: The pages in a row's table, and in the whole cache: enough for one more prompt than are decoded.
        self.table = pages_for(self.context)
        self.pool = 1 + (self.batch + 1) * self.table
        is_cpu = engine.device.type == "cpu" if isinstance(engine, Engine) else target.is_cpu
        params = {**checkpoint.params, "page": PAGE, "context": self.table * PAGE, "bits": int(settings.bits)}
        params |= {"precision": settings.precision} if settings.precision else {}

        def model(length: int, rows: int, is_exact: bool, files: Files | None = None) -> RowPlan:
            sizes = {"length": length, "pool": self.pool}
            return RowPlan(checkpoint.spec, params | sizes, rows, is_exact, lock, files)

        is_exact = self.batch == 1 or not target.is_cpu
        with collector_paused():
            self.decoding = model(1, self.batch, is_exact)
            files = self.decoding.spec.definition.files
            room = self._affordable_pages(engine, is_cpu) if isinstance(engine, Engine) else self.pool
            if (affordable := max(room, 1 + self.table)) < self.pool:
                self.pool = affordable
                self.decoding = model(1, self.batch, is_exact, files)
            self.prefill = model(PAGE, _CPU_PREFILL_ROWS if is_cpu else _GPU_PREFILL_ROWS, False, files)

        for entry in map(self.decoding.spec.inputs.__getitem__, self.decoding.spec.states):
            if entry.tensor.shape[:1] not in ((self.pool,), (self.pool * PAGE,)):
                cause = "a language model's states are caches, whose first axis is $pool or $pool * $page"
                raise SpecError(f"tensor '{entry.tensor.name}': {cause}", entry.location)
        if can_be_calibrated(self.decoding.spec):
            if builds and isinstance(engine, Engine):
                calibration = measured_calibration(checkpoint, params, engine, lock, files)
            else:
                calibration = Calibration.even(self.decoding.spec)
            self.decoding.calibrate(calibration)
            self.prefill.calibrate(calibration)
        logits = self.decoding.spec.graph.tensors["logits"]
        self.vocabulary: int = logits.shape[-1]
        shared = {"vocabulary": self.vocabulary, "dtype": logits.dtype.name.lower()}
        rows = max(self.batch, self.prefill.rows)
        self.filters = RowPlan(SPECS / "filters.yaml", shared, rows, False, lock)
        self.sampling = RowPlan(SPECS / "sampling.yaml", shared | {"burst": BURST}, rows, False, lock)
        if builds and isinstance(engine, Engine):
            self._build(engine)

    def _build(self, engine: Engine) -> None:
        # Decoding tends to read in place the weights that prefill packs, so this order loads each once.
        for plan in (self.decoding, self.prefill):
            pages = np.arange(plan.rows * self.table).reshape(plan.rows, -1) % self.pool
            plan.build(engine, {"starts": np.full(plan.rows, self.table // 4 * PAGE), "pages": pages})
        self.filters.build(engine)
        self.sampling.build(engine)

    @property
    def by_name(self) -> dict[str, RowPlan]:
        return {name: getattr(self, name) for name in ("prefill", "decoding", "filters", "sampling")}

    def _affordable_pages(self, engine: Engine, is_cpu: bool) -> int:
        spec = self.decoding.spec
        caches = [spec.inputs[name].tensor.nbytes // self.pool for name in spec.states]
        bits = spec.params["bits"]
        weights = sum(
            each.size * (bits + 1) // 8 if each.dtype.is_float and bits < 16 else each.nbytes
            for each in (spec.inputs[name].tensor for name in spec.graph.constants)
        )
        room = (engine.device.memory - weights) * (_CPU_CACHE_SHARE if is_cpu else _GPU_CACHE_SHARE)
        return min(int(room / sum(caches)), engine.launcher.largest_allocation // max(caches))
