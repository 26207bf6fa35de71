"""The benchmark's results, as they are stored."""

import math
import statistics
import zlib
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer, computed_field

from benchmarks.rows.table import ROWS, Row
from dynfuse.graph import Stage
from dynfuse.plan.model import Origin, Plan

FROZEN_PEER = "frozen compile"
SLOW_RATIO = 0.9
MOST_LOSS_GAP = 0.03


class Machine(BaseModel):
    device: str
    platform: str
    driver: str
    cores: int
    versions: dict[str, str]
    #: The host's widest vector instructions, since several generations of CPU go by one name.
    vectors: str | None = None

    @property
    def name(self) -> str:
        """It differs whenever any field does, so that a merge never relabels an earlier run."""
        return f"{self.device}, {zlib.crc32(self.model_dump_json().encode()):08x}"


class Peers(BaseModel):
    """One row's peers on one device."""

    device: str
    #: Microseconds by peer.
    times: dict[str, float]
    #: Those that could not be timed, so that the ratio may flatter.
    failed: list[str] | None = None

    @property
    def best(self) -> str:
        return min(self.times, key=self.times.__getitem__)

    @property
    def best_us(self) -> float:
        return self.times[self.best]

    def merged(self, newer: "Peers") -> "Peers":
        """Each peer's lesser time, since a busy host only adds to one. Another device's replace them."""
        if newer.device != self.device:
            return newer
        times = self.times | {name: min(us, self.times.get(name, us)) for name, us in newer.times.items()}
        failed = sorted({*(self.failed or ()), *(newer.failed or ())} - set(times))
        return Peers(device=self.device, times=times, failed=failed or None)


