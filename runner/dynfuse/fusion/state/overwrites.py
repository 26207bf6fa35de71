"""Write a state's next value over the old one, where the kernel that reads an element also replaces it.

A weight and its moments then need half the memory.
"""

from dynfuse.fusion.groups import MAIN_RESULT, Group, Store
from dynfuse.graph.model import Graph
from dynfuse.ir.bounded import typical
from dynfuse.ir.expr import TRUE, Put, Tensor, loads

#: A smaller state isn't worth narrowing the choice of kernels for.
_LEAST_BYTES = 64 << 10


def with_states_overwritten(groups: list[Group], graph: Graph) -> list[Group]:
    """Such a group reads the state under the name of its next value, so the plan gives the two one buffer."""
    states = {holder: graph.tensors[state] for state, holder in graph.states.items()}
    last_readers = {load.tensor: group for group in groups for load in group.loads} if states else {}

    def overwriting(group: Group) -> Group:
        homes = {
            state: store.tensor
            for store in group.stores
            if (state := states.get(store.tensor.name))
            and last_readers.get(state) is group
            and _may_overwrite(group, store, state)
        }
        return group.renamed(lambda tensor: homes.get(tensor, tensor)) if homes else group

    return [*map(overwriting, groups)]


def _may_overwrite(group: Group, store: Store, state: Tensor) -> bool:
    anchor, tensor = group.anchor, store.tensor
    is_whole = (
        store.elements == tensor.size and store.follows == MAIN_RESULT and not isinstance(store.value, Put)
    )
    is_alike = (state.shape, state.dtype) == (tensor.shape, tensor.dtype)
    if group.reductions or not (is_whole and is_alike) or typical(state.nbytes) < _LEAST_BYTES:
        return False
    read, *others = (load for load in group.loads if load.tensor == state)
    # One load, which the store needs, is sure to come before it.
    if others or read.offset is not store.offset or read.mask is not TRUE or read not in loads(store.value):
        return False
    if anchor:
        return anchor.stores_once and read not in anchor.loads
    # Otherwise the map would be faster in tiles or patches, which overlap.
    large = (load for load in group.loads if typical(8 * load.tensor.size - group.rows) >= 0)
    return {*(each.offset for each in large), *(each.offset for each in group.stores)} == {store.offset}
