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
    examples = {node: node.meta.get("example_value") for node in graph.nodes}
    bases = [getattr(examples[node], "_base", None) for node in output.all_input_nodes]
    for node, base in zip(output.all_input_nodes, bases, strict=True):
        example = examples[node]
        has_gaps = (
            isinstance(example, torch.Tensor) and example.layout is torch.strided and not is_dense(example)
        )
        # A copy would no longer share its memory with its views.
        if has_gaps and base is None and not any(each is example for each in bases):
            first = next(each for each in examples if examples[each] is example)
            if first.op != "placeholder":
                with graph.inserting_after(first):
                    strides = graph.call_method("stride", (first,))
                with graph.inserting_before(output):
                    output.replace_input_with(node, graph.call_function(_with_strides, (node, strides)))


def _with_strides(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    return x.new_empty_strided(x.shape, strides).copy_(x)
