"""What people are told about a kernel: its name, its work, and its source with the spec's names."""

import math
import re
import textwrap
from collections.abc import Sequence

from dynfuse.fusion.groups import Group
from dynfuse.ir.expr import Apply
from dynfuse.ir.index import Variable
from dynfuse.ir.nodes import Attention, Contraction, Window
from dynfuse.ir.terms import walk
from dynfuse.kernels.code import KernelCode


def kernel_name(group: Group) -> str:
    """After its last result. Tensors that the compiler adds have a suffix from `#` on, which is dropped."""
    name = group.stores[-1].tensor.name
    return re.sub(r"(#(\d+|reordered))+$", "", name) or name


def operator_names(group: Group) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for each in group.operations for name in (*each.replaces, each.name)))


def boundaries(group: Group) -> tuple[str, ...]:
    read = {load.tensor.name for load in group.loads}
    return tuple(
        f"'{name}' is stored because {reason}" for name, reason in group.boundaries.items() if name in read
    )


def bytes_moved(group: Group) -> int:
    """Each tensor once, but no more of it than the kernel's loads can reach."""
    reach: dict[str, int] = {}
    for load in group.loads:
        counts = {term.name: term.extent for term in walk([load]) if isinstance(term, Variable)}
        reach[load.tensor.name] = reach.get(load.tensor.name, 0) + math.prod(counts.values())
    return sum(
        min(reach.get(each.name, each.size), each.size) * each.dtype.itemsize for each in group.tensors
    )


def flops(group: Group) -> int:
    """A multiply-add is two. Beside a product, the epilogue is not counted."""
    node = group.anchor
    if isinstance(node, Contraction):
        return 2 * node.output.size * node.depth
    if isinstance(node, Attention):
        heads, queries, value_depth = node.output.shape
        offset = node.keys if node.causal_offset is None else node.causal_offset
        pairs = sum(min(max(query + offset + 1, 0), node.keys) for query in range(queries))
        return 2 * heads * pairs * (node.depth + value_depth)
    if isinstance(node, Window):
        return node.output.size * math.prod(node.extents) * (2 if len(node.loads) > 1 else 1)
    operations = sum(isinstance(term, Apply) for term in walk(group.expressions))
    return group.rows * group.columns * (operations + len(group.reductions))


def readable_source(group: Group, code: KernelCode, names: Sequence[str]) -> str:
    """The source with each argument called after its tensor, under a list of the operators that it fuses."""
    identifiers: dict[str, str] = {}
    for argument, name in zip(code.arguments, names, strict=True):
        if argument.name.startswith("tensor"):
            # No keyword, built-in or template name ends with an underscore.
            identifier = re.sub(r"^(?=\d|_)", "t", re.sub(r"[^A-Za-z0-9]+", "_", name)[:60]) + "_"
            while identifier in identifiers.values():
                identifier += "_"
            identifiers[argument.name] = identifier
    operations = [f"{each.name} ({each.operator.name})" for each in group.operations] or [
        "packing of constants"
    ]
    heading = f"{code.schedule}: {', '.join(operations)}."
    # A backslash, or the trigraph for one, would continue the comment on the next line.
    printable = "".join(each if each.isprintable() and each not in "\\?" else "_" for each in heading)
    comment = textwrap.fill(printable, 110, initial_indent="// ", subsequent_indent="// ")
    return comment + "\n" + re.sub(r"\btensor\d+\b", lambda match: identifiers[match[0]], code.source)
