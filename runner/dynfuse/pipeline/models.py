"""Reads .onnx files wherever a spec may stand. The onnx library is an extra, so it loads only then."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.ranges import Ranges
from dynfuse.onnx_import import require_onnx
from dynfuse.pipeline.static_inputs import ValueNeededError
from dynfuse.runtime.compilation.cache import cache_folder
from dynfuse.spec import Definition, Document, Spec, SpecSource, read_document
from dynfuse.spec.data.sources import Promised, Random, Source
from dynfuse.spec.language.constant_expressions import Params
from dynfuse.spec.language.params import escaped, named_entries
from dynfuse.spec.resolve.inputs import Inputs, read_declaration
from dynfuse.spec.resolve.states import Step
from dynfuse.spec.yaml.nodes import Origin, YamlNode, from_python

if TYPE_CHECKING:
    from dynfuse.onnx_import.variants import ModelFile, Variant


_KEPT_DEFINITIONS = 32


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
    """One that may be a model, or include some. What is bound to it may call for another import."""

    def __init__(
        self,
        document: Document,
        params: Params | None = None,
        keep: Sequence[str] = (),
        stores_weights: bool = False,
    ) -> None:
        self._own = document.model if isinstance(document, _ModelDocument) else None
        self._models = {self._own.path: self._own} if self._own else {}
        self._definitions = LRUCache[tuple["Variant", ...], Definition](_KEPT_DEFINITIONS)

        def load(path: Path) -> Mapping[str, Any]:
            self._models[path] = _open_model(path, stores_weights, is_included=True)
            return self._models[path].general.spec

        super().__init__(document, params, keep, load)

    def _resolve_step(
        self, bound: Mapping[str, Source], assumed_dtype: DType | None, early: bool, step: Step
    ) -> Spec:
        constants = {name: source for name, source in bound.items() if not isinstance(source, Promised)}
        needs_sizes = any(each.needs_sizes for each in self._models.values())
        params = self._params(bound, step)[1] if needs_sizes else {}
        value_of = partial(self._static_value, bound, step)
        variants = {path: model.variant(params, constants, value_of) for path, model in self._models.items()}
        if all(variants[path] is model.general for path, model in self._models.items()):
            spec = super()._resolve_step(bound, assumed_dtype, early, step)
        else:
            definition = self._definition_of(variants)
            for variant in variants.values():
                bound = variant.rebound(bound, definition)
            spec = definition._resolve_step(bound, assumed_dtype, early, step)
            for variant in variants.values():
                variant.check_inputs(spec)
                spec = replace(spec, static_inputs={**spec.static_inputs, **variant.values})
        return replace(spec, output_aliases=variants[self._own.path].imported.aliases) if self._own else spec

    def _static_value(self, bound: Mapping[str, Source], step: Step, name: str) -> Array:
        """What is bound to the input, or else the data that the spec gives it."""
        _, params, _ = self._params(bound, step)
        nodes = named_entries(self.document.root, self.parts.tensors, params)
        declared = read_declaration(name, nodes[name], params)
        if declared.fields.next or not declared.fields.is_core:
            raise declared.refusal("the model's graph depends on its value, so the spec cannot compute it")
        entry = Inputs(self.files, [], params, params, Ranges(), 0, bound, {}, None, is_early=False).settle(
            declared
        )
        if entry.source is None or type(entry.source) in (Promised, Random):
            raise ValueNeededError(name, entry.location)
        return entry.source.load(entry.tensor)

    def _definition_of(self, variants: Mapping[Path, "Variant"]) -> Definition:
        def load(path: Path) -> Mapping[str, Any]:
            return variants[path].spec

        key = tuple(variants.values())
        if key not in self._definitions:
            document = self.document
            if self._own:
                document = Document(from_python(variants[self._own.path].spec, document.origin))
            self._definitions[key] = definition = Definition(document, self._given, self._keep, load)
            # A formula now writes each static input, so that not even a lock can bind it to another value.
            for name in (name for variant in key for name in variant.values):
                definition.parts.tensors.pop(escaped(name), None)
        return self._definitions[key]
