"""One plan serves a range of sizes, and gives the results of the real size."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dynfuse
from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import DType
from dynfuse.plan import Planner
from dynfuse.runtime.opencl.launcher import OpenClLauncher
from tests.support.cuda_stand_in import cuda  # noqa: F401


def spec(*operators, shape=("$n",), params=None, **keys):
    params = params or {size[1:]: None for size in shape if isinstance(size, str)}
    tensors = {"x": {"shape": list(shape), "dtype": "f32"}, "y": {}} | keys.pop("tensors", {})
    return {"params": params, "tensors": tensors, "operators": list(operators), **keys}


def sample(*shape):
    return np.random.default_rng(shape).integers(-8, 8, shape).astype(np.float32)


def plans(pipeline):
    return len(pipeline._engines.for_arrays()._by_graph)


def check(written, shapes, **placement):
    pipeline = dynfuse.compile(written, **placement)
    for shape in shapes:
        inputs = {"x": sample(*shape)}
        got, wanted = pipeline.run(inputs), dynfuse.run_reference(written, inputs)
        for name in wanted:
            assert_allclose(got[name], wanted[name], rtol=1e-5, atol=1e-5, strict=True, err_msg=str(shape))
    return pipeline


@pytest.mark.parametrize(
    ("formula", "wanted"),
    [
        ("y = mean(x)", 2),
        ("y = x[-1]", 3),
        ("y = x[::-1] * $n", [9, 6, 3]),
        ("y = x / x.shape[0] ** 2 * 9", [1, 2, 3]),
        ("y = concat(x[1:], x, axis=0)", [2, 3, 1, 2, 3]),
        ("y = size(x[1:], axis=0)", 2),
        ("y = cumsum(x, reverse=true)", [6, 5, 3]),
    ],
)
def test_results_are_those_of_the_real_size(formula, wanted):
    pipeline = dynfuse.compile(spec(formula, buckets={"n": [8]}), device="cpu")
    assert_allclose(pipeline.run({"x": np.float32([1, 2, 3])})["y"], wanted, rtol=1e-6)


def test_a_range_has_one_plan_whatever_the_order_of_its_sizes(placement):
    written = spec(
        "h = reshape(concat(x, x[:, -1:], axis=1), shape=[-1, 6])",
        "y = softmax(h, axis=0) + sum(h) / $b",
        shape=("$b", "$n", 6),
    )
    shapes = [(3, 17, 6), (4, 64, 6), (2, 40, 6), (2, 17, 6), (4, 63, 6), (3, 17, 6)]
    assert plans(check(written, shapes, **placement)) == 1


def test_the_cuda_launcher_updates_its_graph_for_a_new_size(cuda):  # noqa: F811
    written = spec("h = x - mean(x)", "y = cumsum(h) / $n")
    pipeline = check(written, [(200,), (70,)], target="portable")
    cuda.calls.clear()
    x = sample(99)
    assert_allclose(pipeline.run({"x": x})["y"], np.cumsum(x - x.mean()) / 99, atol=1e-5)
    assert cuda.calls.count("cuGraphLaunch") == 1
    assert not {"cuGraphCreate", "cuMemAlloc_v2", "cuLaunchKernel"}.intersection(cuda.calls)


def test_sizes_of_0_and_1_have_plans_of_their_own():
    assert plans(check(spec("y = x * 2 + sum(x)"), [(0,), (1,), (2,), (4,), (1,)], device="cpu")) == 3


def test_bits_do_not_depend_on_the_sizes_that_came_before():
    written, x = spec("y = sum(exp(x / 3))"), sample(700)
    results = []
    for before in ([], [1000, 257], [3, 5000]):
        pipeline = dynfuse.compile(written, device="cpu")
        for length in before:
            pipeline.run({"x": sample(length)})
        results.append(pipeline.run({"x": x})["y"].tobytes())
    assert len(set(results)) == 1


def test_a_question_about_one_shape_does_not_narrow_the_ranges_of_another():
    pipeline = dynfuse.compile(spec("y = x + z", tensors={"z": {"dtype": "f32"}}), device="cpu")
    assert_array_equal(pipeline.run({"x": sample(7), "z": sample(7)})["y"], 2 * sample(7))
    assert pipeline._resolver.resolve({"x": sample(7), "z": sample(1)}).ranged.has_sizes


def test_an_operator_of_the_prepare_stage_is_named_for_its_exact_sizes():
    pipeline = check(
        spec("y = x + cumsum(arange(stop=$n, dtype=f32), stage=prepare)"), [(6,), (9,)], device="cpu"
    )
    assert pipeline._resolver.resolve({"x": sample(9)}).ranges.narrowed_by == {"n": ("cumsum",)}


def test_memory_is_level_over_many_sizes(monkeypatch):
    pipeline = dynfuse.compile(spec("h = cumsum(x)", "y = h / max(abs(h))"), device="cpu")
    pipeline.run({"x": sample(1024)})
    monkeypatch.setattr(OpenClLauncher, "allocate", lambda *_: pytest.fail("a smaller size took more memory"))
    for length in range(257, 1024, 13):
        totals = np.cumsum(x := sample(length))
        assert_allclose(pipeline.run({"x": x})["y"], totals / abs(totals).max(), rtol=1e-6)


def test_a_size_that_the_graph_refuses_is_named_and_the_pipeline_goes_on():
    written = spec("y = max_pool1d(x, kernel=7)", shape=(1, "$n", 2))
    pipeline = check(written, [(1, 9, 2)], device="cpu")
    with pytest.raises(SpecError, match=r"max_pool1d.*\b6\b"):
        pipeline.run({"x": sample(1, 6, 2)})
    assert pipeline.run({"x": sample(1, 16, 2)})["y"].shape[0] == 1


def test_sizes_that_must_be_equal_or_multiples_still_share_a_plan():
    other = {"z": {"shape": ["$m"], "dtype": "f32"}}
    written = spec("y = reshape(x + z, shape=[-1, 4])", params={"n": None, "m": None}, tensors=other)
    pipeline = dynfuse.compile(written, device="cpu")
    for length in (24, 60, 32):
        assert_array_equal(
            pipeline.run({"x": sample(length), "z": sample(length)})["y"].ravel(), 2 * sample(length)
        )
    with pytest.raises(SpecError, match="cannot reshape"):
        pipeline.run({"x": sample(30), "z": sample(30)})
    with pytest.raises(SpecError, match="cannot broadcast"):
        pipeline.run({"x": sample(24), "z": sample(28)})
    assert plans(pipeline) == 1


def test_what_needs_a_size_when_compiling_gets_a_plan_for_each():
    twice = {"twice": {"inputs": ["x"], "operators": ["y = 2 * x"], "output": "y"}}
    assert plans(check(spec("y = twice(x, repeat=$n)", blocks=twice), [(5,), (6,), (5,)], device="cpu")) == 2


def test_data_and_constants_follow_the_real_size():
    given = {
        "w": {"shape": [], "constant": True, "data": {"fill": "$n * 2"}},
        "v": {"shape": ["$n - 1"], "data": {"fill": "$n"}},
    }
    pipeline = dynfuse.compile(spec("y = x[1:] + w + v", tensors=given), device="cpu")
    for length in (5, 9, 5):
        assert_array_equal(pipeline.run({"x": sample(length)})["y"], sample(length)[1:] + 3 * length)


def test_a_param_at_its_default_keeps_the_plan_that_compiling_made():
    pipeline = check(spec("y = -x", params={"n": 9}), [(9,)], device="cpu")
    assert plans(pipeline) == 1 and not pipeline._resolver.resolve({"x": sample(9)}).ranges.sizes


def test_a_default_size_is_built_only_once_it_is_asked_for():
    written = spec("y = -x", params={"n": 3})
    pipeline = dynfuse.compile(written, device="cpu")
    assert plans(pipeline) == 0
    assert_array_equal(pipeline.run({"x": sample(3)})["y"], -sample(3))
    assert plans(pipeline) == plans(dynfuse.compile(written, {"n": 3}, device="cpu")) == 1
    with pytest.raises(SpecError, match="out of range"):
        dynfuse.compile(spec("y = x[5]", params={"n": 3}), device="cpu")


def test_a_plan_for_a_range_comes_from_the_cache(monkeypatch):
    written = spec("y = x[::2] / sqrt($n)")
    check(written, [(20,)], device="cpu")
    monkeypatch.setattr(Planner, "__init__", lambda *_: pytest.fail("it was planned again"))
    check(written, [(33,), (64,)], device="cpu")


def test_a_state_keeps_its_value_while_other_sizes_change():
    states = {"total": {"shape": [], "next": "y"}, "rows": {"shape": ["$m"], "next": "doubled"}}
    written = spec(
        "y = total + sum(x) + sum(rows)", "doubled = 2 * rows", params={"n": None, "m": None}, tensors=states
    )
    loop = dynfuse.compile(written, device="cpu").loop({"x": sample(5), "rows": np.ones(6, np.float32)})
    total, rows = 0, np.ones(6, np.float32)
    for length, steps in zip((7, 16, 5, 40, 9, 7), itertools.cycle((1, 2, 3))):
        replaced = {"rows": (rows := np.ones(length + 1, np.float32))} if length == 9 else {}
        got = loop.run({"x": sample(length), **replaced}, steps=steps)
        for _ in range(steps):
            total, rows = total + sample(length).sum() + rows.sum(), 2 * rows
        assert got["total"] == total
        assert_array_equal(got["rows"], rows)


@pytest.mark.parametrize("dtype", ["i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f16"])
def test_a_size_is_an_operand_of_every_type(dtype, placement):
    written = spec("y = maximum(x, $n) + $n", tensors={"x": {"shape": ["$n"], "dtype": dtype}})
    pipeline = dynfuse.compile(written, **placement)
    for length in (20, 64, 100):  # twice the last wraps around in i8
        x = np.arange(40, 40 - length, -1).astype(DType(dtype).numpy)
        assert_array_equal(pipeline.run({"x": x})["y"], np.maximum(x, length) + length, strict=True)


def test_a_cpu_reads_a_masked_pair_of_bytes():
    tensors = {
        "x": {"shape": [2, 1, "$n", "$n"], "dtype": "u8"},
        "w": {"shape": [1, 1, 3, 1], "dtype": "u8", "data": {"fill": 2}},
    }
    written = spec("y = conv2d(x, w, stride=2, padding=same, dilation=2, layout=nchw)", tensors=tensors)
    x = np.arange(50, dtype=np.uint8).reshape(2, 1, 5, 5)
    got = dynfuse.compile(written, device="cpu").run({"x": x})["y"]
    assert_array_equal(got, dynfuse.run_reference(written, {"x": x})["y"], strict=True)
