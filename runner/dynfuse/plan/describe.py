"""What people are told about a kernel: its name, its work, and its source with the spec's names."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence

from dynfuse.fusion.groups import Group
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Apply
from dynfuse.ir.nodes import Attention, Contraction, Scan, Sort, Window
from dynfuse.ir.skinny import SkinnyProducts
from dynfuse.ir.terms import walk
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


def flops(group: Group) -> int:
    """A multiply-add is two, and a sort counts its comparisons. Beside those, the epilogue is not counted."""
    node = group.anchor
    if isinstance(node, Contraction):
        return 2 * node.output.size * node.k
    if isinstance(node, SkinnyProducts):
        return 2 * node.output.size * group.columns
    if isinstance(node, Attention):
        heads, queries, value_dim = node.output.shape
        offset = node.keys if node.causal_offset is None else node.causal_offset
        pairs = sum(min(max(query + offset + 1, 0), node.keys) for query in range(queries))
        return 2 * heads * pairs * (node.head_dim + value_dim)
    if isinstance(node, Window):
        return node.output.size * math.prod(node.extents) * (2 if len(node.loads) > 1 else 1)
    if isinstance(node, Sort):
        kept = node.output.shape[node.axis]
        return node.output.size // kept * node.length * kept.bit_length()
    operations = sum(isinstance(term, Apply) for term in walk(group.expressions))
    return group.rows * group.columns * (operations + len(group.reductions) + isinstance(node, Scan))


def arithmetic(group: Group, schedule: Schedule, target: Target) -> Arithmetic:
    if not (target.has_ptx and {"mma", "wgmma"}.intersection(schedule.details.split())):
        return Arithmetic.VECTOR
    is_f32 = isinstance(group.anchor, Contraction) and group.anchor.operand_dtype is DType.F32
    return Arithmetic.TENSOR_TF32 if is_f32 else Arithmetic.TENSOR_HALF


def work_varies(group: Group) -> bool:
    node = group.anchor
    return isinstance(node, Attention) and (node.offset is not None or node.key_limit is not None)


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
