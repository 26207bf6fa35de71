"""What people are told about a kernel: its operators and its work."""

from collections.abc import Mapping

from dynfuse.fusion.groups import Group
from dynfuse.kernels.code import KernelCode, Schedule
from dynfuse.plan.model import Arithmetic
from dynfuse.target import Target


def operator_names(group: Group, order: Mapping[str, int]) -> tuple[str, ...]:
    """Those of the spec, in its graph's `order`."""
    names = {name for each in group.operations for name in (*each.replaces, each.name)}
    return tuple(sorted(names, key=order.__getitem__))


def bytes_moved(group: Group, code: KernelCode) -> int:
    """A packed constant counts in place of its source, since it may be larger: 16/9 for Winograd's method."""
    sources = {pack.loads[0].tensor: pack.bytes_moved - pack.bytes_stored for pack in code.packs}
    return group.bytes_moved - sum(sources.values()) + sum(pack.bytes_stored for pack in code.packs)


def arithmetic(group: Group, schedule: Schedule, target: Target) -> Arithmetic:
    anchor, words = group.anchor, schedule.details.split()
    has_codes = anchor and anchor.multiplies_codes
    if not (target.has_ptx and {"mma", "wgmma"}.intersection(words)):
        are_integers = anchor and has_codes and anchor.output.dtype.is_integer
        return Arithmetic.VECTOR_BYTE if are_integers else Arithmetic.VECTOR
    if anchor and has_codes and anchor.problem.sizes["math"] in words:
        return Arithmetic.TENSOR_BYTE
    is_f32 = anchor and anchor.may_use_tf32
    return Arithmetic.TENSOR_TF32 if is_f32 else Arithmetic.TENSOR_HALF
