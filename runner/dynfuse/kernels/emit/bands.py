"""An order for work-groups that keeps a large broadcast operand in the cache.

Take `x[batch, rows, columns] + mask[rows, columns]`. In the plain order, a whole slice of `x` and of the
result passes through the cache between two reads of a row of the mask, and pushes that row out. So
work-groups take one band of the mask's rows through every slice before they go on to the next band.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from dynfuse.fusion.groups import ROW, Group
from dynfuse.ir.bounded import typical
from dynfuse.ir.digits import ignored_digits
from dynfuse.ir.footprint import elements_reached
from dynfuse.kernels.emit.lanes import ceil_div
from dynfuse.kernels.emit.writer import Writer

#: What a band reads and writes in one repeat. On an H100, smaller bands cost up to 7%.
_BAND_BYTES = 4 << 20
_BAND_BYTES_ON_CPU = 512 << 10
#: With less than this between two reads of an element, the cache keeps it in any order.
#: They were measured on an H100, and on a CPU with 32 MB of L3.
_CACHED_BYTES = 10 << 20
_CACHED_BYTES_ON_CPU = 30 << 20
#: Of a kernel's traffic. An operand that costs less when it is read again isn't worth the shorter runs.
_LEAST_SHARE = 1 / 32


@dataclass(frozen=True)
class Bands:
    """An operand is read again every `period` work-groups, `repeats` times. A band has `size` work-groups."""

    #: As `Writer.size` gives them.
    period: int | str
    repeats: int | str
    size: int

    @property
    def has_sizes(self) -> bool:
        return isinstance(self.period, str) or isinstance(self.repeats, str)


def bands_of(group: Group, writer: Writer, rows_per_work_group: int) -> Bands | None:
    """For the operand that would cost the most to read again; None where the plain order does as well."""
    target, bytes_moved = writer.target, typical(group.bytes_moved)
    band_bytes = _BAND_BYTES_ON_CPU if target.is_cpu else _BAND_BYTES
    cached_bytes = _CACHED_BYTES_ON_CPU if target.is_cpu else _CACHED_BYTES
    for reread_bytes, rows in sorted(
        _rereads(group), key=lambda each: (each[0], typical(each[1])), reverse=True
    ):
        repeats, period = group.rows // rows, rows // rows_per_work_group
        period_bytes = (bytes_moved + reread_bytes) // typical(repeats)
        if typical(period) > 1 and period_bytes > cached_bytes and reread_bytes > _LEAST_SHARE * bytes_moved:
            size = ceil_div(typical(period) * band_bytes, period_bytes)
            return Bands(period=writer.size(period), repeats=writer.size(repeats), size=size)
    return None


def _rereads(group: Group) -> Iterator[tuple[int, int]]:
    """For each axis that a load is broadcast along: the bytes that it rereads, and after how many rows."""
    for load in group.loads:
        reads = 1
        for unit, base in reversed(ignored_digits(load.offset, ROW, group.rows)):
            reads *= base
            yield typical((reads - 1) * elements_reached([load])) * load.tensor.dtype.itemsize, unit
