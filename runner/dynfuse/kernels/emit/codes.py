"""Making and reading 8-bit codes in few instructions. `emit/codes.cl` has the functions."""

from collections.abc import Callable
from typing import Any

from dynfuse.ir.codes import BYTE_FLOATS, CodeFormat
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Apply, Constant, Expr, replace_loads
from dynfuse.ir.primitives import Primitive
from dynfuse.kernels.emit.matrix_instructions import instruction_for
from dynfuse.kernels.emit.types import LANE, bits_type
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import Target

#: Gives an expression in OpenCL C, at a width.
Speller = Callable[[Expr, int], str]
#: Bytes are packed and unpacked a word at a time.
_WORD = 4
_TEMPLATE = "emit/codes.cl"


def quantize(writer: Writer, term: Apply, spelt: Speller, width: int) -> str:
    """The packed codes of a QUANTIZE."""
    x, (scale, zero), dtype = term.operands[0], map(_unmasked, term.operands[1:]), term.dtype
    if not _has_reciprocal(writer.target, width, scale, zero):
        name = _function(writer, "quantize_by_division", CodeFormat(dtype), width)
        return f"{name}({', '.join(spelt(each, width) for each in (x, scale, zero))})"
    match x:
        case Apply(Primitive.MAX, _, (unclamped, Constant(text="0.0"))):
            x, clamps = unclamped, "x"
        case _:
            clamps = "quotient" if _number(zero) == dtype.lowest else ""
    # With the zero point -128, the codes are those of u8 with their top bits flipped.
    is_flipped = _number(zero) == dtype.lowest != 0
    has_zero = _number(zero) != 0 and not is_flipped
    own = CodeFormat.U8 if is_flipped else CodeFormat(dtype)
    pack = _function(writer, "pack_integers", own, width, has_ptx=writer.target.has_ptx)
    values = {"reciprocal": _reciprocal(writer), "pack": pack, "clamps": clamps, "has_zero": has_zero}
    variant = f"_clamping_{clamps}" * bool(clamps) + "_with_zero" * has_zero
    name = _function(writer, "quantize_by_reciprocal", own, width, variant, **values)
    operands = [spelt(x, width), spelt(scale, 1), *([spelt(zero, 1)] if has_zero else [])]
    return f"{name}({', '.join(operands)}){' ^ 0x80808080' * is_flipped}"


def divide_for_code(writer: Writer, term: Apply, dividend: str, divisor: str, width: int) -> str:
    if not _has_reciprocal(writer.target, width, term.operands[1]):
        return f"{dividend} / {divisor}"
    values = {"reciprocal": _reciprocal(writer), "width": width}
    name = writer.helper("divide_by_reciprocal", f"divide_for_code_x{width}", _TEMPLATE, **values)
    return f"{name}({dividend}, ({divisor}).s0)"


def permutes_bytes(target: Target, dtype: DType, width: int) -> bool:
    """Whether `unpack_integers` and `pack_low_bytes` serve, in place of plain conversions."""
    return dtype in (DType.I8, DType.U8) and target.has_ptx and width >= _WORD


def unpack_integers(writer: Writer, bits: str, dtype: DType, width: int) -> str:
    return f"{_function(writer, 'unpack_integers', CodeFormat(dtype), width)}({bits})"


def pack_low_bytes(writer: Writer, value: str, width: int) -> str:
    return f"{_function(writer, 'pack_low_bytes', CodeFormat.U8, width)}({value})"


def has_instruction(target: Target, conversion: Apply, width: int) -> bool:
    """For one of `BYTE_FLOATS`. The cards that multiply 8-bit floats also convert them."""
    own = BYTE_FLOATS[conversion.primitive]
    is_byte = 1 in (conversion.dtype.itemsize, conversion.operands[0].dtype.itemsize)
    return target.has_ptx and width >= _WORD and is_byte and instruction_for(target, own, own) is not None


def pack_floats(writer: Writer, value: str, own: CodeFormat, width: int) -> str:
    return f"{_function(writer, 'pack_floats', own, width)}({value})"


def unpack_floats(writer: Writer, bits: str, own: CodeFormat, width: int) -> str:
    """As the bits of f16."""
    return f"{_function(writer, 'unpack_floats', own, width)}({bits})"


def _unmasked(factor: Expr) -> Expr:
    """Under a pad, a tensor's one scale has each lane's mask, though it is always safe to read."""
    return replace_loads(
        factor, lambda load: load.tensor.at([0] * len(load.indices)) if load.tensor.size == 1 else load
    )


def _has_reciprocal(target: Target, width: int, *factors: Expr) -> bool:
    """NVIDIA's division is a long routine, so lanes that share a scale multiply instead."""
    return target.has_tensor_cores and width >= _WORD and all(LANE not in each.variables for each in factors)


def _reciprocal(writer: Writer) -> str:
    return writer.helper("reciprocal", "reciprocal_of", _TEMPLATE)


def _function(
    writer: Writer, macro: str, own: CodeFormat, width: int, variant: str = "", /, **values: Any
) -> str:
    values |= {"format": own, "bits": bits_type(own.dtype, width), "width": width}
    return writer.helper(macro, f"{macro}_{own}x{width}{variant}", _TEMPLATE, **values)


def _number(zero: Expr) -> float | None:
    """A zero point's value, if the spec gives it as a number."""
    match zero:
        case Apply(Primitive.CONVERT, dtype, (Constant(value=value),)):
            return min(max(value, dtype.lowest), dtype.highest)
    return zero.value if isinstance(zero, Constant) else None
