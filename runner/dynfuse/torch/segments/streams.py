"""The runtime works on CUDA's default stream, which PyTorch's other streams don't wait for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from dynfuse.errors import SpecError


def current_stream(ordinal: int) -> int:
    """Its handle, which is 0 for the default stream. This makes no object, and so is quick."""
    return torch._C._cuda_getCurrentRawStream(ordinal)


def is_capturing(gpus: Sequence[torch.device]) -> bool:
    return any(current_stream(gpu.index) for gpu in gpus) and torch.cuda.is_current_stream_capturing()


def first_call_error() -> SpecError:
    return SpecError(
        "torch.cuda.graph cannot capture a call that dynfuse has yet to compile or load;"
        " make a call with the same shapes and settings just before the capture"
    )


@contextmanager
def in_order_with_current_stream(gpus: Sequence[torch.device]) -> Iterator[None]:
    apart = [
        (torch.cuda.current_stream(gpu), torch.cuda.default_stream(gpu))
        for gpu in gpus
        if current_stream(gpu.index)
    ]
    for current, default in apart:
        default.wait_stream(current)
    try:
        yield
    finally:
        for current, default in apart:
            current.wait_stream(default)
