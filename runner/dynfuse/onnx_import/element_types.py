"""ONNX's element types. The numbers of a narrow one, such as int4, are held exactly in a wider dtype."""

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType

_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()}
_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType}
_HOLDERS = {"int2": DType.I8, "int4": DType.I8, "uint2": DType.U8, "uint4": DType.U8, "float8e8m0": DType.F32}
_HOLDERS |= dict.fromkeys(
    ("float4e2m1", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz"), DType.F16
)
#: The narrow types, each with the dtype that holds it.
NARROW = {code: _HOLDERS[name] for code, name in _NAMES.items() if name in _HOLDERS}
_NARROW_IN_NUMPY = {onnx.helper.tensor_dtype_to_np_dtype(code): code for code in NARROW}


def type_name(code: int) -> str:
    return _NAMES.get(code, str(code))


def read_dtype(code: int) -> DType:
    if dtype := _DTYPES.get(code) or NARROW.get(code):
        return dtype
    raise SpecError(f"the element type {type_name(code)} is not supported")


def widened_if_narrow(given: ArrayLike) -> Array:
    array = np.asarray(given)
    code = _NARROW_IN_NUMPY.get(array.dtype)
    return array.astype(NARROW[code].numpy) if code else array


def as_declared(array: Array, code: int) -> Array:
    """An output in the model's type, which may be narrower than the spec's."""
    return array.astype(onnx.helper.tensor_dtype_to_np_dtype(code)) if code in NARROW else array
