"""The everyday operators as a PyTorch user would write them. Images and filters have their channels first."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.rows.torch_definitions import Params, Tensors


def sort(t: Tensors, _: Params) -> tuple[Tensor, Tensor]:
    values, positions = torch.sort(t["x"], stable=True)
    return values, positions


def top_k(t: Tensors, params: Params) -> tuple[Tensor, Tensor]:
    values, positions = torch.topk(t["x"], params["top"])
    return values, positions


def scan(t: Tensors, params: Params) -> Tensor:
    return torch.cumsum(t["x"], params["axis"])


def deep_product(t: Tensors, _: Params) -> Tensor:
    return t["a"].T @ t["b"]


def cross_entropy(t: Tensors, _: Params) -> Tensor:
    return functional.cross_entropy(t["logits"].float(), t["labels"], reduction="none")


def lennard_jones(t: Tensors, _: Params) -> Tensor:
    offsets = t["points"][:, None] - t["points"][None]
    inverse2 = 1 / ((offsets * offsets).sum(-1, keepdim=True) + 0.5)
    inverse6 = inverse2 * inverse2 * inverse2
    return (24 * inverse2 * inverse6 * (2 * inverse6 - 1) * offsets).sum(1)


def nearest_centre(t: Tensors, _: Params) -> Tensor:
    return ((t["points"][:, None] - t["centres"][None]) ** 2).sum(-1).argmin(1)


def conv2d(t: Tensors, _: Params) -> Tensor:
    return functional.conv2d(t["x"], t["w"], t["b"], padding=1)


def conv3d(t: Tensors, _: Params) -> Tensor:
    return functional.conv3d(t["x"], t["w"], t["b"], padding=1)


def attention(t: Tensors, _: Params) -> Tensor:
    grouped = t["k"].shape[1] != t["q"].shape[1]
    return functional.scaled_dot_product_attention(t["q"], t["k"], t["v"], enable_gqa=grouped)


def variance(t: Tensors, _: Params) -> Tensor:
    return t["x"].var(correction=0)


def group_norm_block(t: Tensors, _: Params) -> Tensor:
    x = t["x"]
    for at in ("first", "second"):
        x = functional.silu(functional.group_norm(x, 32, t[f"{at}/scale"], t[f"{at}/shift"]))
        x = functional.conv2d(x, t[f"{at}/w"], t[f"{at}/b"], padding=1)
    return t["x"] + x


def stencil(t: Tensors, params: Params) -> Tensor:
    u, inner = t["u"], params["size"] - 2
    by_distance: list[Tensor | int] = [0, 0, 0, 0]
    for i, j, k in itertools.product(range(3), repeat=3):
        distance = abs(i - 1) + abs(j - 1) + abs(k - 1)
        by_distance[distance] = by_distance[distance] + u[i : i + inner, j : j + inner, k : k + inner]
    centre, faces, edges, corners = by_distance
    return (14 * faces + 3 * edges + corners - 128 * centre) / 30


def _top_k_chosen(t: Tensors, values: Tensor, positions: Tensor) -> list[Tensor]:
    return [values, t["x"].gather(-1, positions)]


def _nearest_chosen(t: Tensors, nearest: Tensor) -> list[Tensor]:
    return [(t["points"] - t["centres"][nearest]).square().sum(-1)]


#: Where a tie may fall either way, positions are judged by what they choose.
CHOSEN = {top_k: _top_k_chosen, nearest_centre: _nearest_chosen}
