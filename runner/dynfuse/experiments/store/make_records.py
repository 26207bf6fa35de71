"""Plans, devices and outputs as records."""

import hashlib
import platform
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata

import numpy as np

from dynfuse.experiments import records
from dynfuse.experiments.generation import Generation
from dynfuse.experiments.jobs import evaluated
from dynfuse.experiments.store.path_names import path_part
from dynfuse.fusion.reasons import Reason
from dynfuse.ir.bounded import highest, known_divisor, lowest
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.ranges import Ranges
from dynfuse.models.plans import Plans
from dynfuse.plan.model import Plan, SizedPlan
from dynfuse.runtime import DeviceInfo
from dynfuse.spec import Spec
from dynfuse.spec.language.params import resolve_params
from dynfuse.spec.resolve.batches import Batches
from dynfuse.spec.resolve.training import Training

_SHOWN_IN_FULL = 64
_SHOWN_OF_MORE = 4


def explain_steps(spec: Spec, plans: Sequence[Plan]) -> records.Explanation:
    """`plans` are those of the spec's `distinct_steps`, or the first alone."""
    if spec.batches:
        return _explain_batches(spec, spec.batches, plans)
    if len(plans) == 1:
        return explain_plan(spec, plans[0])
    first, later = explain_plan(spec, plans[0], "first-"), explain_plan(spec.later, plans[1])
    return later.model_copy(
        update={
            "first_step": records.FirstStep(kernels=first.kernels, states=first.states, memory=first.memory),
            "buckets": first.buckets,
            "sizes": first.sizes,
            "warnings": list(dict.fromkeys([*first.warnings, *later.warnings])),
        }
    )


def _explain_batches(spec: Spec, batches: Batches, plans: Sequence[Plan]) -> records.Explanation:
    full, others = explain_plan(spec, plans[0]), []
    warnings, steps = list(full.warnings), spec.distinct_steps
    for index in _distinct(plans)[1:]:
        batch = steps[index].batch
        assert batch
        prefix = f"{'validation' if batch.validates else 'last'}-{batch.size}-"
        other = explain_plan(steps[index], plans[index], prefix)
        others.append(records.BatchStep(validates=batch.validates, kernels=other.kernels))
        warnings += other.warnings
    record = records.BatchesRecord(
        size=batches.fields.size,
        examples=batches.count,
        validation_examples=batches.validation_count,
        steps_per_epoch=batches.steps_per_epoch,
    )
    return full.model_copy(
        update={"batches": record, "other_steps": others, "warnings": list(dict.fromkeys(warnings))}
    )


def _distinct(plans: Sequence[Plan]) -> list[int]:
    """Their positions. After the first, batches of two sizes may have the same kernels."""
    sources = [[kernel.readable_source for kernel in plan.kernels] for plan in plans]
    return [index for index, own in enumerate(sources) if own not in sources[1:index]]


def kernel_sources(explanation: records.Explanation, plans: Sequence[Plan]) -> dict[str, str]:
    """By `KernelRecord.source_file`."""
    kernels = (kernel for index in _distinct(plans) for kernel in plans[index].kernels)
    return {
        record.source_file: kernel.readable_source
        for record, kernel in zip(explanation.all_kernels, kernels, strict=True)
    }


def explain_model(
    generation: Generation, model: Plans, plans: Mapping[str, Plan]
) -> tuple[records.Explanation, dict[str, str]]:
    """With its kernels' sources. `plans` are those of the model's specs, by their names."""
    explained = {
        name: explain_plan(each.spec, plans[name], "" if each is model.decoding else f"{name}-")
        for name, each in model.by_name.items()
    }
    sources = {
        record.source_file: kernel.readable_source
        for name, explanation in explained.items()
        for record, kernel in zip(explanation.kernels, plans[name].kernels, strict=True)
    }
    warnings = [warning for explanation in explained.values() for warning in explanation.warnings]
    prompts = {"prompts": generation.prompt_file.name} if generation.prompt_file else {}
    decoding = explained.pop("decoding")
    changes = {
        "name": generation.name,
        "description": generation.description,
        "params": {**prompts, **generation.set_params},
        "sizes": [],
        "warnings": list(dict.fromkeys(warnings)),
        "other_plans": {name: explanation.kernels for name, explanation in explained.items()},
    }
    return decoding.model_copy(update=changes), sources


