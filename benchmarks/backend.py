"""Times the imported networks through `torch.compile(backend="dynfuse")`, with each call's overhead."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from benchmarks.data import check, error_shares
from benchmarks.networks import build
from benchmarks.peers import configure_torch, median_us
from benchmarks.results import Peers, Run
from benchmarks.rows import Row
from benchmarks.workers import GpuLock

PEER_BACKEND = "inductor"


def time_backend(
    row: Row, params: Mapping[str, Any], place: str, machine: str, device: str, gpu: GpuLock
) -> Run:
    """In f16 beside `reduce-overhead` on a GPU, and in f32 beside Inductor on a CPU. It is a worker's job."""
    is_gpu = place == "cuda"
    torch.set_grad_enabled(False)
    with gpu.shared():
        network, x = build(row, params, place)
        wide = x.float() if x.is_floating_point() else x
        wanted = network.float()(wide)
        network, x = (network.half(), x) if is_gpu else (network, wide)
        own_share = float(error_shares(network(x), wanted).max())
        compiler = partial(torch.compile, network, fullgraph=True, dynamic=False)
        ours = compiler(backend="dynfuse", options={"strict": True, "device": None if is_gpu else "cpu"})
        error_share = check(ours(x), wanted, most=max(1, 2 * own_share))
    wait = torch.cuda.synchronize if is_gpu else lambda: None
    with gpu.exclusive():
        time_us = median_us(partial(ours, x), wait)

    # On a GPU, the frozen peer's time is in the imported networks' table.
    configure_torch(freezes=not is_gpu)
    network.as_peer()
    mode = "reduce-overhead" if is_gpu else None
    peers = {"eager": network, mode or "compile": compiler(backend=PEER_BACKEND, mode=mode)}
    with gpu.shared():
        for peer in [*peers.values()] * 3:  # CUDA graphs are recorded in the second call.
            peer(x)
    with gpu.exclusive():
        times = {name: round(median_us(partial(peer, x), wait), 1) for name, peer in peers.items()}
    return Run(
        machine=machine,
        time_us=round(time_us, 1),
        peers=Peers(device=device, times=times),
        error_share=round(error_share, 3),
    )
