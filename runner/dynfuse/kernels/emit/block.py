"""A scope of OpenCL C statements, in which each distinct term is computed once."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from dynfuse.fusion.groups import Store
from dynfuse.ir.bounded import Bounded, highest, typical
from dynfuse.ir.codes import BYTE_FLOATS, in_bit_arithmetic
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import (
    TRUE,
    Apply,
    Checked,
    Constant,
    Expr,
    IndexValue,
    Load,
    Lookup,
    NonNegative,
    Put,
    SizeValue,
    Symbol,
    cast,
    conjuncts,
    is_conjunction,
    looks_up,
    non_negative,
    plain_load,
)
from dynfuse.ir.index import (
    Atom,
    Index,
    Minimum,
    Quotient,
    Remainder,
    Variable,
    as_index,
    substitute,
    variable,
    weighted_sum,
)
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.quantized import Dequantized, Nibble
from dynfuse.ir.terms import Term, walk
from dynfuse.kernels.emit import codes, storage
from dynfuse.kernels.emit.arithmetic import spell
from dynfuse.kernels.emit.lanes import ceil_div
from dynfuse.kernels.emit.types import (
    LANE,
    bits_type,
    component,
    hidden_zero,
    literal,
    storage_type,
    value_type,
    vector_of,
)
from dynfuse.kernels.emit.writer import Writer
from dynfuse.target import Workaround

_LONGEST_STEM = 24
_LINE_BYTES = 64
_RESULTS = {
    Primitive.ADD: "sum",
    Primitive.SUB: "difference",
    Primitive.MUL: "product",
    Primitive.DIV: "quotient",
    Primitive.DIV_BY_SHARED: "quotient",
    Primitive.MIN: "minimum",
    Primitive.MAX: "maximum",
    Primitive.SELECT: "selected",
}


def labels_of(indices: Iterable[tuple[str, Index]]) -> dict[Term, str]:
    """Each index lends its name to the divisions and remainders that it consists of."""
    return {
        atom: name for name, index in indices for atom, _ in index.summands if not isinstance(atom, Variable)
    }


def write_function(writer: Writer, name: str, operands: Sequence[Symbol], value: Expr, width: int) -> None:
    """A function whose operands and result have one type."""
    block = Block(writer, width)
    block.add(f"return {block.value(value)};")
    names = [operand.name for operand in operands]
    writer.helper("function", name, type=value_type(value.dtype, width), operands=names, body=block.take())


def sharing_lanes(offset: Index, width: int) -> int:
    """How many neighbouring lanes read each element of a run, as the nibbles of a word do. 0 if no run."""
    lane = variable(LANE, width)
    counts = (count for count in (8, 4, 2) if count < width and width % count == 0)
    return next((count for count in counts if LANE not in (offset - lane // count).variables), 0)


def has_fixed_lanes(offset: Index) -> bool:
    """Whether each lane is always the same distance from the first."""
    varying = (atom for atom, _ in offset.summands if LANE in atom.variables)
    return all(atom.variables == {LANE} and not looks_up(atom) for atom in varying)


class Block:
    """Variables and symbols are C names that the template declares. What depends on LANE is a vector."""

    def __init__(self, writer: Writer, width: int = 1, labels: Mapping[Term, str] | None = None) -> None:
        self.writer = writer
        self.width = width
        self.names: dict[Term, str] = {}
        #: What to call terms that the caller knows the meaning of.
        self.labels = dict(labels or {})
        self._lines: list[str] = []
        self._uses = Counter[str]()
        #: By the name of a vector of bytes, the name of the words that it was unpacked from.
        self._packed: dict[str, str] = {}

    def nested(self) -> "Block":
        """An inner scope, which sees what this one has computed so far."""
        inner = Block(self.writer, self.width, self.labels)
        inner.names, inner._uses, inner._packed = dict(self.names), self._uses, self._packed
        return inner

    def add(self, line: str) -> None:
        self._lines.append(line)

    def take(self) -> str:
        """The statements since the last call."""
        text, self._lines = "\n".join(self._lines), []
        return text

    def width_of(self, term: Term) -> int:
        return self.width if LANE in term.variables else 1

    def value(self, root: Term) -> str:
        """A name or a literal for an expression or an atom; a sum for an index."""
        for term in walk([root], lambda term: not (term in self.names or _computes_its_operands(term))):
            if term not in self.names:
                self.names[term] = self._compute(term)
        return self.names[root]

    def vector(self, term: Expr, width: int | None = None) -> str:
        """As `value`, but widened to every lane."""
        name, width = self.value(term), width or self.width
        if self.width_of(term) == width:
            return name
        return f"({value_type(term.dtype, width)})({'-' if term.dtype is DType.BOOL else ''}{name})"

    def bits(self, load: Load) -> str:
        """A load's elements as they are stored, with zeros where its mask is false."""
        dtype, width = load.tensor.dtype, self.width_of(load)
        pointer, mask = self.writer.argument(load.tensor), self.value(load.mask)
        is_mask_uniform = self.width_of(load.mask) == 1
        kind, label = bits_type(dtype, width), f"{pointer}_{'value' if dtype.itemsize >= 4 else 'bits'}"
        if width == 1:
            read = f"{pointer}[{self.value(load.offset)}]"
        elif load.offset.stride(LANE) == 1 and is_mask_uniform:
            start, is_aligned = self.vector_start(load.offset)
            read = storage.read_vector(f"{pointer} + {start}", dtype, width, is_aligned)
        elif load.offset.stride(LANE) in (0, 1, 2) and self.writer.target.is_cpu:
            return self._declare(kind, label, self._spanned(load))
        else:
            return self._declare(kind, label, self._gathered(load))
        return self._declare(kind, label, read if load.mask is TRUE else f"{mask} ? {read} : ({kind})0")

    def stored(self, term: Expr, dtype: DType, width: int) -> str:
        """As a tensor of `dtype` holds it. Bytes that were loaded or made in words stay in them."""
        value = self.vector(_before_rounding(term, dtype), width)
        return self._packed.get(value) or storage.encode(self.writer, value, dtype, width)

    def store(self, store: Store, live: Expr = TRUE, is_eager: bool = False) -> None:
        """Write where `live`, which is the same in every lane, holds.

        NVIDIA's compiler moves a value's loads into the branch that stores it, where each waits for memory
        in turn. It can't if the store `is_eager`.
        """
        put, dtype = store.put, store.tensor.dtype
        width = max(self.width_of(store.offset), self.width_of(put.mask))
        pointer, mask = self.writer.argument(store.tensor, written=True), live & put.mask
        bits = self.stored(put.value, dtype, width)
        guard = "" if mask is TRUE else f"if ({self.value(mask)}) "
        count = width * dtype.itemsize // 4
        if self.writer.target.has_ptx and dtype.itemsize == 1 and count > 1 and plain_load(put.value):
            bits = f"{self.writer.helper('whole_words', f'whole_words{count}', count=count)}({bits})"
        if is_eager and guard and count and dtype.itemsize <= 4 and self.writer.target.has_ptx:
            bits = self._declare(bits_type(dtype, width), "stored", bits)
            words = ", ".join(f'"r"(as_uint({component(bits, word, count)}))' for word in range(count))
            self.add(f'asm volatile("" :: {words});')
        if width == 1:
            self.add(f"{guard}{pointer}[{self.value(put.offset)}] = {bits};")
        elif put.offset.stride(LANE) == 1 and LANE not in mask.variables:
            start, is_aligned = self.vector_start(put.offset)
            if self._bypasses_cache(store, width):
                kind = storage_type(dtype)
                stream = self.writer.helper("stream", f"stream_{kind}{width}", type=kind, width=width)
                self.add(f"{guard}{stream}({bits}, {pointer} + {start});")
            else:
                self.add(guard + storage.write_vector(f"{pointer} + {start}", bits, dtype, width, is_aligned))
        else:
            elements = self._declare(
                storage_type(dtype, width), "elements", storage.as_elements(bits, dtype, width)
            )
            for lane, offset in enumerate(self._lanes(put.offset)):
                guard = f"if ({self._lanes(mask)[lane]}) " if LANE in mask.variables else guard
                self.add(f"{guard}{pointer}[{offset}] = {component(elements, lane, width)};")

    def _bypasses_cache(self, store: Store, width: int) -> bool:
        """Whether a CPU writes whole lines of a tensor that its cache couldn't keep."""
        target, start = self.writer.target, store.put.offset - variable(LANE, width)
        is_line = width * store.tensor.dtype.itemsize % _LINE_BYTES == 0 and start.alignment % width == 0
        return target.is_cpu and is_line and typical(store.tensor.nbytes) >= target.cache_bytes

    def read_ahead(self, load: Load, distance: int = 0) -> None:
        """Has a CPU fetch what lies a `distance` beyond a large tensor's vector, or else the next pages."""
        target = self.writer.target
        is_vector = load.mask is TRUE and self.width > 1 and load.offset.stride(LANE) == 1
        if target.is_cpu and is_vector and 2 * typical(load.tensor.nbytes) >= target.cache_bytes:
            start, _ = self.vector_start(load.offset + distance)
            name = "prefetch_line" if distance else "prefetch_pages"
            self.add(f"{self.writer.helper(name, name)}({load.tensor.name} + {start});")

    def vector_start(self, offset: Index) -> tuple[str, bool]:
        """The first lane's offset, and whether a whole vector can be accessed there at once."""
        start = offset - variable(LANE, self.width)
        return f"({self.value(start)})", start.alignment % self.width == 0 and not self.writer.target.is_cpu

    def _spanned(self, load: Load) -> str:
        """A CPU reads all that lies between the first lane and the last, unless that leaves the tensor."""
        tensor, width = load.tensor, self.width
        first, last = (substitute(load.offset, {LANE: as_index(lane)}) for lane in (0, width - 1))
        kind = storage_type(tensor.dtype, width)
        if first is last:
            read = f"({kind})({tensor.name}[{self.value(first)}])"
        else:
            low, high = (
                f"vload{width}(0, {tensor.name} + ({self.value(at)}))" for at in (first, last - width + 1)
            )
            read = low if low == high else f"({kind})({low}.even, {high}.odd)"
        if LANE not in load.mask.variables:
            bits = storage.as_bits(read, tensor.dtype, width)
            zero = f"({bits_type(tensor.dtype, width)})0"
            return bits if load.mask is TRUE else f"{self.value(load.mask)} ? {bits} : {zero}"
        signed = storage_type(DType(f"i{8 * tensor.dtype.itemsize}"), width)
        read = f"bitselect(({kind})0, {read}, as_{kind}(convert_{signed}({self.vector(load.mask)})))"
        is_inside = self.value(non_negative(first) & non_negative(tensor.size - 1 - last))
        bits = storage.as_bits(read, tensor.dtype, width)
        # The hint moves the saving of registers around the gather's call out of the usual path.
        return f"__builtin_expect({is_inside}, 1) ? {bits} : {self._gathered(load)}"

    def _gathered(self, load: Load) -> str:
        dtype, kind = load.tensor.dtype, storage_type(load.tensor.dtype)
        if self.writer.target.is_cpu and LANE in load.mask.variables:
            name = self.writer.helper(
                "gather",
                f"gather_{kind}{self.width}",
                type=kind,
                width=self.width,
                index_type=self.writer.index_type,
            )
            offsets = f"({vector_of(self.writer.index_type, self.width)})({self.value(load.offset)})"
            call = f"{name}({load.tensor.name}, {offsets}, {self.value(load.mask)})"
            return storage.as_bits(call, dtype, self.width)
        if load.mask is TRUE and (count := sharing_lanes(load.offset, self.width)):
            reads = [f"({kind}{count})({each})" for each in self._run(load, self.width // count)]
        else:
            reads = [f"{load.tensor.name}[{offset}]" for offset in self._lanes(load.offset)]
        if load.mask is not TRUE:
            reads = [
                f"{m} ? {read} : ({kind})0" for m, read in zip(self._lanes(load.mask), reads, strict=True)
            ]
        return storage.as_bits(f"({kind}{self.width})({', '.join(reads)})", dtype, self.width)

    def _run(self, load: Load, length: int) -> list[str]:
        """The elements from a load's first lane on. A GPU reads them at once if they are aligned."""
        start, name, dtype = substitute(load.offset, {LANE: as_index(0)}), load.tensor.name, load.tensor.dtype
        if self.writer.target.is_cpu or start.alignment % length:
            return [f"{name}[{self.value(start + each)}]" for each in range(length)]
        bits = storage.read_vector(f"{name} + ({self.value(start)})", dtype, length, is_aligned=True)
        run = self._declare(storage_type(dtype, length), "run", storage.as_elements(bits, dtype, length))
        return [component(run, each, length) for each in range(length)]

    def _lanes(self, term: Index | Expr) -> list[str]:
        if isinstance(term, Index) and self.writer.target.is_cpu and has_fixed_lanes(term):
            # Taking offsets out of a vector is slow, and these fit in the loads' own instructions.
            return [self.value(substitute(term, {LANE: as_index(lane)})) for lane in range(self.width)]
        name, width = self.value(term), self.width_of(term)
        if isinstance(term, Index):
            name = self._declare(vector_of(self.writer.index_type, width), "offsets", name)
        return [component(name, lane, width) for lane in range(self.width)]

    def _declare(self, kind: str, label: str, text: str) -> str:
        if text.isidentifier():
            return text
        self._uses[label] += 1
        name = label if self._uses[label] == 1 else f"{label}_{self._uses[label]}"
        self.add(f"const {kind} {name} = {text};")
        return name

    def _label(self, term: Term) -> str:
        """What a term is, in a word or two."""
        match term:
            case _ if term in self.labels:
                return self.labels[term]
            case Variable():
                return "lanes" if term.name == LANE else term.name
            case Index():
                return self._label(term.summands[0][0]) if term.summands else "index"
            case Quotient(operand, divisor):
                return f"{self._label(operand)[:_LONGEST_STEM]}_div{_suffix(divisor)}"
            case Remainder(operand, modulus):
                return f"{self._label(operand)[:_LONGEST_STEM]}_mod{_suffix(modulus)}"
            case Load(tensor):
                return f"{tensor.name}_value"
            case Apply(primitive):
                return "mask" if term.dtype is DType.BOOL else _RESULTS.get(primitive, f"{primitive}_result")
        return {Minimum: "clamped", Lookup: "looked_up"}.get(type(term), "position")

    def _compute(self, term: Term) -> str:
        width, workarounds = self.width_of(term), self.writer.target.workarounds
        match term:
            case Index():
                return self._sum(term)
            case Atom():
                return self._declare(
                    vector_of(self.writer.index_type, width), self._label(term), self._atom(term, width)
                )
            case Constant(text="-1.0") if Workaround.HIDE_NEGATION in workarounds:
                return f"({hidden_zero(value_type(term.dtype))} - 1)"
            case Constant(text="0.0" | "-0.0") if Workaround.HIDE_ZERO in workarounds:
                return f"({term.text.removesuffix('0.0')}{hidden_zero(value_type(term.dtype))})"
            case Constant():
                return literal(term)
            case Symbol():
                return term.name
            case SizeValue(number, dtype):
                return self.writer.size_argument(number, dtype)
            case NonNegative(index):
                added = weighted_sum(
                    (atom, weight if typical(weight) > 0 else 0) for atom, weight in index.summands
                )
                less, more = self._sum(added - index), self._sum(added)
                if not added.summands:
                    less, more = self._sum(index.constant - index), str(self.writer.size(index.constant))
                if self.writer.index_type == "int":
                    return f"({less} <= {more})"
                more += f" + {hidden_zero('long')}" if Workaround.HIDE_WIDENING in workarounds else ""
                return f"convert_{vector_of('int', width)}({less} <= {more})"
            case Checked():
                fault = self.names[term.fault]
                happens = f"any({fault})" if self.width_of(term.fault) > 1 else fault
                self.add(f"if ({happens}) {self.writer.fault_flag(term.message)} = 1;")
                return self.vector(term.value, width)
            case Dequantized():
                return self.vector(term.arithmetic, width)
            case Load(dtype=DType.I8 | DType.U8):
                return self.unpacked(term, self.bits(term))
            case Apply(Primitive.QUANTIZE):
                return self.unpacked(term, codes.quantize(self.writer, term, self.vector, width))
            case Apply(Primitive.XOR, _, (left, right)) if width >= 4 and self.width_of(right) == 1:
                if words := self._packed.get(self.names[left]):
                    return self.unpacked(term, f"{words} ^ ({self.names[right]} & 0xff) * 0x01010101u")
            case Apply(primitive) if primitive in BYTE_FLOATS:
                return self._byte_float(term, width)
            case Put():
                return self.vector(term.value, width)
        assert isinstance(term, Expr)
        text = self._expression(term, width)
        if Workaround.HIDE_WIDENING in workarounds and _makes_a_long(term):
            text += f" ^ {hidden_zero(value_type(term.dtype))}"
        return self._declare(value_type(term.dtype, width), self._label(term), text)

    def unpacked(self, term: Expr, bits: str) -> str:
        dtype, width = term.dtype, self.width_of(term)
        bits = self._declare(bits_type(dtype, width), "codes", bits)
        value = storage.decode(self.writer, bits, dtype, width)
        name = self._declare(value_type(dtype, width), self._label(term), value)
        self._packed[name] = bits
        return name

    def _byte_float(self, conversion: Apply, width: int) -> str:
        (operand,), own, writer = conversion.operands, BYTE_FLOATS[conversion.primitive], self.writer
        if not codes.has_instruction(writer.target, conversion, width):
            return self.vector(in_bit_arithmetic(conversion), width)
        if conversion.dtype.is_integer:
            return self.unpacked(conversion, codes.pack_floats(writer, self.value(operand), own, width))
        halves = codes.unpack_floats(writer, self.stored(operand, operand.dtype, width), own, width)
        value = storage.decode(writer, halves, DType.F16, width)
        return self._declare(value_type(DType.F32, width), "widened", value)

    def _expression(self, term: Expr, width: int) -> str:
        match term:
            case Load():
                return storage.decode(self.writer, self.bits(term), term.tensor.dtype, width)
            case Nibble():
                word, slot = (self.vector(each, width) for each in (term.word, term.slot))
                return f"as_{value_type(term.dtype, width)}({word} << (28 - 4 * {slot})) >> 28"
            case IndexValue():
                index = self.names[term.index]
                if Workaround.HIDE_ZERO in self.writer.target.workarounds:
                    index += f" + {hidden_zero(self.writer.index_type)}"
                return f"convert_{value_type(term.dtype, width)}({index})"
        assert isinstance(term, Apply)
        if is_conjunction(term):
            return " & ".join(self.vector(test, width) for test in conjuncts(term))
        if load := plain_load(term):
            return self.vector(load, width)
        return spell(self.writer, term, [self.vector(operand, width) for operand in term.operands], width)

    def _sum(self, index: Index) -> str:
        def signed(number: int, name: str = "") -> str:
            sign, size = ("-", -number) if typical(number) < 0 else ("+", number)
            factors = [name] * bool(name) + [self.writer.size(size)] * (size != 1 or not name)
            return f"{sign} {' * '.join(map(str, factors))}"

        parts = [signed(weight, self.names[atom]) for atom, weight in index.summands]
        if index.constant != 0 or not parts:
            parts.append(signed(index.constant))
        return " ".join(parts).removeprefix("+ ")

    def _atom(self, atom: Atom, width: int) -> str:
        kind = vector_of(self.writer.index_type, width)
        match atom:
            case Variable():
                return f"({kind})({', '.join(map(str, range(width)))})" if atom.name == LANE else atom.name
            case Quotient(index, divisor) if text := self._multiplied(index, divisor, width):
                return text
            case Remainder(index, modulus) if isinstance(modulus, Bounded):
                quotient = self.value(Quotient(index, modulus))
                return f"({kind})({self.names[index]}) - {quotient} * {self.writer.size(modulus)}"
            case Quotient() | Remainder():
                sign, unit = ("/", atom.divisor) if isinstance(atom, Quotient) else ("%", atom.modulus)
                size = self.writer.size(unit)
                by = (
                    f"{sign} {size}" if isinstance(size, int) else f"{sign} (u{self.writer.index_type}){size}"
                )
                operand = self.names[atom.operand]
                return f"as_{kind}(as_u{kind}({operand}) {by})" if width > 1 else f"(u{kind})({operand}) {by}"
            case Minimum():
                return f"min(({kind})({self.names[atom.left]}), ({kind})({self.names[atom.right]}))"
        assert isinstance(atom, Lookup)
        value = f"convert_{kind}_sat({self.names[atom.value]})"
        return f"clamp({value}, ({kind})0, ({kind})({self.writer.size(atom.extent - 1)}))"

    def _multiplied(self, index: Index, divisor: int, width: int) -> str | None:
        """A quotient as a product with a reciprocal that the host rounds up. None where C does as well."""
        most = highest(index.high)
        # The rounding then adds less than 1 / divisor, even to the greatest quotient.
        shift = (most * highest(divisor)).bit_length()
        if shift > 63 or not isinstance(divisor, Bounded):
            return None
        factor = ceil_div(1 << shift, divisor)
        dtype = DType.U32 if highest(factor) < 1 << 32 else DType.U64
        name = self.writer.size_argument(factor, dtype) if isinstance(factor, Bounded) else f"{factor}u"
        kind, bits = vector_of(self.writer.index_type, width), (most * highest(factor)).bit_length()
        wide = vector_of("uint" if max(bits, shift + 1) <= 32 else "ulong", width)
        operand = f"convert_{wide}(as_u{kind}(({kind})({self.names[index]})))"
        if bits > 64:
            return f"convert_{kind}(mul_hi({operand} << {64 - shift}, ({wide})({name})))"
        return f"convert_{kind}({operand} * ({wide})({name}) >> {shift})"


def _computes_its_operands(term: Term) -> bool:
    """A load does, in the form that it needs. So do a mask, and a `quantize`, which may skip a ReLU."""
    is_quantize = isinstance(term, Apply) and term.primitive is Primitive.QUANTIZE
    return is_quantize or isinstance(term, Load) or is_conjunction(term)


def _before_rounding(value: Expr, dtype: DType) -> Expr:
    """A store rounds in any case."""
    operand = value.operands[0] if isinstance(value, Apply) else value
    return (
        operand if dtype.is_half and operand.dtype is DType.F32 and cast(operand, dtype) is value else value
    )


def _suffix(number: int) -> str:
    return str(number) if isinstance(number, int) else ""


def _makes_a_long(term: Expr) -> bool:
    converts = isinstance(term, Apply) and term.primitive in (Primitive.CONVERT, Primitive.WRAP)
    return term.dtype in (DType.I64, DType.U64) and (converts or isinstance(term, IndexValue))
