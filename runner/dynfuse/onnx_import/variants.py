"""A model that stands for a spec is imported again for other constants, and for what else it must know."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Tensor
from dynfuse.onnx_import.cache import ImportCache
from dynfuse.onnx_import.files import are_same, cached_weights, default_size, load_proto, reading
from dynfuse.onnx_import.importer import Assumptions, AssumptionsNeededError, Imported, import_model
from dynfuse.ops.rules import require
from dynfuse.spec import Definition, Spec
from dynfuse.spec.data.sources import Held, Source, stored
from dynfuse.spec.language.constant_expressions import Params, whole_number
from dynfuse.tracing.folding import LARGEST_FOLDED

_KEPT_VARIANTS = 64


@dataclass(frozen=True, eq=False)
class Variant:
    """One import of a model, and its spec."""

    imported: Imported
    spec: dict[str, Any]
    weights_file: str | None
    #: The symbolic dimensions that it fixes, and the inputs.
    sizes: Mapping[str, int]
    values: Mapping[str, Array]

    def rebound(self, bound: Mapping[str, Source], definition: Definition) -> dict[str, Source]:
        """`bound`, with each replaced constant in the spec's layout, or gone if it was folded away."""
        weights, replaced = self.imported.weights, self.imported.replaced
        file = definition.files.open(self.weights_file, Path()) if self.weights_file and weights else None
        gone = {*replaced, *self.values}
        return {name: source for name, source in bound.items() if name not in gone} | {
            name: stored(file, name, name) if file else Held(weights[name])
            for name in weights.keys() & replaced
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
        self._variants: deque[tuple[object, Variant]] = deque(maxlen=_KEPT_VARIANTS)
        #: The latest array of each name.
        self._weights: dict[str, Array] = {}
        self._default: int | None = None
        self._imports = ImportCache(self._absolute)
        #: Kept only if each new shape needs it.
        self._proto: onnx.ModelProto | None = None
        imported = self._imported(Assumptions())
        if imported.is_outline and self._proto is None:
            with reading(path):
                self._proto = load_proto(path)
        self.general = self._variant(imported, Assumptions())
        # An operator may write an included model's input, and then nothing would correct a guess.
        if not (is_included and self.needs_sizes):
            with suppress(SpecError):
                ones = dict.fromkeys(imported.params if self.needs_sizes else (), 1)
                self._default = default_size(self._kept(Assumptions(ones)).imported)
                self.general.spec["params"] = dict.fromkeys(imported.params, self._default)

    @property
    def needs_sizes(self) -> bool:
        """Whether each shape, and each static value, needs its own import. `general` is then an outline."""
        return self.general.imported.is_outline

    def variant(
        self, params: Params, constants: Mapping[str, Source], value_of: Callable[[str], Array]
    ) -> Variant:
        """`value_of` is asked for each input that the import must know, which may differ between branches."""
        general = self.general.imported
        if not self.needs_sizes and general.constants.isdisjoint(constants):
            return self.general
        sizes = {name: whole_number(params[name]) for name in general.params if self.needs_sizes}
        values: dict[str, Array] = {}
        while (variant := self._kept(Assumptions(sizes, {}, values, constants))).imported.is_outline:
            imported = variant.imported
            values = values | {
                name: _fitted(name, value_of(name), imported.inputs[name]) for name in imported.needed_inputs
            }
        return variant

    def _kept(self, assumed: Assumptions) -> Variant:
        if not (assumed.sizes or assumed.values or assumed.constants):
            return self.general
        contents = {name: value.tobytes() for name, value in assumed.values.items()}
        key = assumed.sizes, contents, assumed.constants
        for known, variant in self._variants:
            if known == key:
                return variant
        imported = self._imported(assumed)
        # The device holds one copy of an array, however many shapes use it.
        for name, array in imported.weights.items():
            if name in self._weights and are_same(self._weights[name], array):
                imported.weights[name] = self._weights[name]
        self._weights |= imported.weights
        self._variants.append((key, variant := self._variant(imported, assumed)))
        return variant

    def _imported(self, assumed: Assumptions) -> Imported:
        if not assumed.constants and (imported := self._imports.read(assumed)):
            return imported
        with reading(self.path):
            proto = self._proto or load_proto(self._absolute)
            self._imports.add_data_files(proto)
            try:
                imported = import_model(proto, None, assumed, self._absolute)
            except AssumptionsNeededError as error:
                if (assumed.sizes or assumed.values or assumed.constants) and not error.outline.needed_inputs:
                    raise
                imported, self._proto = error.outline, proto
        if not assumed.constants:
            self._imports.write(assumed, imported)
        return imported

    def _variant(self, imported: Imported, assumed: Assumptions) -> Variant:
        file = str(cached_weights(imported, self._cache)) if self._cache else None
        spec, default = imported.spec(file, sampled=self._is_sampled), self._default
        params = {**assumed.sizes, **dict.fromkeys(imported.params, default)}
        return Variant(imported, {**spec, "params": params}, file, assumed.sizes, assumed.values)


def _fitted(name: str, value: Array, declaration: Mapping[str, Any]) -> Array:
    """A copy of a static input's value, as the model declares it."""
    shape, wanted = list(value.shape), declaration["shape"]
    require(shape == wanted, f"'{name}' is shaped {shape}, but the model takes {wanted}")
    require(
        value.size <= LARGEST_FOLDED,
        f"the model's graph depends on the value of '{name}', but it has over {LARGEST_FOLDED} elements",
    )
    return np.array(Held(value).load(Tensor(name, value.shape, DType(declaration["dtype"]))))
