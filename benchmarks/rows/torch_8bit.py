"""The rows of 8-bit arithmetic as a PyTorch user would write them."""

import torch
from torch import Tensor

from benchmarks.rows.torch_definitions import Params, Tensors


def matmul_int8(t: Tensors, _: Params) -> Tensor:
    return torch._int_mm(t["a"], t["b"].T)


def matmul_fp8(t: Tensors, _: Params) -> Tensor:
    a, b = (t[name].view(torch.float8_e4m3fn) for name in "ab")
    return torch._scaled_mm(a, b.T, t["a_scale"], t["b_scale"], out_dtype=torch.bfloat16)
