"""Legality of recomputing: a tensor that is compared, ranked or rounded must have a single value.

Two evaluations of one expression can differ in the last bit. A library's `exp` on vectors is not its `exp` on
scalars, and f16 is rounded only where it is stored. That is harmless until the two meet, as they do in
`max_pool2d(t) == t` and in `top_k`.
"""

from dynfuse.fusion.node_graph import NodeGraph
from dynfuse.ir.expr import Apply, Expr, Tensor, cast
from dynfuse.ir.nodes import Map
from dynfuse.ir.terms import walk
from dynfuse.ops.arithmetic import FloorDiv, Fmod, Mod, Rounding, Sign, TruncDiv
from dynfuse.ops.quantization import Quantize
from dynfuse.ops.softmax import Softmax

#: Beside those with integer or bool results. Softmax subtracts a row's peak from the peak itself.
_DISCONTINUOUS = (FloorDiv, Fmod, Mod, Rounding, Sign, Softmax, TruncDiv)
_NEVER_ROUNDED = {"select", "min", "max", "neg", "abs", "round_to_f16", "round_to_bf16"}
_CORRECTLY_ROUNDED = _NEVER_ROUNDED | {"add", "sub", "mul", "convert", "floor", "ceil", "rint"}


def compared_tensors(lowered: NodeGraph) -> set[str]:
    """Those whose last bits reach a discontinuous operator, unless a sum on the way blurs them."""
    compared: set[str] = set()
    for name, node in reversed(list(lowered.nodes.items())):
        origin, floats = (
            lowered.origins[name],
            [load.tensor.name for load in node.loads if load.dtype.is_float],
        )
        passes_on = name in compared and (isinstance(node, Map) or node.is_selection)
        # Where the last bit decides a code, either of the two is as near.
        if passes_on or not (node.output.dtype.is_float or isinstance(origin.operator, Quantize)):
            compared.update(floats)
        elif isinstance(origin.operator, _DISCONTINUOUS):
            # Its operands, and not its own steps.
            compared.update(each for each in floats if lowered.origins.get(each) is not origin)
    return compared


def is_reproducible(tensor: Tensor, value: Expr) -> bool:
    """Whether every evaluation gives the bits that would be stored."""
    is_rounded = not tensor.dtype.is_half or cast(value, tensor.dtype) is value
    applied = (term for term in walk([value]) if isinstance(term, Apply) and term.dtype.is_float)
    return all(term.primitive in (_CORRECTLY_ROUNDED if is_rounded else _NEVER_ROUNDED) for term in applied)
