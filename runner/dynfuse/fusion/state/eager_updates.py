"""Compute a state's next value as soon as that can be done.

An optimiser's formulas come last in a spec. Left there, they would keep every layer's gradient until the end.
"""

from dynfuse.fusion.dependencies import Dependencies
from dynfuse.fusion.groups import Group
from dynfuse.fusion.grow.acyclic import in_order
from dynfuse.graph.model import Graph, Stage
from dynfuse.ir.bounded import typical

#: A result of this size, such as a learning rate, costs nothing to keep.
_SCALAR_BYTES = 64


def with_eager_updates(groups: list[Group], graph: Graph) -> list[Group]:
    """An update also follows the other readers of the old value, where it can, and so may overwrite that."""
    if not graph.live_weights.intersection(graph.states):
        return groups
    states = {holder: state for state, holder in graph.states.items()}
    dependencies = Dependencies(groups)
    earlier = dependencies.producers
    for name, writers in dependencies.writers.items():
        users = writers | dependencies.readers[states[name]] if name in states else writers
        for writer in writers:
            earlier[writer].update(each for each in users if each < writer)

    def urgency(position: int) -> tuple[bool, bool, int]:
        group = groups[position]
        kept = sum(typical(each.tensor.nbytes) for each in group.stores if each.tensor.name not in states)
        return group.stage is Stage.RUN, kept > _SCALAR_BYTES, position

    return [groups[position] for position in in_order(earlier, urgency)]
