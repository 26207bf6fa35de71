"""A function for each operator. It is PyTorch's own, but for what the manual says differently."""

import itertools
import math
from functools import partial

import torch
from torch import inf
from torch.nn import attention, functional

from tests.support.torch_oracle import generators, images, quantization
from tests.support.torch_oracle.integers import DTYPES, cast, dividing, signed

_SAME_IN_PYTORCH = (
    "add sub mul div pow minimum maximum neg abs floor ceil round exp log rsqrt reciprocal sin cos tanh "
    "erf tan asin acos atan sinh cosh asinh acosh atanh expm1 log1p eq ne lt le gt ge isnan isinf where "
    "bitwise_and bitwise_or bitwise_xor bitwise_not logical_and logical_or logical_xor logical_not "
    "relu sigmoid log2 log10 atan2"
)


def _with_limits(function, low=0, high=inf):
    """At an infinity, PyTorch's activation gives NaN."""
    return lambda x, **attributes: function(x, **attributes).where(x != -inf, low).where(x != inf, high)


def _gelu(x, approximate="none"):
    # PyTorch's `1 + erf` and `1 + tanh` cancel in the tail.
    if approximate == "tanh":
        tail = torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    else:
        tail = torch.erfc(-x / math.sqrt(2)) / 2
    return torch.where(x < -2, x * tail, functional.gelu(x, approximate=approximate))


def _gelu_backward(g, x, approximate="none"):
    # PyTorch's own cancels in the tail, and gives NaN at an infinity.
    slope = torch.func.grad(lambda t: _gelu(t, approximate).sum())(x.clamp(-1e3, 1e3))
    return g * slope


def _sqrt(x):
    # On some processors PyTorch's root of an f64 is off in the last bit, where the manual promises all.
    root = x.sqrt()
    root.data.copy_(x.detach().clone().apply_(lambda value: math.nan if value < 0 else math.sqrt(value)))
    return root


def _prelu(x, slope):
    # PyTorch's takes a slope per channel. It applies that at 0 too, where an infinite one would give NaN.
    return torch.where((x < 0) | ((x == 0) & slope.isfinite()), slope * x, x)


def _selu(x, **given):
    return given["gamma"] * functional.elu(x, given["alpha"]) if given else functional.selu(x)


def _arange(stop, start=0, step=1, dtype="i64"):
    if DTYPES[dtype].is_floating_point:
        return torch.arange(start, stop, step, dtype=torch.float64)
    return signed(start) + step * torch.arange(math.ceil((stop - start) / step))


def _slice(x, starts, ends, axes=None, steps=None):
    # PyTorch's own slices can't step backwards.
    for at, bounds in enumerate(zip(starts, ends, steps or [1] * len(starts), strict=True)):
        axis = axes[at] if axes else at
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[slice(*bounds)], dtype=torch.int64))
    return x


def _pad(x, pads, mode="constant", value=0):
    if mode == "constant":
        return images.padded(x, pads, signed(value))
    # PyTorch pads few ranks, and by less than the length. So pad each axis's positions, again and again.
    for axis, (before, after) in enumerate(pads):
        size, margin = x.shape[axis], 0
        style = "replicate" if mode == "edge" or size == 1 else {"wrap": "circular"}.get(mode, mode)
        positions = torch.arange(size)[None]
        while margin < max(before, after):
            step = positions.numel() - (style == "reflect")
            positions, margin = functional.pad(positions, (step, step), style), margin + step
        x = x.index_select(axis, positions[0, margin - before : margin + size + after])
    return x


def _gather_nd(x, indices, batch_dims=0):
    if batch_dims:
        return torch.stack([_gather_nd(*pair, batch_dims - 1) for pair in zip(x, indices, strict=True)])
    return x[indices.unbind(-1)]


def _scatter_elements(x, indices, values, axis=0, reduce="none"):
    if not x.numel():
        return x
    indices, values = indices + x.shape[axis] * (indices < 0), values.broadcast_to(indices.shape)
    if reduce != "none":
        word = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[reduce]
        return x.scatter_reduce(axis, indices, values, word)
    # `scatter` leaves open which of equal indices wins, so they take turns.
    for turn in range(indices.shape[axis]):
        x = x.scatter(axis, indices.narrow(axis, turn, 1), values.narrow(axis, turn, 1))
    return x


