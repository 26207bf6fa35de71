"""8-bit floats, for a device that multiplies them as wider ones."""

from dataclasses import dataclass, replace
from typing import Self

from dynfuse.ir.codes import Codes
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.kernels.emit.operands import Operand
from dynfuse.kernels.emit.writer import Writer


@dataclass(frozen=True)
class ByteFloats(Operand):
    """Constant ones are packed as bytes, and widened where they are read."""

    @classmethod
    def or_plain(cls, operand: Operand) -> Operand:
        codes = Codes.of_value(operand.body)
        return cls(**vars(operand)) if codes and codes.format.is_float else operand

    @property
    def _codes(self) -> Codes:
        codes = Codes.of_value(self.body)
        assert codes
        return codes

    @property
    def _bytes(self) -> Operand:
        return Operand(self._codes.byte, self.batches, self.mn, self.k, DType.U8)

    def can_be_packed(self, constants: frozenset[Tensor]) -> bool:
        return self._bytes.can_be_packed(constants)

    def packed_in_panels(self, writer: Writer, panel: int) -> Self:
        packed = self._bytes.packed_in_panels(writer, panel)
        return replace(self, body=self._codes.format.decoded(packed.body), mn=packed.mn)
