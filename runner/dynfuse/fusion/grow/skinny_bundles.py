"""Legality and cost: which products are skinny, and what may join them in one kernel."""

from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from dynfuse.fusion.groups import COLUMN, ROW, Group, Reduction, Store, anchor_result
from dynfuse.fusion.recompute.prologues import with_prologue
from dynfuse.ir.anchors import Contraction
from dynfuse.ir.bounded import highest, lowest
from dynfuse.ir.codes import Codes
from dynfuse.ir.digits import invert
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import (
    TRUE,
    Expr,
    Load,
    Tensor,
    instruction_count,
    loads,
    looks_up,
    may_fault,
    replace_loads,
    run_time_sizes,
)
from dynfuse.ir.index import Index, as_index, substitute, unflatten, variable
from dynfuse.ir.quantized import is_quantized
from dynfuse.ir.skinny import (
    CHOICE,
    K_MULTIPLE,
    LARGEST_BATCH,
    MOST_VECTORS,
    PRODUCTS,
    UNIT,
    Section,
    SkinnyProducts,
    WeightFormat,
    WeightRow,
)
from dynfuse.ir.terms import rewrite
from dynfuse.target import Target

_LARGEST_CPU_BATCH = 32
#: Where data chooses the weights, each choice is a batch, and together they fill a tiled kernel sooner.
_LARGEST_CHOSEN_BATCH = 32
#: Of a batch whose norm every work-group repeats. A larger one's norm is faster as a kernel of its own.
#: Quantised weights take less time to read, and so hide only half as much.
_MOST_HELD_BYTES = 64 << 10
#: More would leave room for only one work-group on a compute unit, or strain a CPU's stack.
_MOST_VECTOR_BYTES = 128 << 10
#: Local memory for the sums of 8 warps: for each vector, and once more. NVIDIA's groups have up to 16.
_SPARE_BYTES = 2048
#: Few, long rows are better split among work-groups, as the row family does.
_LONGEST_ASPECT, _SHORT_K = 16, 1024
_MOST_SECTIONS = 8
#: Of a prologue, which every work-group repeats.
_MOST_REDUCTIONS, _MOST_INSTRUCTIONS = 4, 120