def _scatter_nd(x, indices, values, reduce="none"):
    *rows, depth = indices.shape
    leading, count = x.shape[:depth], math.prod(rows)
    if not x.numel() * count:
        return x
    places = torch.arange(math.prod(leading)).reshape(leading)[indices.unbind(-1)].broadcast_to(rows)
    slices = values.broadcast_to((*rows, *x.shape[depth:])).reshape(count, -1)
    table = x.reshape(math.prod(leading), -1)
    return _scatter_elements(table, places.reshape(-1, 1).expand_as(slices), slices, 0, reduce).reshape(
        x.shape
    )


def _reducing(function):
    """The axes are merged into one, since not all of PyTorch's reductions take several, or none."""

    def reduce(x, axis=None, keepdims=False, **attributes):
        listed = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
        axes = sorted(each % x.ndim for each in listed)
        rows = x.movedim(axes, list(range(-len(axes), 0)))[..., None].flatten(-len(axes) - 1)
        result = function(rows, dim=-1, **attributes)
        kept = [1 if at in axes else size for at, size in enumerate(x.shape)]
        return result.reshape(kept) if keepdims else result

    return reduce


def _scanning(function, identity):
    def scan(x, axis=-1, exclusive=False, reverse=False):
        rows = x.movedim(axis, -1).flip([-1] * reverse)
        if exclusive:
            rows = functional.pad(rows, (1, 0), value=identity)[..., :-1]
        return function(rows, -1).flip([-1] * reverse).movedim(-1, axis)

    return scan


def _top_k(x, k, axis=-1, largest=True):
    # `torch.topk` leaves the order of ties open.
    return [each.narrow(axis, 0, k) for each in x.sort(dim=axis, descending=largest, stable=True)]


def _softmax(x, axis=-1, beta=1, log=False):
    if abs(beta) > 1 and x.numel():  # Then the product could overflow.
        x = x - (x.amax if beta > 0 else x.amin)(axis, keepdim=True)
    return (torch.log_softmax if log else torch.softmax)(beta * x, axis)


def _normalizing(function):
    def normalize(x, *affine, axis=-1, eps=1e-5):
        shape = x.shape[axis:]
        if x.numel():
            # Rows whose squares would overflow f64 are scaled down, to where `eps` still counts for nothing.
            peak = x.detach().nan_to_num(0, 0, 0).abs().amax(list(range(-len(shape), 0)), keepdim=True)
            x = x * (2.0**400 / peak).clamp(max=1)
        # With a bias and no scale, PyTorch has no second gradient.
        given = (x.new_ones(()) if each is None else each for each in affine)
        return function(x, shape, *(each.expand(shape) for each in given), eps=eps)

    return normalize


def _group_norm(x, scale=None, bias=None, axis=-1, eps=1e-5, groups=None):
    if not x.numel():
        return x
    scale = x.new_ones(x.shape[axis]) if scale is None else scale
    # Unlike `functional.group_norm`, this takes groups of one element.
    result = torch.group_norm(x.movedim(axis, 1).contiguous(), groups or x.shape[axis], scale, bias, eps)
    return result.movedim(1, axis)


def _batch_norm(x, scale, bias, mean, var, axis=-1, eps=1e-5):
    """By its formula, since PyTorch's own has no gradient for the statistics."""
    return ((x.movedim(axis, -1) - mean) / (var + eps).sqrt() * scale + bias).movedim(-1, axis)


def _batch_norm_training(x, scale=None, bias=None, axis=-1, eps=1e-5):
    moved = x.movedim(axis, -1)
    rows = moved[None].flatten(0, -2)
    ones = torch.ones(rows.shape[1], dtype=x.dtype)
    result = torch.batch_norm(rows, ones, None, None, None, True, 0, eps, False) if x.numel() else rows
    # PyTorch's own folds the mean into the bias, which makes every result NaN if the scale is infinite.
    result = result * (1 if scale is None else scale) + (0 if bias is None else bias)
    return result.reshape(moved.shape).movedim(-1, axis), rows.mean(0), rows.var(0, correction=0)


def _cross_entropy(logits, labels, ignore=-100):
    rows = logits.reshape(-1, logits.shape[-1])
    losses = functional.cross_entropy(rows, labels.flatten(), ignore_index=ignore, reduction="none")
    return losses.reshape(labels.shape)


def _matmul(a, b, transpose_a=False, transpose_b=False):
    return (a.mT if transpose_a and a.ndim > 1 else a) @ (b.mT if transpose_b and b.ndim > 1 else b)


