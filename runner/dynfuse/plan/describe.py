"""What people are told about a kernel: its name, its work, and its source with the spec's names."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence

from dynfuse.fusion.groups import Group
from dynfuse.ir.expr import Apply, Load, Tensor
from dynfuse.ir.footprint import elements_reached
from dynfuse.ir.nodes import Attention, Contraction, Window
from dynfuse.ir.terms import walk
from dynfuse.kernels.code import KernelCode

_ARGUMENT = r"\b(?:tensor|packed)\d+\b"


def kernel_name(group: Group) -> str:
    """After its last result."""
    return _shown(group.stores[-1].tensor.name)


def _shown(name: str) -> str:
    """Tensors that the compiler adds have a suffix from `#` on, which is dropped."""
    return re.sub(r"(#(\d+|reordered))+$", "", name) or name


def operator_names(group: Group, order: Mapping[str, int]) -> tuple[str, ...]:
    """Those of the spec, in its graph's `order`."""
    names = {name for each in group.operations for name in (*each.replaces, each.name)}
    return tuple(sorted(names, key=order.__getitem__))


def boundaries(group: Group) -> tuple[str, ...]:
    read = (load.tensor.name for load in group.loads if load.tensor.name in group.boundaries)
    return tuple(
        dict.fromkeys(f"'{_shown(name)}' is stored because {group.boundaries[name]}" for name in read)
    )


def bytes_moved(group: Group) -> int:
    """Each tensor once, but no more of it than the kernel's loads can reach."""
    reads: dict[Tensor, list[Load]] = {}
    for load in group.loads:
        reads.setdefault(load.tensor, []).append(load)
    read = sum(elements_reached(loads) * tensor.dtype.itemsize for tensor, loads in reads.items())
    return read + sum(store.tensor.nbytes for store in group.stores)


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


def readable_source(code: KernelCode, names: Sequence[str], operators: Sequence[str]) -> str:
    """The source with each argument called after its tensor, under a list of the operators that it fuses."""
    identifiers: dict[str, str] = {}
    for argument, name in zip(code.arguments, names, strict=True):
        if re.fullmatch(_ARGUMENT, argument.name):
            # No keyword, built-in or template name ends with an underscore.
            identifier = re.sub(r"^(?=\d|_)", "t", re.sub(r"[^A-Za-z0-9]+", "_", name)[:60]) + "_"
            while identifier in identifiers.values():
                identifier += "_"
            identifiers[argument.name] = identifier
    heading = f"{code.schedule}: {', '.join(operators) or 'packing of constants'}."
    # A backslash, or the trigraph for one, would continue the comment on the next line.
    printable = "".join(each if each.isprintable() and each not in "\\?" else "_" for each in heading)
    comment = textwrap.fill(printable, 110, initial_indent="// ", subsequent_indent="// ")
    return comment + "\n" + re.sub(_ARGUMENT, lambda match: identifiers.get(match[0], match[0]), code.source)
