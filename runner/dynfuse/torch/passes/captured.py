"""Edits to Dynamo's graph, where tracing it into ATen's operators would lose something."""

from typing import Any

import torch
from torch import fx
from torch.nn.functional import one_hot, scaled_dot_product_attention

from dynfuse.torch.tensors import is_dense


def edit_captured_graph(module: fx.GraphModule) -> None:
    _expand_masks(module)
    for node in module.graph.find_nodes(op="call_function", target=one_hot):
        node.target = _checked_one_hot
    _keep_gaps(module.graph)
    module.recompile()


def _expand_masks(module: fx.GraphModule) -> None:
    """Keeps attention whole where its mask is broadcast along the keys, as an encoder's is in transformers.

    On CUDA, PyTorch's fused kernels refuse such a mask, and it would trace products and a softmax in f32
    instead. In a spec, the copy is only a view.
    """
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        mask: Any = node.kwargs.get("attn_mask", (*node.args, *[None] * 4)[3])
        examples = [each.meta.get("example_value") for each in (mask, node) if each is not None]
        match examples:
            # A result in another layout shows that a fused kernel took the mask.
            case [torch.Tensor() as given, torch.Tensor() as result] if (
                given.stride()[-1:] == (0,) and result.is_contiguous()
            ):
                node.target = _with_dense_mask


def _with_dense_mask(query: Any, key: Any, value: Any, attn_mask: Any, *rest: Any, **named: Any) -> Any:
    return scaled_dot_product_attention(
        query, key, value, attn_mask.contiguous(), *rest, **named
    ).contiguous()


def _checked_one_hot(tensor: Any, num_classes: Any = -1) -> Any:
    """PyTorch traces it as a comparison, which would give a row of zeros for a label out of range."""
    if num_classes != -1:
        tensor = (
            torch.arange(num_classes, device=tensor.device).gather(0, tensor.flatten()).view(tensor.shape)
        )
    return one_hot(tensor, num_classes)


def _keep_gaps(graph: fx.Graph) -> None:
    """Arithmetic in place is traced as arithmetic into a new tensor, which would be dense."""
    output = graph.output_node()
    results = {node: node.meta.get("example_value") for node in output.all_input_nodes}
    for made in [node for node in graph.nodes if node.target in (torch.empty_strided, "new_empty_strided")]:
        example = made.meta["example_value"]
        # A copy would no longer share its memory with its views.
        if is_dense(example) or any(getattr(each, "_base", None) is example for each in results.values()):
            continue
        with graph.inserting_after(made):
            strides = graph.call_method("stride", (made,))
        for node in (node for node, each in results.items() if each is example):
            with graph.inserting_before(output):
                output.replace_input_with(node, graph.call_function(_with_strides, (node, strides)))


def _with_strides(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    return x.new_empty_strided(x.shape, strides).copy_(x)