def _gemm(a, b, c=None, alpha=1, beta=1, transpose_a=False, transpose_b=False):
    a, b = a.T if transpose_a else a, b.T if transpose_b else b
    return torch.addmm(a.new_zeros(()) if c is None else c, a, b, alpha=alpha, beta=beta)


def _update(x, values, start, count=None, axis=0):
    x, count = x.clone(), torch.tensor(values.shape[axis]) if count is None else count
    for entry in range(len(x)) if axis % x.ndim else [0]:
        first, taken = (int(each.flatten()[entry % each.numel()]) for each in (start, count))
        target, source = (each[entry : entry + 1] if axis % x.ndim else each for each in (x, values))
        target.narrow(axis, first, taken).copy_(source.narrow(axis, 0, taken))
    return x


def _attention_on_cache(q, k, v, mask, offset, scale, window):
    """Each query alone, on the keys that it sees."""
    result = q.new_zeros(*q.shape[:3], v.shape[3])
    for entry, query in itertools.product(range(len(q)), range(q.shape[2])):
        end = int(offset.flatten()[entry % offset.numel()]) + query + 1
        if (first := max(end - window, 0) if window else 0) < min(end, k.shape[2]):
            keys, values = (each[None, entry % len(each), :, first:end] for each in (k, v))
            own = (
                None
                if mask is None
                else mask.expand(*q.shape[:3], k.shape[2])[None, entry, :, None, query, first:end]
            )
            result[entry, :, query] = _attention(
                q[None, entry, :, None, query], keys, values, own, scale=scale
            )[0, :, 0]
    return result


def _attention(q, k, v, mask=None, offset=None, scale=None, causal=False, window=None, logsumexp=False):
    if offset is not None:
        return _attention_on_cache(q, k, v, mask, offset, scale, window)
    queries, keys = q.shape[2], k.shape[2]
    bias = q.new_zeros(queries, keys)
    if mask is not None:
        bias = bias + mask if mask.is_floating_point() else bias.where(mask, -inf)
    if causal not in (False, "false"):
        # `is_causal` can't be combined with a mask, and knows only `start`.
        last = keys - queries if causal == "end" else 0
        band = torch.ones(queries, keys).tril(last).triu(last - window + 1 if window else -queries)
        bias = bias.where(band > 0, -inf)
    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        result = functional.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    if not logsumexp:
        return result
    products = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    return result, (products * (q.shape[3] ** -0.5 if scale is None else scale) + bias).logsumexp(-1)


