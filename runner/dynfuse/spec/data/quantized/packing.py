"""How a quantised entry of a file is given to `dequantize`: as codes, and a few smaller parts."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from dynfuse.ir.dtypes import Array, DType, Shape


class Part(StrEnum):
    """A weight is `(code - zero) * scale + offset`. Codes and zero points are signed."""

    CODES = "codes"
    SCALE = "scale"
    ZERO = "zero"
    OFFSET = "offset"
    #: Each column's group, if the codes' columns had to be sorted by it.
    GROUPS = "groups"


@dataclass(frozen=True)
class Packing:
    #: Of the codes, whose groups lie along the last axis.
    shape: Shape
    #: That the device keeps of each code: 4 or 8.
    bits: int
    group: int
    #: One that holds the scales and the offsets exactly.
    scale_dtype: DType
    optional_parts: tuple[Part, ...] = ()
    #: Whether the entry is the transpose of the codes.
    is_transposed: bool = False

    @property
    def parts(self) -> tuple[Part, ...]:
        return Part.CODES, Part.SCALE, *self.optional_parts

    def describe(self, part: Part, widened: DType) -> tuple[Shape, DType]:
        """Weights that are widened to 16 bits have no use for scales of 32."""
        per_group = (*self.shape[:-1], -(-self.shape[-1] // self.group))
        match part:
            case Part.CODES:
                return self.shape, DType.I8
            case Part.ZERO:
                return per_group, DType.I8
            case Part.GROUPS:
                return self.shape[-1:], DType.I32
        return per_group, DType.F16 if widened.is_half and not self.scale_dtype.is_half else self.scale_dtype

    def widened(self, read: Callable[[Part], Array]) -> Array:
        """The whole entry in f32, for a tensor that cannot stay packed."""
        groups = np.arange(self.shape[-1]) // self.group
        weights = read(Part.CODES).astype(np.float32)
        for part, apply in {Part.ZERO: np.subtract, Part.SCALE: np.multiply, Part.OFFSET: np.add}.items():
            if part in self.parts:
                apply(weights, read(part)[..., groups], out=weights)
        if Part.GROUPS in self.parts:
            weights = weights[..., np.argsort(np.argsort(read(Part.GROUPS), kind="stable"))]
        return weights.T if self.is_transposed else weights
