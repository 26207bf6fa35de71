"""Settles an input's shape, dtype and data from its declaration, the weights and what the caller binds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from dynfuse.errors import Location, SpecError
from dynfuse.ir.bounded import require_values
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.ir.expr import Tensor
from dynfuse.ir.ranges import Ranges
from dynfuse.ir.sizes import agree, is_symbolic, map_sizes
from dynfuse.spec.data.files import Files
from dynfuse.spec.data.quantized.packing import Packing
from dynfuse.spec.data.sources import Fill, Held, Source, Stacked, Stored, open_source, stored, with_tokenizer
from dynfuse.spec.language.constant_expressions import Params, constant, whole_number
from dynfuse.spec.language.params import placed, substitute, uses_sizes
from dynfuse.spec.language.sections import Declaration
from dynfuse.spec.language.validation import validate
from dynfuse.spec.resolve.states import Carried, Zeros
from dynfuse.spec.resolve.weights import WeightsFile
from dynfuse.spec.yaml.nodes import YamlNode

_OUTPUT_KEYS = ("record", "collect", "metric")


class UnboundError(SpecError):
    """The graph cannot be built until the caller binds an array."""


@dataclass(frozen=True)
class Declared:
    name: str
    fields: Declaration
    node: YamlNode
    #: The params of the block that declares it. Unlike `fields`, these two keep their run-time sizes.
    local_params: Params = field(default_factory=dict)
    shape: Shape | None = None
    #: Whether its shape or its data depends on one.
    has_sizes: bool = False

    def refusal(self, cause: str, key: str = "") -> SpecError:
        return SpecError(f"tensor '{self.name}': {cause}", self.node.nearest(key).location)

    def check_writable(self) -> None:
        for key in ("data", "constant", "trainable", "next", "pad"):
            if getattr(self.fields, key):
                raise self.refusal(f"an operator writes it, so it cannot have '{key}'", key)
        if self.fields.collect and (self.fields.record or self.fields.metric):
            key = "record" if self.fields.record else "metric"
            raise self.refusal(f"it cannot have both 'collect' and '{key}'; give one to a copy of it", key)
        for key in (*_OUTPUT_KEYS, "show"):
            if getattr(self.fields, key) and not self.fields.is_core:
                raise self.refusal(f"'{key}' is for outputs, and this is auxiliary; say 'memory: core'", key)

    def check_unwritten(self) -> None:
        fields = self.fields
        if fields.trainable and (fields.next or fields.constant is not None):
            key = "next" if fields.next else "constant"
            cause = (
                f"it cannot have '{key}': a trainable tensor is a state with 'train', and a constant without"
            )
            raise self.refusal(cause, key)
        if fields.trainable and not fields.is_core:
            raise self.refusal("a trainable tensor is core, so it cannot be auxiliary", "memory")
        if not (fields.is_core or fields.next):
            raise self.refusal("it is auxiliary, but no operator writes it", "memory")
        if fields.next and fields.constant:
            raise self.refusal("it has a 'next', and a state is never constant", "constant")
        for key in filter(partial(getattr, fields), _OUTPUT_KEYS):
            hint = f"; {'use' if key == 'metric' else key} '{fields.next}' instead" if fields.next else ""
            raise self.refusal(f"'{key}' is for outputs, but no operator writes it{hint}", key)
        if fields.show and not ((fields.next or fields.trainable) and fields.is_core):
            raise self.refusal("'show' is for outputs and core states, and this is neither", "show")

    def check_computed(self, tensor: Tensor, checks_shape: bool) -> None:
        shape, dtype = self.fields.shape, self.fields.dtype
        if checks_shape and self.shape is not None and not agree(self.shape, tensor.shape):
            raise self.refusal(f"its shape is declared as {shape}, but is {list(tensor.shape)}", "shape")
        if dtype not in (None, tensor.dtype):
            raise self.refusal(f"its dtype is declared as {dtype}, but is {tensor.dtype}; use cast", "dtype")
        if self.fields.metric and tensor.size != 1:
            raise self.refusal(
                f"a metric has one element, but this is {list(tensor.shape)}; take its mean", "metric"
            )


def read_declaration(name: str, node: YamlNode, params: Params) -> Declared:
    if not name:
        raise SpecError("a tensor's name cannot be empty", node.location)
    written = substitute(node, params)
    fields = validate(Declaration, {} if written is None else written, node, f"tensor '{name}'")
    return Declared(name, fields, node, shape=None if fields.shape is None else tuple(fields.shape))


@dataclass(frozen=True)
class Input:
    #: At its real size.
    tensor: Tensor
    is_constant: bool
    #: None if the caller has yet to bind it.
    source: Source | None
    location: Location
    #: What fills it out to its longest text.
    pad: float = 0
    #: Whether dynfuse added it, so that the caller knows nothing of it.
    is_hidden: bool = False
    #: Whether an optimiser updates it.
    is_trained: bool = False
    #: If `tensor` is a batch, the data set that `source` holds.
    whole: Tensor | None = None

    @property
    def packing(self) -> Packing | None:
        """If it has one, the graph's constants are its parts."""
        stays_packed = self.is_constant and self.tensor.dtype.is_float
        return self.source.packing if self.source and stays_packed else None

    def require_source(self) -> Source:
        if self.source is None:
            role = "constant" if self.is_constant else "input"
            raise SpecError(f"the {role} '{self.tensor.name}' is not bound, and has no data", self.location)
        return self.source

    def first_batch(self, source: Source) -> Array:
        assert self.whole
        examples = source.examples(self.whole).take(
            np.arange(self.tensor.shape[0]) % (source.shape or self.whole.shape)[0]
        )
        return np.resize(examples, self.tensor.shape)


