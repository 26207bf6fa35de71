"""Keeps attention whole where its mask is broadcast along the keys, as an encoder's is in transformers 5.17.

On CUDA, PyTorch's fused kernels refuse such a mask, and it would trace products and a softmax in f32 instead.
"""

from typing import Any

import torch
from torch import fx
from torch.nn.functional import scaled_dot_product_attention


def expand_masks(module: fx.GraphModule) -> None:
    """In Dynamo's graph, before PyTorch chooses its kernels. In a spec, the copy is only a view."""
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        mask: Any = node.kwargs.get("attn_mask", (*node.args, *[None] * 4)[3])
        examples = [each.meta.get("example_value") for each in (mask, node) if each is not None]
        match examples:
            # A result in another layout shows that a fused kernel took the mask.
            case [torch.Tensor() as given, torch.Tensor() as result] if (
                given.stride()[-1:] == (0,) and result.is_contiguous()
            ):
                node.target = _with_dense_mask
    module.recompile()


def _with_dense_mask(query: Any, key: Any, value: Any, attn_mask: Any, *rest: Any, **named: Any) -> Any:
    return scaled_dot_product_attention(
        query, key, value, attn_mask.contiguous(), *rest, **named
    ).contiguous()
