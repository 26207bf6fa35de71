"""A group with no user's names in it, and the family that writes its kernel."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from dynfuse.errors import DeviceError
from dynfuse.fusion.groups import Group
from dynfuse.ir.expr import Tensor
from dynfuse.ir.terms import Term, walk
from dynfuse.kernels.code import CODE_FIELD, Configuration, KernelCode, Spans
from dynfuse.kernels.emit.writer import Writer
from dynfuse.kernels.families import families_of
from dynfuse.kernels.family import Family
from dynfuse.kernels.problem import problem_name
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
        self.tf32 = tf32 and group.anchor is not None and group.anchor.may_use_tf32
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
        return tuple(map(_configuration, self._preferred.offered))

    @cached_property
    def variants(self) -> list[tuple[Configuration, Spans]]:
        return [(_configuration(tiling), spans) for tiling, spans in self._preferred.variants().items()]

    @cached_property
    def _preferred(self) -> Family[Any]:
        """The first family that has any candidates for the group."""
        for family in self._families():
            if family.offered and family.is_preferred:
                return family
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
        families, anchor = families_of(self.group), self.group.anchor
        is_narrow = self.tf32 or (anchor and anchor.matrix_dtype and anchor.matrix_dtype.is_half)
        on_gpu = families.gpu
        if self.target.has_tensor_cores and (is_narrow or (anchor and anchor.multiplies_codes)):
            on_gpu = families.tensor_cores if is_narrow else families.on_codes
        for kind in families.cpu if self.target.is_cpu else on_gpu:
            if self.group.overwritten and not kind.stores_once:
                continue
            if kind not in self._made:
                self._made[kind] = kind(self.group, self.target, self.constants)
            yield self._made[kind]


def _configuration(tiling: Any) -> Configuration:
    return {each.name: int(getattr(tiling, each.name)) for each in dataclasses.fields(tiling)}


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
