"""Plans, devices and outputs as records."""

import hashlib
import platform
import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache
from importlib import metadata

import numpy as np

from dynfuse.experiments import records
from dynfuse.experiments.jobs import evaluated
from dynfuse.experiments.names import path_part
from dynfuse.fusion.reasons import Reason
from dynfuse.ir.dtypes import Array, DType
from dynfuse.plan.migration import in_released_words
from dynfuse.plan.model import Plan
from dynfuse.runtime import DeviceInfo
from dynfuse.spec import Spec

_SHOWN_IN_FULL = 64
_SHOWN_OF_MORE = 4


def explain_plan(spec: Spec, plan: Plan) -> records.Explanation:
    digits = len(str(len(plan.kernels)))
    kernels = [
        records.KernelRecord(
            name=kernel.name,
            stage=kernel.stage,
            operators=list(kernel.operators),
            schedule=str(kernel.schedule),
            launches=len(kernel.launches),
            bytes_moved=kernel.bytes_moved,
            flops=kernel.flops,
            reads=[name for name in kernel.arguments if name not in kernel.results + kernel.scratch],
            writes=list(kernel.results),
            boundaries=list(dict.fromkeys(_boundary(plan, *each) for each in kernel.boundaries.items())),
            key=kernel.key,
            configuration=dict(in_released_words(kernel.choice.configuration)),
            origin=kernel.choice.origin,
            source_file=f"kernels/{number:0{digits}}-{path_part(kernel.name.replace('/', '.'))}.cl",
        )
        for number, kernel in enumerate(plan.kernels, start=1)
    ]
    operators = [
        records.OperatorRecord(
            name=each.name,
            op=each.operator.name,
            stage=each.stage,
            inputs=each.reads,
            outputs=[*each.outputs],
        )
        for each in spec.graph.operations
    ]
    boundaries = defaultdict(list)
    for name, reason in (each for kernel in plan.kernels for each in kernel.boundaries.items()):
        boundaries[name].append(_boundary(plan, name, reason))
    buffers = [
        records.BufferRecord(
            name=name,
            shape=list(buffer.tensor.shape),
            dtype=buffer.tensor.dtype,
            bytes=buffer.tensor.nbytes,
            memory="core" if buffer.lifetime.is_core else "auxiliary",
            lifetime=buffer.lifetime,
            span=buffer.span,
            boundaries=list(dict.fromkeys(boundaries[name])),
        )
        for name, buffer in plan.buffers.items()
    ]
    return records.Explanation(
        name=spec.name,
        description=spec.description,
        params=evaluated(dict(spec.params)),
        target=plan.target.name,
        kernels=kernels,
        memory=records.Memory(core_bytes=plan.core_bytes, auxiliary_bytes=plan.auxiliary_bytes),
        warnings=[*spec.warnings, *plan.warnings],
        operators=operators,
        buffers=buffers,
    )


def _boundary(plan: Plan, name: str, reason: Reason) -> str:
    return f"'{plan.buffers[name].tensor.made_for or name}' is stored because {reason}"


def describe_device(info: DeviceInfo) -> records.DeviceRecord:
    return records.DeviceRecord(
        name=info.name,
        type=info.type,
        platform=info.platform,
        driver=info.driver,
        memory_bytes=info.memory,
        compute_units=info.compute_units,
    )


def describe_output(name: str, array: Array, rtol: float) -> records.OutputRecord:
    is_small = array.size <= _SHOWN_IN_FULL
    shown = bf16_widened(array if is_small else array.reshape(-1)[:_SHOWN_OF_MORE])
    text = np.array2string(shown, max_line_width=72, separator=", ", formatter={"float_kind": str})
    return records.OutputRecord(
        name=name,
        shape=list(array.shape),
        dtype=DType(array.dtype.name),
        rtol=rtol,
        sha256=digest(array),
        preview=text if is_small else f"{text[:-1]}, ...]",
    )


def bf16_widened(array: Array) -> Array:
    """NumPy's files have no bf16, so it is widened."""
    return array.astype(np.float32) if array.dtype == DType.BF16.numpy else array


def digest(array: Array) -> str:
    return hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()


@cache
def version(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return "not installed"


def environment() -> dict[str, str]:
    return {
        **{package: version(package) for package in ("dynfuse", "numpy", "pyopencl")},
        "python": sys.version.split()[0],
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
