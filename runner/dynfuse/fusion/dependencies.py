"""Which groups pass tensors to which."""

from collections import defaultdict
from collections.abc import Iterable

from dynfuse.fusion.groups import Group


class Dependencies:
    """A group is known by its position, and a tensor by its name."""

    def __init__(self, groups: Iterable[Group]) -> None:
        self.readers: defaultdict[str, set[int]] = defaultdict(set)
        self.writers: defaultdict[str, set[int]] = defaultdict(set)
        #: For each group, the earlier ones that write what it reads.
        self.producers: list[set[int]] = []
        for position, group in enumerate(groups):
            self.producers.append({each for load in group.loads for each in self.writers[load.tensor.name]})
            for load in group.loads:
                self.readers[load.tensor.name].add(position)
            for store in group.stores:
                self.writers[store.tensor.name].add(position)
