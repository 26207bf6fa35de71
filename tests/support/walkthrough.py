"""Writes the excerpts of docs/architecture.md from the spec on that page. Run it as a module."""

import ast
import re
from pathlib import Path

from dynfuse.fusion.lower.operations import lower
from dynfuse.fusion.passes import fuse_graph
from dynfuse.ir.anchors import Contraction
from dynfuse.ir.expr import TRUE, Apply, Constant, Load, Symbol
from dynfuse.ir.nodes import Reduce
from dynfuse.plan import Planner
from dynfuse.target import TargetName, typical_target
from tests.support.specs import load

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
TARGET = typical_target(TargetName.PORTABLE)

_SPEC = re.compile(r"```yaml\n(.*?)```", re.DOTALL)
_EXCERPT = re.compile(r"(?P<head><!-- generated: (?P<name>\w+) -->\n```\w+\n).*?(?=```)", re.DOTALL)


def position(index):
    """Without the brackets that Python's precedence makes needless."""
    return ast.unparse(ast.parse(repr(index)))


def formula(expression):
    match expression:
        case Load(tensor=tensor, indices=indices, mask=mask) if mask is TRUE:
            return f"{tensor.name}[{', '.join(map(position, indices))}]"
        case Apply(primitive=primitive, operands=operands):
            return f"{primitive}({', '.join(map(formula, operands))})"
        case Constant(value=value):
            return f"{value:g}"
        case Symbol(name=name):
            return name
    raise NotImplementedError(type(expression))


def typed(tensor):
    return f"{tensor.name}: {tensor.dtype}{list(tensor.shape)}"


def graph_lines(graph):
    for operation in graph.operations:
        result = typed(graph.tensors[operation.outputs[0]])
        yield f"{operation.stage:8} {result:22} = {operation.operator.name}({', '.join(operation.reads)})"


def node_lines(graph):
    for node in lower(graph, TARGET, fuse=True).nodes.values():
        heading = f"{type(node).__name__:12} {typed(node.output)}"
        if isinstance(node, Contraction):
            yield f"{heading} = sum of a * b over r0 < {node.k}"
            yield f"{'':14} a = {formula(node.a)}"
            yield f"{'':14} b = {formula(node.b)}"
        elif isinstance(node, Reduce):
            yield f"{heading} = {node.combiner} of {formula(node.body)} over r < {list(node.extents)}"
        else:
            yield f"{heading} = {formula(node.body)}"


def group_lines(graph):
    for group in fuse_graph(graph, TARGET, fuse=True):
        anchor = f", anchor {type(group.anchor).__name__}" if group.anchor else ""
        yield f"{group.stage} stage, domain {group.rows} x {group.columns}{anchor}"
        for each in group.reductions:
            yield f"  {each.result.name} = {each.combiner} of {formula(each.body)}"
        for store in group.stores:
            yield f"  {store.tensor.name}[{store.offset}] = {formula(store.value)}"
        for name, reason in group.boundaries.items():
            yield f"  {name} is stored because {reason}"


def plan_lines(graph):
    plan = Planner(graph, TARGET).plan()
    for kernel in plan.kernels:
        arguments = ", ".join(f"{name} ({plan.buffers[name].lifetime})" for name in kernel.arguments)
        yield f"{kernel.stage:8} {kernel.name}: {kernel.schedule}"
        yield f"{'':10} {arguments}"


def kernel_lines(graph):
    """The product's heading, and two of its hooks."""
    source = max(Planner(graph, TARGET).plan().kernels, key=lambda kernel: kernel.flops).readable_source
    yield from re.match(r"(//.*\n)+", source)[0].splitlines()
    for hook in ("load_a", "epilogue"):
        yield ""
        yield re.search(rf"^INLINE \w+ {hook}\(.*?^}}", source, re.DOTALL | re.MULTILINE)[0]


EXCERPTS = {
    "graph": graph_lines,
    "nodes": node_lines,
    "groups": group_lines,
    "plan": plan_lines,
    "kernel": kernel_lines,
}


def regenerated(page):
    graph = load(_SPEC.search(page)[1]).graph
    return _EXCERPT.sub(lambda match: match["head"] + "\n".join(EXCERPTS[match["name"]](graph)) + "\n", page)


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text()))
