"""Compares a random graph's or loop's results with an oracle, fused and not. Run it as a module for many."""

import argparse
import contextlib
import faulthandler
import itertools
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

import dynfuse
from dynfuse import reference
from dynfuse.graph import Stage
from dynfuse.graph.ranged import RangedGraph
from dynfuse.ir.dtypes import DType
from dynfuse.kernels.emit import writer
from dynfuse.pipeline.engine import Engine
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice
from dynfuse.runtime import ConstantStore, WorkGroupError, Workload, list_devices, open_device
from dynfuse.runtime.compilation import source_digest
from dynfuse.target import TargetName
from tests.support.random_gradients import (
    compare_with_autograd,
    random_gradient_graph,
    reference_of,
    written_spec,
)
from tests.support.random_graphs import RandomGraph
from tests.support.random_loops import Stepper, random_loop
from tests.support.random_sizes import SizedGraph, within_ranges


@contextmanager
def wide_indices():
    """Every kernel is written with 64-bit indices. That is another compiler, with cached plans of its own."""
    with (
        mock.patch.object(writer, "_LARGEST_NARROW_INDEX", 0),
        mock.patch.object(source_digest.COMPILER, "digest", "wide indices"),
    ):
        yield


def random_plan(draw, graph, target, fuse, any_device=True):
    """With a random candidate for each kernel, for a device of a random size."""
    target = replace(target, compute_units=draw.pick([target.compute_units, *[1, 8, 132] * any_device]))

    def plan():
        planner = Planner(graph, target, fuse)
        kernels = planner.plan().kernels
        return planner.plan({each.key: Choice(draw.pick(each.candidates), "test") for each in kernels})

    return wide_indices()(plan)() if draw.chance(0.1) else plan()


def built_workload(draw, device, target, fuse):
    """As for users, a kernel whose work-groups the device refuses is planned again with smaller ones."""
    while True:
        try:
            plan = random_plan(draw, draw.graph, target, fuse)
            return Workload(device, plan, ConstantStore(device, draw.arrays.__getitem__))
        except WorkGroupError as error:
            assert error.limit < target.max_work_group
            target = replace(target, max_work_group=error.limit)


def graph_for(device, seed, make=RandomGraph):
    """A device without f64 gets another graph in place of one that needs it."""
    draw = make(seed)
    needs_f64 = any(tensor.dtype is DType.F64 for tensor in draw.graph.tensors.values())
    return graph_for(device, seed + 2**32, make) if needs_f64 and not device.info.has_f64 else draw


def with_live_weights(graph):
    """Its constants become inputs, as a PyTorch module's weights are by default."""
    varying, operations = set(graph.constants), []
    for each in graph.operations:
        if not varying.isdisjoint(each.reads):
            each = replace(each, stage=Stage.RUN)
            varying.update(each.outputs)
        operations.append(each)
    inputs, weights = graph.inputs + graph.constants, frozenset(graph.constants)
    return replace(graph, operations=tuple(operations), inputs=inputs, constants=(), live_weights=weights)


def _evaluate_in_torch(graph, arrays):
    from tests.support import torch_oracle  # Only this oracle needs PyTorch.

    return torch_oracle.evaluate(graph, arrays)


ORACLES = {"numpy": reference.evaluate, "torch": _evaluate_in_torch}


def check_graph(seed, device, target, oracle="numpy", draw=None):
    draw = draw or graph_for(device, seed)
    tolerances = {name: draw.values[name].tolerance(draw.noise) for name in draw.graph.outputs}
    notes = [f"graph {seed}, target {target}, oracle {oracle}", str(draw)]
    try:
        wanted = ORACLES[oracle](draw.graph, draw.arrays)
        if draw.chance(0.3):
            draw.graph = with_live_weights(draw.graph)
            notes[0] += ", with its constants as live weights"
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


def check_sizes(seed, device, target, oracle="numpy", draw=None):
    """One graph with run-time sizes, at several of them."""
    draw = draw or graph_for(device, seed, SizedGraph)
    fuse, ranged = draw.chance(0.85), RangedGraph(draw.graph)
    notes = [f"sized graph {seed}, target {target}, oracle {oracle}, fuse {fuse}", str(draw)]

    def plan(graph):
        return random_plan(draw, graph, device.target(TargetName(target)), fuse)

    store = ConstantStore(device, draw.arrays.__getitem__)
    try:
        for ranges in draw.other_ranges():
            if not (sample := draw.sample(ranges)):
                continue
            (graph, arrays, values), notes[2:] = sample, [f"at {ranges.values}:"]
            planned, ranges = within_ranges(ranged if ranges.are_open else RangedGraph(graph), ranges, plan)
            notes += [
                f"  {ranges.sizes}",
                *(f"  {each.results}: {each.schedule}" for each in planned.kernels),
            ]
            wanted = ORACLES[oracle](graph, arrays)
            try:
                binding = Workload(device, planned.at(ranges), store).bind(
                    {x: arrays[x] for x in graph.inputs}
                )
            except WorkGroupError:
                return  # Users would get another plan, as `check_graph` does.
            for _ in range(2):
                binding.launch()
            for name, got in binding.outputs().items():
                compare(name, got, wanted[name], values[name].tolerance(draw.noise))
    except Exception as failure:
        failure.add_note("\n".join(notes))
        raise


