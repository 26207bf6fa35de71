"""Decompositions that PyTorch lacks, in its own terms. One that returns NotImplemented keeps its operator."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

aten = torch.ops.aten

#: As a loss's `reduction`.
_MEAN = 1


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    promoted = torch.result_type(x, y)
    dtype = promoted if promoted.is_floating_point else torch.get_default_dtype()
    wide = torch.promote_types(dtype, torch.float32)
    x, y = x.to(wide), y.to(wide)
    longer, shorter = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    length = torch.where(longer == 0, 0, longer * (1 + (shorter / longer).square()).sqrt())
    return torch.where(x.isinf() | y.isinf(), math.inf, length).to(dtype)


def _ignoring_nan(extreme: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    return torch.where(x.isnan(), y, torch.where(y.isnan(), x, extreme(x, y)))


def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    picked = (each.narrow(dim, k - 1, 1) if x.dim() else each for each in x.sort(dim=dim, stable=True))
    return tuple((each if keepdim else each.squeeze(dim)).clone() for each in picked)


def _median(skips_nan: bool, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """The lower of two middle elements. NaN sorts last."""
    numbers = (~x.isnan()).sum(dim, keepdim=True)
    rank = (numbers - 1).clamp(min=0) // 2
    if not skips_nan:
        rank = torch.where(x.isnan().any(dim, keepdim=True), numbers, rank)
    picked = (each.gather(dim, rank) for each in x.sort(dim=dim, stable=True))
    return tuple(each if keepdim else each.squeeze(dim) for each in picked)


def _median_of_all(skips_nan: bool, x: Tensor) -> Any:
    return _median(skips_nan, x.flatten(), 0)[0] if x.numel() else NotImplemented


def _scan(combine: Callable[..., Sequence[Tensor]], totals: Sequence[Tensor], dim: int) -> tuple[Tensor, ...]:
    """Hillis and Steele's: each round doubles the run that every total covers."""
    length, run = totals[0].shape[dim] if totals[0].dim() else 1, 1
    while run < length:
        earlier, later = ([x.narrow(dim, start, length - run) for x in totals] for start in (0, run))
        combined = zip(totals, combine(earlier, later), strict=True)
        totals, run = [torch.cat([x.narrow(dim, 0, run), rest], dim) for x, rest in combined], 2 * run
    return tuple(x.clone() for x in totals)


