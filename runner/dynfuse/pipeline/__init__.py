"""From a spec to results. `api` is the public face; the command line uses the parts behind it.

resolver = Resolver(Definition(read_document(path), params, keep), files={"x": "x.npy"})
spec = resolver.resolve()                      # the graph, with no device and no data
plan = plan_without_device(spec, target)
workload = Engine(open_device(None)).workload(spec)
binding = workload.bind(load_inputs(spec))

stepper = engine.stepper()                     # for a spec with steps or buckets
stepper.start(spec, {})
progression = stepper.run(spec.steps.count, watcher)
results = stepper.results()
"""

from dynfuse.pipeline.arrays import load_constants, load_inputs
from dynfuse.pipeline.engine import Engine, locked_target, plan_without_device, read_target
from dynfuse.pipeline.evaluation import evaluate_spec
from dynfuse.pipeline.progression import Progression
from dynfuse.pipeline.resolver import Resolver
from dynfuse.pipeline.stepping import Stepper

__all__ = [
    "Engine",
    "Progression",
    "Resolver",
    "Stepper",
    "evaluate_spec",
    "load_constants",
    "load_inputs",
    "locked_target",
    "plan_without_device",
    "read_target",
]
