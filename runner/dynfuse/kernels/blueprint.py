"""A group with no user's names in it, and the family that writes its kernel."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from dynfuse.fusion.groups import Group
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor, replace_loads
from dynfuse.ir.nodes import Attention, Contraction, Window
from dynfuse.ir.terms import Term, walk
from dynfuse.kernels.attention.cpu import CpuAttention
from dynfuse.kernels.attention.tensor_core import TensorCoreAttention
from dynfuse.kernels.attention.tiled import TiledAttention
from dynfuse.kernels.code import Configuration, KernelCode
from dynfuse.kernels.contraction.cpu import CpuContraction
from dynfuse.kernels.contraction.matrix_vector import as_row_group, is_matrix_vector
from dynfuse.kernels.contraction.tensor_core import TensorCoreContraction
from dynfuse.kernels.contraction.tiled import TiledContraction
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.kernels.map import MapFamily, TransposeFamily
from dynfuse.kernels.row.family import RowFamily
from dynfuse.kernels.window import WindowFamily
from dynfuse.target import Target


class Blueprint:
    """Its tensors are called tensor0, tensor1 and so on, in the order of the group's `tensors`."""

    def __init__(self, group: Group, target: Target, constants: frozenset[Tensor], tf32: bool) -> None:
        names = {
            tensor: replace(tensor, name=f"tensor{position}") for position, tensor in enumerate(group.tensors)
        }
        self.group = _renamed(group, names)
        self.target = target
        self.constants = frozenset(renamed for tensor, renamed in names.items() if tensor in constants)
        self.tf32 = tf32 and isinstance(group.anchor, Contraction) and group.anchor.operand_dtype is DType.F32

    @cached_property
    def key(self) -> str:
        """Equal for equal computations on one target."""
        group = self.group
        parts = [group.anchor, *group.reductions, *group.stores]
        terms = list(walk([*group.expressions, *(store.offset for store in group.stores)]))
        numbers = {term: position for position, term in enumerate(terms)}
        described = [_described(each, numbers) for each in (*terms, *filter(None, parts))]
        constants = sorted(tensor.name for tensor in self.constants)
        text = repr((self.target.name.value, self.tf32, group.rows, group.columns, constants, described))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def candidates(self) -> tuple[Configuration, ...]:
        distinct = {tuple(each.items()): each for each in self._family.candidates()}
        return tuple(distinct.values())

    def write(self, configuration: Configuration) -> KernelCode:
        return self._family.write(Writer(self._family.group, self.target, self.constants), configuration)

    @cached_property
    def _family(self) -> Family:
        group, target, anchor = self.group, self.target, self.group.anchor
        if isinstance(anchor, Contraction):
            if target.has_tensor_cores and (anchor.operand_dtype.is_half or self.tf32):
                return TensorCoreContraction(group, target)
            if is_matrix_vector(anchor):
                return RowFamily(as_row_group(group), target)
            return (CpuContraction if target.is_cpu else TiledContraction)(group, target)
        if isinstance(anchor, Attention):
            if target.has_tensor_cores and anchor.operand_dtype.is_half:
                attention = TensorCoreAttention(group, target)
                if any(attention.candidates()):
                    return attention
            return (CpuAttention if target.is_cpu else TiledAttention)(group, target)
        if isinstance(anchor, Window):
            return WindowFamily(group, target)
        if group.reductions:
            return RowFamily(group, target)
        transpose = TransposeFamily(group, target)
        return transpose if transpose.staged and not target.is_cpu else MapFamily(group, target)


def _renamed(group: Group, names: Mapping[Tensor, Tensor]) -> Group:
    group = group.transformed(
        lambda body: replace_loads(body, lambda load: names[load.tensor].at(load.indices, load.mask))
    )
    return replace(
        group,
        operations=(),
        boundaries={},
        anchor=group.anchor and replace(group.anchor, output=replace(group.anchor.output, name="result")),
        stores=tuple(replace(store, tensor=names[store.tensor]) for store in group.stores),
    )


def _described(item: object, numbers: Mapping[Term, int]) -> object:
    """A dataclass's type and fields, with the terms among them as numbers."""

    def field(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(field, value))
        if isinstance(value, frozenset):
            return sorted(value)
        return f"#{numbers.get(value)}" if isinstance(value, Term) else value

    assert dataclasses.is_dataclass(item)
    return type(item).__name__, [field(getattr(item, each.name)) for each in dataclasses.fields(item)]
