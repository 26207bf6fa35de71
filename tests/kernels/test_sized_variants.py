"""A tensor-core product has a few tilings for its range of sizes, and the real size chooses among them."""

from dataclasses import replace

import numpy as np
import pytest

from dynfuse.graph import Stage
from dynfuse.kernels.contraction.samples import best_of_a_few
from dynfuse.pipeline import Engine, plan_without_device
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice, Origin
from dynfuse.runtime import open_device
from dynfuse.target import TargetName, typical_target
from dynfuse.tuning import records_of
from tests.support.kernels import assert_close, reference_values
from tests.support.sized import sized_spec

HOPPER = typical_target(TargetName.WGMMA)


def layer(rows, k=3072, n=768, bounds=(257, 4096)):
    declarations = f"x: f16[$m, {k}]; const w: f16[{n}, {k}]"
    return sized_spec(declarations, "y = linear(x, w)", bounds={"m": bounds}, values={"m": rows})


def product(plan):
    return plan.stage_kernels(Stage.RUN)[-1]


def test_a_tiling_is_added_only_where_it_saves_enough():
    times = {"even": [2, 2, 2], "small": [1, 3, 3], "large": [3, 2, 1.99]}
    chosen = best_of_a_few(range(3), times, lambda at, name: times[name][at])
    assert chosen == ["small", "even", "even"]


def test_more_rows_get_larger_tiles_from_one_plan_in_the_cache_too():
    ranged = Planner(layer(300).ranged.graph, HOPPER).plan()
    areas = []
    for spec in map(layer, (300, 4096)):
        kernel = product(ranged.at(spec.ranges))
        assert kernel == product(plan_without_device(spec, HOPPER))
        areas.append(kernel.choice.configuration["tile_m"] * kernel.choice.configuration["tile_n"])
    assert areas[0] < areas[1]


@pytest.mark.parametrize("rows", [300, 1000, 4096])
def test_a_record_of_the_tiling_that_ran_repeats_it(rows):
    kernel = product(plan_without_device(layer(rows), HOPPER))
    records = records_of({kernel.key: kernel.choice})
    tuning = {name: Choice(each, Origin.FILE) for name, each in records.items()}
    pinned = plan_without_device(layer(rows), HOPPER, tuning=tuning)
    assert (product(pinned).source, product(pinned).launches) == (kernel.source, kernel.launches)
    assert not pinned.warnings and not product(pinned.for_all_sizes).variants


def test_one_executor_goes_from_tiling_to_tiling_and_a_size_keeps_its_bits(placement):
    engine = Engine(open_device(placement["device"]), TargetName(placement["target"]))
    if not engine.target.has_tensor_cores:
        pytest.skip("only products on tensor cores have variants")
    n, sizes = 2048, (5, 300, 40, 1000)
    if engine.target.emulated:
        engine.target, n, sizes = replace(engine.target, compute_units=8), 64, (5, 150, 40, 400)
    executor, results, sources = None, {}, set()
    for rows in (*sizes, *reversed(sizes)):
        spec = layer(rows, k=1024, n=n, bounds=(5, sizes[-1]))
        workload, inputs = engine.workload(spec), {"x": spec.load("x")}
        executor = executor or workload.bind(inputs)
        executor.bind(inputs, workload)
        executor.launch()
        assert_close(outputs := executor.outputs(), reference_values(spec), 1e-2, f"at {rows} rows")
        assert np.array_equal(results.setdefault(rows, outputs["y"]), outputs["y"])
        sources.add(executor.stage.kernels[-1].source)
    assert len(sources) > 1
