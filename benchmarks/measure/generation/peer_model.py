"""The peer's decoding step, after the manner of gpt-fast.

It is cut into parts where Inductor would end a kernel anyway: at attention, and before each layer's first
residual sum. All layers then share their compiled and tuned kernels, which saves minutes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.measure.generation.checkpoint import Checkpoint
from benchmarks.measure.generation.peer_products import PRODUCTS, Product
from benchmarks.measure.generation.reference import normalized, rotary_angles, rotated
from benchmarks.measure.generation.sizes import FINAL_NORM, TABLE, Sizes, layer_weight

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Product
    out: Product
    mlp_norm: Tensor
    gate: Product
    up: Product
    down: Product
    #: `[1, key_heads, context, head_size]`
    keys: Tensor
    values: Tensor


def _before_attention(
    layer: Layer, x: Tensor, branch: Tensor, position: Tensor, cosines: Tensor, sines: Tensor
) -> tuple[Tensor, Tensor]:
    """Adds the last layer's branch, writes the caches, and returns the sum and the query."""
    x = x + branch
    _, key_heads, _, head_size = layer.keys.shape
    heads = layer.qkv(normalized(x, layer.attention_norm)).view(1, -1, 1, head_size)
    q, k, v = heads.split([heads.shape[1] - 2 * key_heads, key_heads, key_heads], dim=1)
    layer.keys[:, :, position] = rotated(k, cosines[position], sines[position])
    layer.values[:, :, position] = v
    return x, rotated(q, cosines[position], sines[position])


def _after_attention(layer: Layer, x: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
    x = x + layer.out(mixed)
    b = normalized(x, layer.mlp_norm)
    return x, layer.down(functional.silu(layer.gate(b)) * layer.up(b))


def _logits(head: Product, norm: Tensor, x: Tensor, branch: Tensor) -> Tensor:
    return head(normalized(x + branch, norm))


def _library_attention(backend: SDPBackend, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(q, keys, values, enable_gqa=True)


def _written_attention(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """As sums of products, which Inductor generates and tunes itself."""
    _, key_heads, _, head_size = keys.shape
    grouped = q.view(key_heads, -1, 1, head_size).float() * head_size**-0.5
    weights = (grouped * keys[0, :, None]).sum(dim=-1).softmax(dim=-1)
    return (weights[..., None] * values[0, :, None]).sum(dim=-2).to(q.dtype)


def attentions(place: str, compiler: Compiler) -> dict[str, Attention]:
    backends = {"flash": SDPBackend.FLASH_ATTENTION}
    if place == "cuda":
        backends["cuDNN"] = SDPBackend.CUDNN_ATTENTION
    library = {name: partial(_library_attention, backend) for name, backend in backends.items()}
    return {**library, "Inductor": compiler(_written_attention)}


class Decoder:
    """Stays at one position: each step writes the last of `sizes.keys` keys, and attends to them all."""

    def __init__(
        self,
        sizes: Sizes,
        checkpoint: Checkpoint,
        caches: Sequence[tuple[Tensor, Tensor]],
        compiler: Compiler,
    ) -> None:
        product, table = PRODUCTS[sizes.bits], checkpoint.weight(TABLE)
        self._keys = sizes.keys
        self._table, self._head = product.rounded(table).to(table.dtype), product.pack(table)
        self._norm = checkpoint.weight(FINAL_NORM)
        self._layers = [_layer(sizes, checkpoint, index, *cache) for index, cache in enumerate(caches)]
        angles = rotary_angles(sizes.model, sizes.context, table.device)
        self._rotary = (angles.cos().to(table.dtype), angles.sin().to(table.dtype))
        self._position = torch.tensor([sizes.keys - 1], device=table.device)
        self._no_branch = table.new_zeros(1, sizes.model.width)
        self._before, self._after, self._logits = map(
            compiler, (_before_attention, _after_attention, _logits)
        )
        #: A step reads it, and replaces it with the next.
        self.token = torch.zeros(1, dtype=torch.int64, device=table.device)

    def step(self, attention: Attention) -> Tensor:
        x, branch = functional.embedding(self.token, self._table), self._no_branch
        for layer in self._layers:
            x, q = self._before(layer, x, branch, self._position, *self._rotary)
            mixed = attention(q, layer.keys[:, :, : self._keys], layer.values[:, :, : self._keys])
            x, branch = self._after(layer, x, mixed.reshape(-1)[None])
        logits = self._logits(self._head, self._norm, x, branch)
        # Inductor would leave a whole argmax to one block of threads.
        torch.argmax(logits, dim=-1, out=self.token)
        return logits


def _layer(sizes: Sizes, checkpoint: Checkpoint, index: int, keys: Tensor, values: Tensor) -> Layer:
    def weight(part: str) -> Tensor:
        return checkpoint.weight(layer_weight(index, part))

    def cache(filled: Tensor) -> Tensor:
        earlier = filled[None, :, : sizes.keys - 1].bfloat16()
        return functional.pad(earlier, (0, 0, 0, sizes.context - earlier.shape[2])).contiguous()

    pack = PRODUCTS[sizes.bits].pack
    return Layer(
        attention_norm=weight("input_layernorm"),
        qkv=pack(torch.cat([weight(f"self_attn.{name}_proj") for name in "qkv"])),
        out=pack(weight("self_attn.o_proj")),
        mlp_norm=weight("post_attention_layernorm"),
        gate=pack(weight("mlp.gate_proj")),
        up=pack(weight("mlp.up_proj")),
        down=pack(weight("mlp.down_proj")),
        keys=cache(keys),
        values=cache(values),
    )
