"""One plan serves whole ranges of an attention's sizes, and of a skinny product's vectors."""

import itertools

import numpy as np
import pytest

from dynfuse.graph import Stage
from dynfuse.target import TargetName, typical_target
from tests.support.clang import CLANG, run_clang
from tests.support.sized import check_range, ranged_plan, sized_spec


def operands(batch, heads, key_heads, queries, keys, dim=32):
    return f"q: f16[{batch}, {heads}, {queries}, {dim}]; " + "; ".join(
        f"{name}: f16[{batch}, {key_heads}, {keys}, {dim}]" for name in "kv"
    )


#: By name: declarations, a formula, and the bounds of the sizes.
CASES = {
    "padded-batch": (
        operands("$b", 2, 2, "$n", "$n") + "; mask: f16[$b, 1, 1, $n]",
        "y = transpose(attention(q, k, v, mask), perm=[0, 2, 1, 3])",
        {"b": (2, 3), "n": (17, 130)},
    ),
    # The first queries may see no key.
    "causal": (
        operands(1, "$h", 1, "$n", "$m", 20),
        "y = attention(q, k, v, causal=end)",
        {"h": (2, 3), "n": (9, 100), "m": (2, 128)},
    ),
    # With few keys, most splits are empty.
    "growing-cache": (
        operands("$b", 2, 1, "$n", "$m", 16),
        "y, lse = attention(q, k, v, causal=end, logsumexp=true)",
        {"b": (2, 3), "n": (2, 4), "m": (2, 1600)},
    ),
    "offsets": (
        operands("$b", 4, 2, 1, "$m") + "; p: i32[$b]",
        "y = attention(q, k, v, offset=p * 40)",
        {"b": (2, 3), "m": (65, 600)},
    ),
}


def spec_for(name):
    declarations, formula, bounds = CASES[name]
    return sized_spec(declarations, formula, bounds=bounds, outputs=outputs_of(formula))


def outputs_of(formula):
    return formula.partition(" =")[0].replace(",", "")


def run_kernels(spec, target):
    return ranged_plan(spec, typical_target(TargetName(target))).stage_kernels(Stage.RUN)


@pytest.mark.parametrize("name", CASES)
def test_attention_is_right_throughout_its_ranges(name, placement):
    declarations, formula, bounds = CASES[name]
    check_range(
        declarations, formula, bounds=bounds, placement=placement, rtol=5e-3, outputs=outputs_of(formula)
    )


@pytest.mark.skipif(not CLANG, reason="needs clang")
@pytest.mark.parametrize("target", ["mma", "wgmma"])
def test_tensor_cores_take_it_and_its_sources_parse(target, tmp_path):
    kernels = [kernel for name in CASES for kernel in run_kernels(spec_for(name), target)]
    assert {kernel.schedule.details.split()[0] for kernel in kernels} == {target, "decode"}
    assert run_clang(tmp_path, [kernel.source for kernel in kernels], "-fsyntax-only").stderr == ""


def test_heads_that_share_a_cache_read_it_once_and_split_it():
    spec = sized_spec(operands(1, 32, 8, 1, "$m", 64), "y = attention(q, k, v)", bounds={"m": (1025, 4096)})
    (kernel,) = run_kernels(spec, "wgmma")
    assert kernel.schedule.splits > 1 and kernel.launches[0].groups == 8 * kernel.schedule.splits


@pytest.mark.parametrize("causal", ["start", "end"])
def test_flops_count_the_pairs_that_are_seen_at_the_real_size(causal):
    def spec_at(queries, keys):
        return sized_spec(
            operands(1, 1, 1, "$n", "$m"),
            f"y = attention(q, k, v, causal={causal})",
            bounds={"n": (2, 16), "m": (2, 16)},
            values={"n": queries, "m": keys},
        )

    (kernel,) = run_kernels(spec_at(2, 2), "cpu")
    for queries, keys in itertools.product((2, 7, 16), repeat=2):
        pairs = np.tri(queries, keys, keys - queries if causal == "end" else 0).sum()
        assert spec_at(queries, keys).ranges.real(kernel.flops) == 4 * 32 * pairs


def test_layers_share_one_search_for_the_keys_that_a_mask_of_run_time_size_hides():
    plan = check_range(
        operands(1, 1, 1, "$n", "$n", 16),
        "i = arange(stop=$n)",
        "mask = reshape(i, shape=[-1, 1]) >= i",
        "y = attention(attention(q, k, v, mask), k, v, mask)",
        bounds={"n": (200, 520)},
        placement={"device": "cpu", "target": "cpu"},
        rtol=5e-3,
    )
    families = [kernel.schedule.family for kernel in plan.stage_kernels(Stage.RUN)]
    assert (families.count("scan"), families.count("attention")) == (1, 2)


def test_a_run_time_batch_of_a_few_vectors_is_one_skinny_kernel(placement):
    plan = check_range(
        "x: f32[$b, 96]; const g: f32[96]; const u: f32[43, 96]; const v: f32[43, 96]",
        "a = rms_norm(x, g)",
        "y = silu(linear(a, quantized(u))) * linear(a, quantized(v))",
        bounds={"b": (2, 4)},
        placement=placement,
    )
    (kernel,) = plan.stage_kernels(Stage.RUN)
    assert "skinny" in kernel.schedule.details


@pytest.mark.parametrize("target", TargetName)
def test_one_token_stays_skinny_beside_a_cache_of_run_time_length(target):
    spec = sized_spec(
        "x: f16[1, 128]; const w: f16[64, 128]; cache: f16[1, 2, $n, 32]",
        "y = concat(cache, reshape(linear(rms_norm(x), w), shape=[1, 2, 1, 32]), axis=2)",
        bounds={"n": (17, 64)},
    )
    assert any("skinny" in kernel.schedule.details for kernel in run_kernels(spec, target))


@pytest.mark.parametrize("declarations", ["x: f16[1, 128]; w: f16[$n, 128]", "x: f16[1, $n]; w: f16[64, $n]"])
def test_a_matrix_of_run_time_size_is_left_to_other_kernels(declarations):
    kernels = run_kernels(sized_spec(declarations, "y = linear(x, w)", bounds={"n": (2, 64)}), "portable")
    assert not any("skinny" in kernel.schedule.details for kernel in kernels)
