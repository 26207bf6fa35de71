import numpy as np
import pytest

import dynfuse
from dynfuse.fusion.lower.operations import lower
from dynfuse.ir.anchors import Sort
from dynfuse.ir.expr import instruction_count
from dynfuse.ir.nodes import Map
from dynfuse.target import TargetName, typical_target
from tests.support import kernels
from tests.support.graphs import reference_of
from tests.support.operator_cases import array, case, sample, spec_of


@pytest.mark.parametrize(
    ("reduce", "wanted"),
    [("none", [1, 5, 3, 4]), ("add", [1, 14, 3, 8]), ("mul", [1, 70, 3, 16]), ("max", [1, 7, 3, 4])],
)
def test_known_values(reduce, wanted):
    x, indices, values = array([1, 2, 3, 4]), array([1, -1, -3], "i32"), array([7, 4, 5])
    assert reference_of("scatter_elements", x, indices, values, reduce=reduce).tolist() == wanted
    assert reference_of("scatter_nd", x, indices[:, None], values, reduce=reduce).tolist() == wanted


@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize("reduce", ["none", "add"])
def test_an_index_out_of_range_is_an_error(count, reduce, placement):
    indices = np.zeros((count, 2), np.int64)
    spec, inputs = spec_of([case("scatter_nd", sample(5, 3), indices, 1, reduce=reduce)])
    pipeline = dynfuse.compile(spec, **placement)
    for stray, extent in [((5, 0), 5), ((0, 3), 3), ((0, -4), 3), ((2**32, 0), 5), ((-(2**63), 0), 5)]:
        wrong = {**inputs, "x1": np.array([*indices[1:], stray])}
        for run in (pipeline.run, lambda arrays: dynfuse.run_reference(spec, arrays)):
            with pytest.raises(dynfuse.SpecError, match=f"out of range for an axis of size {extent}"):
                run(wrong)
    np.testing.assert_array_equal(pipeline.run(inputs)["y0_0"][1:], sample(5, 3)[1:])


def test_segments_of_every_length_are_summed_once_and_alike_on_every_run():
    """They start and end on both sides of each block's edge, at each level of the scan."""
    lengths = [1, 0, 14, 1, 16, 17, 0, 0, 207, 256, 1, 3583, 4097, 15, 2, 0]
    indices = np.random.default_rng(0).permutation(np.repeat(np.arange(len(lengths)), lengths))
    values = np.stack([np.ones(len(indices), np.float32), sample(len(indices))], axis=1)
    spec, inputs = spec_of(
        [case("scatter_nd", np.zeros((16, 2), "f4"), indices[:, None], values, reduce="add")]
    )
    pipeline = dynfuse.compile(spec, device="cpu")
    first, second = (pipeline.run(inputs)["y0_0"] for _ in range(2))
    assert first[:, 0].tolist() == lengths
    np.testing.assert_allclose(first[:, 1], np.bincount(indices, values[:, 1], 16), atol=1e-4)
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("places", [10, 2**20])
def test_the_work_is_in_proportion(places):
    count = 2**20
    spec = kernels.spec_of(
        f"x: f32[{places}]; i: i64[{count}]; v: f32[{count}]", "y = scatter_elements(x, i, v, reduce=add)"
    )
    nodes = lower(spec.graph, typical_target(TargetName.PORTABLE), fuse=True).nodes.values()
    assert {type(node) for node in nodes} == {Map, Sort}
    assert sum(node.output.size * instruction_count(*node.expressions) for node in nodes) < 400 * count


def test_only_the_indices_of_whole_rows_are_sorted():
    spec = kernels.spec_of("x: f32[900, 64]; i: i64[500, 1]; v: f32[500, 64]", "y = scatter_nd(x, i, v)")
    nodes = lower(spec.graph, typical_target(TargetName.PORTABLE), fuse=True).nodes.values()
    assert [node.output.size for node in nodes if isinstance(node, Sort)] == [500]


def test_a_few_updates_fuse_like_any_map():
    spec = kernels.spec_of("x: f32[1, 500]; i: i64[1, 3]", "y = relu(scatter_elements(x * 2, i, -1, axis=1))")
    assert len(kernels.run_kernels(spec)) == 1
