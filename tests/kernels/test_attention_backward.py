"""Attention's gradient as a whole. tests/support/family_cases.py has the edges of each of its kernels."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import dynfuse
from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import DType
from tests.support.kernels import assert_close, reference_values, run, run_kernels, spec_of
from tests.support.operator_cases import sample
from tests.support.sized import check_range
from tests.support.specs import load

CPU = {"device": "cpu", "target": "cpu"}
#: Ways to cut one projection into heads.
SPLITS = {
    "heads": [
        "q, k, v = split(transpose(reshape(x, shape=[2, 256, 6, 64]), perm=[0, 2, 1, 3]), parts=3, axis=1)"
    ],
    "columns": [
        "of_q, of_k, of_v = split(x, parts=3, axis=-1)",
        *(f"{x} = transpose(reshape(of_{x}, shape=[2, 256, 2, 64]), perm=[0, 2, 1, 3])" for x in "qkv"),
    ],
}


def packed(split):
    """The projection's gradient has two readers, as a layer's weights and its bias are."""
    return spec_of(
        "x: f16[2, 256, 384]; g: f16[2, 2, 256, 64]; w: f16[384, 64]",
        *SPLITS[split],
        "dx = grad(sum(attention(q, k, v, causal=true) * g), x)",
        "y = dx @ w",
        "total = sum(dx, axis=[0, 1])",
        outputs="y total",
    )


def attention_passes(kernels):
    passes = (each.schedule.details.split()[0] for each in kernels if each.schedule.family == "attention")
    return sorted(each if each in ("dq", "dkv") else "forward" for each in passes)


@pytest.mark.parametrize("target", ["cpu", "wgmma"])
@pytest.mark.parametrize("split", SPLITS)
def test_one_forward_pass_serves_and_the_gradients_are_stored_straight_into_the_whole(split, target):
    kernels = run_kernels(packed(split), target)
    assert attention_passes(kernels) == ["dkv", "dq", "forward"]
    (whole,) = {
        name for each in kernels if attention_passes([each]) in (["dq"], ["dkv"]) for name in each.results
    }
    assert whole in next(each for each in kernels if "y" in each.results).arguments


@pytest.mark.parametrize("split", SPLITS)
def test_the_gradient_of_a_packed_projection_is_right(split):
    spec = packed(split)
    assert_close(run(spec, CPU)[1], reference_values(spec), 1e-2)


def test_a_gradient_that_nothing_reads_has_no_kernel():
    spec = spec_of("q: f16[1, 1, 40, 16]; k: f16[1, 1, 40, 16]", "y = grad(sum(attention(q, k, k) ** 2), q)")
    assert attention_passes(run_kernels(spec)) == ["dq", "forward"]


def test_few_shared_heads_get_work_groups_for_each_head_of_the_queries():
    spec = spec_of(
        "q: f32[1, 3, 512, 4]; k: f32[1, 1, 64, 4]; v: f32[1, 1, 64, 4]",
        "y, dv = grad(sum(attention(q, k, v) * q), k, v)",
        outputs="y dv",
    )
    plan, results = run(spec, CPU)
    assert [each.launches[0].groups for each in plan.kernels if "dkv" in each.schedule.details] == [3]
    assert_close(results, reference_values(spec), 1e-4)


def test_one_plan_serves_whole_ranges(placement):
    """The first queries may see no key, and the last keys' tile may be nearly empty."""
    plan = check_range(
        "q: f16[$b, 4, $n, 16]; k: f16[$b, 2, $m, 16]; v: f16[$b, 2, $m, 16]; g: f16[$b, 4, $n, 16]",
        "y, dk, dv = grad(sum(attention(q, k, v, causal=end) * g), q, k, v)",
        bounds={"b": (2, 3), "n": (33, 70), "m": (2, 130)},
        placement=placement,
        rtol=1e-2,
        outputs="y dk dv",
    )
    assert attention_passes(plan.kernels) == ["dkv", "dq", "forward"]


