"""The decoder in eager PyTorch and f32, over whole sequences: the judge of both sides' steps."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.measure.generation.sizes import EPSILON, FINAL_NORM, TABLE, THETA, Model, layer_weight
from benchmarks.rows.samples import CheckError

#: How far a token's logit may lie below the best, in root mean squares of the logits. Rounding to bf16
#: moves a logit by about 0.04, and a token drawn at random lies 4 below.
MOST_SHORTFALL = 0.3


@dataclass(frozen=True)
class Pass:
    #: `[sequences, last, vocabulary]`
    logits: Tensor
    #: Each layer's keys and values for the first sequence, `[key_heads, length, head_size]`.
    caches: list[tuple[Tensor, Tensor]]


def rotary_angles(model: Model, length: int, place: torch.device) -> Tensor:
    exponents = torch.arange(0, model.head_size, 2, device=place) / model.head_size
    return torch.arange(length, device=place)[:, None] * THETA**-exponents


def rotated(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * cosines - high * sines, high * cosines + low * sines], dim=-1).to(x.dtype)


def normalized(x: Tensor, scale: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + EPSILON) * scale).to(x.dtype)


def forward(model: Model, weight: Callable[[str], Tensor], tokens: Tensor, last: int) -> Pass:
    """The logits that follow each of the `last` tokens. It holds one weight at a time."""
    angles = rotary_angles(model, tokens.shape[1], tokens.device)
    cosines, sines = angles.cos(), angles.sin()

    def project(x: Tensor, index: int, part: str) -> Tensor:
        return functional.linear(x, weight(layer_weight(index, part)).float())

    x, caches = weight(TABLE)[tokens].float(), []
    for index in range(model.layers):
        a = normalized(x, weight(layer_weight(index, "input_layernorm")))
        q, k, v = (
            project(a, index, f"self_attn.{name}_proj").unflatten(-1, (-1, model.head_size)).transpose(1, 2)
            for name in "qkv"
        )
        q, k = rotated(q, cosines, sines), rotated(k, cosines, sines)
        caches.append((k[0].clone(), v[0].clone()))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + project(mixed.transpose(1, 2).flatten(2), index, "self_attn.o_proj")
        b = normalized(x, weight(layer_weight(index, "post_attention_layernorm")))
        gated = functional.silu(project(b, index, "mlp.gate_proj")) * project(b, index, "mlp.up_proj")
        x = x + project(gated, index, "mlp.down_proj")
    final = normalized(x[:, -last:], weight(FINAL_NORM))
    return Pass(functional.linear(final, weight(TABLE).float()), caches)


def check_tokens(tokens: Tensor, logits: Tensor, most_shortfall: float = MOST_SHORTFALL) -> float:
    """The worst token's share of the tolerance, judged by its logit: a near tie may fall either way."""
    if tokens.min() < 0 or tokens.max() >= logits.shape[-1]:
        raise CheckError(f"the tokens run from {int(tokens.min())} to {int(tokens.max())}")
    best, chosen = logits.amax(dim=-1), logits.gather(-1, tokens[..., None])[..., 0]
    shares = (best - chosen) / (most_shortfall * logits.square().mean().sqrt())
    if not (worst := float(shares.max())) <= 1:
        missed = ~(shares <= 1)
        step = int(missed.any(dim=0).nonzero()[0])
        raise CheckError(
            f"{int(missed.sum())} of {tokens.numel()} tokens miss, the first in step {step}; "
            f"the worst takes {worst:.1f} times the tolerance"
        )
    return worst
