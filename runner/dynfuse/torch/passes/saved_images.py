"""Saves a convolutional network's tensors channels-last, as kernels have them, whatever PyTorch traced."""

import operator
from typing import Any

import torch
from torch import fx

from dynfuse.torch.passes.edits import inserted
from dynfuse.torch.tensors import aten_names, is_view, memory_order, operator_name

aten = torch.ops.aten

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_KEEPING_CHANNELS = aten_names("_to_copy avg_pool2d avg_pool3d cat") | {"max_pool_with_taps"}


def save_channels_last(forward: fx.Graph, backward: fx.Graph, visible: int) -> None:
    """The first so many of the forward graph's results are `visible` to the caller.

    Each reader gets a copy in the traced order, which costs nothing unless PyTorch runs that reader.
    """
    output, images = forward.output_node(), _images(forward)
    results: Any = output.args[0]
    taken = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for node in sorted(images.intersection(results[visible:]).difference(results[:visible])):
        example = node.meta["val"]
        if node.name not in taken or memory_order(example) != sorted(range(example.dim())):
            continue
        saved = inserted(node.next, aten.clone.default, node, memory_format=_CHANNELS_LAST[example.dim()])
        output.replace_input_with(node, saved)
        _read_as_traced(node, saved)
        taken[node.name].meta = {**taken[node.name].meta, "val": saved.meta["val"]}
        _read_as_traced(taken[node.name], taken[node.name])


def _read_as_traced(node: fx.Node, source: fx.Node) -> None:
    if readers := sorted(user for user in node.users if user is not source):
        copy = inserted(readers[0], aten.clone.default, source, memory_format=torch.contiguous_format)
        for reader in readers:
            reader.replace_input_with(node, copy)


def _images(graph: fx.Graph) -> set[fx.Node]:
    """What convolutions read and write, and what follows from that with its channels in place."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        follows = is_pointwise or node.target is operator.getitem or operator_name(node) in _KEEPING_CHANNELS
        if node.target is aten.convolution.default:
            found.update([node, *node.all_input_nodes])
        elif follows and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    computed = (node for node in found if node.op == "call_function" and not is_view(node))
    return {node for node in computed if getattr(node.meta["val"], "ndim", 0) in _CHANNELS_LAST}
