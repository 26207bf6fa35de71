"""Each primitive as OpenCL C, on scalars or vectors."""

from collections.abc import Sequence

from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Apply, Constant
from dynfuse.ir.primitives import Primitive
from dynfuse.kernels.emit.codes import divide_for_code
from dynfuse.kernels.emit.storage import decode, encode
from dynfuse.kernels.emit.types import LANE, hidden_zero, storage_type, value_type, vector_of
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import Workaround

_INFIX = {
    Primitive.ADD: "+",
    Primitive.SUB: "-",
    Primitive.MUL: "*",
    Primitive.DIV: "/",
    Primitive.DIV_BY_SHARED: "/",
    Primitive.EQ: "==",
    Primitive.NE: "!=",
    Primitive.LT: "<",
    Primitive.LE: "<=",
    Primitive.AND: "&",
    Primitive.OR: "|",
    Primitive.XOR: "^",
}
_PTX = {
    Primitive.MAX: "max.NaN.f32",
    Primitive.MIN: "min.NaN.f32",
    Primitive.FAST_EXP2: "ex2.approx.ftz.f32",
    Primitive.FAST_LOG2: "lg2.approx.f32",
    Primitive.FAST_RECIPROCAL: "rcp.approx.ftz.f32",
}


def spell(writer: Writer, term: Apply, operands: Sequence[str], width: int) -> str:
    """`operands` are names or literals, all of `width`."""
    primitive, dtype, source = term.primitive, term.dtype, term.operands[-1].dtype
    if primitive is Primitive.SELECT:
        condition, chosen, otherwise = operands
        if width > 1 and dtype.itemsize == 8:
            # Mesa's `?:` and `select` misread a condition of 64-bit lanes.
            mask = f"as_{value_type(dtype, width)}(convert_long{width}({condition}))"
            return f"bitselect({otherwise}, {chosen}, {mask})"
        return f"{condition} ? {chosen} : {otherwise}"
    if primitive.is_predicate:
        # A true lane is -1, so it is less than a false one.
        left, right = operands[::-1] if source is DType.BOOL and width > 1 else operands
        comparison = f"{left} {_INFIX[primitive]} {right}"
        return f"convert_int{width}({comparison})" if width > 1 and source.itemsize == 8 else comparison
    if primitive is Primitive.CONVERT:
        return _converted(operands[0], source, dtype, width)
    if primitive in (Primitive.ROUND_TO_F16, Primitive.ROUND_TO_BF16):
        return _rounded(writer, term, operands[0], width)
    if primitive in (Primitive.BITCAST, Primitive.BITCAST_F16, Primitive.BITCAST_BF16):
        return _bitcast(writer, term, operands[0], width)
    if dtype is DType.BOOL:
        return _logical(primitive, operands)
    return (
        _on_floats(writer, term, operands, width)
        if dtype.is_float
        else _on_integers(writer, term, operands, width)
    )


def _logical(primitive: Primitive, operands: Sequence[str]) -> str:
    if primitive is Primitive.NOT:
        return f"!{operands[0]}"
    symbols = {Primitive.MIN: "&", Primitive.MUL: "&", Primitive.MAX: "|", Primitive.ADD: "|"}
    return f" {(_INFIX | symbols)[primitive]} ".join(operands)


def _on_floats(writer: Writer, term: Apply, operands: Sequence[str], width: int) -> str:
    primitive, scalar = term.primitive, value_type(term.dtype)
    first, last = operands[0], operands[-1]
    is_shared = primitive is Primitive.DIV_BY_SHARED and LANE not in term.operands[1].variables
    if is_shared and width > 1 and writer.target.has_fast_fma:
        return f"{writer.helper('divide_by_scalar', f'divide_x{width}', width=width)}({first}, ({last}).s0)"
    if primitive is Primitive.DIV_FOR_CODE:
        return divide_for_code(writer, term, first, last, width)
    if primitive in _INFIX:
        return f"{first} {_INFIX[primitive]} {last}"
    if primitive in _PTX and writer.target.has_ptx and term.dtype is DType.F32:
        name = writer.helper("instruction", f"{primitive}_ptx", text=_PTX[primitive], count=len(operands))
        return _lanewise(writer, name, scalar, operands, width)
    match primitive:
        case Primitive.NEG if Workaround.HIDE_NEGATION in writer.target.workarounds:
            return f"{first} * ({hidden_zero(scalar)} - 1)"
        case Primitive.NEG:
            return f"-{first}"
        case Primitive.ABS:
            return f"fabs({first})"
        case Primitive.MIN | Primitive.MAX:
            return _extreme(writer, term, first, last, width)
        case Primitive.FAST_EXP2 | Primitive.FAST_LOG2:
            name = primitive.removeprefix("fast_")
            if writer.target.is_cpu and term.dtype is DType.F32:
                name = writer.helper(f"polynomial_{name}", f"{primitive}_x{width}", width=width)
            return f"{name}({first})"
        case Primitive.FAST_RECIPROCAL:
            return f"1.0f / {first}"
        case Primitive.FLOOR_DIV | Primitive.MOD:
            name = writer.helper(f"float_{primitive}", f"{primitive}_{term.dtype}", type=scalar)
            return _lanewise(writer, name, scalar, operands, width)
    return f"{primitive}({', '.join(operands)})"