def _running_extreme(wins: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> tuple[Tensor, ...]:
    def combine(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        is_later = wins(later[0], earlier[0]) | later[0].isnan()
        return [torch.where(is_later, b, a) for a, b in zip(earlier, later, strict=True)]

    return _scan(combine, [x, torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1], dim)


def _log_cumsum_exp(x: Tensor, dim: int) -> Tensor:
    """Each total is kept apart from its peak, so that a large peak rounds it only once."""

    def combine(*runs: Sequence[Tensor]) -> list[Tensor]:
        peak = torch.maximum(runs[0][0], runs[1][0])
        earlier, later = (torch.where(own == peak, total, total * (own - peak).exp()) for own, total in runs)
        return [peak, earlier + later]

    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    peaks, totals = _scan(combine, [wide, torch.ones_like(wide)], dim)
    return (peaks + totals.log()).to(x.dtype)


def _search_sorted(
    rows: Tensor,
    wanted: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search, which settles a bit of each position in a round."""
    dtype, length = torch.result_type(rows, wanted), rows.shape[-1]
    if not isinstance(wanted, Tensor):
        wanted = torch.full((), wanted, dtype=dtype, device=rows.device)
    rows = (rows if sorter is None else rows.gather(-1, sorter)).to(dtype)
    sought = (wanted if rows.dim() > 1 else wanted.flatten()).to(dtype)
    positions = torch.zeros_like(sought, dtype=torch.int64, memory_format=torch.contiguous_format)
    # Comparisons tie a graph to a range of lengths, where `bit_length` would tie it to one.
    bits = next(bits for bits in itertools.count() if length < 1 << bits)
    for bit in reversed(range(bits)):
        tried = positions + (1 << bit)
        probe = rows.gather(-1, tried.clamp(max=length) - 1)
        is_past = probe > sought if right or side == "right" else probe >= sought
        positions = torch.where(is_past | (tried > length), positions, tried)
    return positions.reshape(wanted.shape).to(torch.int32 if out_int32 else torch.int64)


def _distances(x: Tensor, y: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    differences = x[..., :, None, :] - y[..., None, :, :]
    return torch.linalg.vector_norm(differences, p if x.shape[-1] else 2, -1)  # type: ignore[no-any-return]


def _distances_gradient(g: Tensor, x: Tensor, y: Tensor, p: float, distances: Tensor) -> Tensor:
    """For `x`. Equal coordinates have none."""
    differences, distances = x[..., :, None, :] - y[..., None, :, :], distances[..., None]
    shares = differences.abs() / distances
    slopes = (
        differences.abs() == distances
        if p == math.inf
        else shares ** (p - 1)
        if p
        else torch.zeros_like(shares)
    )
    return (g[..., None] * torch.where(differences == 0, 0, differences.sign() * slopes)).sum(-2)


def _trilinear(x: Tensor, y: Tensor, z: Tensor, *axes: Any) -> Tensor:
    """`axes` has those that each factor lacks, and then those that are summed."""
    factors = [x, y, z]
    for place, lacking in enumerate(axes[:3]):
        for axis in sorted(lacking):
            factors[place] = factors[place].unsqueeze(axis)
    wide = torch.promote_types(x.dtype, torch.float32)
    return (factors[0].to(wide) * factors[1] * factors[2]).sum(axes[3]).to(x.dtype)


def _summed_products(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _put(x: Tensor, positions: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([positions.flatten()], values.flatten(), accumulate).reshape(x.shape)


def _index_reduce(
    x: Tensor, dim: int, positions: Tensor, values: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    along = positions.reshape([-1 if axis == dim % values.dim() else 1 for axis in range(values.dim())])
    return x.scatter_reduce(dim, along.long().expand_as(values), values, reduce, include_self=include_self)


def _masked_scatter(x: Tensor, mask: Tensor, values: Tensor) -> Any:
    if not guard_or_false(values.numel() > 0):  # The count may come from data.
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)  # type: ignore[no-untyped-call]
    ranks = (mask.flatten().cumsum(0) - 1).clamp(min=0).reshape(x.shape)
    return torch.where(mask, values.take(ranks), x)


def _diagonal_scatter(x: Tensor, values: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    positions = torch.arange(x.numel(), device=x.device).reshape(x.shape).diagonal(offset, dim1, dim2)
    return aten.copy(x, _put(x, positions, values.to(x.dtype)))  # type: ignore[no-any-return]


def _loss_gradient(
    g: Tensor, x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    """Of `nll_loss`. PyTorch's decomposition scatters into zeros, which would all be stored."""
    axis = min(x.dim() - 1, 1)
    g = g / total if reduction == _MEAN else g.unsqueeze(axis) if g.dim() else g
    labels = labels.unsqueeze(axis) if axis else labels.reshape(1)
    counts = labels != ignored
    g = g if weight is None else g * weight[torch.where(counts, labels, 0)]
    classes = torch.arange(x.shape[axis], dtype=torch.int32, device=x.device)
    is_hit = classes.view(-1, *[1] * (x.dim() - 1 - axis)) == labels.int()
    return torch.where(is_hit, torch.where(counts, -g, 0), 0)


def _shrinking_gradient(g: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where((x >= -limit) & (x <= limit), 0, g)


def _masked_scatter_gradient(g: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    """Elements outside the mask go to one spare place."""
    mask, count = mask.expand_as(g).flatten(), math.prod(shape)
    places = torch.where(mask, mask.cumsum(0) - 1, count)
    return g.new_zeros(count + 1).scatter(0, places, g.flatten())[:count].reshape(shape).clone()


COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten.hypot.default: _hypot,
    aten.fmax.default: partial(_ignoring_nan, torch.maximum),
    aten.fmin.default: partial(_ignoring_nan, torch.minimum),
    aten.kthvalue.default: _kth_value,
    aten.median.dim: partial(_median, False),
    aten.median.default: partial(_median_of_all, False),
    aten.nanmedian.dim: partial(_median, True),
    aten.nanmedian.default: partial(_median_of_all, True),
    aten.cummax.default: partial(_running_extreme, torch.ge),
    aten.cummin.default: partial(_running_extreme, torch.le),
    aten.logcumsumexp.default: _log_cumsum_exp,
    aten.searchsorted.Tensor: _search_sorted,
    aten.searchsorted.Scalar: _search_sorted,
    aten.bucketize.Tensor: lambda x, bounds, **options: _search_sorted(bounds, x, **options),
    aten._cdist_forward.default: _distances,
    aten._cdist_backward.default: _distances_gradient,
    aten._trilinear.default: _trilinear,
    aten.addbmm.default: _summed_products,
    aten.take.default: lambda x, positions: aten.index(x.flatten(), [positions]),
    aten.put.default: _put,
    aten.index_reduce.default: _index_reduce,
    aten.masked_scatter.default: _masked_scatter,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.nll_loss_backward.default: _loss_gradient,
    aten.nll_loss2d_backward.default: _loss_gradient,
    aten.hardshrink_backward.default: _shrinking_gradient,
    aten.softshrink_backward.default: _shrinking_gradient,
    aten.masked_scatter_backward.default: _masked_scatter_gradient,
}
