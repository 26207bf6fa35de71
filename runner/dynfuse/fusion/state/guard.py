"""Make a step leave no trace once its loop has ended, so that steps can be enqueued ahead.

It still computes its temporaries. That wastes a little work at the end, where a test at each kernel's entry
would delay every step.
"""

from dataclasses import replace

from dynfuse.fusion.groups import Group, Store
from dynfuse.graph.model import Graph, Stage
from dynfuse.ir.expr import Checked, Put, apply, checked, may_fault
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.terms import Term, rewrite


def guarded(groups: list[Group], graph: Graph) -> list[Group]:
    if graph.guard is None:
        return groups
    is_live = apply(Primitive.EQ, graph.tensors[graph.guard].at(()), 0)
    protected = set(graph.outputs) - {graph.states[graph.guard]}

    def flagged_if_live(term: Term) -> Term:
        return checked(term.value, term.fault & is_live, term.message) if isinstance(term, Checked) else term

    def stored_if_live(store: Store) -> Store:
        put = store.put
        is_protected = store.tensor.name in protected
        return replace(store, value=Put(put.value, put.offset, put.mask & is_live)) if is_protected else store

    def with_guard(group: Group) -> Group:
        if may_fault(*group.expressions):
            group = group.transformed(lambda body: rewrite(body, flagged_if_live))
        return replace(group, stores=tuple(map(stored_if_live, group.stores)))

    return [with_guard(group) if group.stage is Stage.RUN else group for group in groups]
