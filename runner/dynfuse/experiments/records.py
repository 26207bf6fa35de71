"""What is recorded of a run. `python -m dynfuse.experiments.records > schemas/report.schema.json`."""

import json
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

from dynfuse.errors import DeviceError, DynfuseError, Location
from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import DType
from dynfuse.models.sequences import Finish
from dynfuse.plan.model import Arithmetic, Lifetime, Origin
from dynfuse.spec.language.sections import Goal
from dynfuse.target import TargetName

#: Between the tensor and the reason, in each of `boundaries`.
STORED_BECAUSE = " is stored because "
#: The name of the check that a run fails by diverging.
DIVERGED = "diverged"

#: JSON has no numbers for what isn't finite.
AnyFloat = Annotated[
    float, WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]})
]
#: The steps that had been taken, and a metric's value then.
Point = tuple[int, float]


class Record(BaseModel):
    """Unknown keys are ignored, so that a later release can add to a format."""

    model_config = ConfigDict(
        frozen=True, ser_json_inf_nan="strings", use_attribute_docstrings=True, defer_build=True
    )


class KernelRecord(Record):
    name: str
    stage: Stage
    operators: list[str]
    """The operators that it computes, wholly or in part."""
    schedule: str
    launches: int
    time_us: float | None = None
    bytes_moved: int
    flops: int
    reads: list[str]
    writes: list[str]
    boundaries: list[str]
    """Why it is not part of the kernels that it reads from."""
    key: str
    configuration: dict[str, int]
    """The tiling, with the fields that locks and tunings store."""
    origin: Origin
    source_file: str
    work_groups: list[int] = []
    """Of each launch."""
    arithmetic: Arithmetic | None = None
    work_varies: bool = False
    """Whether data decides how many keys its attention visits. `bytes_moved` and `flops` count them all."""


class OperatorRecord(Record):
    name: str
    op: str
    stage: Stage
    inputs: list[str]
    outputs: list[str]


class BufferRecord(Record):
    name: str
    shape: list[int]
    dtype: DType
    bytes: int
    memory: Literal["core", "auxiliary"]
    lifetime: Lifetime
    span: tuple[int, int] | None
    """The positions of the first and the last kernel to use it."""
    boundaries: list[str] = []
    """Why the kernel that writes it and those that read it are not one."""
    slot: int | None = None
    """Its allocation in the pool of the last stage that uses it. A slot is as large as its largest buffer."""
    next_of: str | None = None
    """The state whose next value it is."""
    in_place: bool = False
    """Whether it overwrites that state, and so takes no memory of its own."""


class Memory(Record):
    core_bytes: int = 0
    """Inputs, outputs, and the constants that runs read. The other constants are freed."""
    auxiliary_bytes: int = 0
    """What stays allocated between runs, beside core memory."""


class StateRecord(Record):
    name: str
    next: str
    shape: list[int]
    dtype: DType
    in_place: bool
    """Whether a step overwrites it. Otherwise the step writes a second buffer, and the two swap."""


class TrainingRecord(Record):
    """What `train` stands for. Its gradients and updates are among the operators."""

    loss: str
    optimizer: str
    params: dict[str, Any]
    """The optimiser's, with their defaults."""
    clip: float | None
    trainable: list[str]
    """The states that it updates."""


class BatchesRecord(Record):
    size: int
    examples: int
    """Those of an epoch, which leaves out the validation examples."""
    validation_examples: int
    steps_per_epoch: int


class SizeRecord(Record):
    """The values of a run-time size that a plan serves."""

    name: str
    low: int
    high: int
    step: int = 1
    narrowed_by: list[str] = []
    """The operators that can't serve the size's whole range with one plan."""


class FirstStep(Record):
    """The plan of a first step whose states have other shapes than in the steps after it."""

    kernels: list[KernelRecord]
    states: list[StateRecord]
    memory: Memory


class BatchStep(Record):
    """The plan for an epoch's last batch, if that is smaller, or for validation."""

    validates: bool
    kernels: list[KernelRecord]


class Explanation(Record):
    """A spec's plan; of a spec with steps, that of the last step, or with batches that of a full one.

    Of a language model, it is the plan that decodes.
    """

    format: Literal[2] = 2
    name: str
    description: str | None = None
    params: dict[str, Any] = {}
    target: TargetName | None = None
    kernels: list[KernelRecord] = []
    """In the order that they run."""
    memory: Memory = Memory()
    warnings: list[str] = []
    operators: list[OperatorRecord] = []
    buffers: list[BufferRecord] = []
    buckets: dict[str, int] = {}
    """For each param that the spec lists under `buckets`, where its range ends."""
    sizes: list[SizeRecord] = []
    states: list[StateRecord] = []
    first_step: FirstStep | None = None
    training: TrainingRecord | None = None
    batches: BatchesRecord | None = None
    other_steps: list[BatchStep] = []
    other_plans: dict[str, list[KernelRecord]] = {}
    """A language model's: `prefill` reads prompts, and `filters` and `sampling` draw tokens."""

    @property
    def all_kernels(self) -> list[KernelRecord]:
        plans = *(step.kernels for step in self.other_steps), *self.other_plans.values()
        others = (kernel for kernels in plans for kernel in kernels)
        return [*(self.first_step.kernels if self.first_step else ()), *self.kernels, *others]

    @property
    def run_kernels(self) -> list[KernelRecord]:
        return [kernel for kernel in self.kernels if kernel.stage is Stage.RUN]

    @property
    def first_running(self) -> int:
        """The position of the run stage's first kernel. Those before it prepare."""
        return len(self.kernels) - len(self.run_kernels)


class Ceilings(Record):
    """Measured on the device."""

    bytes_per_second: float
    f32_flops: float
    tensor_flops: float | None


