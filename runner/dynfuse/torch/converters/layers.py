"""Products, norms and attention. Each stays one operator, for the sake of its kernel."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import ml_dtypes

from dynfuse.ops.rules import replaced, require
from dynfuse.torch.converters.context import Converters, NodeContext
from dynfuse.torch.converters.masks import needed_mask
from dynfuse.torch.converters.reductions import moments
from dynfuse.tracing.values import Value

Results = list[Value | None]


def _product(node: NodeContext, a: Value, b: Value, *_: object) -> Value:
    a, b = (node.cast(x, node.dtype) for x in (a, b))
    if b.rank == 2 and b.operands("transpose"):
        return node.call("linear", a, node.transpose(b, [1, 0]))
    return node.call("matmul", a, b)


def _product_and_sum(
    node: NodeContext, c: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1
) -> Value:
    if b.rank == 2 and c.shape == b.shape[1:] and c.dtype is a.dtype is node.dtype and alpha == beta == 1:
        return node.call("linear", a, node.transpose(b, [1, 0]), c)

    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else node.call("mul", x, node.operand(factor, x.dtype))

    product = scaled(_product(node, a, b), alpha)
    # With a beta of 0, even NaN is ignored.
    return node.call("add", product, scaled(node.cast(c, node.dtype), beta)) if beta else product


def _norm(
    node: NodeContext,
    operator: str,
    x: Value,
    shape: Sequence[int],
    *others: Value | None,
    **attributes: object,
) -> Value:
    """`others` begin with the scale and the bias. They may be f32 beside a narrower `x`."""
    dtype = x.dtype if all(each.dtype is x.dtype for each in others if each) else x.dtype.computed
    last = max((place for place, each in enumerate(others) if each), default=-1)
    operands = [
        node.cast(each, dtype) if each else node.full(shape, place == 0, dtype)
        for place, each in enumerate(others[: last + 1])
    ]
    return node.call(operator, node.cast(x, dtype), *operands, **attributes)


def _statistics(node: NodeContext, x: Value, axes: Sequence[int], eps: float) -> Results:
    """The mean and the reciprocal of the deviation, which only gradients need."""
    if not (node.is_used(1) or node.is_used(2)):
        return [None, None]
    variance, mean = moments(node, x, axes)
    return [mean, node.call("rsqrt", node.call("add", variance, eps))]


def _layer_norm(
    node: NodeContext, x: Value, shape: Sequence[int], scale: Value | None, bias: Value | None, eps: float
) -> Results:
    y = _norm(node, "layer_norm", x, shape, scale, bias, axis=-len(shape), eps=eps)
    return [y, *_statistics(node, x, range(-len(shape), 0), eps)]


def _rms_norm(
    node: NodeContext, x: Value, shape: Sequence[int], scale: Value | None, eps: float | None
) -> Results:
    if eps is None:
        eps = float(ml_dtypes.finfo(x.dtype.computed.numpy).eps)  # type: ignore[no-untyped-call]
    y, wide = _norm(node, "rms_norm", x, shape, scale, axis=-len(shape), eps=eps), node.widened(x)
    squares = node.call("mean", node.call("mul", wide, wide), axis=[*range(-len(shape), 0)], keepdims=True)
    return [y, node.call("rsqrt", node.call("add", squares, eps))]


def _group_norm(
    node: NodeContext,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Results:
    y = _norm(node, "group_norm", x, [channels], scale, bias, axis=1, groups=groups, eps=eps)
    grouped = node.reshape(x, (batch, groups, channels // groups * pixels))
    return [
        y,
        *(each and node.reshape(each, (batch, groups)) for each in _statistics(node, grouped, [2], eps)),
    ]


def _batch_norm(
    node: NodeContext,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> Results:
    y = _norm(node, "batch_norm", x, mean.shape, scale, bias, mean, variance, axis=1, eps=eps)  # type: ignore[arg-type]
    if node.example(0).device.type == "cpu":
        return [y, *[node.full([0], 0, x.dtype)] * 2]
    return [y, mean, node.call("rsqrt", node.call("add", node.widened(variance), eps))]


def _batch_statistics(node: NodeContext, x: Value, _: None, __: None, *rest: Any) -> Results:
    """A batch norm in training, with no scale or bias. Its last results are the next running statistics."""
    *running, _is_training, momentum, eps = rest
    y, mean, variance = node.trace.results("batch_norm_training", x, axis=1, eps=eps)
    count = math.prod(replaced(x.shape, 1))
    unbiased = node.call("div", node.call("mul", variance, count), count - 1)
    following = (
        node.call(
            "add", node.call("mul", new, momentum), node.call("mul", node.cast(old, new.dtype), 1 - momentum)
        )
        for old, new in zip(running, (mean, unbiased), strict=True)
    )
    return [y, mean, node.call("rsqrt", node.call("add", variance, eps)), *following]


def _attention(
    node: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: str | None,
    scale: float | None,
    alignment: int = 1,
) -> Results:
    """The second result is the log-sum-exp, whose length is a multiple of the `alignment`."""
    require(not dropout, "dropout draws from PyTorch's generator")
    operands = q, k, v, needed_mask(mask)
    if not node.is_used(1):
        return [node.call("attention", *operands, scale=scale, causal=causal)]
    y, lse = node.trace.results("attention", *operands, scale=scale, causal=causal, logsumexp=True)
    # PyTorch's gradient wants 0 for a query that sees no key.
    lse = node.call("where", node.call("eq", lse, -math.inf), 0, lse)
    if (missing := -q.shape[2] % alignment) != 0:
        lse = node.call("pad", lse, pads=[[0, 0], [0, 0], [0, missing]])
    return [y, node.reshape(lse, (*lse.shape, 1)[: node.node.meta["val"][1].dim()])]


def _cpu_attention(
    node: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    dropout: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> Results:
    return _attention(node, q, k, v, attn_mask, dropout, "start" if is_causal else None, scale)


def _flash_attention(
    node: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    dropout: float = 0,
    is_causal: bool = False,
    _: bool = False,
    scale: float | None = None,
) -> Results:
    return _attention(node, q, k, v, None, dropout, "end" if is_causal else None, scale)


def _biased_attention(
    alignment: int,
    node: NodeContext,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    _: bool,
    dropout: float = 0,
    is_causal: bool = False,
    __: bool = False,
    scale: float | None = None,
) -> Results:
    return _attention(node, q, k, v, mask, dropout, "start" if is_causal else None, scale, alignment)


CONVERTERS: Converters = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm"), _product),
    **dict.fromkeys(("addmm.default", "baddbmm.default", "addmv"), _product_and_sum),
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "native_group_norm": _group_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_native_batch_norm_legit_functional": _batch_statistics,
    "_scaled_dot_product_flash_attention_for_cpu": _cpu_attention,
    "_scaled_dot_product_flash_attention.default": _flash_attention,
    "_scaled_dot_product_efficient_attention": partial(_biased_attention, 32),
    "_scaled_dot_product_cudnn_attention": partial(_biased_attention, 1),
}
