"""The checkpoint in a run's folder: writing it, and deciding whether a run may go on from it.

Users keep these files, so their format changes only with its number. docs/experiments.md describes it.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from dynfuse.atomic_write import flush_to_disk, replacing, reporting_failed_write
from dynfuse.errors import Location, SpecError, first_few
from dynfuse.experiments.generation import Runnable
from dynfuse.experiments.jobs import evaluated, value_text
from dynfuse.experiments.records import Record
from dynfuse.experiments.store.flattened_spec import flatten_spec
from dynfuse.experiments.store.folders import own_files
from dynfuse.experiments.store.locks import input_hashes
from dynfuse.experiments.store.make_records import digest
from dynfuse.ir.dtypes import Array
from dynfuse.spec import Spec
from dynfuse.spec.data.formats import AS_STORED, Safetensors
from dynfuse.spec.language.sections import Expect, Lock

FORMAT = "1"
CHECKPOINT = "dynfuse-checkpoint.safetensors"
#: After Ctrl-C or an error, a language model's finished completions are also here, to be read.
PARTIAL_COMPLETIONS = "dynfuse-partial-completions.jsonl"
#: The second is for the run that `--keep` may add.
_NAMES = (CHECKPOINT, "dynfuse-checkpoint-2.safetensors")
#: A run that starts afresh may replace this much work, which is what a kill may lose anyway.
_MOST_REPLACED_SECONDS = 60
#: They change no step's result. The params are compared one by one.
_IGNORED_SECTIONS = ("version", "name", "description", "tags", "params")


class RunSoFar(Record):
    steps: int
    seconds: float
    #: Where the steps were taken, with which tilings, and on what data.
    lock: Lock
    #: What has made its bits differ from those of an unbroken run.
    warnings: list[str]
    #: What `steps` counts.
    unit: Literal["step", "completion"] = "step"


@dataclass(frozen=True)
class Checkpoint:
    run: RunSoFar
    arrays: dict[str, Array]


class _Identity(Record):
    params: dict[str, str]
    #: The SHA-256 of each.
    sections: dict[str, str]


class _DamagedError(SpecError):
    """Nothing can be had from the file."""


class CheckpointFile:
    def __init__(self, path: Path, spec: Runnable, warn: Callable[[str], None]) -> None:
        self._path, self._spec, self._warn = path, spec, warn
        self._has_failed = False
        self.latest: Checkpoint | None = None

    def read(self) -> Checkpoint:
        checkpoint, identity = _read(self._path)
        if difference := self._difference(identity, checkpoint.run.lock):
            cause = f"this checkpoint is from {difference}. To start again, delete it or choose another --out"
            raise SpecError(cause, Location(str(self._path)))
        return checkpoint

    def write(self, checkpoint: Checkpoint) -> None:
        """A failure is only a warning: the earlier checkpoint stays, and the run goes on."""
        self.latest = checkpoint
        metadata = {
            "dynfuse_checkpoint": FORMAT,
            "spec": self._identity.model_dump_json(),
            "run": checkpoint.run.model_dump_json(),
        }
        metadata["sha256"] = _checksum(metadata, checkpoint.arrays)
        try:
            with replacing(self._path) as draft:
                draft.write_bytes(safetensors.numpy.save(checkpoint.arrays, metadata))
                flush_to_disk(draft)
            with reporting_failed_write(self._path):
                flush_to_disk(self._path.parent)
            self._has_failed = False
        except SpecError as error:
            if not self._has_failed:
                run = checkpoint.run
                self._warn(f"the checkpoint after {run.unit} {run.steps:,} is not saved: {error}")
            self._has_failed = True

    def check_replaceable(self) -> None:
        try:
            run = _read(self._path)[0].run
        except _DamagedError:
            self._warn(f"{self._path} is damaged, and this run will replace it")
            return
        if run.seconds > _MOST_REPLACED_SECONDS:
            cause = (
                f"this checkpoint holds {run.steps:,} {run.unit}s,"
                f" which took {run.seconds / 60:,.1f} minutes."
                " To go on from it, add --resume. To start again, delete it or choose another --out"
            )
            raise SpecError(cause, Location(str(self._path)))
        self._warn(f"without --resume, this run starts again, and will replace {self._path}")

    @cached_property
    def _identity(self) -> _Identity:
        if isinstance(spec := self._spec, Spec):
            # The expected files may be yet to be recorded.
            sections = flatten_spec(replace(spec, expect=Expect()), lambda file: file.sha256)
            params = evaluated(spec.params)
        else:
            # With those of a step of its own. The prompts are compared as data.
            sections = flatten_spec(spec, lambda file: file.sha256)
            params = {**sections["params"], **spec.params, "prompts": None}
        return _Identity(
            params={name: value_text(value) for name, value in params.items()},
            sections={
                name: _sha256(each) for name, each in sections.items() if name not in _IGNORED_SECTIONS
            },
        )

    def _difference(self, stored: _Identity, lock: Lock) -> str | None:
        """The likeliest cause. Other params or another seed change the data too, and data the tensors."""
        now = self._identity
        sections = _differing(stored.sections, now.sections)
        if params := [
            f"'{name}' was {stored.params[name]}, and is {now.params[name]}"
            for name in _differing(stored.params, now.params)
            if name in stored.params and name in now.params
        ]:
            return f"other params: {'; '.join(params)}"
        inputs = input_hashes(self._spec)
        changed = [f"'{name}'" for name in _differing(lock.inputs, inputs)]
        if changed and lock.inputs.keys() == inputs.keys() and "seed" not in sections:
            return f"other data: that of {first_few(changed, 3)} has changed"
        if changed or sections or stored.params != now.params:
            names = ", ".join(f"'{name}'" for name in sections or ["tensors" if changed else "params"])
            return f"another spec, or other flags: it differs in {names}"
        return None


@dataclass(frozen=True)
class Checkpoints:
    """Those of one job."""

    folder: Path
    resumes: bool
    warn: Callable[[str], None]

    @property
    def paths(self) -> list[Path]:
        return [path for name in _NAMES if (path := self.folder / name).exists()]

    def open(self, specs: Sequence[Runnable]) -> list[CheckpointFile]:
        """One for each of the job's runs. Refuses what they can neither go on from nor replace."""
        files = []
        for name, spec in zip(_NAMES, specs, strict=False):
            files.append(file := CheckpointFile(path := self.folder / name, spec, self.warn))
            if path.exists() and self.resumes:
                file.latest = file.read()
            elif path.exists():
                file.check_replaceable()
        return files

    def remove(self) -> None:
        """Once the run is saved. Its files reach the disk first, so a power cut cannot take both."""
        with reporting_failed_write(self.folder):
            if paths := self.paths:
                for name in (*own_files(self.folder, "run"), "."):
                    flush_to_disk(self.folder / name)
            for path in paths:
                path.unlink()
            (self.folder / PARTIAL_COMPLETIONS).unlink(missing_ok=True)


