"""Writes a traced model's files, so that a failure leaves the old ones whole."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array


def write_arrays(arrays: dict[str, Array], path: Path) -> None:
    with replacing(path) as draft:
        # The library would make its file private to the user.
        draft.touch()
        mode = draft.stat().st_mode
        save_file(arrays, draft)
        draft.chmod(mode)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            yield Path(folder, path.name)
            Path(folder, path.name).replace(path)
    except (OSError, SafetensorError) as error:
        raise SpecError(f"cannot write '{path}': {getattr(error, 'strerror', None) or error}") from None
