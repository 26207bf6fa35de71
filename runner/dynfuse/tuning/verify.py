"""Checks that a kernel under another configuration computes what it did under its default."""

from collections.abc import Collection

import numpy as np

from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Plan
from dynfuse.runtime import Binding

_SCALE_SAMPLE = 1 << 16


def mismatching_keys(
    trusted_plan: Plan, trusted: Binding, plan: Plan, binding: Binding, keys: Collection[str]
) -> set[str]:
    """The keys whose kernels give other results in `plan` than in `trusted_plan`.

    Each kernel is fed the trusted run's operands, so that none is blamed for what came before it.
    """
    unchecked, mismatching = set(keys), set()
    # A state that is updated in place has values before any kernel writes it.
    written = {*trusted_plan.in_place, *trusted_plan.in_place.values()}
    for default, kernel in zip(
        trusted_plan.stage_kernels(Stage.RUN), plan.stage_kernels(Stage.RUN), strict=True
    ):
        # A kernel may write only a part of a concatenation, and what the slot held must not count.
        for name in set(default.results) - written:
            trusted.poison(name)
        if kernel.key not in unchecked:
            trusted.launch_kernel(default)
            written.update(default.results)
            continue
        unchecked.remove(kernel.key)
        for name in kernel.arguments:
            if name in written:
                binding.copy_from(trusted, name)
            elif name in kernel.results:
                binding.poison(name)
        trusted.launch_kernel(default)
        binding.launch_kernel(kernel)
        written.update(default.results)
        dtypes = (trusted_plan.buffers[name].tensor.dtype for name in default.arguments)
        tolerance = max(dtype.tolerance for dtype in dtypes)
        if not all(_agree(binding.read(name), trusted.read(name), tolerance) for name in kernel.results):
            mismatching.add(kernel.key)
    return mismatching


def _agree(got: Array, wanted: Array, tolerance: float) -> bool:
    got, wanted = got.reshape(-1), wanted.reshape(-1)
    # Most configurations add in the same order, so few elements, if any, need arithmetic.
    bits = f"u{got.itemsize}"
    differing = np.flatnonzero(got.view(bits) != wanted.view(bits))
    if not differing.size or got.dtype.kind in "iub":
        return not differing.size
    sample = wanted[:: wanted.size // _SCALE_SAMPLE | 1].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    with np.errstate(all="ignore"):
        scale = np.sqrt(np.mean(sample**2)) if sample.size else 0.0
        pair = got[differing].astype(np.float64), wanted[differing].astype(np.float64)
        return np.allclose(*pair, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