def run_so_far(path: Path) -> RunSoFar:
    """From the header alone."""
    with _reading(path):
        return RunSoFar.model_validate_json(_metadata(path)["run"])


def _read(path: Path) -> tuple[Checkpoint, _Identity]:
    with _reading(path):
        metadata, file = _metadata(path), Safetensors(path)
        arrays = {name: file.read(name, AS_STORED) for name in file.keys}
        if metadata.pop("sha256") != _checksum(metadata, arrays):
            raise ValueError("its contents do not match their SHA-256")
        checkpoint = Checkpoint(RunSoFar.model_validate_json(metadata["run"]), arrays)
        return checkpoint, _Identity.model_validate_json(metadata["spec"])


def _metadata(path: Path) -> dict[str, str]:
    path.open("rb").close()  # The library's own error would not say why it can't be opened.
    with safe_open(path, framework="numpy") as file:
        metadata: dict[str, str] = file.metadata() or {}
    if (number := metadata["dynfuse_checkpoint"]) != FORMAT:
        cause = f"this checkpoint has format {number}, but this release reads only format {FORMAT}"
        raise SpecError(cause, Location(str(path)))
    return metadata


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecError(
            f"cannot read this checkpoint: {error.strerror or error}", Location(str(path))
        ) from None
    except (SafetensorError, ValueError, KeyError):
        cause = "this checkpoint is damaged or cut off. To start again, leave out --resume"
        raise _DamagedError(cause, Location(str(path))) from None


def _checksum(metadata: Mapping[str, str], arrays: Mapping[str, Array]) -> str:
    entries = {name: [array.dtype.name, array.shape, digest(array)] for name, array in arrays.items()}
    return _sha256([metadata, entries])


def _sha256(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()


def _differing(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]
