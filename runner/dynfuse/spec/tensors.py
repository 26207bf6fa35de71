"""Settles an input's shape, dtype and data from its declaration, the weights and what the caller binds."""

from collections.abc import Mapping
from dataclasses import dataclass

from dynfuse.errors import Location, SpecError
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.spec.constants import Params
from dynfuse.spec.data.files import Files
from dynfuse.spec.data.sources import Held, Source, Stored, open_source, stored
from dynfuse.spec.models import Declaration
from dynfuse.spec.params import substitute
from dynfuse.spec.validation import validate
from dynfuse.spec.weights import WeightsFile
from dynfuse.spec.yaml_nodes import YamlNode


class UnboundError(SpecError):
    """The graph cannot be built until the caller binds an array."""


@dataclass(frozen=True)
class Declared:
    name: str
    fields: Declaration
    node: YamlNode

    def refusal(self, cause: str, field: str = "") -> SpecError:
        return SpecError(f"tensor '{self.name}': {cause}", self.node.nearest(field).location)

    def check_writable(self) -> None:
        for field in ("data", "constant"):
            if getattr(self.fields, field):
                raise self.refusal(f"an operator writes it, so it cannot have '{field}'", field)

    def check_computed(self, tensor: Tensor) -> None:
        shape, dtype = self.fields.shape, self.fields.dtype
        if shape is not None and tuple(shape) != tensor.shape:
            raise self.refusal(f"its shape is declared as {shape}, but is {list(tensor.shape)}", "shape")
        if dtype not in (None, tensor.dtype):
            raise self.refusal(f"its dtype is declared as {dtype}, but is {tensor.dtype}; use cast", "dtype")


def read_declaration(name: str, node: YamlNode, params: Params) -> Declared:
    if not name:
        raise SpecError("a tensor's name cannot be empty", node.location)
    written = substitute(node, params)
    return Declared(
        name, validate(Declaration, {} if written is None else written, node, f"tensor '{name}'"), node
    )


@dataclass(frozen=True)
class Input:
    tensor: Tensor
    is_constant: bool
    #: None if the caller has yet to bind it.
    source: Source | None
    location: Location


@dataclass(frozen=True)
class Inputs:
    files: Files
    #: The first that has an entry gives it.
    weights: list[WeightsFile]
    params: Params
    seed: int
    bound: Mapping[str, Source]
    #: For an input with no dtype, no data and no array. None leaves it unbound.
    assumed_dtype: DType | None
    #: Whether the caller may yet bind more arrays.
    is_early: bool

    def find_weights(self, name: str) -> WeightsFile | None:
        return next((weights for weights in self.weights if name in weights.open().keys), None)

    def _weights_of(self, declared: Declared) -> WeightsFile | None:
        """What the caller binds as an input is not worth a download, to see whether it is a weight too."""
        name, fields = declared.name, declared.fields
        source = self.bound.get(name)
        for weights in self.weights if fields.data is None else ():
            if weights.is_costly and fields.constant is None and not isinstance(source, Held):
                if source:
                    continue
                if self.is_early:
                    raise UnboundError(f"tensor '{name}' may be an input or a weight", declared.node.location)
            if name in weights.open().keys:
                return weights
        return None

    def settle(self, declared: Declared) -> Input:
        name, fields = declared.name, declared.fields
        if not fields.is_core:
            raise declared.refusal("it is auxiliary, but no operator writes it", "memory")
        weights = self._weights_of(declared)
        source = self.bound.get(name)
        try:
            own, own_dtype = self._own_data(declared, weights)
            source = source or own
            shape = tuple(fields.shape) if fields.shape is not None else source.shape if source else None
            assumed = DType.F32 if fields.constant else self.assumed_dtype
            dtype = fields.dtype or own_dtype or (source.dtype if source else assumed)
            if shape is None or dtype is None:
                missing = "shape" if shape is None else "dtype"
                refusal = SpecError if fields.constant else UnboundError
                raise refusal(
                    f"no operator writes it, and it has no {missing}: declare one, or bind an array"
                )
            tensor = Tensor(name, shape, dtype)
            if source:
                source.check(tensor)
        except SpecError as error:
            refusal = UnboundError if isinstance(error, UnboundError) else SpecError
            raise refusal(f"tensor '{name}': {error.cause}", declared.node.nearest("data").location) from None
        is_constant = weights is not None if fields.constant is None else fields.constant
        return Input(tensor, is_constant, source, declared.node.location)

    def _own_data(
        self, declared: Declared, weights: WeightsFile | None
    ) -> tuple[Source | None, DType | None]:
        """The data that the spec gives the tensor, and the dtype that goes with it."""
        name, data = declared.name, declared.fields.data
        if weights:
            entry = stored(weights.open(), name, name, weights.node.location)
            return entry, (entry.dtype.is_float and weights.fields.dtype) or entry.dtype
        # A file that another file replaces need not even exist.
        if data is None or (data.file and isinstance(self.bound.get(name), Stored)):
            return None, None
        source = open_source(data, declared.node.nearest("data"), name, self.seed, self.files)
        return source, source.dtype
