"""Recognises the operands of products that are 8-bit codes, with their zero points and scales."""

from dataclasses import dataclass, replace

from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.recompute.inlining import element_read
from dynfuse.ir.codes import CodeFormat, Codes
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import (
    TRUE,
    Apply,
    Constant,
    Expr,
    Load,
    cast,
    constant,
    may_fault,
    replace_loads,
    select,
)
from dynfuse.ir.nodes import Map
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.quantized import Dequantized


@dataclass(frozen=True)
class CodeOperand:
    """(code - zero) * scale where `mask` holds, and 0 elsewhere. Neither factor varies within a sum."""

    byte: Expr
    format: CodeFormat
    mask: Expr = TRUE
    #: A byte too, though it may differ in signedness.
    zero: Expr | None = None
    scale: Expr | None = None

    @property
    def code(self) -> Expr:
        return self.format.decoded(select(self.mask, self.byte, 0))

    @property
    def centred(self) -> Expr:
        if not self.zero:
            return self.code
        return select(self.mask, self.format.decoded(self.byte) - cast(self.zero, DType.I32), 0)

    @property
    def reach(self) -> float:
        """The greatest magnitude of a centred integer."""
        zero, own = self.zero or constant(0, DType.I8), self.format.dtype
        low, high = (
            [zero.value] * 2 if isinstance(zero, Constant) else (zero.dtype.lowest, zero.dtype.highest)
        )
        return max(own.highest - low, high - own.lowest)


class OperandReader:
    """An integer product's operands are widened and centred by maps, so it looks through those."""

    def __init__(self, lowered: NodeGraph) -> None:
        self._lowered = lowered
        #: The maps that it has looked through.
        self.inlined: list[str] = []

    def operand(self, value: Expr, may_have_zero: bool = True) -> CodeOperand | None:
        match value:
            case Apply(Primitive.SELECT, _, (mask, inner, Constant(text="0" | "0.0"))):
                found = self.operand(inner, may_have_zero)
                return found and replace(found, mask=found.mask & mask)
            case Load(dtype=DType.I32) if body := self._body(value):
                return self.operand(body, may_have_zero)
            case Apply(Primitive.SUB, DType.I32, (code, zero)) if may_have_zero:
                return self._with_zero(self.operand(code, may_have_zero=False), self._body(zero) or zero)
            case Dequantized(code, zero, scale, _, None) if codes := Codes.of_value(code):
                found = self._with_zero(CodeOperand(codes.byte, codes.format), zero)
                moved = _outside_the_sum(scale)
                return replace(found, scale=moved) if found and moved else None
        codes = Codes.of_value(value) if value.dtype is DType.I32 else None
        return codes and CodeOperand(codes.byte, codes.format)

    def _body(self, value: Expr) -> Expr | None:
        node = self._lowered.nodes.get(value.tensor.name) if isinstance(value, Load) else None
        if not isinstance(node, Map) or node.output.name in self._lowered.barriers or may_fault(node.body):
            return None
        assert isinstance(value, Load)
        self.inlined.append(node.output.name)
        return element_read(node, value)

    def _with_zero(self, operand: CodeOperand | None, zero: Expr) -> CodeOperand | None:
        """The zero point is also subtracted from any padding that the operand has so far."""
        byte = operand and _as_byte(zero, operand.format.dtype)
        if not (operand and byte):
            return None
        if byte is constant(0, byte.dtype):
            return operand
        if operand.format.is_float or not (moved := _outside_the_sum(byte)):
            return None
        return CodeOperand(select(operand.mask, operand.byte, 0), operand.format, zero=moved)


def _as_byte(zero: Expr, codes: DType) -> Expr | None:
    match zero:
        case Apply(Primitive.CONVERT | Primitive.WRAP, DType.I32 | DType.F32, (x,)) if x.dtype.is_integer:
            return _as_byte(x, codes)
        case Constant(value=value):
            holding = (each for each in (codes, DType.I8, DType.U8) if each.lowest <= value <= each.highest)
            return next((constant(value, each) for each in holding if value == int(value)), None)
    return zero if zero.dtype in (DType.I8, DType.U8) else None


def _outside_the_sum(factor: Expr) -> Expr | None:
    """Without the masks of the operand's padding; None if it varies within a sum."""
    unmasked = replace_loads(factor, lambda load: load.tensor.padded_at(load.indices, 0))
    return None if any(name.startswith("r") for name in unmasked.variables) else unmasked
