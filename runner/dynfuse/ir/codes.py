"""Codes of 8 bits: the conversions of 8-bit floats, and how a product's operand shows that it is codes."""

from enum import StrEnum, auto
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from dynfuse.ir.bounded import is_multiple
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Apply, Expr, apply, cast, constant, from_bits, loads, select, to_bits
from dynfuse.ir.index import substitute, variable
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.quantized import Dequantized
from dynfuse.ir.terms import Term

#: Both formats of floats have a NaN with these bits.
NAN_BITS = 0x7F
#: The lengths of the blocks along K that may have scales of their own. Matrix instructions sum 32 bytes.
_BLOCKS = (1024, 512, 256, 128, 64, 32)


class CodeFormat(StrEnum):
    I8 = auto()
    U8 = auto()
    E4M3 = auto()
    E5M2 = auto()

    @classmethod
    def _missing_(cls, value: object) -> "CodeFormat | None":
        """Accept NumPy's spellings, as a dtype does."""
        return next((each for each in cls if each.numpy.name == value), None)

    @property
    def is_float(self) -> bool:
        return self in _FLOATS

    @property
    def dtype(self) -> DType:
        """Of a tensor of such codes."""
        return DType.I8 if self is CodeFormat.I8 else DType.U8

    @property
    def numpy(self) -> np.dtype[Any]:
        return _FLOATS.get(self, self.dtype.numpy)

    @property
    def limits(self) -> Any:
        """Of a format of floats, as NumPy's `finfo` gives them."""
        return ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]

    def decoded(self, byte: Expr, integers: DType = DType.I32) -> Expr:
        """A float becomes an f32."""
        return Apply(self._bitcast, DType.F32, (byte,)) if self.is_float else cast(byte, integers)

    def quantized(self, value: Expr, scale: Expr, zero: Expr | None = None) -> Expr:
        """The code that is nearest to a quotient of f32. Ties go to even, and it saturates."""
        if self.is_float:
            return Apply(self._bitcast, DType.U8, (apply(Primitive.DIV_FOR_CODE, value, scale),))
        point = cast(zero, self.dtype) if zero else constant(0, self.dtype)
        return Apply(Primitive.QUANTIZE, self.dtype, (value, scale, point))

    @property
    def _bitcast(self) -> Primitive:
        return Primitive(f"bitcast_{self}")


_FLOATS: dict[CodeFormat, np.dtype[Any]] = {
    CodeFormat.E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    CodeFormat.E5M2: np.dtype(ml_dtypes.float8_e5m2),
}
#: The primitives that `decoded` and `quantized` apply to floats.
BYTE_FLOATS = {Primitive.BITCAST_E4M3: CodeFormat.E4M3, Primitive.BITCAST_E5M2: CodeFormat.E5M2}


def quantizes(term: Term) -> bool:
    """Whether it rounds a float to a code."""
    primitives = (Primitive.QUANTIZE, *BYTE_FLOATS)
    return isinstance(term, Apply) and term.primitive in primitives and term.dtype.is_integer


def in_bit_arithmetic(conversion: Apply) -> Expr:
    """One of `BYTE_FLOATS`, for a device with no instruction for it."""
    convert = _widened if conversion.dtype.is_float else _narrowed
    return convert(conversion.operands[0], BYTE_FLOATS[conversion.primitive])


def _widened(byte: Expr, own: CodeFormat) -> Expr:
    """By way of f16, whose upper half e5m2 is."""
    if own is CodeFormat.E5M2:
        return from_bits(cast(byte, DType.U16, wrap=True) * 256, DType.F16)
    # The sign is also in the exponent's top bit. That is cleared, unless a NaN's carry reaches it.
    bits = cast(cast(byte, DType.I8, wrap=True), DType.U16, wrap=True) * 128
    return from_bits(apply(Primitive.XOR, bits, bits + 128 & 0x4000), DType.F16) * 256


def _narrowed(value: Expr, own: CodeFormat) -> Expr:
    limits = own.limits
    magnitude, dropped = apply(Primitive.MIN, abs(value), float(limits.max)), 23 - limits.nmant
    bits = to_bits(magnitude, DType.F32)
    is_odd = apply(Primitive.SHIFT_RIGHT, bits, dropped) & 1
    rebiased = bits - ((126 + limits.minexp << 23) - (1 << dropped - 1) + 1)
    normal = apply(Primitive.SHIFT_RIGHT, rebiased + is_odd, dropped)
    # The last place of this sum is that of a subnormal, so adding rounds to it.
    subnormal = to_bits(magnitude + float(limits.smallest_subnormal) * 2**23, DType.F32) & 0xFF
    sign = apply(Primitive.SHIFT_RIGHT, to_bits(value, DType.F32), 24) & 0x80
    code = select(magnitude < float(limits.smallest_normal), subnormal, normal) | sign
    return cast(select(apply(Primitive.EQ, value, value), code, NAN_BITS), DType.U8, wrap=True)


class Codes(NamedTuple):
    """An operand of a product, as 8-bit units take it. Its `byte` is 0 where it is padded."""

    byte: Expr
    format: CodeFormat
    #: If each `block` of terms along K has a scale of its own, that scale, in f32.
    scale: Expr | None = None
    block: int = 0

    @classmethod
    def of_value(cls, value: Expr) -> "Codes | None":
        """If `value` is a byte as a number."""
        match value:
            case Expr(dtype=DType.I8 | DType.U8):
                return cls(value, CodeFormat(value.dtype))
            case Apply(primitive, DType.I32 | DType.F32, (Expr(dtype=DType.I8 | DType.U8) as byte,)):
                if primitive in (Primitive.CONVERT, Primitive.WRAP, *BYTE_FLOATS):
                    return cls(byte, BYTE_FLOATS.get(primitive) or CodeFormat(byte.dtype))
        return None

    @classmethod
    def of_operand(cls, operand: Expr, k: int) -> "Codes | None":
        """If an operand that is summed over r0 < `k` is bytes as numbers, perhaps scaled by blocks."""
        if not isinstance(operand, Dequantized):
            return cls.of_value(operand)
        codes = None if operand.addend else cls.of_value(operand.code)
        block = codes and sharing_terms(operand.scale, k, _BLOCKS)
        return codes._replace(scale=operand.scale, block=block) if codes and block else None


def sharing_terms(factor: Expr, k: int, lengths: tuple[int, ...]) -> int:
    """The first of `lengths` for which each such run of r0 < `k` has one value of `factor`, or else 0."""
    for length in lengths:
        if is_multiple(k, length):
            placed = substitute(
                factor, {"r0": variable("r0", k // length) * length + variable("within", length)}
            )
            if not any("within" in load.offset.variables | load.mask.variables for load in loads(placed)):
                return length
    return 0
