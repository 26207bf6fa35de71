"""Under `invariant`, a row has the same bits whatever the size of its batch."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dynfuse
from dynfuse.errors import SpecError
from dynfuse.experiments.store.flattened_spec import flatten_spec
from dynfuse.plan import Planner
from dynfuse.spec import Definition, read_document
from dynfuse.target import TargetName, typical_target

LAYERS = ("h = gelu(linear(rms_norm(x), up))", "y = log(softmax(cast(linear(h, down), to=f32)))")


def spec(*operators, most=40, width=64, hidden=512, dtype="f16", **keys):
    weight = {"dtype": dtype, "constant": True, "data": {"random": "normal", "std": hidden**-0.5}}
    tensors = {"x": {"shape": ["$rows", width], "dtype": dtype}, "y": {}}
    if not operators:
        tensors |= {"up": {"shape": [hidden, width], **weight}, "down": {"shape": [width, hidden], **weight}}
    keys = {"params": {"rows": None}, "invariant": {"rows": most}} | keys
    return {"tensors": tensors, "operators": list(operators or LAYERS), **keys}


def resolved(written, rows):
    return Definition(read_document(written), {"rows": rows}).resolve()


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_row_has_the_bits_that_it_has_alone(placement, dtype):
    most, width, hidden = (2048, 1024, 4096) if placement["device"] == "gpu" else (40, 64, 512)
    written = spec(most=most, width=width, hidden=hidden, dtype=dtype)
    x = np.random.default_rng(0).standard_normal((most, width))
    x = x.astype(ml_dtypes.bfloat16 if dtype == "bf16" else np.float32)
    pipeline = dynfuse.compile(written, **placement)
    whole = pipeline.run({"x": x})["y"]
    wanted = dynfuse.run_reference(written, {"x": x[:3]})["y"]
    assert_allclose(whole[:3], wanted, atol=(0.02 if dtype == "bf16" else 1e-5) * np.abs(wanted).max())
    for count in (1, 2, 5, 17, most // 16 + 1, most // 4 + 3, most // 2, most - 7):
        assert_array_equal(pipeline.run({"x": x[7 : 7 + count]})["y"], whole[7 : 7 + count], str(count))
    assert len(pipeline._engines.for_arrays()._by_graph) == 1


def test_tensor_cores_keep_tilings_for_few_rows_but_split_no_sum():
    def schedules(most):
        graph = resolved(spec(most=most, width=1024, hidden=8192, buckets={} if most else {"rows": [512]}), 9)
        kernels = Planner(graph.ranged.graph, typical_target(TargetName.WGMMA)).plan().kernels
        return [str(x.schedule) for kernel in kernels for x in kernel.forms if "wgmma" in str(x.schedule)]

    assert any("split" in each for each in schedules(None))
    assert len(schedules(512)) > 2
    assert not any("split" in each for each in schedules(512))


@pytest.mark.parametrize(
    ("written", "rows", "cause"),
    [
        (spec(), 41, "invariant: 'rows' must be from 1 to 40, not 41"),
        (spec(), 0, "invariant: 'rows' must be from 1 to 40, not 0"),
        (spec(most=0), 1, "invariant 'rows'"),
        (spec(invariant={"row": 4}), 1, "invariant: unknown param 'row'"),
        (spec(buckets={"rows": [8]}), 4, "can't be under 'buckets' too"),
        (spec("y = reshape(x, shape=[8, -1, 64])"), 8, "serves 'rows' from 1 to 40, because of y"),
    ],
)
def test_refusals(written, rows, cause):
    with pytest.raises(SpecError, match=cause):
        resolved(written, rows)


def test_a_lock_keeps_it():
    flat = flatten_spec(resolved(spec("y = x + 1"), 3))
    assert (flat["invariant"], flat.get("buckets")) == ({"rows": 40}, None)
    assert Definition(read_document(flat)).resolve().ranges.invariant == {"rows"}