def explain_plan(spec: Spec, plan: Plan, file_prefix: str = "") -> records.Explanation:
    internal = _internal_buffers(spec) & plan.buffers.keys()
    internal_bytes = sum(plan.buffers[name].tensor.nbytes for name in internal - plan.in_place.keys())
    digits, stem = len(str(len(plan.kernels))), f"kernels/{file_prefix}"
    kernels = [
        records.KernelRecord(
            name=kernel.name,
            stage=kernel.stage,
            operators=list(kernel.operators),
            schedule=str(kernel.schedule),
            launches=len(kernel.launches),
            bytes_moved=kernel.bytes_moved,
            flops=kernel.flops,
            reads=[
                name
                for name in kernel.arguments
                if name not in (*kernel.results, *kernel.scratch, spec.graph.guard)
            ],
            writes=list(kernel.results),
            boundaries=list(dict.fromkeys(_boundary(plan, *each) for each in kernel.boundaries.items())),
            key=kernel.key,
            configuration=dict(kernel.choice.configuration),
            origin=kernel.choice.origin,
            source_file=f"{stem}{number:0{digits}}-{path_part(kernel.name.replace('/', '.'))}.cl",
            work_groups=[launch.groups for launch in kernel.launches],
            arithmetic=kernel.arithmetic,
            work_varies=kernel.work_varies,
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
    states = {holder: name for name, holder in spec.graph.states.items()}
    buffers = [
        records.BufferRecord(
            name=name,
            shape=list(buffer.tensor.shape),
            dtype=buffer.tensor.dtype,
            bytes=buffer.tensor.nbytes,
            memory="core" if buffer.lifetime.is_core and name not in internal else "auxiliary",
            lifetime=buffer.lifetime,
            span=buffer.span,
            boundaries=list(dict.fromkeys(boundaries[name])),
            slot=buffer.slot,
            next_of=states.get(name),
            in_place=name in plan.in_place,
        )
        for name, buffer in plan.buffers.items()
    ]
    return records.Explanation(
        name=spec.name,
        description=spec.description,
        params=evaluated(spec.params),
        target=plan.target.name,
        kernels=kernels,
        memory=records.Memory(
            core_bytes=plan.core_bytes - internal_bytes, auxiliary_bytes=plan.auxiliary_bytes + internal_bytes
        ),
        warnings=list(plan.warnings),
        operators=operators,
        buffers=buffers,
        buckets={
            name: spec.ranges.first_bounds[name][1]
            for name in spec.definition.document.root.mapping("buckets")
        },
        sizes=_size_records(plan.ranges) if isinstance(plan, SizedPlan) else [],
        states=[
            records.StateRecord(
                name=name,
                next=state.next,
                shape=list(spec.graph.tensors[name].shape),
                dtype=spec.graph.tensors[name].dtype,
                in_place=name in plan.in_place.values(),
            )
            for name, state in spec.states.items()
        ],
        training=_training_record(spec, spec.training) if spec.training else None,
    )


def _training_record(spec: Spec, training: Training) -> records.TrainingRecord:
    fields = training.fields
    given = {**training.params, **({} if fields.lr is None else {"lr": fields.lr})}
    return records.TrainingRecord(
        loss=fields.loss,
        optimizer=training.optimizer.name,
        params=evaluated(resolve_params(training.optimizer.params, given, {"index": 0, **spec.params})),
        clip=fields.clip,
        trainable=spec.trained,
    )


def _size_records(ranges: Ranges) -> list[records.SizeRecord]:
    return [
        records.SizeRecord(
            name=name,
            low=lowest(size),
            high=highest(size),
            step=known_divisor(size - lowest(size)) or 1,
            narrowed_by=list(ranges.narrowed_by.get(name, ())),
        )
        for name, size in ranges.sizes.items()
    ]


def _internal_buffers(spec: Spec) -> set[str]:
    """Inputs and outputs of a step's plan that the caller never sees, such as auxiliary states."""
    hidden = {name for name, entry in spec.inputs.items() if entry.is_hidden}
    for name, holder in spec.graph.states.items():
        if name not in spec.results:
            hidden |= {name, holder}
    return hidden.difference(spec.results)


def _boundary(plan: Plan, name: str, reason: Reason) -> str:
    return f"'{plan.buffers[name].tensor.made_for or name}'{records.STORED_BECAUSE}{reason}"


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