def test_the_unused_end_of_a_cache_reaches_no_gradient():
    q, k, v = (sample(1, 1, length, 8, seed=seed) for seed, length in enumerate((3, 20, 20)))
    spec = {
        "tensors": {name: {"shape": list(x.shape)} for name, x in zip("qkv", (q, k, v), strict=True)}
        | {name: {"memory": "core"} for name in ("dq", "dk", "dv")},
        "operators": ["dq, dk, dv = grad(sum(attention(q, k, v, offset=4) * q), q, k, v)"],
    }
    wanted = dynfuse.run_reference(spec, {"q": q, "k": k, "v": v})
    spoilt = {"q": q} | {
        name: np.where(np.arange(20)[:, None] < 7, x, np.nan) for name, x in (("k", k), ("v", v))
    }
    assert_close(dynfuse.run_reference(spec, spoilt), wanted, 1e-6)
    assert_close(dynfuse.compile(spec, **CPU).run(spoilt), wanted, 1e-4)


def hidden_rows(dtype, names="qkv", formula="attention(q, k, v, m)"):
    """A spec, its inputs and PyTorch's gradients. The mask adds one number to all of a query's scores."""
    fills = np.array([0, -1e4, -1e7, -1e8, -1e9, 1e9, -1e20, ml_dtypes.finfo(dtype.numpy).min], float)
    # Eighths have exact products and sums, so every kernel rounds the scores alike.
    lengths = {"q": len(fills), "k": 21, "v": 21, "g": len(fills)}
    arrays = {name: np.round(sample(1, 1, size, 4, seed=name) * 8) / 8 for name, size in lengths.items()}
    arrays["m"] = np.tile(fills[:, None], 21)
    spec = {
        "tensors": {name: {"shape": list(x.shape), "dtype": dtype.value} for name, x in arrays.items()}
        | {f"d{name}": {"memory": "core"} for name in names},
        "operators": [f"dq, dk, dv, dm = grad(sum(({formula}) * g), q, k, v, m)"],
    }
    given = {name: torch.tensor(x, dtype=getattr(torch, dtype.numpy.name)) for name, x in arrays.items()}
    with sdpa_kernel(SDPBackend.MATH):
        y = functional.scaled_dot_product_attention(*(given[name].requires_grad_() for name in "qkvm"))
    y.backward(given["g"])
    inputs = {name: x.astype(dtype.numpy) for name, x in arrays.items()}
    return spec, inputs, {f"d{name}": given[name].grad.double().numpy() for name in names}


def test_a_row_that_a_finite_mask_hides_has_the_gradient_of_the_forward_pass(placement):
    dtype = DType.BF16 if "mma" in placement["target"] else DType.F32
    spec, inputs, wanted = hidden_rows(dtype)
    assert_close(dynfuse.compile(spec, **placement).run(inputs), wanted, dtype.tolerance)


def test_such_a_row_has_it_in_f64_whose_scores_are_stored_and_in_the_reference():
    spec, inputs, wanted = hidden_rows(DType.F64, "qkvm")
    assert_close(dynfuse.compile(spec, **CPU).run(inputs), wanted, 1e-6)
    assert_close(dynfuse.run_reference(spec, inputs), wanted, 1e-6)


def test_attention_in_parts_gets_the_same_kernels():
    formula = "softmax(matmul(q, k, transpose_b=true) / 2 + m) @ v"
    spec, inputs, wanted = hidden_rows(DType.F32, formula=formula)
    assert attention_passes(run_kernels(load(spec))) == ["dkv", "dq", "forward", "forward"]
    assert_close(dynfuse.compile(spec, **CPU).run(inputs), wanted, 1e-4)


def test_a_log_sum_exp_of_another_shape_is_refused():
    with pytest.raises(SpecError, match=r"lse must be shaped \[1, 2, 5\], but is \[1, 2, 8\]"):
        spec_of("q: f32[1, 2, 5, 4]; lse: f32[1, 2, 8]", "y, dk, dv = attention_backward(q, q, q, q, lse, q)")