def check_gradients(seed, device, target, oracle="numpy"):
    """The kernels against the reference. With PyTorch as the oracle, the reference against autograd too."""
    draw = graph_for(device, seed, random_gradient_graph)
    try:
        # At plain sizes, the rules may write other operations.
        for name, got in reference_of(*written_spec(draw)).items() if isinstance(draw, SizedGraph) else ():
            compare(
                name, got, draw.values[name].array.astype(got.dtype), draw.values[name].tolerance(draw.noise)
            )
        if oracle == "torch":
            compare_with_autograd(draw)
    except Exception as failure:
        failure.add_note(f"gradients {seed}, oracle {oracle}\n{draw}")
        raise
    (check_sizes if isinstance(draw, SizedGraph) else check_graph)(seed, device, target, draw=draw)


def check_loop(seed, device, target, oracle="numpy"):
    """Through the Python interface. Half of the pipelines have their own plans, and half random ones."""
    draw = graph_for(device, seed, random_loop)
    notes = [f"loop {seed}, target {target}, oracle {oracle}", str(draw)]
    try:
        stepper = Stepper(draw, ORACLES[oracle])
        wanted = [list(stepper.steps(visit)) for visit, _ in draw.visits]
        notes[2:] = ["run_reference:"]
        got = dynfuse.run_reference(draw.spec, draw.inputs, constants=draw.constants)
        _compare_runs(draw, got, wanted[0], draw.visits[0][1])
        for title, fuse in (("fused", True), ("unfused", False)):
            notes[2:] = [f"{title}:"]
            with _random_plans(draw, fuse, notes) if draw.chance(0.5) else contextlib.nullcontext():
                options = {"constants": draw.constants, "target": target, "fuse": fuse}
                pipeline = dynfuse.compile(draw.spec, device=list_devices().index(device.info), **options)
                loop = pipeline.loop(draw.inputs)
                for (visit, tolerances), steps in zip(draw.visits, wanted, strict=True):
                    notes.append(f"  {visit.method} for {visit.count}")
                    _check_visit(draw, pipeline, loop, visit, steps, tolerances)
    except Exception as failure:
        failure.add_note("\n".join(notes))
        raise


def _random_plans(draw, fuse, notes):
    def plan(engine, planner, spec, bench):
        is_plain = not spec.ranged.has_sizes  # Another device might narrow the ranges in another way.
        chosen = random_plan(draw, planner.graph, engine.target, fuse, is_plain).at(planner.ranges)
        notes.extend(f"    {each.results}: {each.schedule}" for each in chosen.kernels)
        return chosen

    return mock.patch.object(Engine, "_chosen_plan", plan)


def _check_visit(draw, pipeline, loop, visit, wanted, tolerances):
    if visit.resets_first:
        loop.reset()
    if visit.method == "whole":
        _compare_runs(draw, pipeline.run(draw.inputs), wanted, tolerances)
    elif visit.method == "run":
        _compare_runs(draw, loop.run(visit.inputs, visit.count), wanted, tolerances)
    else:
        stream = itertools.islice(loop.stream(steps=visit.count + draw.pick([0, 1, 50])), visit.count)
        for got, step, allowed in zip(stream, wanted, tolerances, strict=True):
            assert set(got) == set(draw.outputs)
            for name in got:
                compare(name, got[name], step[name], allowed[name])


def _compare_runs(draw, got, wanted, tolerances):
    """`wanted` and `tolerances` have an entry for each step."""

    def returned(name, steps):
        return np.stack([step[name] for step in steps]) if name in draw.recorded else steps[-1][name]

    assert got.keys() == wanted[-1].keys()
    for name in got:
        compare(name, got[name], returned(name, wanted), returned(name, tolerances))


CHECKS = {"graph": check_graph, "loop": check_loop, "sizes": check_sizes, "gradients": check_gradients}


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


def _failure(device, kinds, targets, oracle, seed):
    check = CHECKS[kinds[seed // len(targets) % len(kinds)]]
    faulthandler.dump_traceback_later(600, exit=True)  # A driver's compiler may never return.
    try:
        check(seed, open_device(device), targets[seed % len(targets)], oracle)
    except Exception:
        return traceback.format_exc(limit=-3)
    finally:
        faulthandler.cancel_dump_traceback_later()
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="the number of graphs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--targets", default="cpu,portable,mma", help="the graphs take turns among these")
    parser.add_argument("--kinds", default="graph,loop,sizes,gradients", help="and among these")
    parser.add_argument("--oracle", choices=ORACLES, default="numpy", help="what gives the right values")
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    kinds, targets = options.kinds.split(","), options.targets.split(",")
    check = partial(_failure, options.device, kinds, targets, options.oracle)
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
