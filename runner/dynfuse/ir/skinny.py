"""Products of a few vectors with large matrices, whose time is that of reading the matrices once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from dynfuse.ir.codes import BYTE_FLOATS, CodeFormat
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import TRUE, Apply, Expr, IndexValue, Load, Symbol, Tensor, cast, loads
from dynfuse.ir.index import Index, Quotient, Variable, as_index, substitute
from dynfuse.ir.nodes import Anchor, Problem
from dynfuse.ir.quantized import NIBBLES, Dequantized, Nibble

#: The variables over the vectors, along K, and over a section's results.
VECTOR, K, UNIT = "row", "column", "unit"
#: The variable over a contraction's batches, if data chooses each one's weights.
CHOICE = "CHOICE"
#: What a section's stores call its products.
PRODUCTS = tuple(Symbol(f"product{each}", DType.F32, frozenset([UNIT])) for each in range(2))
#: Weights are read in chunks of this size, and K is a whole number of a CPU's vectors.
CHUNK_BITS, K_MULTIPLE = 128, 16
#: Any device takes this many vectors. More are a batch, which needs tensor cores.
MOST_VECTORS, LARGEST_BATCH = 4, 128


class Factor(NamedTuple):
    """How a row's scales, zero points or offsets are stored."""

    dtype: DType
    #: How many weights share one.
    group: int


class WeightFormat(NamedTuple):
    #: Of the tensor that holds them: a float, i8, u32 for nibbles, or a byte for 8-bit floats.
    dtype: DType
    scale_dtype: DType | None = None
    #: How many weights share a scale.
    group: int = 0
    zero: Factor | None = None
    offset: Factor | None = None
    byte_float: CodeFormat | None = None

    @property
    def factors(self) -> dict[str, Factor]:
        """Those that it has. A weight is (code - zero) * scale + offset."""
        scale = self.scale_dtype and Factor(self.scale_dtype, self.group)
        named = {"scale": scale, "zero": self.zero, "offset": self.offset}
        return {name: factor for name, factor in named.items() if factor}

    @property
    def is_quantized(self) -> bool:
        return bool(self.group or self.byte_float)

    @property
    def has_addend(self) -> bool:
        return bool(self.zero or self.offset)

    @property
    def bits(self) -> int:
        return 4 if self.dtype is DType.U32 else 8 * self.dtype.itemsize

    @property
    def chunk(self) -> int:
        return CHUNK_BITS // self.bits


class Section(NamedTuple):
    """For each unit, one or two rows of weights are multiplied, and some of the group's stores follow."""

    units: int
    products: int
    stores: int


@dataclass(frozen=True, eq=False)
class SkinnyProducts(Anchor):
    """Several products of the same vectors. Fusion makes this node; no operator lowers to it.

    Its group's rows are the vectors, and its columns K. The group's reductions come first, and `vector` may
    read their results.
    """

    vector: Expr
    #: Over UNIT and K. Like the group's stores, they are in the order of the sections.
    weights: tuple[Expr, ...]
    sections: tuple[Section, ...]
    operand_dtype: DType
    #: Weights that don't lie in rows of this format are constants, which can be packed so.
    format: WeightFormat
    k: int
    #: The extent of CHOICE. Each has its own vectors, of which only the first `needed_rows` may matter.
    choices: int = 1
    needed_rows: Expr | None = None

    takes_later_stores = False

    @property
    def expressions(self) -> list[Expr]:
        return [self.vector, *self.weights, *filter(None, [self.needed_rows])]

    @property
    def work_varies(self) -> bool:
        return self.needed_rows is not None

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.k

    @property
    def problem(self) -> Problem:
        m, n = self.output.shape
        operands = {"a": ([self.vector], {"k": K, "m": VECTOR}), "b": (self.weights, {"k": K, "n": UNIT})}
        return Problem("skinny", {"m": m, "n": n, "k": self.k, "math": self.operand_dtype}, operands)

    def transformed(self, change: Callable[[Expr], Expr]) -> Self:
        vector, rows = change(self.vector), self.needed_rows and change(self.needed_rows)
        return replace(self, vector=vector, weights=tuple(map(change, self.weights)), needed_rows=rows)


class WeightRow(NamedTuple):
    """Weights that lie in memory as one run of whole chunks, and so can be read with no look at each."""

    format: WeightFormat
    #: The tensor and the offset of the first weight, and then of the first of each of the format's factors.
    starts: tuple[tuple[Tensor, Index], ...]

    @classmethod
    def of(cls, weights: Expr, k: int) -> Self | None:
        byte_float = None
        match weights:
            case (Load() as load) | Dequantized(Load(Tensor(dtype=DType.I8)) as load):
                offset = load.offset
            case Apply(how, _, (Load() as load,)) | Dequantized(Apply(how, _, (Load() as load,))) if (
                how in BYTE_FLOATS and load.dtype.itemsize == 1
            ):
                offset, byte_float = load.offset, BYTE_FLOATS[how]
            case Dequantized(Nibble(Load() as load, IndexValue(slot))):
                offset = load.offset * NIBBLES + slot
            case _:
                return None
        first, own = _at_start(offset), WeightFormat(load.tensor.dtype, byte_float=byte_float)
        is_run = load.mask is TRUE and offset.stride(K) == 1
        if not is_run or first.alignment % own.chunk or k % max(own.chunk, K_MULTIPLE):
            return None
        starts = [(load.tensor, _at_start(load.offset))]
        if not isinstance(weights, Dequantized):
            return cls(own, tuple(starts))
        factors: list[Factor | None] = []
        for value in (weights.scale, weights.zero if weights.has_zero else None, weights.offset):
            if value is None:
                factors.append(None)
            elif (
                (stored := _widened_load(value)) and (group := _group_of(stored, k)) and not group % own.chunk
            ):
                factors.append(Factor(stored.tensor.dtype, group))
                starts.append((stored.tensor, _at_start(stored.offset)))
            else:
                return None
        scale, zero, addend = factors
        assert scale
        return cls(WeightFormat(own.dtype, *scale, zero, addend, byte_float), tuple(starts))

    def placed(self, values: Mapping[str, Index]) -> Self:
        return self._replace(starts=tuple((tensor, substitute(at, values)) for tensor, at in self.starts))


def _at_start(offset: Index) -> Index:
    return substitute(offset, {K: as_index(0)})


def _widened_load(value: Expr) -> Load | None:
    plain = (load for load in loads(value) if load.mask is TRUE and cast(load, DType.F32) is value)
    return next((load for load in plain if load.tensor.dtype.itemsize <= 4), None)


def _group_of(factor: Load, k: int) -> int | None:
    """How many weights share each element, if those lie one after another."""
    match (along := factor.offset - _at_start(factor.offset)).atom:
        case Quotient(Index(((Variable(), 1),), 0), int(group)):
            return group
    return None if along.summands else k