@dataclass(frozen=True)
class Inputs:
    files: Files
    #: The first that has an entry gives it.
    weights: list[WeightsFile]
    params: Params
    #: The same, but with the run-time sizes among them left open.
    ranged_params: Params
    ranges: Ranges
    seed: int
    bound: Mapping[str, Source]
    carried: Mapping[str, Carried]
    #: For an input with no dtype, no data and no array. None leaves it unbound.
    assumed_dtype: DType | None
    #: Whether the caller may yet bind more arrays.
    is_early: bool
    #: Whether trainable tensors are states. Otherwise they are constants.
    trains: bool = False
    #: Whether the step only computes the metrics.
    validates: bool = False

    def find_weights(self, name: str) -> WeightsFile | None:
        return next((weights for weights in self.weights if weights.open().holds(name)), None)

    def _weights_of(self, declared: Declared) -> WeightsFile | None:
        """What the caller binds as an input is not worth a download, to see whether it is a weight too."""
        name, fields = declared.name, declared.fields
        source = self.bound.get(name)
        # A trainable tensor's data is only where it starts, if no saved weights have it.
        for weights in self.weights if fields.data is None or fields.trainable else ():
            if weights.is_costly and fields.next:
                continue
            if weights.is_costly and fields.constant is None and not isinstance(source, Held):
                if source:
                    continue
                if self.is_early:
                    raise UnboundError(f"tensor '{name}' may be an input or a weight", declared.node.location)
            if weights.open().holds(name):
                return weights
        return None

    def _is_trainable(self, declared: Declared) -> bool:
        """A file's patterns decide only where the declaration says nothing of what the tensor is."""
        fields = declared.fields
        if fields.trainable is not None or fields.data or fields.next or fields.constant is not None:
            return bool(fields.trainable)
        return any(weights.is_trainable(declared.name) for weights in self.weights)

    def declare(self, name: str, node: YamlNode, local_params: Params) -> Declared:
        declared = read_declaration(name, node, {**self.params, **map_sizes(self.ranges.real, local_params)})
        params = {**self.ranged_params, **local_params}
        if not (self.ranges.are_open and declared.fields.model_fields_set and uses_sizes(node, params)):
            return declared
        written = {key: substitute(child, params) for key, child in node.value.items() if key != "data"}
        shape = constant(written.pop("shape", None))
        require_values(written)
        shape = None if shape is None else tuple(map(whole_number, shape))
        return replace(declared, local_params=local_params, shape=shape, has_sizes=True)

    def ranged_tensor(self, declared: Declared, settled: Input) -> Tensor:
        """As the graph has it, with its run-time sizes."""
        shape = settled.tensor.shape
        if carried := self.carried.get(declared.name):
            shape = tuple(self.ranges.sizes.get(carried.size_name(axis), x) for axis, x in enumerate(shape))
        elif declared.shape and is_symbolic(declared.shape):
            shape = declared.shape
        require_values(shape if settled.is_constant or settled.is_trained else ())
        return replace(settled.tensor, shape=shape)

    def settle(self, declared: Declared) -> Input:
        declared.check_unwritten()
        is_trained = self.trains and self._is_trainable(declared)
        if carried := self.carried.get(declared.name):
            return Input(carried.tensor, False, Zeros(), declared.node.location, is_trained=is_trained)
        settled = self._settle_declared(declared, is_trained)
        if (is_trained or declared.fields.trainable) and not settled.tensor.dtype.is_float:
            raise declared.refusal(
                f"only floats can be trainable, and it is {settled.tensor.dtype}", "trainable"
            )
        if declared.fields.pad is not None:
            with placed(declared.node.nearest("pad"), f"tensor '{declared.name}': pad"):
                Fill(declared.fields.pad).check(settled.tensor)
        return settled

    def settle_data_set(self, declared: Declared, batch_size: int) -> Input:
        """A shape that starts with the batch's size is a batch's, and the data has its own length."""
        shape = declared.fields.shape
        if shape and shape[0] == batch_size:
            with placed(declared.node.nearest("data"), f"tensor '{declared.name}'"):
                source = self.bound.get(declared.name) or self._own_data(declared, None)[0]
            if source and source.shape and len(source.shape) == len(shape):
                fields = declared.fields.model_copy(update={"shape": [source.shape[0], *shape[1:]]})
                declared = replace(declared, fields=fields)
        return replace(self.settle(declared), is_constant=False)

    def _settle_declared(self, declared: Declared, is_trained: bool) -> Input:
        name, fields = declared.name, declared.fields
        is_state = is_trained or bool(fields.next)
        says_constant = not is_trained if fields.trainable else fields.constant
        if name in self.bound and not fields.is_core:
            raise declared.refusal("it is an auxiliary state, so it cannot be bound", "memory")
        weights = self._weights_of(declared)
        source = self.bound.get(name)
        with placed(declared.node.nearest("data"), f"tensor '{name}'"):
            own, own_dtype = self._own_data(declared, weights)
            source = source or own or (Zeros() if is_state else None)
            if source:
                source = with_tokenizer(source, fields.data, declared.node, self.files)
                source = source.as_declared(fields.data, fields.shape and fields.shape[-1])
            shape = tuple(fields.shape) if fields.shape is not None else source.shape if source else None
            assumed = DType.F32 if says_constant else self.assumed_dtype
            dtype = fields.dtype or own_dtype or (source.dtype if source else assumed)
            if shape is None or dtype is None:
                missing = "shape" if shape is None else "dtype"
                refusal = SpecError if says_constant or not fields.is_core else UnboundError
                raise refusal(
                    f"no operator writes it, and it has no {missing}: declare one, or bind an array"
                )
            tensor = Tensor(name, shape, dtype)
            if source:
                source.check(tensor)
        is_constant = weights is not None and not is_state if says_constant is None else says_constant
        return Input(
            tensor, is_constant, source, declared.node.location, fields.pad or 0, is_trained=is_trained
        )

    def _own_data(
        self, declared: Declared, weights: WeightsFile | None
    ) -> tuple[Source | None, DType | None]:
        """The data that the spec gives the tensor, and the dtype that goes with it."""
        name, data = declared.name, declared.fields.data
        if weights:
            entry = stored(weights.open(), name, name, weights.node.location)
            return entry, (entry.dtype.is_float and weights.fields.dtype) or entry.dtype
        # A file that another file replaces need not even exist.
        if data is None or ((data.file or data.files) and isinstance(self.bound.get(name), Stored | Stacked)):
            return None, None
        if data.text is not None and name in self.bound:
            return None, DType.I64
        node, pad = declared.node.nearest("data"), declared.fields.pad or 0
        source = open_source(data, node, name, self.seed, self.files, pad)
        return source, source.dtype
