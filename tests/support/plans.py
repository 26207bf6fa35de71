"""Plans written by hand, so that the runtime and the tuner are tested apart from the compiler."""

from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.kernels.code import FamilyName, Launch, Schedule
from dynfuse.plan.model import Buffer, Choice, Kernel, Lifetime, Plan
from dynfuse.target import TargetName, typical_target

SIZE = 64


def buffer(name, lifetime, shape=(SIZE,), dtype=DType.F32, **fields):
    return Buffer(Tensor(name, shape, dtype), lifetime, span=None, **fields)


def kernel(name, arguments, body, stage=Stage.RUN, **fields):
    """`body` sees the arguments as the float arrays a, b, c and so on. The last one is the result."""
    parameters = ", ".join(f"global float *{chr(ord('a') + position)}" for position in range(len(arguments)))
    source = f"kernel void entry({parameters}) {{ int i = get_global_id(0); {body} }}"
    defaults = {
        "operators": (name,),
        "schedule": Schedule(FamilyName.MAP, "by hand"),
        "boundaries": {},
        "tensors": {},
        "labels": (name,),
        "launches": (Launch("entry", SIZE // 8, 8),),
        "results": (arguments[-1],),
        "scratch": (),
        "fault_buffer": None,
        "faults": (),
        "bytes_moved": 0,
        "flops": 0,
        "key": name,
        "choice": Choice({}, "default"),
        "candidates": ({},),
    }
    return Kernel(name, stage, source=source, arguments=tuple(arguments), **defaults | fields)


def plan(kernels, buffers, outputs):
    by_name = {each.tensor.name: each for each in buffers}
    return Plan(typical_target(TargetName.PORTABLE), tuple(kernels), by_name, tuple(outputs))


def two_stage_plan():
    """y = (x + packed) * 2, where the prepare stage computes packed = w * 3 + 1. Both are outputs."""
    kernels = [
        kernel("triple", ["w", "tripled"], "b[i] = a[i] * 3;", Stage.PREPARE),
        kernel("pack", ["tripled", "packed"], "b[i] = a[i] + 1;", Stage.PREPARE),
        kernel("add", ["x", "packed", "sum"], "c[i] = a[i] + b[i];"),
        kernel("twice", ["sum", "y"], "b[i] = a[i] * 2;"),
    ]
    buffers = [
        buffer("x", Lifetime.INPUT),
        buffer("w", Lifetime.CONSTANT),
        buffer("tripled", Lifetime.PREPARE_ONLY, slot=0),
        buffer("packed", Lifetime.PERSISTENT, content_key="w * 3 + 1"),
        buffer("sum", Lifetime.TEMPORARY, slot=0),
        buffer("y", Lifetime.OUTPUT),
    ]
    return plan(kernels, buffers, ["y", "packed"])
