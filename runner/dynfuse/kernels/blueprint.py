"""A group with no user's names in it, and the family that writes its kernel."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from dynfuse.errors import DeviceError
from dynfuse.fusion.groups import Group
from dynfuse.ir.anchors import Attention, Contraction, Scan, Sort, Window
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ir.skinny import SkinnyProducts
from dynfuse.ir.terms import Term, walk
from dynfuse.kernels.attention.cpu import CpuAttention
from dynfuse.kernels.attention.decode_cpu import CpuDecodeAttention
from dynfuse.kernels.attention.tensor_core import TensorCoreAttention
from dynfuse.kernels.attention.tiled import TiledAttention
from dynfuse.kernels.code import CODE_FIELD, Configuration, KernelCode
from dynfuse.kernels.contraction.cpu import CpuContraction
from dynfuse.kernels.contraction.matrix_vector import MatrixVectorContraction
from dynfuse.kernels.contraction.tensor_core import TensorCoreContraction
from dynfuse.kernels.contraction.tiled import TiledContraction
from dynfuse.kernels.contraction.winograd import WinogradConvolution
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.family import Family
from dynfuse.kernels.map.family import MapFamily, TransposeFamily
from dynfuse.kernels.map.sections import SectionedMapFamily
from dynfuse.kernels.map.stencil import StencilFamily
from dynfuse.kernels.problem import problem_name
from dynfuse.kernels.row.family import RowFamily
from dynfuse.kernels.scan.family import ScanFamily
from dynfuse.kernels.skinny.cpu import CpuSkinny
from dynfuse.kernels.skinny.gpu import GpuSkinny
from dynfuse.kernels.sort.radix import RadixSort
from dynfuse.kernels.sort.tournament import HeapSort, MergeSort
from dynfuse.kernels.window.family import WindowFamily
from dynfuse.target import Target


class Blueprint:
    """Its tensors are called tensor0, tensor1 and so on, in the order of the group's `tensors`."""

    def __init__(self, group: Group, target: Target, constants: frozenset[str], tf32: bool) -> None:
        names = {
            tensor: replace(tensor, name=f"tensor{position}") for position, tensor in enumerate(group.tensors)
        }
        self.names = [tensor.name for tensor in names.values()]
        self.group = _anonymous(group, names)
        self.target = target
        self.constants = frozenset(renamed for tensor, renamed in names.items() if tensor.name in constants)
        self.tf32 = tf32 and isinstance(group.anchor, Contraction) and group.anchor.operand_dtype is DType.F32
        self._made: dict[type, Family[Any]] = {}

    @cached_property
    def code_hash(self) -> str:
        """Equal only for equal computations on one target. It may change with any release."""
        group = self.group
        results, offsets = (each.result for each in group.reductions), (each.offset for each in group.stores)
        terms = list(walk([*group.expressions, *results, *offsets]))
        numbers = {term: position for position, term in enumerate(terms)}
        parts = [*terms, *filter(None, [group.anchor]), *group.reductions, *group.stores]
        described = [_described(each, numbers) for each in parts]
        constants = sorted(tensor.name for tensor in self.constants)
        text = repr((self.target.name.value, self.tf32, group.rows, group.columns, constants, described))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def key(self) -> str:
        return problem_name(self.group, self.target, self.constants, self.tf32) + CODE_FIELD + self.code_hash

    @cached_property
    def candidates(self) -> tuple[Configuration, ...]:
        """Those of the first family that has any for the group."""
        for family in self._families():
            if family.offered:
                return tuple(map(_configuration, family.offered))
        target = self.target
        raise DeviceError(
            f"a kernel has no {target.name} schedule for work-groups of {target.max_work_group} and "
            f"{target.local_memory >> 10} KB of local memory; the cpu target needs neither"
        )

    def write(self, configuration: Configuration) -> KernelCode | None:
        """None if no family accepts it."""
        for family in self._families():
            if tiling := family.tiling_from(configuration):
                return family.write(Writer(family.group, self.target, tiling), tiling)
        return None

    def _families(self) -> Iterator[Family[Any]]:
        anchor = self.group.anchor
        is_narrow = isinstance(anchor, Contraction | Attention) and (
            anchor.operand_dtype.is_half or self.tf32
        )
        for kind in _families(self.group, self.target, is_narrow and self.target.has_tensor_cores):
            if kind not in self._made:
                self._made[kind] = kind(self.group, self.target, self.constants)
            yield self._made[kind]


def _families(group: Group, target: Target, on_tensor_cores: bool) -> Iterator[type[Family[Any]]]:
    match group.anchor:
        case SkinnyProducts():
            yield CpuSkinny if target.is_cpu else GpuSkinny
        case Contraction():
            yield CpuSkinny if target.is_cpu else GpuSkinny
            yield TensorCoreContraction if on_tensor_cores else MatrixVectorContraction
            yield from (WinogradConvolution, CpuContraction) if target.is_cpu else (TiledContraction,)
        case Attention():
            if on_tensor_cores:
                yield TensorCoreAttention
            yield from (CpuDecodeAttention, CpuAttention) if target.is_cpu else (TiledAttention,)
        case Window():
            yield WindowFamily
        case Scan():
            yield ScanFamily
        case Sort():
            yield from (HeapSort if target.is_cpu else MergeSort, RadixSort)
        case None if group.reductions:
            yield RowFamily
        case None:
            yield from (SectionedMapFamily, TransposeFamily, StencilFamily, MapFamily)


def _configuration(tiling: Any) -> Configuration:
    return {name: int(value) for name, value in dataclasses.asdict(tiling).items()}


def _anonymous(group: Group, names: Mapping[Tensor, Tensor]) -> Group:
    group = group.renamed(names.__getitem__)
    return replace(
        group,
        operations=(),
        boundaries={},
        anchor=group.anchor and replace(group.anchor, output=replace(group.anchor.output, name="result")),
    )


def _described(item: object, numbers: Mapping[Term, int]) -> object:
    """A dataclass's type and every one of its fields, with the terms among them as numbers."""

    def field(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(field, value))
        if isinstance(value, frozenset):
            return sorted(value)
        return f"#{numbers[value]}" if isinstance(value, Term) else value

    assert dataclasses.is_dataclass(item)
    return type(item).__name__, [field(getattr(item, each.name)) for each in dataclasses.fields(item)]
