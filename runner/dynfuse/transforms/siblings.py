"""Merges products of one input with several constant weights, such as attention's q, k and v, into one.

The merged product can have no epilogue for just one of its parts. So a product takes part only if its
result goes, through views alone, to operators that would have started a new kernel anyway; or if it has to
be stored in any case, because a rotary embedding pairs up its columns.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from dynfuse.graph import Graph, Operation
from dynfuse.ops.attention import Attention
from dynfuse.ops.convolution import Convolution
from dynfuse.ops.products import Linear, Matmul
from dynfuse.ops.quantization import Dequantize, Quantized
from dynfuse.ops.rotary import RotaryEmbedding
from dynfuse.ops.sources import Identity
from dynfuse.ops.views import Broadcast, Concat, Reshape, Slice, Split, Transpose
from dynfuse.transforms.editor import Editor, absorbing

_VIEWS = (Broadcast, Identity, Reshape, Slice, Split, Transpose)
_KERNEL_ROOTS = (Attention, Convolution, Linear, Matmul, RotaryEmbedding)


def with_siblings_merged(graph: Graph) -> Graph:
    if graph.states:
        # A loop's steps read the weights as they are, so a merged copy would hold them twice.
        return graph
    editor = Editor(graph)
    bare, packed = _tensors_without_epilogue(editor), _quantized_tensors(graph)
    families: dict[Hashable, list[Operation]] = defaultdict(list)
    for operation in editor.run_stage:
        is_mergeable = _has_constant_weights(editor, operation) and operation.inputs[1] not in packed
        if is_mergeable and operation.outputs[0] in bare:
            families[operation.inputs[0], operation.operator, len(operation.inputs)].append(operation)
    for siblings in families.values():
        if len(siblings) > 1:
            _merge(editor, siblings)
    return editor.finish()


def _quantized_tensors(graph: Graph) -> set[str]:
    """With what derives from them. Merging would widen them."""
    packed: set[str] = set()
    for operation in graph.operations:
        match operation.operator:
            case Quantized(bits=4 | 8) | Dequantize():
                packed.update(operation.outputs)
            case _ if not packed.isdisjoint(operation.reads):
                packed.update(operation.outputs)
    return packed


def _tensors_without_epilogue(editor: Editor) -> set[str]:
    bare: set[str] = set()

    def adds_no_work(reader: Operation) -> bool:
        is_bare_view = isinstance(reader.operator, _VIEWS) and bare.issuperset(reader.outputs)
        return is_bare_view or isinstance(reader.operator, _KERNEL_ROOTS)

    def is_read_in_parts(name: str) -> bool:
        """Whole and in slices too, as by a rotary embedding that is written out."""
        kinds = {isinstance(reader.operator, Slice | Split) for reader in editor.readers(name)}
        return len(kinds) == 2

    for operation in reversed(editor.run_stage):
        for name in operation.outputs:
            if not editor.is_stored(name) and (
                all(map(adds_no_work, editor.readers(name))) or is_read_in_parts(name)
            ):
                bare.add(name)
    return bare


def _has_constant_weights(editor: Editor, operation: Operation) -> bool:
    return (
        isinstance(operation.operator, Linear | Matmul)
        and len(editor.tensor(operation.inputs[1]).shape) == 2
        and all(map(editor.is_constant, operation.inputs[1:]))
    )


def _merge(editor: Editor, siblings: Sequence[Operation]) -> None:
    first, others = absorbing(siblings[0], siblings), siblings[1:]
    has_outputs_last = isinstance(first.operator, Matmul) and not first.operator.transpose_b
    _, *weights_and_biases = zip(*(sibling.inputs for sibling in siblings), strict=True)
    joined = [
        editor.prepare(first, role, Concat(axis=-1 if has_outputs_last else 0), *parts)[0]
        for role, parts in zip(("weights", "biases"), weights_and_biases, strict=False)
    ]
    product = editor.derive(first, "merged", first.operator, first.inputs[0], *joined)
    results = tuple(sibling.outputs[0] for sibling in siblings)
    split = Split(sizes=tuple(editor.tensor(name).shape[-1] for name in results))
    parts = replace(product, operator=split, inputs=product.outputs, outputs=results)
    editor.substitute(first, [product, parts])
    for sibling in others:
        editor.substitute(sibling, [])