class DeviceRecord(Record):
    name: str
    type: Literal["gpu", "cpu"]
    platform: str
    driver: str
    memory_bytes: int
    compute_units: int
    launcher: Literal["opencl", "cuda"] | None = None
    """What launched the run's kernels."""
    notes: list[str] = []
    """Why a better device, target or launcher is not in use."""
    ceilings: Ceilings | None = None


class Timing(Record):
    compile_s: float = 0
    """Planning, tuning, building and the prepare stage."""
    median_us: float | None = None
    samples_us: list[float] = []
    """Each is the host's clock for one run, of all its steps. Single steps are averaged over a few runs."""
    step_batches: list[tuple[int, float]] = []
    """Of the run of steps with the median time: each burst's steps, and the microseconds for one of them.

    A long run's bursts are joined, to leave at most 200.
    """

    def overlaps(self, other: "Timing") -> bool:
        """Whether the two are within each other's spread."""
        first, second = self.samples_us, other.samples_us
        return max(min(first), min(second)) <= min(max(first), max(second))


class StepTimes(Record):
    taken: int
    first_us: float
    median_us: float
    """Of the later steps, or of the only one."""
    resumed_after: int | None = None
    """The steps that the checkpoint held, if the run went on from one."""


class CompletionRecord(Record):
    """A long text is cut short. completions.jsonl has it whole."""

    prompt: str
    text: str
    tokens: int
    finish: Finish


class GenerationRecord(Record):
    prompts: int
    prompt_tokens: int
    new_tokens: int
    finishes: dict[Finish, int]
    """How many completions ended in each way."""
    tokens_per_second: float
    """The new tokens over the run's time, which includes reading the prompts."""
    first_token_us: float | None
    """Until any prompt had a token. Null if a checkpoint held all the completions."""
    step_us: float | None
    """Of the decoding step whose kernels were timed: as many sequences as ran at once, half finished."""
    resumed_after: int | None
    """The completions that the checkpoint held, if the run went on from one."""
    shown: list[CompletionRecord]
    """The first few."""


class Metric(Record):
    goal: Goal
    value: AnyFloat
    """That of the last step or, with batches, the mean over the last epoch's examples."""
    validation: AnyFloat | None
    """The mean over the validation examples, if there are any."""

    @property
    def score(self) -> float:
        """What counts."""
        return self.value if self.validation is None else self.validation

    @property
    def cost(self) -> float:
        """Less is better."""
        return self.score if self.goal == "min" else -self.score


class Curve(Record):
    """Each list has at most 500 pairs: the steps taken so far, and a value. All values are finite."""

    training: list[Point]
    """The mean over the steps since the pair before."""
    epochs: list[Point] = []
    """The same over whole epochs, if there are batches."""
    validation: list[Point] = []


class Check(Record):
    name: str
    passed: bool
    detail: str


class FirstMismatch(Record):
    """The search for the cause of a failed check."""

    kernel: str | None
    """The first kernel whose result differs from the reference, or isn't finite; null if there is none."""
    detail: str
    tensor: str | None = None
    """That result."""
    operator: str | None = None
    """The kernel's first operator to differ when they run unfused, or else the one that gives `tensor`."""
    step: int | None = None
    """Counted from 1, if the spec has steps."""


class OutputRecord(Record):
    name: str
    shape: list[int]
    dtype: DType
    rtol: float
    """Its default tolerance."""
    sha256: str
    preview: str
    file: str | None = None
    """Where `show` put its text or its picture, in the run folder."""
    text: str | None = None


class Report(Explanation):
    """One run of a spec. A spec that was to be refused, and was, has no device and no kernels."""

    status: Literal["passed", "failed"]
    point: dict[str, Any] = {}
    """The params that a sweep set."""
    fingerprint: str | None = None
    """Equal for runs of the same spec and files with the same flags."""
    device: DeviceRecord | None = None
    environment: dict[str, str] = {}
    """The versions of the software, and the host."""
    timing: Timing = Timing()
    steps: StepTimes | None = None
    generation: GenerationRecord | None = None
    """Of a language model."""
    examples_per_second: float | None = None
    """Of a run with batches. The time of validation counts, but its examples don't."""
    metrics: dict[str, Metric] = {}
    """In the order of their declarations."""
    curves: dict[str, Curve] = {}
    """Of the metrics and the training loss, if the run took several steps."""
    checks: list[Check]
    departure: FirstMismatch | None = None
    outputs: list[OutputRecord] = []
    date: datetime | None = None
    """When it ended."""
    command: str | None = None
    """Repeats it from its lock, in a POSIX shell."""

    @property
    def loop(self) -> StepTimes | None:
        """`steps`, unless the run was one plain pass."""
        return self.steps if self.steps and (self.states or self.steps.taken > 1) else None

    @property
    def has_diverged(self) -> bool:
        return any(check.name == DIVERGED for check in self.checks)

    @property
    def exit_status(self) -> int:
        return int(self.status == "failed")


class Cause(Record):
    cause: str
    file: str | None
    line: int | None
    column: int | None


class Refusal(Record):
    """In place of a report, for a run that an error ended."""

    status: Literal["error"] = "error"
    error: Cause
    exit_status: int = Field(exclude=True)

    @classmethod
    def of(cls, error: DynfuseError) -> Self:
        place = error.location or Location()
        return cls(
            error=Cause(cause=error.cause, file=place.file, line=place.line, column=place.column),
            exit_status=3 if isinstance(error, DeviceError) else 2,
        )


def schema_text() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Report.model_json_schema()}
    # Defaults serve the code that makes a report; a stored one has every key.
    schema["required"] = list(Report.model_fields)
    return json.dumps(schema, indent=1) + "\n"


if __name__ == "__main__":
    print(schema_text(), end="")
