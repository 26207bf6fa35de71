"""Reads models from files, and writes imported ones as YAML beside safetensors."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from safetensors import SafetensorError
from safetensors.numpy import save_file

from dynfuse.errors import Location, SpecError
from dynfuse.ir.dtypes import DType
from dynfuse.onnx_import.importer import Assumptions, Imported, import_model
from dynfuse.spec import Definition, read_document
from dynfuse.spec.yaml_writer import write_yaml


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
        return
    except SpecError as error:
        cause = error.cause
    except DecodeError:
        cause = "cannot read the model: it is cut off, damaged or not an ONNX file"
    except (OSError, ValueError) as error:
        cause = f"cannot read the model: {getattr(error, 'strerror', None) or error}"
    raise SpecError(cause, Location(str(path)))


def load_proto(path: Path) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=False)


def read_model(
    path: Path, precision: DType | None = None, sizes: Mapping[str, int] | None = None
) -> Imported:
    with reading(path):
        return import_model(load_proto(path), precision, Assumptions(sizes or {}), path)


def default_size(model: Imported) -> int | None:
    """For the params: 1 if the model allows that, so that its spec runs as it is."""
    try:
        if model.params:
            Definition(read_document(model.spec(default=1))).resolve()
    except SpecError:
        return None
    return 1


def write_spec(model: Imported, path: Path, description: str) -> list[Path]:
    """The files written. Those that they replace are kept until the new ones are complete."""
    weights = path.with_suffix(".safetensors")
    spec = {"description": description, **model.spec(weights.name, default_size(model), sampled=True)}
    with _replacing(path) as draft:
        draft.write_text(write_yaml(spec), "utf-8")
        if model.weights:
            _write_weights(model, weights)
    return [path, weights] if model.weights else [path]


def cached_weights(model: Imported, folder: Path) -> Path:
    """A file of the weights, named after its contents."""
    digest = hashlib.sha256()
    for name, array in model.weights.items():
        digest.update(repr((name, array.shape, array.dtype.name)).encode())
        digest.update(array.tobytes())
    path = folder / f"{digest.hexdigest()[:32]}.safetensors"
    if model.weights and not path.exists():
        _write_weights(model, path)
    return path


def _write_weights(model: Imported, path: Path) -> None:
    with _replacing(path) as draft:
        # The library would make its file private to the user.
        draft.touch()
        mode = draft.stat().st_mode
        save_file(model.weights, draft)
        draft.chmod(mode)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            yield Path(folder, path.name)
            Path(folder, path.name).replace(path)
    except (OSError, SafetensorError) as error:
        raise SpecError(f"cannot write '{path}': {getattr(error, 'strerror', None) or error}") from None
