"""Cuts AOTAutograd's joint graph into the forward and the backward graph, and so chooses what is saved."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import fx
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch.utils.checkpoint import CheckpointPolicy

from dynfuse.torch.passes.edits import inserted, named_arguments
from dynfuse.torch.passes.pools import save_taps
from dynfuse.torch.passes.rounding import compared_values
from dynfuse.torch.passes.saved_images import save_channels_last
from dynfuse.torch.tensors import is_view, operator_name, overwritten_input

aten = torch.ops.aten

_ATTENTION_GRADIENTS = {
    f"aten._scaled_dot_product_{x}_attention_backward" for x in ("flash", "efficient", "cudnn")
}


def partition_joint_graph(module: fx.GraphModule, inputs: Sequence[Any], **named: Any) -> Any:
    """PyTorch's minimum cut saves the fewest bytes from which the backward graph can cheaply get the rest."""
    graph = module.graph
    for node in list(graph.nodes):
        _as_known_view(node)
        _without_random_state(node)
        _join_parts(node)
    save_taps(graph)
    graph.eliminate_dead_code()
    for node in graph.nodes:
        for source in _recomputed_for_a_loss(node):
            source.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
    for node in graph.nodes:
        for source in _never_recomputed(node):
            source.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    # What a batch norm makes of a saved tensor is cheap to make again, though its statistics come between.
    # Without that heuristic, a transformer would add up its residual stream again.
    bans_far_uses = not any("batch_norm" in operator_name(node) for node in graph.nodes)
    # The search for common subexpressions would merge two draws of `randn_like`. A saved view may have gaps.
    with config.patch(cse=False, recompute_views=True, ban_recompute_used_far_apart=bans_far_uses):
        forward, backward = min_cut_rematerialization_partition(module, inputs, **named)
    save_channels_last(forward.graph, backward.graph, named["num_fwd_outputs"])
    forward.recompile()
    backward.recompile()
    return forward, backward


def _as_known_view(node: fx.Node) -> None:
    """The partitioner knows only the views that Inductor leaves, and would save any other as it is."""
    arguments: Any = node.args
    if node.target is aten.detach.default:
        node.target = aten.alias.default
    elif node.target is aten.transpose.int and (order := list(range(node.meta["val"].dim()))):
        x, first, second = arguments
        order[first], order[second] = order[second], order[first]
        node.target, node.args = aten.permute.default, (x, order)
    elif node.target is aten.split_with_sizes.default and len(node.all_input_nodes) == 1:
        x, sizes, axis = named_arguments(node).values()
        spans: Any = list(pairwise(accumulate(sizes, initial=0)))
        for part in list(node.users):
            part.target, part.args = aten.slice.Tensor, (x, axis, *spans[part.args[1]])


def _without_random_state(node: fx.Node) -> None:
    """Without dropout, attention's gradient has no use for these, which only PyTorch's kernels give."""
    if not (operator_name(node) in _ATTENTION_GRADIENTS and named_arguments(node)["dropout_p"] == 0):
        return
    for position, name in enumerate(named_arguments(node)):
        if name in ("cum_seq_q", "cum_seq_k", "philox_seed", "philox_offset"):
            node.update_arg(position, None)
        elif name in ("max_q", "max_k") and isinstance(node.args[position], fx.Node):
            node.update_arg(position, inserted(node, aten.sym_size.int, node.args[1 + (name == "max_k")], 2))


def _join_parts(node: fx.Node) -> None:
    """The gradients of a tensor's parts, such as q, k and v, are each put among zeros, and then added."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return
    earlier, later = node.all_input_nodes
    taken, added = _parts_among_zeros(earlier), _parts_among_zeros(later)
    if not (taken and added and len(added) == 1 and _layout(earlier) == _layout(later) == _layout(node)):
        return
    ((axis, span),) = added
    if all(own == axis and (other.stop <= span.start or span.stop <= other.start) for own, other in taken):
        node.target, node.args = later.target, (earlier, *later.args[1:])


def _parts_among_zeros(node: fx.Node) -> list[tuple[int, range]] | None:
    """The axis and the positions of each part that was assigned. None if it is any other tensor."""
    if node.target is aten.full.default:
        return [] if node.args[1] == 0 else None
    if node.target not in (aten.select_scatter.default, aten.slice_scatter.default):
        return None
    given, shape = named_arguments(node), node.meta["val"].shape
    ends = [given["index"]] if "index" in given else [given["start"], given["end"]]
    if not all(isinstance(each, int | None) for each in (*ends, shape[given["dim"]])):
        return None
    span = range(shape[given["dim"]])[slice(*ends) if ends[1:] else slice(ends[0], ends[0] + 1 or None)]
    earlier = _parts_among_zeros(node.all_input_nodes[0])
    return None if earlier is None else [*earlier, (given["dim"] % len(shape), span)]


def _layout(node: fx.Node) -> str:
    example = node.meta["val"]
    return str((example.dtype, example.shape, example.stride()))


def _recomputed_for_a_loss(node: fx.Node) -> list[fx.Node]:
    """A cross-entropy saves its logits, as narrow as they were computed, and never stores their softmax."""
    if node.target is not aten.gather.default:
        return []
    table = node.all_input_nodes[0]
    found = [table.all_input_nodes[0] if _widens(table) else table]
    if found[0].target is not aten._log_softmax.default:
        return []
    while is_view(source := found[-1].all_input_nodes[0]) or _widens(source):
        found.append(source)
    return [each for each in found if "recompute" not in each.meta]


def _widens(node: fx.Node) -> bool:
    is_cast = node.target is aten._to_copy.default
    return is_cast and node.meta["val"].itemsize > node.all_input_nodes[0].meta["val"].itemsize


def _never_recomputed(node: fx.Node) -> list[fx.Node]:
    """The nodes that could get another value in the backward graph, in a way that `node` makes matter."""
    if changed := overwritten_input(node):
        return _readers(changed)
    # A peak's gradient goes to the elements that equal it. From another kernel they may differ in a bit.
    compared = compared_values(node)
    return [] if all(map(must_recompute, compared)) else compared


def _readers(node: fx.Node) -> list[fx.Node]:
    return [each for user in node.users for each in (_readers(user) if is_view(user) else [user])]
