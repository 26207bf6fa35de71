"""Reads .onnx files wherever a spec may stand. The onnx library is an extra, so it loads only then."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from dynfuse.errors import SpecError
from dynfuse.runtime.cache import cache_folder
from dynfuse.spec import Document, SpecSource, read_document
from dynfuse.spec.nodes import Node, Origin, from_python


def require_onnx() -> None:
    if find_spec("onnx") is None:
        raise SpecError("ONNX models need the onnx extra: pip install 'dynfuse[onnx]'")


@dataclass(frozen=True)
class Models:
    #: Whether a model's weights go to a file in the cache, which a run's lock can name, or stay in memory.
    stores_weights: bool = False

    def load(self, path: Path, sampled: bool = False) -> Mapping[str, Any]:
        """The model as a spec. `sampled` inputs have random data."""
        require_onnx()
        from dynfuse.onnx import files

        model = files.read_model(path)
        weights = str(files.cached_weights(model, cache_folder("models"))) if self.stores_weights else None
        return model.spec(weights, files.default_size(model), sampled)

    def read_document(self, source: SpecSource) -> Document:
        """A spec or a model. Never raises."""
        if not (isinstance(source, str | PathLike) and (path := Path(source)).suffix.lower() == ".onnx"):
            return read_document(source)
        origin = Origin(str(path), path.absolute().parent)
        try:
            return Document(from_python(self.load(path, sampled=True), origin))
        except SpecError as error:
            return Document(Node(None, origin), error)