def _attention_backward(
    q, k, v, y, lse, dy, mask=None, offset=None, dlse=0, scale=None, causal=False, window=None
):
    """By autograd, of a sum whose gradients are attention's where `y` and `lse` are its results."""
    queries, keys = q.shape[2], k.shape[2]
    last = {"end": keys - queries, False: keys}.get(causal, 0) if offset is None else offset.view(-1, 1, 1, 1)
    distances = torch.arange(keys) - torch.arange(queries)[:, None]
    is_seen = (distances <= last) & (distances > last - window if window else True)
    is_seen = is_seen & (lse > -inf)[..., None] & (True if mask is None or mask.is_floating_point() else mask)
    bias = mask if mask is not None and mask.is_floating_point() else 0

    def for_each_head(x):
        return x.repeat_interleave(q.shape[1] // x.shape[1], 1)

    def weights(q, k):
        scores = q @ for_each_head(k).mT * (q.shape[3] ** -0.5 if scale is None else scale) + bias
        return (scores - lse[..., None]).where(is_seen, -inf).exp()

    sums = weights(q, k).sum(-1, keepdim=True)
    divisor = sums.where(sums > 0, 1) if torch.is_tensor(bias) else 1

    def total(q, k, v):
        differences = dy @ for_each_head(v).mT - ((dy * y).sum(-1) - dlse)[..., None]
        return (weights(q, k) / divisor * differences).sum()

    return torch.func.grad(total, (0, 1, 2))(q, k, v)


def _rotary_embedding(x, cos, sin, interleaved=False):
    n = cos.shape[-1]
    first, second = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    rotated, result = torch.complex(x[..., first], x[..., second]) * torch.complex(cos, sin), x.clone()
    result[..., first], result[..., second] = rotated.real, rotated.imag
    return result


FUNCTIONS = {
    **{name: getattr(torch, name) for name in _SAME_IN_PYTORCH.split()},
    "floor_div": dividing(partial(torch.div, rounding_mode="floor")),
    "mod": dividing(torch.remainder),
    "trunc_div": dividing(partial(torch.div, rounding_mode="trunc")),
    "fmod": dividing(torch.fmod),
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    # Activations
    "leaky_relu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "prelu": _prelu,
    "elu": functional.elu,
    "sqrt": _sqrt,
    "selu": _selu,
    "celu": functional.celu,
    "clamp": torch.clamp,
    "silu": _with_limits(functional.silu),
    "softplus": partial(functional.softplus, threshold=50),  # The default of 20 suits f32.
    "softsign": _with_limits(functional.softsign, -1, 1),
    "mish": _with_limits(functional.mish),
    # This has the gradient of `hardsigmoid`, which has no second one.
    "hard_sigmoid": lambda x, alpha=0.2, beta=0.5: functional.hardtanh(alpha * x + beta, 0, 1),
    "hard_swish": _with_limits(functional.hardswish),
    "gelu": _with_limits(_gelu),
    "gelu_backward": _gelu_backward,
    # Conversions, views and gathers
    "identity": torch.clone,
    "stop_gradient": torch.detach,
    "size": lambda x, axis: torch.tensor(x.size(axis)),
    "cast": cast,
    "arange": _arange,
    "full": lambda value, shape, dtype=None: (cast(value, dtype) if dtype else value).broadcast_to(shape),
    "one_hot": lambda indices, num_classes, dtype="i64": functional.one_hot(indices, num_classes),
    "reshape": torch.reshape,
    "squeeze": lambda x, axis=None: x.squeeze() if axis is None else x.squeeze(axis),
    "stack": lambda *parts, axis=0: torch.stack(parts, axis),
    "roll": lambda x, shift, axis=None: x.roll(shift) if axis is None else x.roll(shift, axis),
    "transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "broadcast": lambda x, shape: x.broadcast_to(shape),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "split": lambda x, parts=None, sizes=None, axis=-1: (
        x.split(sizes, axis) if sizes else x.chunk(parts, axis)
    ),
    "slice": _slice,
    "pad": _pad,
    "tile": lambda x, repeats: x.tile(repeats),
    "trilu": lambda x, k=0, upper=True: x.triu(k) if upper else x.tril(k),
    "gather": lambda x, indices, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices,)],
    "gather_elements": lambda x, indices, axis=0: x.gather(axis, indices + x.shape[axis] * (indices < 0)),
    "gather_nd": _gather_nd,
    "scatter_elements": _scatter_elements,
    "scatter_nd": _scatter_nd,
    # Reductions, running totals and selection
    **{name: _reducing(getattr(torch, name)) for name in ("sum", "mean", "prod", "logsumexp")},
    **{name: _reducing(getattr(torch, name)) for name in ("var", "std", "any", "all")},
    "l1_norm": _reducing(lambda x, dim: x.abs().sum(dim)),
    "sum_square": _reducing(lambda x, dim: x.square().sum(dim)),
    "l2_norm": _reducing(torch.linalg.vector_norm),
    "max": _reducing(torch.amax),
    "min": _reducing(torch.amin),
    "argmax": _reducing(lambda x, dim: x.max(dim).indices),  # Unlike `argmax`, this takes bool.
    "argmin": _reducing(lambda x, dim: x.min(dim).indices),
    "cumsum": _scanning(torch.cumsum, 0),
    "cumprod": _scanning(torch.cumprod, 1),
    "sort": lambda x, axis=-1, descending=False: x.sort(dim=axis, descending=descending, stable=True),
    "top_k": _top_k,
    # Normalization and products
    "softmax": _softmax,
    "layer_norm": _normalizing(functional.layer_norm),
    "rms_norm": _normalizing(functional.rms_norm),
    "group_norm": _group_norm,
    "instance_norm": _group_norm,
    "batch_norm": _batch_norm,
    "batch_norm_training": _batch_norm_training,
    "cross_entropy": _cross_entropy,
    "matmul": _matmul,
    "linear": functional.linear,
    "gather_linear": lambda x, w, indices: (w[indices.long()] @ x[..., None])[..., 0],
    "gemm": _gemm,
    "einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "attention": _attention,
    "attention_backward": _attention_backward,
    "update": _update,
    "rotary_embedding": _rotary_embedding,
    **images.FUNCTIONS,
    **generators.FUNCTIONS,
    **quantization.FUNCTIONS,
}
