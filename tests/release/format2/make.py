"""Wrote the files beside it, when format 2 was new: each release's pinned tunings, for all targets."""

from pathlib import Path

from dynfuse.pipeline import plan_without_device
from dynfuse.plan.model import Origin
from dynfuse.spec import Definition, read_document
from dynfuse.target import TargetName, typical_target
from dynfuse.tuning import read_tuning, write_tuning

for release in ("0.1.0", "0.1.0-320afcd"):
    spec, choices = Definition(read_document(f"../{release}/families.yaml")).resolve(), {}
    for name in TargetName:
        tuning = read_tuning(Path(f"../{release}/pinned/{name}.json"))
        plan = plan_without_device(spec, typical_target(name), tuning=tuning)
        choices |= {each.key: each.choice for each in plan.kernels if each.choice.origin is Origin.FILE}
    write_tuning(Path(f"{release}.json"), choices, "typical devices")
