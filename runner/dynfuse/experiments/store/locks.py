"""spec.lock.yaml: what a run used, and how a later run differs from it."""

import hashlib
import os
import shlex
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from dynfuse.errors import first_few
from dynfuse.experiments.generation import Generation, Runnable
from dynfuse.experiments.jobs import RunOptions
from dynfuse.experiments.store.flattened_spec import bucket_ends, flatten_spec, lasting_address
from dynfuse.experiments.store.folders import LOCK, WEIGHTS, Content, own_files
from dynfuse.experiments.store.make_records import digest, version
from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Origin, Plan
from dynfuse.runtime import Device
from dynfuse.runtime.compilation.cache import is_temporary
from dynfuse.spec import Spec
from dynfuse.spec.data.file_sets import FileSet
from dynfuse.spec.data.files import DataFile
from dynfuse.spec.data.sources import Stored
from dynfuse.spec.language.sections import LOCK_VERSION, Lock
from dynfuse.spec.resolve.dimensions import dimensions_of
from dynfuse.spec.resolve.inputs import Input
from dynfuse.spec.resolve.states import Zeros
from dynfuse.spec.yaml.writer import write_yaml
from dynfuse.tuning import records_of

_HEADING = "# Run this file to repeat the run that wrote it.\n"


def make_lock(spec: Runnable, plans: Sequence[Plan], device: Device) -> Lock:
    """`plans` are the first step's and, if the steps after it have another, theirs."""
    return Lock(
        version=LOCK_VERSION,
        release=version("dynfuse"),
        inputs=input_hashes(spec),
        device=device.name,
        driver=f"{device.platform} {device.driver}",
        target=plans[0].target.name.value,
        kernels=records_of({kernel.key: kernel.choice for plan in plans for kernel in plan.kernels}),
    )


def input_hashes(spec: Runnable) -> dict[str, str]:
    if isinstance(spec, Generation):
        return {name: file.sha256 for name, file in spec.inputs.items()}
    return {name: _hash(spec, name, entry) for name, entry in sorted(_with_data(spec).items())}


def _with_data(spec: Spec) -> dict[str, Input]:
    held_out = spec.batches.held_out if spec.batches else {}
    inputs = {**spec.inputs, **{f"{name} (validation)": entry for name, entry in held_out.items()}}
    return {
        name: each for name, each in inputs.items() if not (each.is_hidden or isinstance(each.source, Zeros))
    }


def _hash(spec: Spec, name: str, entry: Input) -> str:
    source = entry.source
    # A text's tokens depend on its tokenizer too.
    if source and source.storage and not (isinstance(source, Stored) and source.wanted.tokenizer):
        return source.storage.sha256
    if source and (entry.whole or name not in spec.inputs):
        return digest(source.load(entry.whole or entry.tensor))
    return digest(_filled_out(spec, name))


def _filled_out(spec: Spec, name: str) -> Array:
    """The format hashes an input with its `pad` added up to the bucket of each param in its shape."""
    array, ends = spec.load(name), bucket_ends(spec)
    widths = [(0, 0)] * array.ndim
    for axis, param in dimensions_of(node) if (node := spec.definition.parts.tensors.get(name)) else ():
        size = array.shape[axis]
        widths[axis] = 0, min((end for end in ends.get(param, ()) if end >= size), default=size) - size
    return np.pad(array, widths, constant_values=spec.inputs[name].pad) if np.any(widths) else array


def lock_files(
    spec: Runnable, lock: Lock, model_revisions: Mapping[str, str], folder: Path
) -> dict[str, Content]:
    """The lock for a run's folder, and a copy of a model's weights if the cache could not take them."""
    copies: dict[str, Content] = {}
    # Those that an earlier run left in the folder would be removed with its other files.
    earlier = {
        (folder / name).resolve() for name in own_files(folder, "run") if name.endswith(".safetensors")
    }

    paths: dict[str, str] = {}

    def place(file: DataFile | FileSet) -> str:
        if isinstance(file, FileSet) or not (is_temporary(file.path) or file.path.resolve() in earlier):
            address = lasting_address(file)
            relative, below = (
                relative_address(address, folder),
                f"/{file.glob}" if isinstance(file, FileSet) else "",
            )
            if relative != address:
                paths[relative + below] = address + below
            return relative
        # A run that goes on from the folder's own weights is about to replace them.
        is_replaced = isinstance(spec, Spec) and spec.training and file.path.name == WEIGHTS
        name = f"initial-{file.sha256[:12]}.safetensors" if is_replaced else file.path.name
        copies[name] = partial(_copy, file.path)
        return name

    sections = flatten_spec(spec, place)
    # A lock holds a model's graph in place of the model, so it passes on where that came from.
    inherited = {name: each for name, each in spec.lock.revisions.items() if name.lower().endswith(".onnx")}
    # Only now is every file open, the expected ones too.
    revisions = {**inherited, **model_revisions, **_revisions(spec)}
    complete = lock.model_copy(update={"revisions": revisions, "paths": paths})
    return {**copies, LOCK: _HEADING + write_yaml({**sections, "lock": complete.model_dump()})}


