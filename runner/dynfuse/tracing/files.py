"""Writes a traced model's arrays, so that a failure leaves the old file whole."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from dynfuse.atomic_write import replacing
from dynfuse.ir.dtypes import Array


def write_arrays(arrays: dict[str, Array], path: Path) -> None:
    with replacing(path) as draft:
        # The library would make its file private to the user.
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file(arrays, draft)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        draft.chmod(mode)
