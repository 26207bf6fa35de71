"""Writes a set of files whole or not at all, and never over a file that dynfuse did not write.

Everything is first written to a hidden folder. A new folder then appears by one rename. In an existing one,
the file that marks the set as complete is removed first and moved in last.
"""

import os
import shutil
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Annotated, Literal

import safetensors.numpy
from numpy.lib import format as npy
from pydantic import BaseModel, Field, ValidationError

from dynfuse.atomic_write import draft_in, replacing, reporting_failed_write
from dynfuse.errors import Location, SpecError
from dynfuse.ir.dtypes import Array

REPORT, PAGE, LOCK, OUTPUTS = "report.json", "report.html", "spec.lock.yaml", "outputs.npz"
WEIGHTS, COMPLETIONS = "weights.safetensors", "completions.jsonl"
SUMMARY_TABLE, SUMMARY_PAGE = "summary.csv", "summary.html"
_MANIFEST = ".dynfuse.json"

Kind = Literal["run", "summary"]
#: Text, bytes, or a function that writes a large file.
Content = str | bytes | Callable[[IO[bytes]], None]


class _Manifest(BaseModel):
    """The files in a folder that dynfuse wrote, and so may replace."""

    format: Literal[1] = 1
    files: dict[Kind, list[Annotated[str, Field(pattern=r"^(kernels/)?[^./\\:][^/\\:]*$")]]] = {}
    #: The subfolders that hold a spec's runs.
    specs: list[Annotated[str, Field(pattern=r"^[^./\\:][^/\\:]*$")]] = []

    def listing(self, kind: Kind, names: Iterable[str]) -> str:
        return self.changed(files={**self.files, kind: sorted(set(names))})

    def changed(self, **fields: object) -> str:
        return self.model_copy(update=fields).model_dump_json() + "\n"


def _read_manifest(folder: Path) -> _Manifest:
    try:
        return _Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
    except (OSError, ValidationError):
        return _Manifest()


def is_run_folder(folder: Path) -> bool:
    return "run" in _read_manifest(folder).files


def own_files(folder: Path, kind: Kind) -> list[str]:
    return _read_manifest(folder).files.get(kind, [])


def remember_specs(folder: Path, names: Iterable[str]) -> list[str]:
    """Returns those of earlier commands too."""
    manifest = _read_manifest(folder)
    if (specs := sorted({*manifest.specs, *names})) != manifest.specs:
        replace_file(folder / _MANIFEST, manifest.changed(specs=specs))
    return specs


def is_complete_run(folder: Path) -> bool:
    names = own_files(folder, "run")
    return REPORT in names and all((folder / name).is_file() for name in names)


def visible_below(folder: Path, pattern: str) -> list[Path]:
    found = sorted(folder.rglob(pattern))
    return [
        file for file in found if not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]


def check_room(folder: Path, kind: Kind, names: Iterable[str]) -> None:
    """Refuse a folder in which these files cannot be written, or would replace someone else's."""
    with reporting_failed_write(folder):
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise SpecError(f"cannot write here: {nearest} is a file", Location(str(folder)))
    if not os.access(nearest, os.W_OK):
        raise SpecError(f"cannot write here: {nearest} is read-only", Location(str(folder)))
    ours = own_files(folder, kind)
    for name in names:
        if name not in ours and os.path.lexists(folder / name):
            cause = (
                "dynfuse did not write this file, and will not replace it; move it, or choose another --out"
            )
            raise SpecError(cause, Location(str(folder / name)))


def write_files(folder: Path, kind: Kind, files: Mapping[str, Content]) -> None:
    """Replace the folder's files of this kind. The last of `files` marks them as complete."""
    check_room(folder, kind, files)
    manifest, exists = _read_manifest(folder), folder.exists()
    earlier = manifest.files.get(kind, [])
    # The suffix keeps a run in the parent from taking this draft for a leftover of its own.
    draft = draft_in(folder) if exists else draft_in(folder.parent).with_suffix(".new")
    with reporting_failed_write(folder):
        try:
            for name, content in {_MANIFEST: manifest.listing(kind, files), **files}.items():
                _write(draft / name, content)
            if not exists:
                draft.rename(folder)
                return
            replace_file(folder / _MANIFEST, manifest.listing(kind, [*earlier, *files]))
            for parent in {(folder / name).parent for name in files}:
                parent.mkdir(exist_ok=True)
            try:
                _move_in(draft, folder, list(files), earlier)
            except KeyboardInterrupt:
                _move_in(draft, folder, list(files), earlier)
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _move_in(draft: Path, folder: Path, names: list[str], earlier: list[str]) -> None:
    """Needs no disk space, and can be repeated if it is interrupted."""
    if (draft / names[-1]).exists():
        for name in [names[-1], *set(earlier).difference(names)]:
            (folder / name).unlink(missing_ok=True)
    for name in [*names, _MANIFEST]:
        if (draft / name).exists():
            if name != _MANIFEST:
                # ext4 flushes a file that is renamed over another, which takes seconds for a model's kernels.
                (folder / name).unlink(missing_ok=True)
            (draft / name).replace(folder / name)


def replace_file(path: Path, content: Content) -> None:
    with replacing(path) as draft:
        _write(draft, content)


def _write(path: Path, content: Content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        if isinstance(content, str | bytes):
            file.write(content.encode() if isinstance(content, str) else content)
        else:
            content(file)


def write_safetensors(arrays: Mapping[str, Array], file: IO[bytes]) -> None:
    file.write(safetensors.numpy.save(dict(arrays)))


def write_npz(arrays: Mapping[str, Array], file: IO[bytes]) -> None:
    """`numpy.savez` takes the names as keywords, so it cannot save a tensor called `file`."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)
