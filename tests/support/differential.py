"""Compares a random graph's fused and unfused results with an oracle. Run it as a module for many."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

from dynfuse import reference
from dynfuse.ir.dtypes import DType
from dynfuse.kernels.emit import writer
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice
from dynfuse.runtime import ConstantStore, WorkGroupError, Workload, open_device
from dynfuse.target import TargetName
from tests.support.random_graphs import RandomGraph


def wide_indices():
    """A context in which every kernel is written with 64-bit indices."""
    return mock.patch.object(writer, "_LARGEST_NARROW_INDEX", 0)


def random_plan(draw, target, fuse):
    """With a random candidate for each kernel, for a device of a random size."""
    target = replace(target, compute_units=draw.pick([target.compute_units, 1, 8, 132]))

    def plan():
        planner = Planner(draw.graph, target, fuse)
        kernels = planner.plan().kernels
        return planner.plan({each.key: Choice(draw.pick(each.candidates), "test") for each in kernels})

    return wide_indices()(plan)() if draw.chance(0.1) else plan()


def built_workload(draw, device, target, fuse):
    """As for users, a kernel whose work-groups the device refuses is planned again with smaller ones."""
    while True:
        try:
            return Workload(
                device, random_plan(draw, target, fuse), ConstantStore(device, draw.arrays.__getitem__)
            )
        except WorkGroupError as error:
            assert error.limit < target.max_work_group
            target = replace(target, max_work_group=error.limit)


def graph_for(device, seed):
    """A device without f64 gets another graph in place of one that needs it."""
    draw = RandomGraph(seed)
    needs_f64 = any(tensor.dtype is DType.F64 for tensor in draw.graph.tensors.values())
    return graph_for(device, seed + 2**32) if needs_f64 and not device.info.has_f64 else draw


def _evaluate_in_torch(graph, arrays):
    from tests.support import torch_oracle  # Only this oracle needs PyTorch.

    return torch_oracle.evaluate(graph, arrays)


ORACLES = {"numpy": reference.evaluate, "torch": _evaluate_in_torch}


def check_graph(seed, device, target, oracle="numpy"):
    draw = graph_for(device, seed)
    tolerances = {name: draw.values[name].tolerance(draw.noise) for name in draw.graph.outputs}
    notes = [f"seed {seed}, target {target}, oracle {oracle}", str(draw)]
    try:
        wanted = ORACLES[oracle](draw.graph, draw.arrays)
        for title, fuse in (("fused", True), ("unfused", False)):
            notes[2:] = [f"{title}:"]
            workload = built_workload(draw, device, device.target(TargetName(target)), fuse)
            notes += [f"  {each.results}: {each.schedule}" for each in workload.plan.kernels]
            binding = workload.bind({name: draw.arrays[name] for name in draw.graph.inputs})
            for _ in range(2):  # The second run meets the first one's counters and scratch memory.
                binding.launch()
            for name, got in binding.outputs().items():
                compare(name, got, wanted[name], tolerances[name])
    except Exception as failure:
        failure.add_note("\n".join(notes))
        raise


def compare(name, got, wanted, tolerance):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
    if wanted.dtype.kind in "iub":
        wrong = got != wanted
    else:
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        with np.errstate(invalid="ignore"):
            wrong = ~((got == wanted) | (abs(got - wanted) <= tolerance) | (np.isnan(got) & np.isnan(wanted)))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        allowed = np.broadcast_to(tolerance, wrong.shape)[at]
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements of {name} are wrong; "
            f"at {at} is {got[at]}, and not {wanted[at]} within {allowed}"
        )


def _failure(device, targets, oracle, seed):
    try:
        check_graph(seed, open_device(device), targets[seed % len(targets)], oracle)
    except Exception:
        return traceback.format_exc(limit=-3)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="the number of graphs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--targets", default="cpu,portable,mma", help="the graphs take turns among these")
    parser.add_argument("--oracle", choices=ORACLES, default="numpy", help="what gives the right values")
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    check = partial(_failure, options.device, options.targets.split(","), options.oracle)
    seeds, failed = range(options.first, options.first + options.count), []
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(DYNFUSE_CACHE_DIR=cache, DYNFUSE_POISON="1", OPENBLAS_NUM_THREADS="1")
        # Unlike a Pool, an executor reports a worker that a stray access has killed.
        with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
            outcomes = pool.map(check, seeds)
            for done, seed in enumerate(seeds, 1):
                try:
                    failure = next(outcomes)
                except BrokenProcessPool:
                    return f"a process died at seed {seed}, or with several processes at one soon after it"
                if failure:
                    failed.append(seed)
                    print(failure, flush=True)
                if done % 50 == 0 or done == len(seeds):
                    print(f"{done} graphs, {len(failed)} failed: {failed}", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
