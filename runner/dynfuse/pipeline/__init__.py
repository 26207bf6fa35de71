"""From a spec to results. `api` is the public face; the command line uses the parts behind it.

resolver = Resolver(Definition(read_document(path), params, keep), files={"x": "x.npy"})
spec = resolver.resolve()                      # the graph, with no device and no data
plan = plan_without_device(spec, target)
workload = Engine(open_device(None)).workload(spec)
binding = workload.bind(load_inputs(spec))
"""

from dynfuse.pipeline.arrays import load_constants, load_inputs
from dynfuse.pipeline.engine import Engine, locked_target, plan_without_device, read_target
from dynfuse.pipeline.resolver import Resolver

__all__ = [
    "Engine",
    "Resolver",
    "load_constants",
    "load_inputs",
    "locked_target",
    "plan_without_device",
    "read_target",
]
