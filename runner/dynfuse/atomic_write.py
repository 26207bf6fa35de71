"""Replaces a file whole or not at all."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def reporting_failed_write(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecError(f"cannot write here: {error.strerror or error}", Location(str(path))) from error
