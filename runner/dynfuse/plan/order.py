"""The order of a plan's kernels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from dynfuse.graph.model import Stage
from dynfuse.plan.model import Kernel


def in_order(kernels: Sequence[Kernel]) -> list[Kernel]:
    """The prepare stage's and then the run stage's. Each given kernel comes after those that it reads."""
    prepare, run = ([kernel for kernel in kernels if kernel.stage is stage] for stage in Stage)
    return [*_depth_first(prepare), *run]


def _depth_first(kernels: Sequence[Kernel]) -> Iterator[Kernel]:
    """A buffer's users follow its first at once, so one weight is finished before the next is loaded."""
    writers = {name: position for position, kernel in enumerate(kernels) for name in kernel.results}
    users: defaultdict[str, list[int]] = defaultdict(list)
    for position, kernel in enumerate(kernels):
        for name in kernel.arguments:
            users[name].append(position)

    done: set[int] = set()
    stack = list(reversed(range(len(kernels))))
    while stack:
        if (position := stack.pop()) in done:
            continue
        kernel = kernels[position]
        if awaited := {writers.get(name, position) for name in kernel.arguments} - {position} - done:
            stack += [position, *sorted(awaited, reverse=True)]
            continue
        done.add(position)
        yield kernel
        stack += sorted({user for name in kernel.arguments for user in users.pop(name, ())}, reverse=True)
