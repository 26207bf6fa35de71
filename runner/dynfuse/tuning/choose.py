"""The plan to run, given what is pinned, what is remembered and whether to search."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from dynfuse.ir.dtypes import Array
from dynfuse.plan.model import Choice, Kernel, Origin, Plan
from dynfuse.runtime import ConstantStore, Device, DeviceArray, DiskCache, Progress
from dynfuse.tuning.search import Planning, search, tunable_kernels


class Bench(NamedTuple):
    """What a search runs its candidates on. The inputs are loaded only if there is something to search."""

    constants: ConstantStore
    load_inputs: Callable[[], Mapping[str, Array | DeviceArray]]


def choose_plan(
    planner: Planning,
    device: Device,
    pinned: Mapping[str, Choice],
    bench: Bench | None = None,
    progress: Progress | None = None,
) -> Plan:
    """Given a `bench`, kernels that are neither pinned nor remembered are searched, and then remembered."""
    cache = DiskCache("tuning", device.info.identity)
    default_plan = planner.plan({})
    choices = dict(pinned)
    unknown: dict[str, Kernel] = {}
    for key, kernel in tunable_kernels(default_plan.for_all_sizes).items():
        if key in pinned:
            continue
        if remembered := cache.read(_cache_key(kernel)):
            choices[key] = Choice(json.loads(remembered), Origin.CACHE)
        else:
            unknown[key] = kernel
    if not (bench and unknown):
        return planner.plan(choices) if choices else default_plan

    constants, load_inputs = bench
    device.check_fits(default_plan, constants.launcher)
    skipped = []
    for key, tuning in search(planner, device, constants, load_inputs(), choices, progress).items():
        choices[key] = Choice(tuning.best.configuration, Origin.TUNED)
        cache.write(_cache_key(unknown[key]), json.dumps(dict(tuning.best.configuration)).encode())
        skipped += [
            f"tuning skipped {trial.schedule} for kernel '{tuning.kernel}': {trial.problem}"
            for trial in tuning.trials
            if trial.problem
        ]
    plan = planner.plan(choices)
    return replace(plan, warnings=(*plan.warnings, *skipped))


def _cache_key(default: Kernel) -> str:
    """A search is out of date once a release changes the kernel's code or its candidates."""
    return json.dumps(
        [default.key, default.source, [dict(each) for each in default.candidates]], sort_keys=True
    )
