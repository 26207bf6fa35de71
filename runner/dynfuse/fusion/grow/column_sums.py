"""Sum a product's columns in its epilogue, as a batch norm's statistics and a bias's gradient need.

Such a sum becomes three nodes: a map of its terms, which joins the epilogue; the sums of runs of its rows;
and the sum of the runs. Once groups are made, the epilogue sums the runs, and the terms are never stored.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from dynfuse.fusion.groups import COLUMN_SUMS, ROW, Group, Store
from dynfuse.fusion.grow.partition import Partition
from dynfuse.fusion.grow.placement import Domain, Member
from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.fusion.reasons import Reason
from dynfuse.fusion.recompute.inlining import Inliner
from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ir.index import flatten, substitute, unflatten, variable
from dynfuse.ir.nodes import SUMMED_ROWS, Anchor, Combiner, Map, Node, Reduce, axes, axis_names


@dataclass(frozen=True)
class ColumnSum:
    terms: Map
    runs: Reduce
    total: Reduce


def with_column_sums(
    lowered: NodeGraph, parts: Partition, partitioned: Callable[[NodeGraph], Partition]
) -> tuple[NodeGraph, Partition, list[ColumnSum]]:
    homes = {name: domain for domain in parts.domains for name in domain.members}
    # Unless all the reductions of a kernel can move, it would read the product's result in any case.
    kernels = [
        [_split(each.node, homes) for each in domain.members.values() if isinstance(each.node, Reduce)]
        for domain in parts.domains
        if isinstance(domain.seed, Reduce) and lowered.origins[domain.seed.output.name].stage is Stage.RUN
    ]
    chosen = [[*filter(None, sums)] for sums in kernels if all(sums)]
    while sums := [each for own in chosen for each in own]:
        edited = _with_parts(lowered, sums)
        edited_parts = partitioned(edited)
        fused = {name for each in edited_parts.domains if _sums_columns(each) for name in each.members}
        if all(each.terms.output.name in fused for each in sums):
            return edited, edited_parts, sums
        chosen = [own for own in chosen if all(each.terms.output.name in fused for each in own)]
    return lowered, parts, []


def summed_in_epilogues(groups: Iterable[Group], sums: Iterable[ColumnSum]) -> list[Group]:
    runs = {each.terms.output: each.runs.output for each in sums}

    def summed(store: Store) -> Store:
        tensor = runs.get(store.tensor)
        return Store(tensor, variable(ROW, tensor.size), store.value, COLUMN_SUMS) if tensor else store

    return [
        group
        if runs.keys().isdisjoint(group.tensors)
        else replace(group, stores=tuple(map(summed, group.stores)))
        for group in groups
        if runs.keys().isdisjoint(load.tensor for load in group.loads)
    ]


def _sums_columns(domain: Domain) -> bool:
    """Whether it is an anchor's that can, with an epilogue whose memory runs along the columns."""
    seed = domain.seed
    if not (isinstance(seed, Anchor) and seed.sums_columns and domain.columns == 1):
        return False
    return all(_keeps_columns(member, domain) for member in domain.members.values())


def _keeps_columns(member: Member, domain: Domain) -> bool:
    columns = domain.seed.output.shape[-1]
    return member.offset % columns is variable(ROW, domain.rows) % columns


def _split(node: Node, homes: Mapping[str, Domain]) -> ColumnSum | None:
    assert isinstance(node, Reduce)
    output, columns = node.output, node.output.size
    producers = filter(None, map(homes.get, node.inputs))
    domains = [
        each for each in producers if each.seed.output.shape[-1:] == (columns,) and _sums_columns(each)
    ]
    if not domains or node.combiner is not Combiner.SUM or node.body.dtype is not DType.F32:
        return None
    origin = output.made_for or output.name
    tensor = Tensor(f"{output.name}#terms", (node.terms, columns), DType.F32, made_for=origin)
    row, column = axes(tensor.shape)
    names = axis_names(len(node.extents), "r") + axis_names(len(output.shape))
    at = dict(zip(names, unflatten(row, node.extents) + unflatten(column, output.shape), strict=True))
    terms = Map(tensor, substitute(node.body, at))
    for domain in domains:
        if isinstance(member := domain.place(terms), Member) and _keeps_columns(member, domain):
            batches, m, _ = domain.seed.output.shape
            count = batches * ((m + SUMMED_ROWS - 1) // SUMMED_ROWS)
            partials = Tensor(f"{output.name}#runs", (count, columns), DType.F32, made_for=origin)
            run, column = axes(partials.shape)
            term = tensor.padded_at((run * SUMMED_ROWS + variable("r0", SUMMED_ROWS), column), 0)
            partial = partials.at((variable("r0", count), flatten(axes(output.shape), output.shape)))
            runs = Reduce(partials, term, (SUMMED_ROWS,), Combiner.SUM)
            return ColumnSum(terms, runs, replace(node, body=partial, extents=(count,)))
    return None


def _with_parts(lowered: NodeGraph, sums: list[ColumnSum]) -> NodeGraph:
    editor = Inliner(lowered)
    for each in sums:
        editor.put(each.total, [], [each.terms, each.runs])
    parts = [part.output.name for each in sums for part in (each.terms, each.runs)]
    barriers = {**lowered.barriers, **dict.fromkeys(parts, Reason.OTHER_ROWS)}
    return replace(editor.finish(), stored=lowered.stored.union(parts), barriers=barriers)
