"""Products of 8-bit integers, as products of 32-bit words that each hold several terms of the sum.

A family then copies and tiles words as it does floats, and only its `multiply_add` is another instruction.
Integer sums are exact in any order, so any terms may share a word, as long as A and B agree on them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from dynfuse.ir.anchors import Contraction
from dynfuse.ir.bounded import known_divisor
from dynfuse.ir.codes import Codes
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import TRUE, Expr, Tensor, cast, non_negative, plain_load, select
from dynfuse.ir.index import Index, variable
from dynfuse.kernels.contraction.sliding_input import nonzero_tests
from dynfuse.kernels.emit import storage
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import ceil_div
from dynfuse.kernels.emit.operands import Operand, Position
from dynfuse.kernels.emit.types import LANE, value_type
from dynfuse.kernels.emit.writer import Writer


def multiplies_bytes(node: Contraction) -> bool:
    return node.codes is not None and node.output.dtype is DType.I32


@dataclass(frozen=True, kw_only=True)
class Words(Operand):
    """Its `k` counts words."""

    #: The operand that it is made of.
    codes: Operand
    #: The bytes in a word, from its low end, over the same variables as `body`.
    terms: tuple[Expr, ...]

    @classmethod
    def of_pairs(cls, operand: Operand) -> "Words":
        """Two 16-bit terms, from the two halves of K or of a tap's channels. So vectors stay contiguous."""
        *taps, (name, channels) = operand.k_axes or [("k", operand.k)]
        half = ceil_div(channels, 2)
        count = math.prod(size for _, size in taps) * half
        k = variable("k", count)
        first, channel = (k // half * channels, k % half) if taps else (0, k)
        # The halves of an odd number overlap, and their shared term counts only in the first.
        second = channel + (channels - half)
        places = [(first + channel, TRUE), (first + second, non_negative(second - half))]
        words = cls._of(operand, count, places)
        return replace(words, k_axes=(*taps, (name, half)) if operand.k_axes else ())

    @classmethod
    def of_quads(cls, operand: Operand) -> "Words":
        """Four neighbouring bytes, as memory has them."""
        count = ceil_div(operand.k, 4)
        return cls._of(operand, count, [(variable("k", count) * 4 + each, TRUE) for each in range(4)])

    @classmethod
    def _of(cls, operand: Operand, count: int, places: Sequence[tuple[Index, Expr]]) -> "Words":
        """`places` has each term's index along K, and whether it counts."""
        own = Codes.of_value(operand.body)
        assert own
        codes = replace(operand, body=own.byte, dtype=own.byte.dtype)
        row = variable("batch", codes.batches), variable("mn", codes.mn)
        terms = tuple(select(counts, codes.at(*row, k), 0) for k, counts in places)
        # The taps that a transposed convolution's phase lacks are read from the outermost selections.
        shared = (test for test in nonzero_tests(terms[0]) if all(test in nonzero_tests(x) for x in terms))
        tests = (test for test in shared if test.variables == {"batch", "k"})
        body = select(reduce(Expr.__and__, tests, TRUE), joined(terms, DType.I32), 0)
        return cls(body, codes.batches, codes.mn, count, DType.I32, codes.mn_axes, codes=codes, terms=terms)

    def can_be_packed(self, constants: frozenset[Tensor]) -> bool:
        return self.codes.can_be_packed(constants)

    @property
    def is_mn_major(self) -> bool:
        return self.codes.is_mn_major

    def packed_in_panels(self, writer: Writer, panel: int) -> Operand:  # type: ignore[override]
        return self.with_body(self.body).packed_in_panels(writer, panel)

    def write_load(self, writer: Writer, name: str, indices: list[str], at: Position, width: int) -> None:
        """A vector of quads along K is a run of bytes, which is read in the longest pieces that it has."""
        (batch, mn, k), codes = at, self.codes
        if len(self.terms) < 4 or LANE not in k.variables:
            return super().write_load(writer, name, indices, at, width)
        length = max(known_divisor(codes.k_axes[-1][1] if codes.k_axes else codes.k, 4 * width), 4)
        block, first, pieces = Block(writer, length), (k - variable(LANE, width)) * 4, []
        for start in range(0, 4 * width, length):
            value = codes.at(batch, mn, first + start + variable(LANE, length))
            if (load := plain_load(value)) and LANE in load.variables:
                pieces.append(block.bits(load))
            else:
                pieces.append(storage.encode(writer, block.vector(value), codes.dtype, length))
        block.add(f"return as_int{width}((uint{width})({', '.join(pieces)}));")
        writer.hook(f"load_{name}", indices, block.take(), returns=value_type(DType.I32, width))

    def with_body(self, body: Expr) -> Operand:
        """Another matrix of the same shape, such as one made of its `terms`."""
        return Operand(body, self.batches, self.mn, self.k, body.dtype)


def joined(terms: Sequence[Expr], dtype: DType) -> Expr:
    """Integers side by side in one of `dtype`, with the first in its low bits."""
    bits = 8 * dtype.itemsize // len(terms)
    fields = (cast(term, DType.U32, wrap=True) & (1 << bits) - 1 for term in terms)
    shifted = (field * (1 << bits * place) for place, field in enumerate(fields))
    return cast(reduce(Expr.__or__, shifted), dtype, wrap=True)