def _extreme(writer: Writer, term: Apply, first: str, last: str, width: int) -> str:
    """The larger or the smaller float, or NaN if either is."""
    beats = f"({last} {'>' if term.primitive is Primitive.MAX else '<'} {first})"
    if isinstance(bound := term.operands[1], Constant) and bound.text != "nan":
        return f"({beats}) ? {last} : {first}"
    if writer.target.is_cpu and width > 1 and term.dtype is DType.F32:
        # A true lane has every bit set, which is a NaN. A running maximum then waits for no comparison.
        return f"as_float{width}(as_int{width}({beats} ? {last} : {first}) | ({last} != {last}))"
    return f"({beats} | ({last} != {last})) ? {last} : {first}"


def _on_integers(writer: Writer, term: Apply, operands: Sequence[str], width: int) -> str:
    primitive, dtype = term.primitive, term.dtype
    own = value_type(dtype, width)
    unsigned = "u" + own.removeprefix("u")
    # Signed overflow is undefined in C, so whatever may wrap is computed unsigned.
    bits = [operand if own == unsigned else f"as_{unsigned}({operand})" for operand in operands]
    match primitive:
        case Primitive.AND | Primitive.OR | Primitive.XOR:
            return f" {_INFIX[primitive]} ".join(operands)
        case Primitive.MIN | Primitive.MAX:
            return f"{primitive}({', '.join(operands)})"
        case Primitive.ADD | Primitive.SUB | Primitive.MUL:
            result = f" {_INFIX[primitive]} ".join(bits)
        case Primitive.FMA:
            result = "{} * {} + {}".format(*bits)
        case Primitive.NEG:
            result = f"-{bits[0]}"
        case Primitive.NOT:
            result = f"~{bits[0]}"
        case Primitive.ABS:
            result = f"max({operands[0]}, as_{own}(-{bits[0]}))" if own != unsigned else bits[0]
        case Primitive.WRAP:
            result = f"convert_{unsigned}({operands[0]})"
        case _:
            scalar = value_type(dtype)
            name = writer.helper(
                f"integer_{primitive}", f"{primitive}_{dtype}", type=scalar, bits=8 * dtype.itemsize
            )
            result = _lanewise(writer, name, scalar, operands, width)
    return _wrapped(f"as_{own}({result})", dtype)


def _wrapped(value: str, dtype: DType) -> str:
    if dtype.itemsize >= 4:
        return value
    sign = 1 << (8 * dtype.itemsize - 1)
    low_bits = f"{value} & {2 * sign - 1:#x}"
    return low_bits if dtype.is_unsigned else f"(({low_bits}) ^ {sign:#x}) - {sign:#x}"


def _converted(value: str, source: DType, dtype: DType, width: int) -> str:
    result = value_type(dtype, width)
    if source is DType.BOOL:
        return f"convert_{result}({value} & 1)"
    if dtype.is_float:
        return f"convert_{result}({value})"
    if source.is_float:
        value = f"{value} == {value} ? {value} : ({value_type(source, width)})0"
    saturated = f"convert_{storage_type(dtype, width)}_sat({value})"
    return saturated if dtype.itemsize >= 4 else f"convert_{result}({saturated})"


def _rounded(writer: Writer, term: Apply, value: str, width: int) -> str:
    half = DType.F16 if term.primitive is Primitive.ROUND_TO_F16 else DType.BF16
    if term.operands[0].dtype is DType.F64:
        narrow = writer.helper("round_to_odd", "round_to_odd")
        value = _lanewise(writer, narrow, "double", [value], width, returns="float")
    return decode(writer, encode(writer, value, half, width), half, width)


def _bitcast(writer: Writer, term: Apply, value: str, width: int) -> str:
    if term.primitive is Primitive.BITCAST:
        return f"as_{value_type(term.dtype, width)}({value})"
    half = DType.F16 if term.primitive is Primitive.BITCAST_F16 else DType.BF16
    source, result = (DType.U16, half) if term.dtype.is_float else (half, DType.U16)
    return decode(writer, encode(writer, value, source, width), result, width)


def _lanewise(
    writer: Writer, name: str, scalar: str, operands: Sequence[str], width: int, returns: str = ""
) -> str:
    """A call of a scalar function on each lane."""
    if width > 1:
        name = writer.helper(
            "lanewise",
            f"{name}_x{width}",
            function=name,
            type=vector_of(scalar, width),
            returns=vector_of(returns or scalar, width),
            count=len(operands),
            width=width,
        )
    return f"{name}({', '.join(operands)})"