def _revisions(spec: Runnable) -> dict[str, str]:
    """A language model's own address has its commit."""
    if isinstance(spec, Generation):
        return spec.files.revisions | (_revisions(spec.own_step) if spec.own_step else {})
    return spec.definition.parts.revisions | spec.definition.files.revisions


def relative_address(address: str, folder: Path) -> str:
    """What shares no folder with the lock but the root is no part of its project."""
    path, start = Path(address), folder.resolve()
    if path.parts[:2] != start.parts[:2]:
        return address
    return Path(os.path.relpath(path, start)).as_posix()


def _copy(path: Path, destination: IO[bytes]) -> None:
    with path.open("rb") as source:
        shutil.copyfileobj(source, destination)


def lock_differences(spec: Runnable, plans: Sequence[Plan], now: Lock) -> list[str]:
    """Warnings, for a spec that has a lock, of whatever may change the bits of its results."""
    locked = spec.lock
    warnings = environment_differences(locked, now, "lock")
    changed: dict[str, list[str]] = defaultdict(list)
    for name, storage in _storages(spec).items():
        if locked.inputs.get(name) not in (None, now.inputs.get(name)):
            noun = "set of files" if isinstance(storage, FileSet) else "file"
            changed[f"the {noun} {storage.name}" if storage else "the data"].append(name)
    for subject, names in changed.items():
        inputs = first_few([f"'{name}'" for name in names], 1)
        warnings.append(f"{subject} of input {inputs} differs from the lock's: its SHA-256 has changed")
    origins = [kernel.choice.origin for plan in plans for kernel in plan.stage_kernels(Stage.RUN)]
    if locked.kernels and (unpinned := len(origins) - origins.count(Origin.LOCK)):
        warnings.append(
            f"the lock is stale: it has no configuration for {unpinned} of {len(origins)} kernels"
        )
    return warnings


def _storages(spec: Runnable) -> Mapping[str, DataFile | FileSet | None]:
    if isinstance(spec, Generation):
        return spec.inputs
    return {name: entry.source.storage if entry.source else None for name, entry in _with_data(spec).items()}


def environment_differences(locked: Lock, now: Lock, holder: str) -> list[str]:
    return [
        f"the {field} differs from the {holder}'s: it was '{before}', and is '{getattr(now, field)}'"
        for field in ("device", "driver", "target", "release")
        if (before := getattr(locked, field)) not in (None, getattr(now, field))
    ]


def repeating_command(lock: Path, options: RunOptions) -> str:
    """With the flags that a lock does not hold."""
    flags = {"--device": options.device, "--launcher": options.launcher, "--repeat": options.repeat}
    given = (word for flag, value in flags.items() if value for word in (flag, str(value)))
    return shlex.join(["dynfuse-run", str(lock.absolute()), *given])


def fingerprint(spec: Runnable, options: RunOptions) -> str:
    """Changes with anything that the caller controls and that could change a run's results."""
    tuning = sorted((key, sorted(choice.configuration.items())) for key, choice in options.tuning.items())
    described = (
        write_yaml(flatten_spec(spec, lambda file: file.sha256)),
        spec.lock.model_dump_json(exclude={"paths"}),
        (options.for_run(spec).device, options.target, options.tune, tuning),
        *([] if options.repeat is None else [options.repeat]),
        *([] if options.launcher is None else [options.launcher]),
    )
    return hashlib.sha256(repr(described).encode()).hexdigest()
