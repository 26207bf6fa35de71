"""What to run: one job for each spec, and for each point of its sweep."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dynfuse.errors import Location, SpecError
from dynfuse.experiments.generation import Generation, Runnable, resolve_generation
from dynfuse.experiments.param_flags import read_assignments
from dynfuse.experiments.store.folders import is_run_folder, visible_below
from dynfuse.models.model_specs import document_of_checkpoint, is_checkpoint
from dynfuse.pipeline import Resolver
from dynfuse.pipeline.models import ModelDefinition, read_spec_or_model
from dynfuse.pipeline.resolver import refuse_random_leftovers
from dynfuse.plan.model import Choice
from dynfuse.runtime import LauncherName
from dynfuse.spec import Document, Header, Spec
from dynfuse.spec.data.files import HUB_SCHEME
from dynfuse.spec.language.constant_expressions import Computed, Params
from dynfuse.spec.language.sections import LANGUAGE_MODEL
from dynfuse.spec.resolve.includes import locate_spec
from dynfuse.spec.yaml.nodes import Origin, YamlNode
from dynfuse.target import TargetName

_MOST_POINTS = 10_000
_FLAGS_OF_SPECS = {
    "inputs": "--input",
    "keep": "--keep",
    "check": "--check",
    "no_fuse": "--no-fuse",
    "steps": "--steps",
}


@dataclass(frozen=True)
class Overrides:
    """What the caller changes in a spec."""

    #: As typed, since a spec decides how they are read. Each entry of a sweep is a list of values.
    params: Mapping[str, str] = field(default_factory=dict)
    sweep: Mapping[str, list[str]] = field(default_factory=dict)
    #: Files by tensor, relative to the working directory.
    inputs: Mapping[str, str] = field(default_factory=dict)
    keep: tuple[str, ...] = ()
    check: bool = False
    no_fuse: bool = False
    #: The count of the spec's steps.
    steps: int | None = None


@dataclass(frozen=True)
class RunOptions:
    """Where and how a spec is run."""

    device: str | None = None
    target: TargetName | None = None
    tune: bool = False
    tuning: Mapping[str, Choice] = field(default_factory=dict)
    #: Timing samples. None takes a few, and 0 measures nothing at all.
    repeat: int | None = None
    #: The expected files are about to be recorded, so they are not checked.
    recording: bool = False
    saves_outputs: bool = True
    launcher: LauncherName | None = None

    def for_run(self, runnable: Runnable) -> "RunOptions":
        """A language model may have its device as a param."""
        return (
            replace(self, device=runnable.device or self.device) if isinstance(runnable, Generation) else self
        )


@dataclass(frozen=True, eq=False)
class Job:
    document: Document
    overrides: Overrides
    #: The params that are set for every point.
    given: Params
    #: The swept params' values; empty if nothing is swept.
    point: Params
    header: Header
    #: The commit of a model from the hub, by its address.
    revisions: Mapping[str, str]

    @property
    def params(self) -> Params:
        return {**self.given, **self.point}

    @property
    def spec_name(self) -> str:
        """The same for every point."""
        return self.document.header(self.given).name

    @property
    def label(self) -> str:
        return f"{self.header.name} {point_label(self.point)}".strip()

    @property
    def generates(self) -> bool:
        return self.document.root.child(LANGUAGE_MODEL) is not None

    def runnable(self) -> Runnable:
        return self.generation() if self.generates else self.resolve()

    def generation(self, needs_prompts: bool = True) -> Generation:
        for field_name, flag in _FLAGS_OF_SPECS.items():
            if getattr(self.overrides, field_name):
                raise SpecError(f"{flag} does not apply to a language model")
        _refuse_other_encodings(self.params, [Path(self.document.origin.file or "")])
        return resolve_generation(self.document, evaluated(self.params), needs_prompts)

    def resolve(self) -> Spec:
        """The spec with the overrides applied, and no data loaded."""
        spec = self.resolve_to_explain()
        _refuse_other_encodings(spec.given_params, spec.definition.files.paths)
        given = (name for name in spec.graph.inputs if name in self.overrides.inputs)
        static = spec.static_inputs.keys() & self.overrides.inputs
        refuse_random_leftovers(spec, [*static, *(name for name in given if not _only_moved(spec, name))])
        return spec

    def resolve_to_explain(self) -> Spec:
        """A plan reads no data, so inputs may be left out."""
        overrides = self.overrides
        definition = ModelDefinition(self.document, self.params, overrides.keep, stores_weights=True)
        spec = Resolver(definition, files=overrides.inputs).resolve()
        if overrides.check and not spec.expect.reference:
            spec = replace(spec, expect=spec.expect.model_copy(update={"reference": True}))
        if overrides.steps:
            spec = replace(spec, steps=spec.steps.model_copy(update={"count": overrides.steps}))
        if overrides.no_fuse:
            options = spec.options.model_copy(update={"fuse": False})
            spec = replace(
                spec, options=options, following=spec.following and replace(spec.later, options=options)
            )
        return spec


def _refuse_other_encodings(given: Params, files: Iterable[Path]) -> None:
    """A shell passes any bytes on, but a lock and a report can only hold text."""
    params = {f"the value of '{name}'": value_text(value) for name, value in given.items()}
    paths = {f"the path {str(path)!r}": str(path) for path in files}
    for subject, text in (params | paths).items():
        if re.search("[\ud800-\udfff]", text):
            raise SpecError(f"{subject} is not valid UTF-8")


def _only_moved(spec: Spec, name: str) -> bool:
    """A file that a lock knows by its hash binds nothing new."""
    source, locked = spec.inputs[name].source, spec.definition.lock.inputs
    storage = source.storage if source else None
    return name in locked and storage is not None and storage.sha256 == locked[name]


def evaluated(value: Any) -> Any:
    """A value with its constant expressions worked out: 768 rather than '12 * 64'."""
    if isinstance(value, list):
        return [evaluated(item) for item in value]
    if isinstance(value, Mapping):
        return {key: evaluated(item) for key, item in value.items()}
    if isinstance(value, Computed):
        return value.outcome if isinstance(value.outcome, int | float | list) else str(value)
    return value


def value_text(value: Any) -> str:
    """A param's value as one would type it."""
    if isinstance(value, str | float):
        return str(value)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def point_label(point: Params) -> str:
    return ",".join(f"{name}={value_text(evaluated(value))}" for name, value in point.items())


