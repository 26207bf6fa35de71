"""When two arrays count as equal."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dynfuse.fusion.lower.code_products import with_codes_multiplied
from dynfuse.fusion.lower.operations import lower
from dynfuse.fusion.lower.views import inline_views
from dynfuse.graph.model import Graph
from dynfuse.ir.anchors import Contraction
from dynfuse.ir.codes import CodeFormat
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.nodes import Anchor
from dynfuse.ops.quantization import Dequantize
from dynfuse.spec.language.sections import Tolerance
from dynfuse.target import TargetName, typical_target

#: Elements that are widened at a time.
_CHUNK = 1 << 18


@dataclass(frozen=True)
class Agreement:
    passed: bool
    detail: str
    misses: int = 0


def default_rtols(graph: Graph, tf32: bool) -> dict[str, float]:
    """For each tensor, by the narrowest float type that it depends on."""
    rtols = {name: tensor.dtype.tolerance for name, tensor in graph.tensors.items()}
    reduced = (_f32_products(graph) if tf32 else set()) | _fp8_products(graph)
    while True:
        for operation in graph.operations:
            inherited = [rtols[name] for name in operation.reads]
            if operation.name in reduced:
                inherited.append(DType.F16.tolerance)  # tf32 has f16's mantissa, and fp8's sums little more.
            for name in operation.outputs:
                rtols[name] = max([rtols[name], *inherited])
        # A state depends on whatever its next value does.
        loosened = {
            name: rtols[holder] for name, holder in graph.states.items() if rtols[holder] > rtols[name]
        }
        if not loosened:
            break
        rtols |= loosened
    return {name: rtol if graph.tensors[name].dtype.is_float else 0.0 for name, rtol in rtols.items()}


def _f32_products(graph: Graph) -> set[str]:
    """The operations that may use matrix units. It is the same on every device, and so is a tolerance."""
    lowered = lower(graph, typical_target(TargetName.MMA), fuse=False)
    return {
        lowered.origins[name].name
        for name, node in lowered.nodes.items()
        if isinstance(node, Anchor) and node.matrix_dtype and node.output.dtype.computed is DType.F32
    }


def _fp8_products(graph: Graph) -> set[str]:
    """The operations that multiply two operands of 8-bit floats, whose sums on tensor cores are narrow."""
    formats = (each.operator.format for each in graph.operations if isinstance(each.operator, Dequantize))
    if {CodeFormat.E4M3, CodeFormat.E5M2}.isdisjoint(formats):
        return set()
    lowered = with_codes_multiplied(inline_views(lower(graph, typical_target(TargetName.MMA), True)), graph)
    return {
        lowered.origins[name].name
        for name, node in lowered.nodes.items()
        if isinstance(node, Contraction) and node.codes and node.codes[0].format.is_float
    }


def compare_arrays(got: Array, wanted: Array, tolerance: Tolerance, default_rtol: float) -> Agreement:
    if got.shape != wanted.shape:
        return Agreement(False, f"the shape is {list(got.shape)}, but should be {list(wanted.shape)}")
    shape, got, wanted = got.shape, got.reshape(-1), wanted.reshape(-1)
    rtol = 0 if _is_whole(got) else default_rtol if tolerance.rtol is None else tolerance.rtol
    atol = tolerance.atol if tolerance.atol is not None else rtol and rtol * _root_mean_square(wanted)
    misses, worst_position, worst = 0, None, (-math.inf, 0.0)
    with np.errstate(all="ignore"):
        for start in range(0, got.size, _CHUNK):
            positions, errors, sizes = _differences(
                got[start : start + _CHUNK], wanted[start : start + _CHUNK]
            )
            if positions.size:
                allowed = np.minimum(atol + rtol * sizes, np.finfo(np.float64).max)
                misses += int(np.count_nonzero(errors > allowed))
                ratios = errors / allowed
                at = np.argmax(np.where(ratios == ratios.max(), errors, -1))
                if (ratios[at], errors[at]) > worst:
                    worst_position, worst = start + int(positions[at]), (ratios[at], errors[at])
    if worst_position is None:
        return Agreement(True, "equal")
    limits = f"rtol {rtol:.3g}, atol {atol:.3g}"
    if not misses:
        return Agreement(True, f"the worst error is {worst[0]:.1%} of what is allowed ({limits})")
    index = [int(each) for each in np.unravel_index(worst_position, shape)]
    limits += f", max_mismatch {tolerance.max_mismatch:g}" if tolerance.max_mismatch else ""
    return Agreement(
        misses / got.size <= tolerance.max_mismatch,
        f"{misses:,} of {got.size:,} elements miss; the worst, at {index}, "
        f"is {got[worst_position]!s} but should be {wanted[worst_position]!s} ({limits})",
        misses,
    )


def compare_with_baseline(got: Array, wanted: Array, tolerance: Tolerance, default_rtol: float) -> Agreement:
    """For wanted values that a program made. If none is finite, a wrong result would match them too."""
    agreement = compare_arrays(got, wanted, tolerance, default_rtol)
    if not agreement.passed or is_finite(wanted):
        return agreement
    if has_nothing_finite(wanted):
        return Agreement(False, "none of the wanted elements is finite, so matching them proves nothing")
    count = np.count_nonzero(~np.isfinite(wanted))
    return replace(
        agreement, detail=f"{agreement.detail}; {count:,} of {wanted.size:,} wanted elements are not finite"
    )


def is_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())


def has_nothing_finite(array: Array) -> bool:
    return array.size > 0 and not np.isfinite(array).any()


def _is_whole(array: Array) -> bool:
    return array.dtype.kind in "iub"


def _differences(got: Array, wanted: Array) -> tuple[Array, Array, Array]:
    """Where they differ, by how much, and how large the wanted values are there."""
    if _is_whole(got) and _is_whole(wanted):
        positions = np.flatnonzero(got != wanted)
        # Python's integers, since f64 cannot tell large neighbours apart.
        errors = np.abs(got[positions].astype(object) - wanted[positions].astype(object))
        return positions, errors.astype(np.float64), np.zeros(positions.size)
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    positions = np.flatnonzero((got != wanted) & ~(np.isnan(got) & np.isnan(wanted)))
    got, wanted = got[positions], wanted[positions]
    are_finite = np.isfinite(got) & np.isfinite(wanted)
    return positions, np.where(are_finite, np.abs(got - wanted), np.inf), np.where(are_finite, abs(wanted), 0)


def _root_mean_square(flat: Array) -> float:
    """Of the finite elements. They are scaled first, since f64 values may be too large to square."""
    norm, count = 0.0, 0
    for start in range(0, flat.size, _CHUNK):
        with np.errstate(all="ignore"):
            chunk = flat[start : start + _CHUNK].astype(np.float64)
        chunk = chunk[np.isfinite(chunk)]
        count += chunk.size
        if scale := float(np.abs(chunk).max(initial=0)):
            norm = math.hypot(norm, scale * math.sqrt(np.square(chunk / scale).sum() / flat.size))
    return norm * math.sqrt(flat.size / count) if count else 0.0
