"""ATen's backward operators, as `grad` of what the forward operator's converter writes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from dynfuse.ops.rules import require
from dynfuse.torch.converters import images, shaping
from dynfuse.torch.converters.context import Converters, NodeContext
from dynfuse.torch.converters.layers import Results
from dynfuse.torch.converters.masks import needed_mask
from dynfuse.torch.passes.edits import named_arguments
from dynfuse.torch.tensors import operator_name
from dynfuse.tracing.values import Value


def _gradients(node: NodeContext, g: Value, function: Callable[..., Value], *operands: Value) -> list[Value]:
    """Whatever the gradients don't need of the forward pass is dead code."""
    copies = list(map(node.trace.copy, operands))
    weighted = node.call("mul", node.cast(function(*copies), g.dtype), g)
    return node.trace.results("grad", node.call("sum", weighted), *copies)


def _of_input(forward: Callable[..., Value], node: NodeContext, g: Value, x: Value, *arguments: Any) -> Value:
    """For an operator that takes the gradient, and then the forward operator's arguments."""
    return _gradients(node, g, lambda x: forward(node, x, *arguments), x)[0]


def _convolution(node: NodeContext, g: Value, x: Value, w: Value, _: object, *arguments: Any) -> Results:
    def forward(x: Value, w: Value, bias: Value) -> Any:
        return images.CONVERTERS["convolution"](node, x, w, bias, *arguments[:-1])

    return [*_gradients(node, g, forward, x, w, node.full(g.shape[1:2], 0, g.dtype))]


def _adaptive_average_pool(axes: int, node: NodeContext, g: Value, x: Value) -> Value:
    return _of_input(images.CONVERTERS[f"_adaptive_avg_pool{axes}d"], node, g, x, g.shape[-axes:])


def _max_pool(axes: int, node: NodeContext, g: Value, x: Value, *arguments: Any) -> Value:
    """The last argument has the position in its image of each window's greatest element."""

    def by_image(each: Value) -> Value:
        return node.reshape(each, (*each.shape[:-axes], math.prod(each.shape[-axes:])))

    zeros, positions = by_image(node.full(x.shape, 0, g.dtype)), by_image(arguments[-1])
    totals = node.call("scatter_elements", zeros, positions, by_image(g), axis=-1, reduce="add")
    return node.reshape(totals, x.shape)


def _grid_sample(node: NodeContext, g: Value, x: Value, grid: Value, *arguments: Any) -> Results:
    def forward(x: Value, grid: Value) -> Any:
        return images.CONVERTERS["grid_sampler_2d"](node, x, grid, *arguments[:-1])

    return [*_gradients(node, g, forward, x, grid)]


def _attention(
    node: NodeContext, g: Value, q: Value, k: Value, v: Value, *_: object, **__: object
) -> Results:
    """The kernels of PyTorch order their other arguments in four ways."""
    given: Any = fx.map_arg(named_arguments(node.node), node.values.__getitem__)
    require(not given["dropout_p"], "dropout draws from PyTorch's generator")
    aligned = "end" if operator_name(node.node) == _ALIGNED_AT_THE_END else "start"
    attributes = {"causal": aligned if given.get("is_causal") else None, "scale": given.get("scale")}
    mask, lse = given.get("attn_mask") or given.get("attn_bias"), given["logsumexp"]
    lse = node.reshape(lse, lse.shape[:3])
    lse = lse if lse.shape == q.shape[:3] else node.trace.cut(lse, 2, 0, q.shape[2])
    saved = q, k, v, given["out"], lse, g, needed_mask(mask)
    results: Results = [*node.trace.results("attention_backward", *saved, **attributes)]
    if mask and node.is_used(3):
        results += _gradients(node, g, partial(node.call, "attention", q, k, v, **attributes), mask)
    return results


_ALIGNED_AT_THE_END = "aten._scaled_dot_product_flash_attention_backward"
_ATTENTIONS = "flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"

CONVERTERS: Converters = {
    **{f"_scaled_dot_product_{kind}_backward": _attention for kind in _ATTENTIONS},
    **{
        f"{name}_backward": partial(_of_input, converters[name])
        for converters, names in (
            (images.CONVERTERS, ("avg_pool2d", "avg_pool3d")),
            (shaping.CONVERTERS, ("replication_pad1d", "replication_pad2d", "replication_pad3d")),
        )
        for name in names
    },
    **{f"_adaptive_avg_pool{axes}d_backward": partial(_adaptive_average_pool, axes) for axes in (2, 3)},
    **{f"adaptive_max_pool{axes}d_backward": partial(_max_pool, axes) for axes in (2, 3)},
    **{f"max_pool{axes}d_with_indices_backward": partial(_max_pool, axes) for axes in (2, 3)},
    **{f"grid_sampler_{axes}d_backward": _grid_sample for axes in (2, 3)},
    "convolution_backward": _convolution,
}
