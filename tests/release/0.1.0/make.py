"""Wrote the files beside it. It runs only with commit cbbbbc2, from this folder."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from dynfuse.experiments.locks import lock_text, make_lock

from dynfuse.experiments.jobs import Overrides, jobs_of
from dynfuse.pipeline import plan_without_device
from dynfuse.plan.model import Choice
from dynfuse.target import TargetName, typical_target
from dynfuse.tuning import write_tuning


def unusual_choices(plan):
    """For each output's kernel, the candidate beside the default that adds most to those chosen before."""
    seen, choices = set(), {}
    for kernel in plan.kernels:
        default, *others = kernel.candidates

        def traits(candidate, default=default):
            small = {(name, min(value, 3)) for name, value in candidate.items()}
            return small | {(name, "changed") for name in candidate if candidate[name] != default[name]}

        if kernel.stage == "run":
            best = max(reversed(others or [default]), key=lambda each: len(traits(each) - seen))
            seen |= traits(best)
            choices[kernel.key] = Choice(best, "tuned")
    return choices


def pin_families():
    spec, schedules = jobs_of(Path("families.yaml"), Overrides())[0].resolve(), {}
    for name in TargetName:
        target = typical_target(name)
        choices = unusual_choices(plan_without_device(spec, target))
        plan = plan_without_device(spec, target, tuning=choices)
        device = SimpleNamespace(name=f"a typical {name} device", platform="none", driver="0")
        write_tuning(Path(f"pinned/{name}.json"), choices, device.name)
        Path(f"pinned/{name}.lock.yaml").write_text(lock_text(spec, make_lock(spec, plan, device)))
        schedules[name] = {
            kernel.results[0]: f"{kernel.schedule}; {kernel.launches[0]}"
            for kernel in plan.kernels
            if kernel.results[0] in plan.outputs
        }
    Path("pinned/schedules.json").write_text(json.dumps(schedules, indent=1) + "\n")


def run_model():
    np.save("bias.npy", np.linspace(-1, 1, 16, dtype="f4"))
    spec = jobs_of(Path("model.yaml"), Overrides())[0].resolve()
    plan = plan_without_device(spec, typical_target(TargetName.PORTABLE))
    choices = {kernel.key: Choice(kernel.candidates[1], "tuned") for kernel in plan.kernels}
    write_tuning(Path("tuning.json"), choices, "a typical portable device")
    for flags in (
        "--target portable --tuning tuning.json --out run",
        "--sweep rows=1,2 --repeat 2 --out sweep",
    ):
        command = f"-m dynfuse.cli run model.yaml --device cpu {flags}"
        subprocess.run([sys.executable, *command.split()], check=True)
    # Pages are large and nothing reads them, and a lock names its data by absolute path.
    for page in Path().rglob("*.html"):
        page.write_text("")
    for lock in Path().rglob("spec.lock.yaml"):
        lock.write_text(lock.read_text().replace(f"{Path.cwd()}/", "../" * len(lock.parent.parts)))


pin_families()
run_model()
