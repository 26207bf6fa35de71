"""Params that are compiled for a listed value, and the padding that makes arrays fit it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, Shape
from dynfuse.ir.expr import Tensor
from dynfuse.spec.data.sources import Fill, Source
from dynfuse.spec.language.constant_expressions import Params, show, whole_number
from dynfuse.spec.language.params import resolve_params, substitute
from dynfuse.spec.language.sections import Bucket
from dynfuse.spec.language.validation import validate
from dynfuse.spec.yaml.nodes import YamlNode

#: For each padded axis of a tensor, its size before padding.
Sizes = Mapping[int, int]


class Bucketed(int):
    """A bucket's size. It keeps its param's name wherever it stands alone, as in a block's params."""

    param: str

    def __new__(cls, size: int, param: str) -> Self:
        bucketed = super().__new__(cls, size)
        bucketed.param = param
        return bucketed

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


@dataclass(frozen=True)
class Buckets:
    """Data and settings see the `exact` params, and shapes and operators the `padded` ones."""

    exact: Params
    padded: Params
    #: Whether the spec lists any, even if none is in use.
    are_listed: bool = False

    @property
    def in_use(self) -> dict[str, int]:
        return {value.param: value for value in self.padded.values() if isinstance(value, Bucketed)}

    def exact_within(self, local: Params) -> Params:
        """The exact params inside a block that has these of its own."""
        exact = {name: self.exact[each.param] for name, each in local.items() if isinstance(each, Bucketed)}
        return {**self.exact, **local, **exact}


def choose_buckets(
    root: YamlNode, defaults: Mapping[str, YamlNode], given: Params, params: Params, pads: bool
) -> Buckets:
    listed, chosen = root.mapping("buckets"), {}
    for name, node in listed.items():
        sizes = _read_sizes(name, node, params)
        try:
            value = whole_number(params[name])
        except SpecError:
            cause = f"buckets: the param '{name}' must be a whole number, not {show(params[name])}"
            raise SpecError(cause, root.nearest("buckets").key_location(name)) from None
        if pads and 0 <= value <= max(sizes):
            chosen[name] = Bucketed(min(size for size in sizes if size >= value), name)
    return Buckets(
        params, resolve_params(defaults, {**given, **chosen}, {}) if chosen else params, bool(listed)
    )


def _read_sizes(name: str, node: YamlNode, params: Params) -> list[int]:
    return validate(Bucket, {"sizes": substitute(node, params)}, node, f"buckets of '{name}'").sizes


def unpadded_shape(shape: Shape, sizes: Sizes) -> Shape:
    return tuple(sizes.get(axis, extent) for axis, extent in enumerate(shape))


def differing_sizes(padded: Shape, exact: Shape) -> dict[int, int]:
    return {
        axis: size for axis, (extent, size) in enumerate(zip(padded, exact, strict=True)) if size != extent
    }


def pad_array(array: Array, tensor: Tensor, pad: float) -> Array:
    if array.shape == tensor.shape:
        return array
    padded = Fill(pad).load(tensor)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def crop_array(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else np.array(array[tuple(map(slice, shape))])


@dataclass(frozen=True)
class Padded(Source):
    """Data of another shape, filled out at the end of each axis."""

    shape: Shape = field()
    data: Source
    pad: float

    def load(self, tensor: Tensor) -> Array:
        return self._load(tensor)  # The data names its own place in an error.

    def _load(self, tensor: Tensor) -> Array:
        return pad_array(self.data.load(Tensor(tensor.name, self.shape, tensor.dtype)), tensor, self.pad)
