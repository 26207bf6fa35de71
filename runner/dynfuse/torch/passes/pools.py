"""A max pool saves for its gradient the tap of each window, in one byte, where PyTorch saves eight.

The two functions take the place of ATen's operators in a graph. They have converters, so their bodies run
only if the rest of their segment falls back.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dynfuse.torch.passes.edits import inserted, named_arguments
from dynfuse.torch.tensors import memory_order, per_axis

aten = torch.ops.aten

_FORWARD = {2: aten.max_pool2d_with_indices.default, 3: aten.max_pool3d_with_indices.default}
_BACKWARD = {
    2: aten.max_pool2d_with_indices_backward.default,
    3: aten.max_pool3d_with_indices_backward.default,
}
_MOST_TAPS = 255
#: The kernel, the stride, the padding and the dilation, for each axis, and then `ceil_mode`.
Window = Sequence[Any]


def max_pool_with_taps(x: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    y, positions = _FORWARD[len(window[0])](x, *window)
    taps, place = torch.zeros_like(positions), 1
    for extent, kernel, starts, dilation in _last_axis_first(x.shape, y, window):
        taps += (positions % extent - starts) // dilation * place
        positions, place = positions // extent, place * kernel
    return y, taps.to(torch.uint8)


def unpool(g: Tensor, taps: Tensor, shape: Sequence[int], order: Sequence[int], window: Window) -> Tensor:
    """`shape` and `order` are those of the pool's input."""
    taps, positions, place = taps.long(), torch.zeros_like(taps, dtype=torch.int64), 1
    for extent, kernel, starts, dilation in _last_axis_first(shape, g, window):
        positions += (starts + taps % kernel * dilation) * place
        taps, place = taps // kernel, place * extent
    x = torch.empty_permuted(shape, list(order), dtype=g.dtype, device=g.device)
    return _BACKWARD[len(window[0])](g, x, *window, positions)  # type: ignore[no-any-return]


def _last_axis_first(
    shape: Sequence[int], y: Tensor, window: Window
) -> Iterator[tuple[int, int, Tensor, int]]:
    """Each axis's extent, its kernel, where its windows start, and its dilation."""
    for axis in range(-1, -1 - len(window[0]), -1):
        kernel, stride, padding, dilation = (each[axis] for each in window[:4])
        starts = torch.arange(y.shape[axis], device=y.device) * stride - padding
        yield shape[axis], kernel, starts.view(-1, *[1] * (-1 - axis)), dilation


def save_taps(graph: fx.Graph) -> None:
    """In a joint graph, for each pool whose positions only its own gradient reads."""
    for axes, target in _BACKWARD.items():
        for backward in graph.find_nodes(op="call_function", target=target):
            g, x, *_, positions = backward.args
            pool = positions.args[0] if positions.target is operator.getitem else positions
            if pool.target is not _FORWARD[axes] or pool.all_input_nodes != [x]:
                continue
            window = _window(pool, axes)
            readers = [reader for result in pool.users if result.args[1] for reader in result.users]
            if (
                readers != [backward]
                or window != _window(backward, axes)
                or math.prod(window[0]) > _MOST_TAPS
            ):
                continue
            positions.meta["val"] = positions.meta["val"].to(torch.uint8)
            pool.target, pool.args, pool.kwargs = max_pool_with_taps, (x, window), {}
            pool.meta["val"] = pool.meta["val"][0], positions.meta["val"]
            shape = [
                size if isinstance(size, int) else inserted(pool, aten.sym_size.int, x, axis)
                for axis, size in enumerate(x.meta["val"].shape)
            ]
            order = memory_order(backward.meta["val"])
            backward.target, backward.args = unpool, (g, positions, shape, order, window)


def _window(node: fx.Node, axes: int) -> Window:
    given = named_arguments(node)
    numbers = (
        given["kernel_size"],
        given["stride"] or given["kernel_size"],
        given["padding"],
        given["dilation"],
    )
    return [*(per_axis(each, axes) for each in numbers), given["ceil_mode"]]
