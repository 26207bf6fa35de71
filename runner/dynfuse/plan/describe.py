"""What people are told about a kernel: its name, its work, and its source with the spec's names."""

import re
import textwrap
from collections.abc import Mapping, Sequence

from dynfuse.fusion.groups import Group
from dynfuse.kernels.code import KernelCode, Role, Schedule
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
    if not (target.has_ptx and {"mma", "wgmma"}.intersection(schedule.details.split())):
        return Arithmetic.VECTOR
    is_f32 = group.anchor and group.anchor.may_use_tf32
    return Arithmetic.TENSOR_TF32 if is_f32 else Arithmetic.TENSOR_HALF


def readable_source(code: KernelCode, names: Sequence[str], operators: Sequence[str]) -> str:
    """The source with each argument called after its tensor, under a list of the operators that it fuses."""
    identifiers: dict[str, str] = {}
    for (argument, role), name in zip(code.arguments.items(), names, strict=True):
        if role is Role.TENSOR:
            # No keyword, built-in or template name ends with an underscore.
            identifier = re.sub(r"^(?=\d|_)", "t", re.sub(r"[^A-Za-z0-9]+", "_", name)[:60]) + "_"
            while identifier in identifiers.values():
                identifier += "_"
            identifiers[argument.name] = identifier
    heading = f"{', '.join(operators) or 'Packing of constants'}."
    # A backslash, or the trigraph for one, would continue the comment on the next line.
    printable = "".join(each if each.isprintable() and each not in "\\?" else "_" for each in heading)
    comment = textwrap.fill(printable, 110, initial_indent="// ", subsequent_indent="// ")
    # Variables that are named after an argument follow it: tensor0_bits becomes x_bits.
    named = re.sub(rf"\b({'|'.join(identifiers)})(?:_|\b)", lambda match: identifiers[match[1]], code.source)
    return f"{comment}\n{named}"
