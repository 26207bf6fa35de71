"""The peer of batched generation: torch.compile in bf16, with a dense cache of just the keys in use."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.measure.batches.trial import Trial
from benchmarks.measure.generation.checkpoint import Checkpoint
from benchmarks.measure.generation.peer_model import Compiler
from benchmarks.measure.generation.reference import normalized, rotary_angles, rotated
from benchmarks.measure.generation.sizes import FINAL_NORM, TABLE, layer_weight
from benchmarks.measure.peers import captured, configure_torch, median_us, waiter
from benchmarks.measure.workers import GpuLock
from benchmarks.results import Peers
from benchmarks.rows.batches import Work


def _before_attention(
    x: Tensor, at: Tensor, angles: Tensor, keys: Tensor, values: Tensor, norm: Tensor, qkv: Tensor
) -> Tensor:
    _, key_heads, _, head_size = keys.shape
    heads = functional.linear(normalized(x, norm), qkv).unflatten(-1, (-1, head_size)).transpose(1, 2)
    q, k, v = heads.split([heads.shape[1] - 2 * key_heads, key_heads, key_heads], dim=1)
    cosines, sines = angles[:, at]
    keys[:, :, at], values[:, :, at] = rotated(k, cosines, sines), v
    return rotated(q, cosines, sines)


def _after_attention(
    x: Tensor, mixed: Tensor, out: Tensor, norm: Tensor, gated: Tensor, down: Tensor
) -> Tensor:
    x = x + functional.linear(mixed.transpose(1, 2).flatten(2), out)
    gate, up = functional.linear(normalized(x, norm), gated).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, down)


def _next_token(x: Tensor, norm: Tensor, table: Tensor) -> Tensor:
    return functional.linear(normalized(x[:, -1], norm), table).argmax(-1)


def decoder(
    checkpoint: Checkpoint, batch: int, keys: int, compiler: Compiler
) -> Callable[[Tensor, SDPBackend], Tensor]:
    """It takes a whole prompt of `keys` tokens, or the last of them. All layers share their compiled code."""
    model, table, final_norm = checkpoint.model, checkpoint.weight(TABLE), checkpoint.weight(FINAL_NORM)
    angles = rotary_angles(model, keys, table.device)
    angles, positions = torch.stack([angles.cos(), angles.sin()]), torch.arange(keys, device=table.device)
    before, after, next_token = map(compiler, (_before_attention, _after_attention, _next_token))

    def weights(index: int, *products: str) -> list[Tensor]:
        """Siblings are joined into one matrix."""
        parts = ([checkpoint.weight(layer_weight(index, x)) for x in each.split()] for each in products)
        return list(map(torch.cat, parts))

    layers = [
        (
            [table.new_empty(batch, model.key_heads, keys, model.head_size).normal_() for _ in range(2)],
            weights(index, "input_layernorm", "self_attn.q_proj self_attn.k_proj self_attn.v_proj"),
            weights(
                index,
                "self_attn.o_proj",
                "post_attention_layernorm",
                "mlp.gate_proj mlp.up_proj",
                "mlp.down_proj",
            ),
        )
        for index in range(model.layers)
    ]

    def step(tokens: Tensor, backend: SDPBackend) -> Tensor:
        x, at = table[tokens], positions[-tokens.shape[1] :]
        for caches, first, second in layers:
            q = before(x, at, angles, *caches, *first)
            with sdpa_kernel(backend):
                mixed = functional.scaled_dot_product_attention(
                    q, *caches, enable_gqa=True, is_causal=len(at) > 1
                )
            x = after(x, mixed, *second)
        return next_token(x, final_norm, table)

    return step


def time_peer(trial: Trial, device: str, gpu: GpuLock) -> Peers:
    """With each kind of attention, and on a GPU as a CUDA graph. It is a worker's job."""
    configure_torch(freezes=False)
    sizes, is_gpu = trial.sizes, trial.device_type == "gpu"
    length = sizes["prompt"] if trial.row.work is Work.PREFILL else 1
    backends = {"flash": SDPBackend.FLASH_ATTENTION} | (
        {"cuDNN": SDPBackend.CUDNN_ATTENTION} if is_gpu else {}
    )
    with gpu.shared():
        checkpoint = Checkpoint.draw(trial.model).to(trial.place)
        compiler = partial(torch.compile, fullgraph=True, dynamic=False)
        step = decoder(checkpoint, sizes["batch"], length if length > 1 else sizes["keys"], compiler)
        tokens = torch.randint(trial.model.vocabulary, (sizes["batch"], length), device=trial.place)
        runs = {
            f"compile{' + graphs' * is_gpu}, {kind} attention": captured(run) if is_gpu else run
            for kind, backend in backends.items()
            for run in [partial(step, tokens, backend)]
        }
    gpu.seize()
    times = {name: round(median_us(run, waiter(trial.place)), 1) for name, run in runs.items()}
    return Peers(device=device, times=times)
