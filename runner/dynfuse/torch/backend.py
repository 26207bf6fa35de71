"""The entry point that `torch.compile` calls with each graph."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import unset_fake_temporarily

from dynfuse.torch.decompositions import decompositions
from dynfuse.torch.lowering import UnsupportedError
from dynfuse.torch.options import Options, read_options
from dynfuse.torch.partition import RunSegment, partition
from dynfuse.torch.passes.captured import edit_captured_graph
from dynfuse.torch.passes.draws import free_draws
from dynfuse.torch.passes.joint import partition_joint_graph
from dynfuse.torch.passes.rounding import mark_rounded_values
from dynfuse.torch.segments.resolver import IS_SAVED_WEIGHT
from dynfuse.torch.segments.segment import Segment
from dynfuse.torch.tensors import overwritten_input
from dynfuse.torch.wrappers import needs_epilogue, needs_prologue


def compile_graph(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """AOTAutograd removes mutation and aliasing, and derives the backward graph if there must be one."""
    compiler = _Compiler(read_options(options or {}, mode), graph.graph)
    edit_captured_graph(graph)
    is_plain = not needs_prologue(graph.graph)
    wrapped = aot_autograd(
        inference_compiler=compiler.for_inference,
        fw_compiler=compiler.for_forward,
        bw_compiler=compiler.for_backward,
        partition_fn=partition_joint_graph,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(graph, examples)
    if is_plain and (forward := compiler.self_sufficient):
        return lambda *inputs: forward(inputs)
    return wrapped


class _Compiler:
    def __init__(self, options: Options, captured: fx.Graph) -> None:
        self._options, self._captured = options, captured
        self._warned_of: set[str] = set()
        #: By their names in the forward and the backward graph.
        self._saved_weights: set[str] = set()
        #: The inference graph, if it leaves AOTAutograd nothing to do after a call.
        self.self_sufficient: Callable[[Sequence[Any]], Any] | None = None

    def for_inference(self, module: fx.GraphModule, _: Sequence[Any]) -> Any:
        forward = self._compiled(module, _weights(module), self._options.freeze)
        if not needs_epilogue(self._captured, module.graph, _metadata()):
            self.self_sufficient = forward
        return forward

    def for_forward(self, module: fx.GraphModule, _: Sequence[Any]) -> Any:
        weights = _weights(module)
        self._saved_weights = {node.name for node in _with_casts(weights)}
        return self._compiled(module, weights)

    def for_backward(self, module: fx.GraphModule, _: Sequence[Any]) -> Any:
        # Dynamo doesn't guard these, since a hook may have replaced them.
        for node in module.graph.find_nodes(op="placeholder"):
            node.meta[IS_SAVED_WEIGHT] = node.name in self._saved_weights
        return self._compiled(module, set())

    def _compiled(self, module: fx.GraphModule, weights: set[fx.Node], freeze: bool = False) -> Any:
        def segment(part: fx.GraphModule) -> RunSegment:
            return Segment(part, replace(self._options, freeze=freeze), self._refuse).run

        free_draws(module.graph)
        mark_rounded_values(module.graph)
        with unset_fake_temporarily():  # The graph's own constants are read.
            forward: Any = partial(partition(module, weights, segment, self._refuse).forward)
        forward._boxed_call = True  # AOTAutograd then passes the inputs as one list.
        return forward

    def _refuse(self, error: UnsupportedError) -> None:
        if self._options.strict:
            raise error
        if error.operator not in self._warned_of:
            self._warned_of.add(error.operator)
            warnings.warn(f"{error}; it runs in PyTorch", stacklevel=1)


def _metadata() -> Any:
    """What AOTAutograd has learnt of the graph that it is compiling."""
    return torch._guards.TracingContext.get().fw_metadata


def _with_casts(weights: set[fx.Node]) -> set[fx.Node]:
    return weights | {
        cast for x in weights for cast in x.users if cast.target is torch.ops.aten._to_copy.default
    }


def _weights(module: fx.GraphModule) -> set[fx.Node]:
    """The inputs that are parameters and buffers, but for those that the graph itself changes."""
    inputs = module.graph.find_nodes(op="placeholder")
    static = {inputs[index] for index in _metadata().static_input_indices}
    return static.difference(map(overwritten_input, module.graph.nodes))
