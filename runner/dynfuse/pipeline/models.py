"""Reads .onnx files wherever a spec may stand. The onnx library is an extra, so it loads only then."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import DType
from dynfuse.onnx_import import require_onnx
from dynfuse.runtime.cache import cache_folder
from dynfuse.spec import Definition, Document, Spec, SpecSource, read_document
from dynfuse.spec.constants import Params
from dynfuse.spec.data.sources import Promised, Source
from dynfuse.spec.yaml_nodes import Origin, YamlNode, from_python

if TYPE_CHECKING:
    from dynfuse.onnx_import.variants import ModelFile


def _open_model(path: Path, stores_weights: bool, is_included: bool) -> "ModelFile":
    require_onnx()
    from dynfuse.onnx_import.variants import ModelFile

    return ModelFile(path, cache_folder("models") if stores_weights else None, is_included)


@dataclass(frozen=True)
class _ModelDocument(Document):
    model: "ModelFile" = field(kw_only=True)


def read_spec_or_model(source: SpecSource, stores_weights: bool = False) -> Document:
    """Never raises. With `stores_weights`, a model's go to a file in the cache, which a lock can name."""
    if not (isinstance(source, str | PathLike) and (path := Path(source)).suffix.lower() == ".onnx"):
        return read_document(source)
    origin = Origin(str(path), path.absolute().parent)
    try:
        model = _open_model(path, stores_weights, is_included=False)
        return _ModelDocument(from_python(model.general.spec, origin), model=model)
    except SpecError as error:
        return Document(YamlNode(None, origin), error)


class ModelDefinition(Definition):
    """One that may be a model, or include some. Bound constants and sizes may call for another import."""

    def __init__(
        self,
        document: Document,
        params: Params | None = None,
        keep: Sequence[str] = (),
        stores_weights: bool = False,
    ) -> None:
        self._own = document.model if isinstance(document, _ModelDocument) else None
        self._models = {self._own.path: self._own} if self._own else {}

        def load(path: Path) -> Mapping[str, Any]:
            self._models[path] = _open_model(path, stores_weights, is_included=True)
            return self._models[path].general.spec

        super().__init__(document, params, keep, load)

    def resolve(
        self,
        bound: Mapping[str, Source] | None = None,
        assumed_dtype: DType | None = DType.F32,
        *,
        early: bool = False,
    ) -> Spec:
        bound = dict(bound or {})
        constants = {name: source for name, source in bound.items() if not isinstance(source, Promised)}
        params = self._params(bound)[1] if any(each.needs_sizes for each in self._models.values()) else {}
        variants = {path: model.variant(params, constants) for path, model in self._models.items()}
        if all(variants[path] is model.general for path, model in self._models.items()):
            spec = super().resolve(bound, assumed_dtype, early=early)
        else:
            document = self.document
            if self._own:
                document = Document(from_python(variants[self._own.path].spec, document.origin))
            definition = Definition(document, self._given, self._keep, lambda path: variants[path].spec)
            for variant in variants.values():
                bound = variant.rebound(bound, definition)
            spec = definition.resolve(bound, assumed_dtype, early=early)
            for variant in variants.values():
                variant.check_inputs(spec)
        return replace(spec, output_aliases=variants[self._own.path].imported.aliases) if self._own else spec
