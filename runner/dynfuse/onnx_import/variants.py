"""A model that stands for a spec is imported again for other constants, and for sizes that it must know."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Shape
from dynfuse.onnx_import.cache import ImportCache
from dynfuse.onnx_import.files import are_same, cached_weights, default_size, load_proto, reading
from dynfuse.onnx_import.importer import Assumptions, Imported, SizesNeededError, import_model
from dynfuse.ops.rules import require
from dynfuse.spec import Definition, Spec
from dynfuse.spec.constants import Params, whole_number
from dynfuse.spec.data.sources import Held, Source, stored


@dataclass(frozen=True)
class Variant:
    """One import of a model, and its spec."""

    imported: Imported
    spec: dict[str, Any]
    weights_file: str | None
    #: The symbolic dimensions that it fixes.
    sizes: Mapping[str, int] = field(default_factory=dict)

    def rebound(self, bound: Mapping[str, Source], definition: Definition) -> dict[str, Source]:
        """`bound`, with each replaced constant in the spec's layout, or gone if it was folded away."""
        weights, replaced = self.imported.weights, self.imported.replaced
        file = definition.files.open(self.weights_file, Path()) if self.weights_file and weights else None
        return {name: source for name, source in bound.items() if name not in replaced} | {
            name: stored(file, name, name) if file else Held(weights[name])
            for name in weights.keys() & replaced
        }

    def cropped_shapes(self, spec: Spec) -> dict[str, Shape]:
        """Of the outputs whose declarations in the model hold for a spec with buckets."""

        def sized(shape: Sequence[int | str], params: Params) -> Shape:
            return tuple(params.get(size, -1) if isinstance(size, str) else size for size in shape)

        return {
            name: sized(shape, spec.buckets.exact)
            for name, shape in self.imported.output_shapes.items()
            if name in spec.outputs and sized(shape, spec.buckets.padded) == spec.graph.tensors[name].shape
        }

    def check_inputs(self, spec: Spec) -> None:
        """A spec that includes the model may declare them otherwise."""
        for name, declaration in self.imported.inputs.items() if self.sizes else ():
            shape, wanted = list(spec.graph.tensors[name].shape), declaration["shape"]
            require(shape == wanted, f"'{name}' is shaped {shape}, but the params {self.sizes} say {wanted}")


class ModelFile:
    """A model that stands for a spec. Its weights go to a file in `cache`, or else stay in memory."""

    def __init__(self, path: Path, cache: Path | None, is_included: bool) -> None:
        self.path, self._absolute = path, path.absolute()
        self._cache, self._is_sampled = cache, not is_included
        self._variants: list[tuple[object, Variant]] = []
        self._default: int | None = None
        self._imports = ImportCache(self._absolute)
        #: Kept only if each new shape needs it.
        self._proto: onnx.ModelProto | None = None
        imported = self._imported({}, {})
        if imported.is_outline and self._proto is None:
            with reading(path):
                self._proto = load_proto(path)
        self.general = self._variant(imported, {})
        # An operator may write an included model's input, and then nothing would correct a guess.
        if not (is_included and self.needs_sizes):
            with suppress(SpecError):
                self._default = default_size(self.variant(dict.fromkeys(imported.params, 1), {}).imported)
                self.general.spec["params"] = dict.fromkeys(imported.params, self._default)

    @property
    def needs_sizes(self) -> bool:
        """Whether each shape needs an import of its own. `general` then has only the declarations."""
        return self.general.imported.is_outline

    def variant(self, params: Params, constants: Mapping[str, Source]) -> Variant:
        general = self.general.imported
        if not self.needs_sizes and general.constants.isdisjoint(constants):
            return self.general
        sizes = {name: whole_number(params[name]) for name in general.params if self.needs_sizes}
        key = (sizes, constants)
        for known, variant in self._variants:
            if known == key:
                return variant
        imported = self._imported(sizes, constants)
        # The device holds one copy of an array, however many shapes use it.
        for _, earlier in self._variants[-1:]:
            for name, array in earlier.imported.weights.items():
                if name in imported.weights and are_same(array, imported.weights[name]):
                    imported.weights[name] = array
        self._variants.append((key, variant := self._variant(imported, sizes)))
        return variant

    def _imported(self, sizes: Mapping[str, int], constants: Mapping[str, Source]) -> Imported:
        if not constants and (imported := self._imports.read(sizes)):
            return imported
        with reading(self.path):
            proto = self._proto or load_proto(self._absolute)
            self._imports.add_data_files(proto)
            try:
                imported = import_model(proto, None, Assumptions(sizes, constants=constants), self._absolute)
            except SizesNeededError as error:
                if sizes or constants:
                    raise
                imported, self._proto = error.outline, proto
        if not constants:
            self._imports.write(sizes, imported)
        return imported

    def _variant(self, imported: Imported, sizes: Mapping[str, int]) -> Variant:
        file = str(cached_weights(imported, self._cache)) if self._cache else None
        spec, default = imported.spec(file, sampled=self._is_sampled), self._default
        params = {**sizes, **dict.fromkeys(imported.params, default)}
        return Variant(imported, {**spec, "params": params}, file, sizes)