@dataclass(frozen=True)
class Bundle:
    """Products of the same vectors, while they are being gathered."""

    members: tuple[Group, ...]
    vector: Expr
    shape: tuple[int, int]
    dtype: DType
    format: WeightFormat
    #: The weights of each product. Its tensor, shaped (vectors, rows of weights), is never stored.
    weights: dict[Tensor, Expr]
    #: Groups of maps that load those tensors. Each becomes a section.
    epilogues: tuple[Group, ...]
    reductions: tuple[Reduction, ...] = ()
    #: As in `SkinnyProducts`. A product's tensor has the vectors of every choice.
    choices: int = 1
    needed_rows: Expr | None = None

    @classmethod
    def of(cls, group: Group, target: Target, constants: Container[Tensor]) -> Self | None:
        node = group.anchor
        if not isinstance(node, Contraction) or node.output.dtype is not DType.F32:
            return None
        (batches, m, n), k, dtype = node.output.shape, node.k, node.operand_dtype
        is_chosen = batches != 1 and looks_up(node.b) and "i0" in node.b.variables
        few, many = (m, n) if is_chosen else sorted((m, n), key=highest)
        # Only the numbers of vectors and of choices may be run-time sizes.
        if (
            not (batches == 1 or is_chosen)
            or run_time_sizes(many, k)
            or many <= MOST_VECTORS
            or k < K_MULTIPLE
        ):
            return None
        is_batch = highest(few) > MOST_VECTORS and not (target.is_cpu and _suits_cpu_batch(node))
        if is_batch and not (target.has_tensor_cores and _is_batch(group, node)):
            return None
        step = 1 if is_chosen or m < n else -1
        along = dict(zip(("i1", "i2")[::step], (variable(ROW, few), variable(UNIT, many)), strict=True))
        along |= {"i0": variable(CHOICE, batches), "r0": variable(COLUMN, k)}
        vector, weights = (substitute(each, along) for each in (node.a, node.b)[::step])
        row = WeightRow.of(weights, k)
        own = row.format if row else WeightFormat(dtype)
        if is_batch and not suits_tensor_cores([weights], dtype, own, target, constants):
            return None
        if not is_batch and not _fits(highest(few), many, k, dtype, own, target):
            return None
        if not row and (is_chosen or not _can_be_packed(weights, many * k, constants)):
            return None
        product = Tensor(f"#product{id(group)}", (batches * few, many), DType.F32)
        element = product.at(unflatten(variable(ROW, group.rows), (batches * m, n))[::step])
        result = anchor_result(DType.F32)
        epilogue = replace(group, anchor=None).transformed(
            lambda body: rewrite(body, lambda term: element if term is result else term)
        )
        bundle = cls((group,), vector, (few, k), dtype, own, {product: weights}, (epilogue,))
        needed_rows = node.needed_rows and substitute(node.needed_rows, along)
        return replace(bundle, choices=batches, needed_rows=needed_rows) if is_chosen else bundle

    @property
    def kind(self) -> Hashable:
        """Equal for bundles that may share a kernel."""
        return self.vector, self.shape, self.dtype, self.format, self.choices, self.needed_rows

    @property
    def _own_vector(self) -> Index:
        """Among those of all the choices."""
        return variable(CHOICE, self.choices) * self.shape[0] + variable(ROW, self.shape[0])

    def with_epilogue(self, maps: Group, private: Container[Tensor]) -> Self | None:
        """`maps` may read the bundle's tensors that are `private` to it, which are then no longer stored."""
        kept = []
        for earlier in self.epilogues:
            read = [each for each in earlier.stores if any(load.tensor == each.tensor for load in maps.loads)]
            for store in read:
                is_invertible = invert(store.offset, earlier.rows, store.offset) is not None
                if store.tensor not in private or not is_invertible or may_fault(store.value):
                    return None
                maps = with_prologue(maps, earlier, store)
            if rest := tuple(each for each in earlier.stores if each not in read):
                kept.append(replace(earlier, stores=rest))
        alike: dict[frozenset[Load], list[Store]] = defaultdict(list)
        for store in maps.stores:
            alike[frozenset(self._products(store.value))].append(store)
        added = (replace(maps, stores=tuple(stores)) for stores in alike.values())
        return replace(self, epilogues=(*kept, *added)) if len(kept) + len(alike) <= _MOST_SECTIONS else None

    def with_prologue(self, rows: Group, target: Target) -> Self | None:
        """With a norm, or the like, whose results only the vectors read."""
        is_short = (
            len(rows.reductions) <= _MOST_REDUCTIONS
            and instruction_count(*rows.expressions) <= _MOST_INSTRUCTIONS
        )
        is_f32 = all(each.result.dtype is DType.F32 for each in rows.reductions)
        if rows.anchor or (rows.rows, rows.columns) != self.shape or not (is_short and is_f32):
            return None
        few, k = highest(rows.rows), rows.columns
        held_bytes = max(few, 8) * k * self.dtype.itemsize
        room = min(_MOST_HELD_BYTES // (2 if self.format.is_quantized else 1), target.local_memory * 2 // 3)
        if few > MOST_VECTORS and held_bytes > room and not target.is_cpu:
            return None
        values = {(store.tensor, store.offset): store.value for store in rows.stores}
        vector = replace_loads(
            self.vector,
            lambda load: values.get((load.tensor, load.offset), load) if load.mask is TRUE else load,
        )
        return replace(self, members=(rows, *self.members), vector=vector, reductions=rows.reductions)

    def group(self) -> Group | None:
        """None unless each epilogue makes a section, no weight is read twice, and no result is read back."""
        sections, weights, stores = [], [], []
        for epilogue in self.epilogues:
            units, own = self._by_unit(epilogue)
            products = self._products(*(each.value for each in own))
            if not 0 < len(products) <= len(PRODUCTS) or not all(map(self._is_in_place, products)):
                return None
            sections.append(Section(units, len(products), len(own)))
            weights += [substitute(self.weights[each.tensor], {UNIT: each.indices[1]}) for each in products]
            stores += [_with_results(each, products) for each in own]
        (few, k), many = self.shape, sum(each.units * each.products for each in sections)
        if many > sum(each.shape[1] for each in self.weights):
            return None
        output = Tensor("products", (self.choices * few, many), DType.F32)
        node = SkinnyProducts(
            output, self.vector, tuple(weights), tuple(sections), self.dtype, self.format, k
        )
        node = replace(node, choices=self.choices, needed_rows=self.needed_rows)
        operations = {each.outputs: each for member in self.members for each in member.operations}
        boundaries = {name: reason for each in self.members for name, reason in each.boundaries.items()}
        parts = node, self.reductions, tuple(stores), boundaries
        group = Group(self.members[0].stage, tuple(operations.values()), few, k, *parts)
        computed = {store.tensor for member in self.members for store in member.stores}
        return group if computed.isdisjoint(load.tensor for load in group.loads) else None

    def _products(self, *values: Expr) -> list[Load]:
        return [load for load in loads(*values) if load.tensor in self.weights]

    def _is_in_place(self, product: Load) -> bool:
        """Whether each vector's results come from its own products, with the same weights as the others'."""
        vector, row = product.indices
        return (
            product.mask is TRUE
            and vector is self._own_vector
            and row.variables <= {UNIT}
            and not (loads(row) or run_time_sizes(row))
        )

    def _by_unit(self, epilogue: Group) -> tuple[int, list[Store]]:
        """How many units it has, and its stores for one vector and one unit; none if it has no such order."""
        products = self._products(*epilogue.expressions)
        if not products or products[0].offset.high + 1 != products[0].tensor.size:
            return 0, []
        units = products[0].tensor.shape[1]
        unit = variable(UNIT, units)
        position = invert(products[0].offset, epilogue.rows, self._own_vector * units + unit)
        if position is None:
            return 0, []
        stores = [_placed(each, ROW, position) for each in epilogue.stores]
        first, *others = self._products(*(each.value for each in stores))
        if [each.tensor for each in others] != [first.tensor] or run_time_sizes(others[0].indices[1]):
            return units, stores
        # Elements come in pairs that read each other, as a rotary embedding's do. A unit becomes one pair.
        distance = abs(substitute(others[0].indices[1], {UNIT: as_index(0)}).constant)
        if not distance or units % (2 * distance):
            return 0, []
        pair = variable(UNIT, units // 2)
        lower = pair // distance * 2 * distance + pair % distance
        return units // 2, [
            _placed(each, UNIT, member) for member in (lower, lower + distance) for each in stores
        ]


def suits_tensor_cores(
    weights: Sequence[Expr], dtype: DType, stored: WeightFormat, target: Target, constants: Container[Tensor]
) -> bool:
    """Whether the batch kernel can take these weights. Unless data chooses them, it fetches them early."""
    suits_device = target.has_tensor_cores and target.max_work_group >= 32 and dtype.is_half
    is_constant = all(each.tensor in constants for each in loads(*weights))
    is_chosen = all(CHOICE in each.variables for each in weights)
    return suits_device and (is_constant or is_chosen) and (stored.dtype is dtype or stored.is_quantized)


def _is_batch(group: Group, node: Contraction) -> bool:
    """Whether it is a layer's product with a fixed number of vectors. A convolution has named axes."""
    _, m, n = node.output.shape
    is_plain = not (node.m_axes or node.k_axes or group.reductions or group.column_sums)
    most = _LARGEST_CHOSEN_BATCH if node.work_varies else LARGEST_BATCH
    return is_plain and not run_time_sizes(m, n) and m <= most and m < n


def _suits_cpu_batch(node: Contraction) -> bool:
    """A tiled product is slow on a CPU if it may get few vectors, or must transpose quantised weights."""
    _, m, n = node.output.shape
    is_layer = not (node.m_axes or node.k_axes) and highest(m) <= _LARGEST_CPU_BATCH and highest(m) < n
    # 8-bit floats take longer to widen for every four vectors than to transpose once.
    has_integer_weights = is_quantized(node.b) and not (node.codes and node.codes[1].format.is_float)
    return is_layer and (lowest(m) <= MOST_VECTORS or node.work_varies or has_integer_weights)


def _fits(few: int, many: int, k: int, dtype: DType, weights: WeightFormat, target: Target) -> bool:
    if k > max(_SHORT_K, many * _LONGEST_ASPECT):
        return False
    if target.is_cpu:
        return k * DType.F32.itemsize <= _MOST_VECTOR_BYTES
    spare = _SPARE_BYTES * (2 if target.has_ptx else 1)
    # With addends, each 16 bytes of a vector also have their sum.
    needed = few * (k * dtype.itemsize * (5 if weights.has_addend else 4) // 4 + spare) + spare
    return target.max_work_group >= 32 and needed <= min(target.local_memory, _MOST_VECTOR_BYTES)


def _can_be_packed(weights: Expr, size: int, constants: Container[Tensor]) -> bool:
    """A constant that is only rearranged or widened from 8-bit floats, so that rows take little memory."""
    is_constant = all(each.tensor in constants for each in loads(weights)) and not run_time_sizes(weights)
    stored = codes.byte if (codes := Codes.of_value(weights)) and codes.format.is_float else weights
    return isinstance(stored, Load) and is_constant and size <= stored.tensor.size


def _with_results(store: Store, products: list[Load]) -> Store:
    results: dict[Load, Expr] = dict(zip(products, PRODUCTS, strict=False))
    return replace(store, value=replace_loads(store.value, lambda load: results.get(load, load)))


def _placed(store: Store, name: str, value: Index) -> Store:
    return Store(
        store.tensor, substitute(store.offset, {name: value}), substitute(store.value, {name: value})
    )
