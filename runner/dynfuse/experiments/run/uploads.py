"""Sends a spec's files to a Ray cluster in parcels, so that no process holds a whole data set."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dynfuse.atomic_write import reporting_failed_write
from dynfuse.experiments.generation import ModelFiles, Runnable
from dynfuse.experiments.store.flattened_spec import flatten_spec
from dynfuse.spec.data.file_sets import FileSet
from dynfuse.spec.data.files import DataFile

_PARCEL_BYTES = 32 << 20

#: Pieces of files, each with the name of the file that it continues.
Parcel = list[tuple[str, bytes]]


class Uploader:
    """Each file is sent once, however many specs read it."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._sent: dict[str, list[Any]] = {}

    def upload(self, spec: Runnable) -> tuple[dict[str, Any], list[Any]]:
        """The spec as a worker is to read it, and Ray's references to the parcels of its files."""
        used: dict[str, list[Any]] = {}

        def place(file: DataFile | FileSet) -> str:
            name = file.sha256 if file.path.is_dir() else f"{file.sha256}{file.path.suffix}"
            if name not in self._sent:
                self._sent[name] = [self._ray.put(parcel) for parcel in _parcels(_paths(file, name))]
            used[name] = self._sent[name]
            return name

        source = {**flatten_spec(spec, place), "lock": spec.lock.model_dump()}
        return source, [reference for references in used.values() for reference in references]


def download(references: Iterable[Any], folder: Path) -> None:
    for reference in references:
        # While `ray.get` waits, Ray may give this task's CPU to another task.
        for name, piece in reference.future().result():
            with reporting_failed_write(path := folder / name):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(piece)


def _paths(file: DataFile | FileSet, name: str) -> dict[str, Path]:
    """By their names on a worker."""
    if isinstance(file, FileSet):
        return {f"{name}/{member}": file.path / member for member in file.members}
    if isinstance(file, ModelFiles) and file.is_folder:
        return {f"{name}/{member}": path for member, path in file.members.items()}
    return {name: file.path}


def _parcels(paths: Mapping[str, Path]) -> Iterator[Parcel]:
    parcel: Parcel = []
    room = _PARCEL_BYTES
    for name, path in paths.items():
        with path.open("rb") as file:
            while len(piece := file.read(room)) == room:
                yield [*parcel, (name, piece)]
                parcel, room = [], _PARCEL_BYTES
        parcel.append((name, piece))
        room -= len(piece)
    yield parcel
