"""Between memory and values: vector accesses, and the conversion of narrow types."""

from dynfuse.ir.dtypes import DType
from dynfuse.kernels.emit.codes import pack_low_bytes, permutes_bytes, unpack_integers
from dynfuse.kernels.emit.types import bits_type, hidden_zero, storage_type, value_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import Workaround


def decode(writer: Writer, bits: str, dtype: DType, width: int) -> str:
    """Stored bits as a value."""
    if dtype.is_half:
        return f"{half_helper(writer, 'widen', dtype, width)}({bits})"
    if dtype.itemsize >= 4:
        return bits
    if permutes_bytes(writer.target, dtype, width):
        return unpack_integers(writer, bits, dtype, width)
    value = f"convert_{value_type(dtype, width)}({as_elements(bits, dtype, width)})"
    if dtype.itemsize == 1 and Workaround.HIDE_BYTES in writer.target.workarounds:
        value = f"({value} + {hidden_zero('int')})"
    return f"{value} != 0" if dtype is DType.BOOL else value


def encode(writer: Writer, value: str, dtype: DType, width: int) -> str:
    """A value as stored bits, rounded to nearest even."""
    if dtype.is_half:
        return f"{half_helper(writer, 'narrow', dtype, width)}({value})"
    if dtype.itemsize >= 4:
        return value
    if permutes_bytes(writer.target, dtype, width):
        return pack_low_bytes(writer, value, width)
    value = f"{value} & 1" if dtype is DType.BOOL else value
    return as_bits(f"convert_{storage_type(dtype, width)}({value})", dtype, width)


def as_bits(elements: str, dtype: DType, width: int) -> str:
    bits = bits_type(dtype, width)
    return elements if bits == storage_type(dtype, width) else f"as_{bits}({elements})"


def as_elements(bits: str, dtype: DType, width: int) -> str:
    elements = storage_type(dtype, width)
    return bits if elements == bits_type(dtype, width) else f"as_{elements}({bits})"


def read_vector(pointer: str, dtype: DType, width: int, is_aligned: bool) -> str:
    if is_aligned:
        return f"*(global const {bits_type(dtype, width)} *)({pointer})"
    return as_bits(f"vload{width}(0, {pointer})", dtype, width)


def write_vector(pointer: str, bits: str, dtype: DType, width: int, is_aligned: bool) -> str:
    if is_aligned:
        return f"*(global {bits_type(dtype, width)} *)({pointer}) = {bits};"
    return f"vstore{width}({as_elements(bits, dtype, width)}, 0, {pointer});"


def half_helper(writer: Writer, direction: str, dtype: DType, width: int) -> str:
    if writer.target.has_ptx and width > 1:
        variant = "pairs_ptx"
    else:
        variant = f"f16_{writer.target.half_conversion}" if dtype is DType.F16 else "bf16"
    is_scalar_rounding = (direction, variant, width) == ("narrow", "f16_fp16_extension", 1)
    if is_scalar_rounding and Workaround.CAST_TO_HALF in writer.target.workarounds:
        variant = "f16_cast"
    name = f"{direction}_{dtype}x{width}"
    return writer.helper(
        f"{direction}_{variant}", name, dtype=dtype, bits=bits_type(dtype, width), width=width
    )
