"""The scalar operations that expressions are made of."""

from enum import StrEnum, auto


class Primitive(StrEnum):
    """Each follows NumPy: integers wrap at their own width, and NaN passes through MIN and MAX."""

    ADD = auto()
    SUB = auto()
    MUL = auto()
    #: a * b + c, rounded once. Nothing else is ever contracted.
    FMA = auto()
    #: Floats only, and correctly rounded where the device offers that, as SQRT is.
    DIV = auto()
    #: DIV for a result in f16 or bf16, whose divisor serves many elements. An exact quotient stays exact.
    DIV_BY_SHARED = auto()
    #: DIV for a quotient that is only rounded to an 8-bit float. It gives the same code as DIV.
    DIV_FOR_CODE = auto()
    #: An integer divisor of zero gives 0, for MOD too.
    FLOOR_DIV = auto()
    MOD = auto()
    #: A negative integer exponent gives the truncated quotient: 0 unless the base is 1 or -1.
    POW = auto()
    MIN = auto()
    MAX = auto()
    NEG = auto()
    ABS = auto()

    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()

    #: Logical on bool, bitwise on integers.
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    #: A count that is negative or not below the width shifts every bit out.
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()

    #: Built by `select` and `cast`.
    SELECT = auto()
    CONVERT = auto()
    WRAP = auto()
    ROUND_TO_F16 = auto()
    ROUND_TO_BF16 = auto()
    #: Built by `to_bits` and `from_bits`: between a float and the unsigned integer that it is stored as.
    BITCAST = auto()
    BITCAST_F16 = auto()
    BITCAST_BF16 = auto()
    #: Built by `CodeFormat`: between an f32 and the low byte of an integer, which holds an 8-bit float.
    BITCAST_E4M3 = auto()
    BITCAST_E5M2 = auto()
    #: Built by `CodeFormat`: an f32 over a scale, rounded to even, plus a zero point, and saturated.
    QUANTIZE = auto()

    #: For floats: the OpenCL functions of the same names.
    ACOS = auto()
    ACOSH = auto()
    ASIN = auto()
    ASINH = auto()
    ATAN = auto()
    ATAN2 = auto()
    ATANH = auto()
    CEIL = auto()
    COPYSIGN = auto()
    COS = auto()
    COSH = auto()
    ERF = auto()
    ERFC = auto()
    EXP = auto()
    EXPM1 = auto()
    FLOOR = auto()
    FMOD = auto()
    LOG = auto()
    LOG10 = auto()
    LOG1P = auto()
    LOG2 = auto()
    RINT = auto()
    RSQRT = auto()
    SIN = auto()
    SINH = auto()
    SQRT = auto()
    TAN = auto()
    TANH = auto()

    #: For use inside built-in operators. In f32 they are good to a few units in the last place and may
    #: flush subnormal operands and results to zero; infinities and NaN behave. In f64 they are accurate.
    FAST_EXP2 = auto()
    FAST_RECIPROCAL = auto()
    #: It takes subnormals. In f32, its error between 0.5 and 2 is up to 2 ** -22, however small the result.
    FAST_LOG2 = auto()

    @property
    def is_predicate(self) -> bool:
        return self in (Primitive.EQ, Primitive.NE, Primitive.LT, Primitive.LE)

    @property
    def cost(self) -> int:
        """Roughly, in instructions."""
        return _COSTS.get(self, 1)


_LIBRARY_CALLS = (
    "floor_div mod pow acos acosh asin asinh atan atan2 atanh cos cosh erf erfc expm1 fmod log log10 log1p "
    "log2 sin sinh tan tanh"
)
_COSTS = (
    # A GPU applies these to an operand as it reads it.
    dict.fromkeys([Primitive.NEG, Primitive.ABS], 0)
    | dict.fromkeys([Primitive.FAST_EXP2, Primitive.FAST_RECIPROCAL, Primitive.RSQRT], 4)
    | {Primitive.DIV_BY_SHARED: 4, Primitive.DIV_FOR_CODE: 4, Primitive.QUANTIZE: 4, Primitive.FAST_LOG2: 7}
    | dict.fromkeys([Primitive.DIV, Primitive.SQRT, Primitive.EXP], 8)
    | dict.fromkeys(map(Primitive, _LIBRARY_CALLS.split()), 24)
)