class Run(BaseModel):
    """One row under one set of configurations. A run with an error has no time."""

    machine: str
    error: str | None = None
    target: str | None = None
    time_us: float | None = None
    #: Through the PyTorch backend, with `freeze`.
    frozen_time_us: float | None = None
    peers: Peers | None = None
    launches: int | None = None
    #: How many run kernels took their configuration from a tuning.
    tuned_kernels: int | None = None
    #: The worst element's error as a share of the tolerance.
    error_share: float | None = None
    temporary_bytes: int | None = None
    #: The largest set of temporaries that is live at once.
    live_bytes: int | None = None

    @classmethod
    def of(cls, plan: Plan, machine: str, time_us: float, error_share: float) -> Self:
        kernels = plan.stage_kernels(Stage.RUN)
        return cls(
            machine=machine,
            target=plan.target.name,
            time_us=round(time_us, 1),
            launches=sum(len(kernel.launches) for kernel in kernels),
            tuned_kernels=sum(kernel.choice.origin is not Origin.DEFAULT for kernel in kernels),
            error_share=round(error_share, 3),
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ratio(self) -> float | None:
        return round(self.peers.best_us / self.time_us, 3) if self.peers and self.time_us else None


class Startup(BaseModel):
    """Seconds to ResNet-50's first result."""

    machine: str
    cold_s: float
    warm_s: float
    torch_compile_s: float | None = None


class Perplexity(BaseModel):
    """SmolLM2's, on one text."""

    device: str
    #: How many were predicted.
    tokens: int
    #: By the weights' format, the unrounded first.
    values: dict[str, float]


class TokenRate(BaseModel):
    """Tokens a second."""

    bits: int
    dynfuse: float
    llama_cpp: float
    llama_cpp_format: str


class TokenRates(BaseModel):
    """SmolLM2's, on a CPU."""

    device: str
    threads: int
    llama_cpp_commit: str
    #: The unrounded first.
    rates: list[TokenRate]


class Outcome(StrEnum):
    PASSED = "passed"
    WRONG = "wrong"
    FELL_BACK = "fell back"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    UNFINISHED = "unfinished"


class KernelTime(BaseModel):
    schedule: str
    operators: str
    time_us: float
    #: What its bytes would take at the device's measured bandwidth, and its flops at the measured rate.
    memory_us: float
    arithmetic_us: float

    @property
    def lost_us(self) -> float:
        return max(self.time_us - max(self.memory_us, self.arithmetic_us), 0)


class ProgramRun(BaseModel):
    """One program of a survey. Only one that passed has a ratio."""

    program: str
    outcome: Outcome
    error: str | None = None
    time_us: float | None = None
    peers: Peers | None = None
    compile_s: float | None = None
    #: The worst element's error as a share of the tolerance.
    error_share: float | None = None
    kernels: list[KernelTime] | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ratio(self) -> float | None:
        if self.outcome is Outcome.PASSED and self.peers and self.time_us:
            return float(f"{self.peers.best_us / self.time_us:.4g}")
        return None


class Survey(BaseModel):
    machine: str
    #: By seed.
    programs: dict[int, ProgramRun]

    def seeds(self, *outcomes: Outcome) -> list[int]:
        return [seed for seed, run in self.programs.items() if run.outcome in outcomes]

    @property
    def failures(self) -> list[int]:
        return self.seeds(Outcome.WRONG, Outcome.FELL_BACK, Outcome.CRASHED, Outcome.TIMED_OUT)

    @property
    def ratios(self) -> dict[int, float]:
        return {seed: run.ratio for seed, run in self.programs.items() if run.ratio}

    @property
    def mean_ratio(self) -> float:
        return statistics.geometric_mean(self.ratios.values())

    @property
    def slow_share(self) -> float:
        """A program that failed counts as slow."""
        slow = sum(ratio < SLOW_RATIO for ratio in self.ratios.values())
        return (slow + len(self.failures)) / (len(self.ratios) + len(self.failures))

    def merged(self, newer: "Survey") -> "Survey":
        """Each seed's latest run that finished. Another machine's replace them all."""
        if newer.machine != self.machine:
            return newer
        finished = {
            seed: run for seed, run in newer.programs.items() if run.outcome is not Outcome.UNFINISHED
        }
        programs = newer.programs | self.programs | finished
        return Survey(machine=self.machine, programs=dict(sorted(programs.items())))


class Contender(StrEnum):
    """What takes a training row's steps: its spec, or its PyTorch model in one of three ways."""

    SPEC = "spec"
    BACKEND = "backend"
    COMPILE = "compile"
    EAGER = "eager"


#: Stored as one line of text.
Curve = Annotated[
    list[float],
    BeforeValidator(lambda curve: curve.split() if isinstance(curve, str) else curve),
    PlainSerializer(lambda curve: " ".join(f"{each:.5g}" for each in curve)),
]


class TrainingRun(BaseModel):
    """A run with an error has no time."""

    machine: str
    error: str | None = None
    time_us: float | None = None
    compile_s: float | None = None
    peak_bytes: int | None = None
    launches: int | None = None
    #: Of the first steps, from the spec's initial weights.
    losses: Curve | None = None
    #: Of the results of two runs of those steps.
    digests: list[str] | None = None
    #: The backend's warnings of operators that it left to PyTorch.
    fell_back: list[str] | None = None
    profile: list[str] = Field(default=[], exclude=True)


class Training(BaseModel):
    """One training row on one device."""

    device: str
    runs: dict[Contender, TrainingRun] = {}

    @property
    def peers(self) -> dict[Contender, TrainingRun]:
        """Those that were timed, with eager mode first."""
        runs = {name: self.runs.get(name) for name in (Contender.EAGER, Contender.COMPILE)}
        return {name: run for name, run in runs.items() if run and run.time_us}

    @property
    def best_peer(self) -> TrainingRun | None:
        return min(self.peers.values(), key=lambda run: run.time_us or 0, default=None)

    def loss_gap(self, contender: Contender) -> float | None:
        """The area between its losses and the first peer's, as a share of the area under the peer's."""
        run, peer = self.runs.get(contender), next(iter(self.peers.values()), None)
        if not (run and run.losses and peer and peer.losses):
            return None
        pairs = list(zip(run.losses, peer.losses, strict=False))
        return sum(abs(own - wanted) for own, wanted in pairs) / sum(wanted for _, wanted in pairs)

    def fault(self, contender: Contender) -> str | None:
        """Why a time does not count. Rounding sends any two runs apart, so the peers' gap sets the limit."""
        run, gap = self.runs.get(contender), self.loss_gap(contender)
        if run and not all(map(math.isfinite, run.losses or ())):
            return "a loss is not finite"
        if run and len(set(run.digests or ())) > 1:
            return "two runs end with different bits"
        most = max(MOST_LOSS_GAP, 2 * (self.loss_gap(Contender.COMPILE) or 0))
        return (
            f"its losses differ from PyTorch's by {gap:.1%}, over {most:.1%}" if gap and gap > most else None
        )

    def ratio(self, contender: Contender) -> float | None:
        run, peer = self.runs.get(contender), self.best_peer
        if run and run.time_us and peer and peer.time_us and not self.fault(contender):
            return peer.time_us / run.time_us
        return None

    def merged(self, newer: "Training") -> "Training":
        """Another device's runs replace them all."""
        runs = self.runs | newer.runs if newer.device == self.device else newer.runs
        return Training(device=newer.device, runs=runs)


class _Stored(BaseModel):
    format: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())

    @classmethod
    def resume(cls, path: Path) -> Self:
        return cls.read(path) if path.exists() else cls()

    def write(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(self.model_dump_json(indent=1, exclude_none=True) + "\n", encoding="utf-8")
        partial.replace(path)


class Results(_Stored):
    machines: dict[str, Machine] = {}
    #: By row, then by label: `default` or `tuned`, after any forced target and before any changed params.
    rows: dict[str, dict[str, Run]] = {}
    startup: Startup | None = None
    perplexity: Perplexity | None = None
    token_rates: TokenRates | None = None
    #: By suite, front end and type of device, as in `layers through torch on a GPU`.
    surveys: dict[str, Survey] = {}
    #: By row and type of device, as in `mlp on a GPU`, before any changed params.
    training: dict[str, Training] = {}
    #: Batched generation, by row.
    batches: dict[str, Run] = {}

    def write(self, path: Path) -> None:
        self.rows = {name: self.rows[name] for name in ROWS if name in self.rows}
        used = {run.machine for runs in self.rows.values() for run in runs.values()}
        used |= {self.startup.machine} if self.startup else set()
        used |= {survey.machine for survey in self.surveys.values()}
        used |= {run.machine for row in self.training.values() for run in row.runs.values()}
        used |= {run.machine for run in self.batches.values()}
        self.machines = {name: machine for name, machine in self.machines.items() if name in used}
        super().write(path)

    def merge(self, newer: "Results") -> None:
        self.machines |= newer.machines
        for name, runs in newer.rows.items():
            self.rows.setdefault(name, {}).update(runs)
        for label, survey in newer.surveys.items():
            self.surveys[label] = self.surveys.get(label, survey).merged(survey)
        for label, row in newer.training.items():
            self.training[label] = self.training.get(label, row).merged(row)
        for name, run in newer.batches.items():
            earlier = self.batches[name].peers if name in self.batches else None
            if earlier and earlier.device == newer.machines[run.machine].device:
                run.peers = run.peers or earlier
            self.batches[name] = run
        self.perplexity = newer.perplexity or self.perplexity
        self.token_rates = newer.token_rates or self.token_rates
        if newer.startup:
            recorded = self.startup and self.startup.torch_compile_s
            self.startup = newer.startup
            self.startup.torch_compile_s = self.startup.torch_compile_s or recorded

    def mean_ratio(self, rows: Sequence[Row], label: str) -> float | None:
        """The geometric mean, in which each kind counts once, if every row has a ratio."""
        by_kind: dict[str, list[float]] = {}
        for row in rows:
            run = self.rows.get(row.name, {}).get(label)
            if not (run and run.ratio):
                return None
            by_kind.setdefault(row.kind, []).append(run.ratio)
        return statistics.geometric_mean(map(statistics.geometric_mean, by_kind.values()))


class RecordedPeers(_Stored):
    """Peers' times from an earlier run, which spare a run the minutes that torch.compile takes."""

    rows: dict[str, Peers] = {}

    def merge(self, newer: "RecordedPeers") -> None:
        for name, peers in newer.rows.items():
            self.rows[name] = self.rows.get(name, peers).merged(peers)