def find_specs(paths: Iterable[Path]) -> list[Path]:
    """Each file or checkpoint once, and the YAML files below each other folder."""
    found: dict[Path, Path] = {}
    for path in paths:
        for file in _specs_below(path) if path.is_dir() and not is_checkpoint(str(path)) else [path]:
            found.setdefault(file.absolute(), file)
    return list(found.values())


def _specs_below(folder: Path) -> list[Path]:
    files = [
        file
        for file in visible_below(folder, "*")
        if file.suffix.lower() in (".yaml", ".yml") and not file.is_dir()
    ]
    if not files:
        raise SpecError(
            "there is no .yaml or .yml file below this folder, and it has no config.json",
            Location(str(folder)),
        )
    # Otherwise each `dynfuse-run .` would repeat all the runs before it.
    return [file for file in files if not is_run_folder(file.parent)] or files


def address_of(path: Path) -> str:
    """A Path keeps only one of an address's two slashes."""
    return re.sub("^hf:/", HUB_SCHEME, path.as_posix())


def _read(source: Path) -> tuple[Document, dict[str, str]]:
    if is_checkpoint(name := address_of(source)):
        return document_of_checkpoint(name), {}
    try:
        path, revisions = locate_spec(name, Path())
    except SpecError as error:
        return Document(YamlNode(None, Origin(name, Path())), error), {}
    return read_spec_or_model(path, stores_weights=True), revisions


def jobs_of(source: Path | Document, overrides: Overrides) -> list[Job]:
    """A faulty spec still has its jobs, and is refused when they are resolved."""
    document, revisions = _read(source) if isinstance(source, Path) else (source, {})
    given, swept = read_assignments(document, overrides.params, overrides.sweep)
    sweep = {**document.header(given).sweep, **swept}
    sweep = {name: values for name, values in sweep.items() if name not in given}
    if (count := math.prod(map(len, sweep.values()))) > _MOST_POINTS:
        cause = f"the sweep has {count:,} points, over the limit of {_MOST_POINTS:,}"
        raise SpecError(cause, document.root.nearest("sweep").location)
    combinations = (dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values()))
    points = {repr(point): point for point in combinations}.values()
    return [
        Job(document, overrides, given, point, document.header({**given, **point}), revisions)
        for point in points
    ]
