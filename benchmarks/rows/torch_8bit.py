"""The rows of 8-bit arithmetic as a PyTorch user would write them."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.rows.torch_definitions import Params, Tensors


def matmul_int8(t: Tensors, _: Params) -> Tensor:
    return torch._int_mm(t["a"], t["b"].T)


def matmul_fp8(t: Tensors, _: Params) -> Tensor:
    a, b = (t[name].view(torch.float8_e4m3fn) for name in "ab")
    return torch._scaled_mm(a, b.T, t["a_scale"], t["b_scale"], out_dtype=torch.bfloat16)


def resnet50_int8(t: Tensors, _: Params) -> Tensor:
    """It only checks the row. Its sums are taken in f64, where they are exact."""

    def in_8_bits(x: Tensor, at: str, least: int = 0) -> Tensor:
        return (x / t[f"{at}/scale"]).round().clamp(least, least + 255) * t[f"{at}/scale"]

    def conv(x: Tensor, at: str, stride: int = 1) -> Tensor:
        w = t[f"{at}/w"] * t[f"{at}/scale"].view(-1, 1, 1, 1)
        return functional.conv2d(
            x.double(), w.double(), t[f"{at}/bias"].double(), stride, w.shape[-1] // 2
        ).float()

    def bottleneck(x: Tensor, skip: Tensor, at: str, stride: int = 1) -> Tensor:
        x = in_8_bits(conv(x, f"{at}/narrow"), f"{at}/first")
        x = in_8_bits(conv(x, f"{at}/spatial", stride), f"{at}/second")
        return in_8_bits(conv(x, f"{at}/wide") + skip, f"{at}/y")

    x = conv(in_8_bits(t["image"].permute(0, 3, 1, 2), "pixels", -128), "stem", 2)
    x = functional.max_pool2d(in_8_bits(x, "active"), 3, stride=2, padding=1)
    for layer, depth, stride in (("layer1", 3, 1), ("layer2", 4, 2), ("layer3", 6, 2), ("layer4", 3, 2)):
        skip = in_8_bits(conv(x, f"{layer}/projected", stride), f"{layer}/skip", -128)
        x = bottleneck(x, skip, f"{layer}/head", stride)
        for index in range(depth - 1):
            x = bottleneck(x, x, f"{layer}/rest/{index}/y")
    features = in_8_bits(x.double().mean((2, 3)).float(), "features")
    return functional.linear(features, t["fc_w"] * t["fc_scale"][:, None], t["fc_b"])
