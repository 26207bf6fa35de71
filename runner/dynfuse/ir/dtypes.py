"""Element types."""

from enum import StrEnum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


class DType(StrEnum):
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    U8 = "u8"
    U16 = "u16"
    U32 = "u32"
    U64 = "u64"
    BOOL = "bool"

    @classmethod
    def _missing_(cls, value: object) -> "DType | None":
        """Accept any letter case and NumPy's spellings."""
        spelling = str(value).lower()
        return next((dtype for dtype in cls if spelling in (dtype.value, dtype.numpy.name)), None)

    @property
    def numpy(self) -> np.dtype[Any]:
        return _NUMPY[self]

    @property
    def itemsize(self) -> int:
        return _NUMPY[self].itemsize

    @property
    def is_float(self) -> bool:
        return self in (DType.F16, DType.BF16, DType.F32, DType.F64)

    @property
    def is_half(self) -> bool:
        return self in (DType.F16, DType.BF16)

    @property
    def is_integer(self) -> bool:
        return self.value[0] in "iu"

    @property
    def is_unsigned(self) -> bool:
        return self.value[0] == "u"

    @property
    def computed(self) -> "DType":
        """The type that arithmetic is done in: f16 and bf16 are for storage only."""
        return DType.F32 if self.is_half else self

    @property
    def unsigned(self) -> "DType":
        """The unsigned integer of the same size."""
        return DType(f"u{8 * self.itemsize}")

    @property
    def tolerance(self) -> float:
        """The default `rtol` for a value that has passed through this type."""
        return {DType.F64: 1e-9, DType.F32: 1e-4, DType.F16: 1e-2, DType.BF16: 5e-2}.get(self, 0.0)

    @property
    def lowest(self) -> float:
        if self.is_integer:
            return int(np.iinfo(self.numpy).min)
        return -np.inf if self.is_float else False

    @property
    def highest(self) -> float:
        if self.is_integer:
            return int(np.iinfo(self.numpy).max)
        return np.inf if self.is_float else True


_NUMPY: dict[DType, np.dtype[Any]] = {
    DType.BF16: np.dtype(ml_dtypes.bfloat16),
    DType.BOOL: np.dtype(np.bool_),
} | {dtype: np.dtype(f"{dtype[0]}{int(dtype[1:]) // 8}") for dtype in DType if dtype[0] != "b"}
