"""The training rows in PyTorch. A module's tensors have the names of its spec's, with dots for slashes."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dynfuse.spec import Spec
from dynfuse.spec.language.constant_expressions import constant

Params = Mapping[str, Any]


def _chain(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def _mlp(params: Params) -> nn.Module:
    width = params["width"]
    return _chain(
        first=nn.Linear(params["features"], width),
        first_gelu=nn.GELU(),
        second=nn.Linear(width, width),
        second_gelu=nn.GELU(),
        logits=nn.Linear(width, params["classes"]),
    )


class _Decoder(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class _Gpt(nn.Module):
    def __init__(self, params: Params) -> None:
        super().__init__()
        width = params["width"]
        self.table = nn.Parameter(torch.empty(params["vocabulary"], width))
        self.places = nn.Parameter(torch.empty(params["length"], width))
        self.stack = nn.Sequential(*(_Decoder(width, params["heads"]) for _ in range(params["layers"])))
        self.last_norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.stack(functional.embedding(tokens, self.table) + self.places)
        return functional.linear(self.last_norm(x), self.table).flatten(0, 1)


def _conv_bn(width_in: int, width: int, window: int = 1, stride: int = 1, relu: bool = True) -> nn.Module:
    return _chain(
        conv=nn.Conv2d(width_in, width, window, stride, padding=window // 2, bias=False),
        bn=nn.BatchNorm2d(width),
        relu=nn.ReLU(inplace=True) if relu else nn.Identity(),
    )


def _cifar(params: Params) -> nn.Module:
    width = params["width"]
    levels = (
        _chain(wider=_conv_bn(each // 2, each, 3), pool=nn.MaxPool2d(2), smaller=_conv_bn(each, each, 3))
        for each in (2 * width, 4 * width, 8 * width)
    )
    return _chain(
        stem=_conv_bn(3, width, 3),
        levels=nn.Sequential(*levels),
        pool=nn.MaxPool2d(4),
        flatten=nn.Flatten(),
        logits=nn.Linear(8 * width, params["classes"]),
    )


class _Bottleneck(nn.Module):
    """One that has `others` after it is the first of a level, and has a convolution on its shortcut."""

    def __init__(self, width_in: int, width: int, stride: int = 1, others: int | None = None) -> None:
        super().__init__()
        self.residual = _chain(
            narrow=_conv_bn(width_in, width),
            spatial=_conv_bn(width, width, 3, stride),
            wide=_conv_bn(width, 4 * width, relu=False),
        )
        self.skip = nn.Identity() if others is None else _conv_bn(width_in, 4 * width, 1, stride, relu=False)
        self.rest = nn.Sequential(*(_Bottleneck(4 * width, width) for _ in range(others or 0)))

    def forward(self, x: Tensor) -> Any:
        return self.rest(self.residual(x).add_(self.skip(x)).relu_())


def _resnet50(params: Params) -> nn.Module:
    width = params["width"]
    levels = (
        _Bottleneck(2 * width << level if level else width, width << level, 2 if level else 1, depth - 1)
        for level, depth in enumerate(params["depths"])
    )
    return _chain(
        stem=_conv_bn(3, width, 7, stride=2),
        pool=nn.MaxPool2d(3, stride=2, padding=1),
        levels=nn.Sequential(*levels),
        mean=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        logits=nn.Linear(32 * width, params["classes"]),
    )


_MODELS: Mapping[str, Callable[[Params], nn.Module]] = {
    "mlp": _mlp,
    "small_gpt": _Gpt,
    "gpt2": _Gpt,
    "cifar": _cifar,
    "resnet50": _resnet50,
}


def model_and_batch(name: str, spec: Spec) -> tuple[nn.Module, Tensor, Tensor]:
    """With the spec's weights, its `x` and its `labels`. Images and filters are channels-last."""
    model = _MODELS[name]({param: constant(x) for param, x in spec.params.items() if param != "precision"})
    tensors = {each.replace("/", "."): torch.tensor(spec.load(each)) for each in spec.inputs}
    tensors = {each: x.permute(0, 3, 1, 2) if x.ndim == 4 else x for each, x in tensors.items()}
    x, labels = tensors.pop("x"), tensors.pop("labels")
    model.load_state_dict(tensors, assign=True)
    return model, x, labels.flatten()
