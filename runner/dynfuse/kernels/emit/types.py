"""How dtypes and constants are spelled in OpenCL C."""

import math

import numpy as np

from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Constant

#: The variable that runs along a vector. What doesn't depend on it stays a scalar.
LANE = "lane"

_STORAGE = {
    DType.F16: "ushort",
    DType.BF16: "ushort",
    DType.F32: "float",
    DType.F64: "double",
    DType.I8: "char",
    DType.I16: "short",
    DType.I32: "int",
    DType.I64: "long",
    DType.U8: "uchar",
    DType.U16: "ushort",
    DType.U32: "uint",
    DType.U64: "ulong",
    DType.BOOL: "uchar",
}


def vector_of(scalar: str, width: int) -> str:
    return scalar if width == 1 else f"{scalar}{width}"


def storage_type(dtype: DType, width: int = 1) -> str:
    return vector_of(_STORAGE[dtype], width)


def value_type(dtype: DType, width: int = 1) -> str:
    """Narrow integers are held in ints. So is bool: true is 1 in a scalar and -1 in a vector's lane."""
    return vector_of(_STORAGE[dtype.computed] if dtype.computed.itemsize >= 4 else "int", width)


def bits_type(dtype: DType, width: int) -> str:
    """What narrow elements travel as: words, since GPUs split narrow vectors into small accesses."""
    size = dtype.itemsize * width
    return vector_of("uint", size // 4) if dtype.itemsize < 4 <= size else storage_type(dtype, width)


def component(vector: str, position: int, width: int) -> str:
    return vector if width == 1 else f"{vector}.s{position:x}"


def hidden_zero(kind: str) -> str:
    """No launch has an offset, but a compiler can't know that."""
    return f"(({kind})get_global_offset(0))"


def literal(constant: Constant) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype.is_float and not math.isfinite(value):
        name = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
        return name if dtype is DType.F32 else f"((double){name})"
    if dtype.is_float:
        text = f"{np.float32(value)!s}f" if dtype is DType.F32 else repr(value)
    else:
        suffix = {"int": "", "uint": "u", "long": "l", "ulong": "ul"}[value_type(dtype)]
        # C has no negative literals, and the least integer's magnitude doesn't fit its type.
        text = f"{value + 1}{suffix} - 1" if value == dtype.lowest < 0 else f"{value}{suffix}"
    return f"({text})" if text.startswith("-") else text
