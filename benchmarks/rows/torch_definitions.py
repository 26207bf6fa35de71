"""The rows as a PyTorch user would write them. Each takes tensors under the spec's names, and its params.

Images are viewed as NCHW with channels-last strides, which is what cuDNN runs fastest.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Tensors = Mapping[str, Tensor]
Params = Mapping[str, Any]
Function = Callable[[Tensors, Params], Any]


def chain(t: Tensors, _: Params) -> Tensor:
    return torch.floor((t["a"] + t["b"]) / t["c"]) * t["a"]


def bias_gelu(t: Tensors, _: Params) -> Tensor:
    return functional.gelu(t["x"] + t["b"])


def softmax(t: Tensors, _: Params) -> Tensor:
    return torch.softmax(t["x"] * 0.125 + t["m"], dim=-1)


def add_layernorm(t: Tensors, _: Params) -> Tensor:
    return functional.layer_norm(t["x"] + t["r"], t["g"].shape, t["g"], t["b"])


def depthwise(t: Tensors, params: Params) -> Tensor:
    return _nhwc(_conv(_nchw(t["x"]), t["w"], t["b"], params["stride"]).clamp(0, 6))


def matmul(t: Tensors, _: Params) -> Tensor:
    return t["a"] @ t["b"]


def matmul_transposed(t: Tensors, _: Params) -> Tensor:
    return t["a"] @ t["b"].T


def linear_gelu(t: Tensors, _: Params) -> Tensor:
    return functional.gelu(functional.linear(t["x"], t["w"], t["b"]))


def conv_residual(t: Tensors, params: Params) -> Tensor:
    return _nhwc(torch.relu(_conv(_nchw(t["x"]), t["w"], t["b"], params["stride"]) + _nchw(t["r"])))


def attention(t: Tensors, params: Params) -> Tensor:
    return functional.scaled_dot_product_attention(t["q"], t["k"], t["v"], is_causal=params["causal"])


def resnet50(t: Tensors, params: Params) -> Tensor:
    def branch(x: Tensor, at: str, stride: int = 1) -> Tensor:
        x = torch.relu(_conv_bn(x, t, f"{at}/residual/narrow"))
        x = torch.relu(_conv_bn(x, t, f"{at}/residual/spatial", stride))
        return _conv_bn(x, t, f"{at}/residual/wide")

    x = _resnet_stem(t, params)
    for layer, depth, stride in (("layer1", 3, 1), ("layer2", 4, 2), ("layer3", 6, 2), ("layer4", 3, 2)):
        x = torch.relu(branch(x, layer, stride) + _conv_bn(x, t, f"{layer}/skip", stride))
        for index in range(depth - 1):
            x = torch.relu(branch(x, f"{layer}/rest/{index}") + x)
    return _classifier(x, t)


def resnet18(t: Tensors, params: Params) -> Tensor:
    def basic(x: Tensor, skip: Tensor, at: str, stride: int = 1) -> Tensor:
        x = torch.relu(_conv_bn(x, t, f"{at}/first", stride))
        return torch.relu(_conv_bn(x, t, f"{at}/second") + skip)

    x = _resnet_stem(t, params)
    for block in ("half", "layer1"):
        x = basic(x, x, block)
    for layer in ("layer2", "layer3", "layer4"):
        x = basic(x, _conv_bn(x, t, f"{layer}/skip", 2), f"{layer}/halved", 2)
        x = basic(x, x, f"{layer}/rest")
    return _classifier(x, t)


def mobilenetv2(t: Tensors, _: Params) -> Tensor:
    def separable(x: Tensor, at: str, stride: int = 1) -> Tensor:
        x = _conv_bn(functional.relu6(x), t, f"{at}/spatial", stride)
        return _conv_bn(functional.relu6(x), t, f"{at}/narrow")

    def inverted(x: Tensor, at: str, stride: int = 1) -> Tensor:
        return separable(_conv_bn(x, t, f"{at}/wide"), f"{at}/mixed", stride)

    x = separable(_conv_bn(_nchw(t["image"]), t, "stem", 2), "layer1")
    for layer, depth, stride in ((2, 2, 2), (3, 3, 2), (4, 4, 2), (5, 3, 1), (6, 3, 2)):
        x = inverted(x, f"layer{layer}/first", stride)
        for index in range(depth - 1):
            x = x + inverted(x, f"layer{layer}/rest/{index}/residual")
    return _classifier(functional.relu6(_conv_bn(inverted(x, "layer7"), t, "head")), t)


def bert(t: Tensors, params: Params) -> Tensor:
    def dense(x: Tensor, at: str) -> Tensor:
        return functional.linear(x, t[f"{at}/w"], t[f"{at}/b"])

    def norm(x: Tensor, at: str) -> Tensor:
        return functional.layer_norm(x, [int(x.shape[-1])], t[f"{at}/scale"], t[f"{at}/bias"], eps=1e-12)

    x = t["embeddings"]
    for index in range(params["layers"]):
        at = f"encoded/{index}"
        parts = [dense(x, f"{at}/{part}") for part in ("query", "key", "value")]
        query, key, value = (part.view(*x.shape[:2], params["heads"], -1).transpose(1, 2) for part in parts)
        context = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = norm(x + dense(context, f"{at}/projected"), f"{at}/attended")
        x = norm(x + dense(functional.gelu(dense(x, f"{at}/wide")), f"{at}/narrow"), f"{at}/result")
    return x


def _nchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    groups = int(x.shape[1] // weight.shape[1])
    return functional.conv2d(x, weight, bias, stride, padding=int(weight.shape[-1]) // 2, groups=groups)


def _conv_bn(x: Tensor, t: Tensors, at: str, stride: int = 1) -> Tensor:
    x = _conv(x, t[f"{at}/w"], None, stride)
    return functional.batch_norm(
        x, t[f"{at}/average"], t[f"{at}/variance"], t[f"{at}/scale"], t[f"{at}/bias"]
    )


def _resnet_stem(t: Tensors, params: Params) -> Tensor:
    image = t["image"] if params.get("layout") == "nchw" else _nchw(t["image"])
    if image.is_cuda:
        image = image.contiguous(memory_format=torch.channels_last)
    return functional.max_pool2d(torch.relu(_conv_bn(image, t, "stem", 2)), 3, stride=2, padding=1)


def _classifier(x: Tensor, t: Tensors) -> Tensor:
    return functional.linear(functional.adaptive_avg_pool2d(x, 1).flatten(1), t["fc_w"], t["fc_b"])


class Model(torch.nn.Module):
    """A definition with its constants as parameters, which is what lets torch.compile freeze them."""

    def __init__(
        self, function: Function, params: Params, inputs: tuple[str, ...], constants: Tensors
    ) -> None:
        super().__init__()
        self.function = function
        self.params = dict(params)
        self.input_names = inputs
        self.attributes = {name: f"weight_{position}" for position, name in enumerate(constants)}
        for name, tensor in constants.items():
            self.register_parameter(self.attributes[name], torch.nn.Parameter(tensor, requires_grad=False))
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        weights = {name: getattr(self, attribute) for name, attribute in self.attributes.items()}
        return self.function({**weights, **dict(zip(self.input_names, inputs, strict=True))}, self.params)
