"""The parts of a spec, as they are once params are substituted."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import DType
from dynfuse.spec import size_limits
from dynfuse.spec.language.validation import FieldError, Model

FORMAT_VERSION = 1
LOCK_VERSION = 2
#: The key by which a spec names the checkpoint that answers its prompts.
LANGUAGE_MODEL = "language_model"


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


Name = Annotated[str, Field(min_length=1)]
#: One name may stand without its list.
Names = Annotated[list[Name], BeforeValidator(as_list, json_schema_input_type=Name | list[Name])]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Margin = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Decay = Annotated[float, Field(ge=0, lt=1)]
#: Which way a metric is better.
Goal = Literal["min", "max"]


def _one_source(model: Model, extras: dict[str, tuple[str, ...]]) -> None:
    """Check that one of the keys of `extras` is given, and beside it only the fields that go with it."""
    given = [key for key in extras if getattr(model, key) is not None]
    if len(given) != 1:
        raise ValueError(f"give exactly one of {', '.join(extras)}")
    for owner, fields in extras.items():
        for field in fields:
            if field not in extras[given[0]] and getattr(model, field) is not None:
                raise FieldError(field, f"'{field}' goes with '{owner}', not with '{given[0]}'", in_key=True)


class OtherColumns(Model):
    """All of a table's columns but these."""

    excepted: Annotated[
        tuple[Name, ...], BeforeValidator(as_list, json_schema_input_type=Name | list[Name])
    ] = Field(alias="except")


#: One name gives a tensor of [rows], and the others one of [rows, columns].
Columns = Name | Annotated[tuple[Name, ...], Field(min_length=1)] | OtherColumns


class Data(Model):
    """Where a tensor's elements come from: one of values, fill, random, file, files and text."""

    values: Any = None
    fill: bool | int | float | None = None
    random: Literal["normal", "uniform"] | None = None
    mean: Finite | None = None
    std: Margin | None = None
    low: int | Finite | None = None
    high: int | Finite | None = None
    file: Name | None = None
    #: A glob or a folder.
    files: Name | None = None
    key: str | None = None
    rate: Annotated[int, Field(gt=0, le=size_limits.SAMPLE_RATE)] | None = None
    columns: Columns | None = None
    text: str | Annotated[list[str], Field(min_length=1)] | None = None
    #: A tokenizer.json file, or `bytes`.
    tokenizer: Name | None = None
    #: Cuts the tokens of a .txt file into rows of this length.
    window: PositiveInt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        random = ("mean", "std", "low", "high")
        reading = ("key", "rate", "columns")
        stored = {"file": (*reading, "tokenizer", "window"), "files": reading}
        _one_source(self, {"values": (), "fill": (), "random": random, **stored, "text": ("tokenizer",)})
        if self.text is not None and self.tokenizer is None:
            raise FieldError(
                "text", "'text' needs a 'tokenizer': a tokenizer.json file, or 'bytes'", in_key=True
            )
        for field in ("low", "high") if self.random == "normal" else ("mean", "std"):
            if getattr(self, field) is not None:
                raise FieldError(field, f"a {self.random} distribution takes no '{field}'", in_key=True)
        return self


class ShowText(Model):
    """Token ids, decoded by this tokenizer.json file, or as `bytes`."""

    text: Name


class Record(Model):
    """Keeps an output's value in steps 0, every, 2 * every and so on."""

    every: PositiveInt


class Declaration(Model):
    """A tensor. It is an input if no operator writes it, and an output if one does and its memory is core."""

    shape: list[NonNegativeInt] | None = None
    dtype: DType | None = None
    memory: Literal["core", "auxiliary"] | None = None
    constant: bool | None = None
    trainable: bool | None = None
    materialize: bool = False
    data: Data | None = None
    next: Name | None = None
    record: bool | Record = False
    collect: bool = False
    metric: Goal | None = None
    pad: bool | int | float | None = None
    show: Literal["image"] | ShowText | None = None

    @property
    def is_core(self) -> bool:
        return self.memory == "core" if self.memory else not self.materialize

    @property
    def record_interval(self) -> int:
        return self.record.every if isinstance(self.record, Record) else 1


class Call(Model):
    """What any operator or block takes beside its attributes."""

    name: Name | None = None
    stage: Stage | None = None


class BlockCall(Call):
    repeat: NonNegativeInt | None = None


class Signature(Model):
    """The names by which a block meets its caller."""

    inputs: Names = Field(default_factory=list)
    output: Annotated[Names, Field(min_length=1)]


class Weights(Model):
    """A .safetensors, shard index, .gguf or .npz file whose entries are constants; dtype converts floats.

    With strict, each entry must be used, or match one of the patterns under ignore.
    The entries that match a pattern under trainable are trainable.
    """

    file: Name
    dtype: DType | None = None
    # These are not written to a lock, which gives data of its own to a weight that `--input` replaced.
    strict: bool = Field(default=False, exclude=True)
    ignore: Names = Field(default_factory=list, exclude=True)
    trainable: Names = Field(default_factory=list, exclude=True)

    @field_validator("dtype")
    @classmethod
    def _check_dtype(cls, dtype: DType | None) -> DType | None:
        if dtype and not dtype.is_float:
            raise ValueError(f"should be a float type, not {dtype}")
        return dtype


