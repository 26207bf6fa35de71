"""Replaces a file whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dynfuse.errors import Location, SpecError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a hidden path to write to, which is renamed to `path` if the block ends without an error."""
    draft = draft_in(path.parent)
    with reporting_failed_write(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def draft_in(folder: Path) -> Path:
    """A name that no other writer uses."""
    return folder / f".partial-{uuid.uuid4().hex}"


def remove_drafts(folder: Path) -> None:
    """Those that a killed writer has left. No other may be at work in the folder."""
    with suppress(OSError):
        for draft in folder.glob(".partial-" + "[0-9a-f]" * 32):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def flush_to_disk(path: Path) -> None:
    """A file's contents, or the names in a folder, so that they outlast a power cut."""
    if path.is_dir():
        # Windows and some network file systems cannot flush a folder.
        with suppress(OSError):
            _flush(path, os.O_RDONLY)
    else:
        _flush(path, os.O_WRONLY)


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def reporting_failed_write(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecError(f"cannot write here: {error.strerror or error}", Location(str(path))) from error
