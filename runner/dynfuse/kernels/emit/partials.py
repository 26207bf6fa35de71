"""Split-K and split-KV: work-groups store partial results, and a second launch merges them in a fixed order.

`emit/partials.cl` is the other half.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dynfuse.fusion.groups import ROW, Group, Store, anchor_result
from dynfuse.ir.bounded import lowest
from dynfuse.ir.expr import Tensor
from dynfuse.ir.index import variable
from dynfuse.kernels.code import Launch
from dynfuse.kernels.emit.lanes import ceil_div, power_of_two_above
from dynfuse.kernels.emit.operands import write_epilogue
from dynfuse.kernels.emit.writer import Writer

#: Neighbouring work-items take at least this many adjacent results, which fill a sector of memory.
_ADJACENT_RESULTS = 8
_SPLITS_PER_THREAD = 4


@dataclass(frozen=True)
class Merge:
    #: Shaped (splits, batches, M, N).
    partials: Tensor
    #: Of the vectors that it takes for its results.
    width: int
    threads_per_result: int
    launch: Launch
    #: As the template writes them, since they may be run-time sizes.
    sizes: Mapping[str, int | str]


def write_results(
    writer: Writer,
    group: Group,
    width: int,
    tile_m: int,
    tile_n: int,
    splits: int,
    threads: int,
    merged_width: int = 1,
) -> Merge | None:
    """The hook `epilogue`. Where there are splits, its batch is `split * batches + batch`.

    It then only stores partial results, and the merge calls the group's own as `merged_epilogue`.
    """
    if splits == 1:
        write_epilogue(writer, group, width, tile_m, tile_n)
        return None
    assert group.anchor
    result = group.anchor.output
    batches, m, n = result.shape
    assert merged_width == 1 or result.dtype.itemsize >= 4, "narrow integers are stored narrower than sums"
    partials = writer.scratch("partials", (splits, batches, m, n), result.dtype)
    storing = replace(
        group,
        anchor=replace(group.anchor, output=replace(result, shape=(splits * batches, m, n))),
        stores=(Store(partials, variable(ROW, partials.size), anchor_result(result.dtype)),),
    )
    write_epilogue(writer, storing, width, tile_m, tile_n)
    write_epilogue(writer, group, merged_width, 1, merged_width, name="merged_epilogue")
    n, results = n // merged_width, batches * m * (n // merged_width)
    per_result = min(
        power_of_two_above(ceil_div(lowest(splits), _SPLITS_PER_THREAD)), ceil_div(threads, _ADJACENT_RESULTS)
    )
    launch = Launch("merge", ceil_div(results, threads // per_result), threads)
    sizes = {"splits": splits, "m": m, "n": n, "matrix": m * n, "results": results, "last": results - 1}
    written = {name: writer.size(each) for name, each in sizes.items()}
    return Merge(partials, merged_width, per_result, launch, written)