class Options(Model):
    fuse: bool = True
    tf32: bool = False


class Tolerance(Model):
    """An element matches when |got - want| <= atol + rtol * |want|; a share of max_mismatch may miss."""

    rtol: Margin | None = None
    atol: Margin | None = None
    max_mismatch: Annotated[float, Field(ge=0, le=1)] = 0


class Expected(Tolerance):
    """What a tensor should hold: values, or a file."""

    values: Any = None
    file: Name | None = None
    key: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        _one_source(self, {"values": (), "file": ("key",)})
        return self


class Bounds(Model):
    """What a metric must reach: on the validation examples, if there are any."""

    at_least: Finite | None = None
    at_most: Finite | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.at_least is None and self.at_most is None:
            raise ValueError("give at_least, at_most or both")
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise FieldError("at_most", f"it is below at_least, {self.at_least}, so no run could pass")
        return self


class Expect(Model):
    """What makes a run pass."""

    reference: Tolerance | bool = False
    max_kernels: NonNegativeInt | None = None
    tensors: dict[str, Expected] = Field(default_factory=dict)
    metrics: dict[str, Bounds] = Field(default_factory=dict)
    error: Name | None = None


class Lock(Model):
    """What a run used, so that it can be repeated. The runner writes it."""

    version: int = 1
    #: Of dynfuse.
    release: str | None = None
    #: The SHA-256 of each input and constant, by tensor: of its files, or else of its elements.
    inputs: dict[str, str] = Field(default_factory=dict)
    #: The absolute path that each relative one had. It is read if the lock has moved away from its data.
    paths: dict[str, str] = Field(default_factory=dict)
    #: The commit that each hf:// address is read from.
    revisions: dict[str, str] = Field(default_factory=dict)
    device: str | None = None
    driver: str | None = None
    target: str | None = None
    #: Tilings, by the names of their problems.
    kernels: dict[str, dict[str, int]] = Field(default_factory=dict)

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if not 1 <= version <= LOCK_VERSION:
            raise ValueError(f"unknown version {version}; this release reads versions 1 to {LOCK_VERSION}")
        return version


class Labels(Model):
    name: Name | None = None
    description: str | None = None
    tags: Names = Field(default_factory=list)


class Steps(Model):
    """How many passes a run makes through the run stage. The one in which `until` is true is the last."""

    count: PositiveInt = 1
    epochs: PositiveInt | None = None
    until: Name | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.epochs and "count" in self.model_fields_set:
            raise FieldError("epochs", "give either 'count' or 'epochs'", in_key=True)
        return self


class Batching(Model):
    """Each input under 'of' holds a data set along its first axis, and a step sees the next size examples."""

    of: Annotated[Names, Field(min_length=1)]
    size: PositiveInt
    shuffle: bool = False
    #: A share of the examples, or the data of each input.
    validation: Decay | dict[str, Data] = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if twice := [name for name in self.of if self.of.count(name) > 1]:
            raise FieldError("of", f"it names '{twice[0]}' twice")
        if isinstance(self.validation, dict) and self.validation.keys() != set(self.of):
            raise FieldError(
                "validation", f"it must give the data of exactly these inputs: {', '.join(self.of)}"
            )
        return self


class Train(Model):
    """Updates the trainable tensors after each step. Any other key is a param of the optimizer."""

    loss: Name
    #: sgd, adamw, or a block of the spec.
    optimizer: Name
    #: A number, or the name of a tensor.
    lr: Any = None
    clip: Annotated[float, Field(gt=0)] | None = None


class Sgd(Model):
    momentum: Margin | None = None
    nesterov: bool | None = None
    weight_decay: Margin | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.nesterov and not self.momentum:
            raise FieldError("nesterov", "it needs a 'momentum' above 0")
        return self


class AdamW(Model):
    betas: tuple[Decay, Decay] | None = None
    eps: Margin | None = None
    weight_decay: Margin | None = None


#: What the params of the built-in optimisers may be. Their blocks have the defaults.
OPTIMIZERS: dict[str, type[Model]] = {"sgd": Sgd, "adamw": AdamW}


class Bucket(Model):
    """The values at which a run-time size's ranges end."""

    sizes: Annotated[list[PositiveInt], Field(min_length=1)]


class Invariance(Model):
    """The greatest value of a run-time size that changes no result's bits."""

    most: PositiveInt | None


class Settings(Model):
    """The keys that shape a run rather than its graph."""

    seed: int = 0
    options: Options = Options()
    expect: Expect = Expect()


class Entry(Call):
    """An operator or a block call, as a mapping. Its attributes stand beside these keys."""

    op: Name
    inputs: Any = None
    output: Annotated[Names, Field(min_length=1)]


BLOCK_KEYS = ("description", "inputs", "params", "tensors", "operators", "output")
SPEC_KEYS = (
    *("version", *Labels.model_fields, *Settings.model_fields),
    *(LANGUAGE_MODEL, "params", "weights", "include", "tensors", "blocks", "operators"),
    *("steps", "batches", "train", "buckets", "invariant", "sweep", "lock"),
)
