"""Attention skips the keys that a constant mask hides."""

import numpy as np
import pytest

import dynfuse
from tests.support.kernels import run_kernels, spec_of

LENGTH = 300
LOWEST = np.finfo(np.float16).min
SCORES = "matmul(q, k, transpose_b=true) * 0.25"
FORMULAS = {
    "operator": "attention(q, k, v, mask)",
    "added": f"softmax({SCORES} + mask) @ v",
    "filled": f"softmax(where(hidden, {int(LOWEST)}, {SCORES})) @ v",
}


def attended(formula, hidden, v, placement):
    q, k = np.random.default_rng(0).standard_normal((2, 1, 2, LENGTH, 16)).astype("f2")
    tensors = {name: {} for name in "qkvy"} | {"hidden": {"constant": True}, "mask": {"constant": True}}
    constants = {"hidden": hidden, "mask": np.where(hidden, LOWEST, 0).astype("f2")}
    spec = {"tensors": tensors, "operators": [f"y = {formula}"]}
    got = dynfuse.compile(spec, constants=constants, **placement).run({"q": q, "k": k, "v": v})["y"]
    scores = q.astype("f8") @ k.astype("f8").mT / 4
    scores = np.where(hidden, float(LOWEST) + scores * ("where" not in formula), scores)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return got, weights / weights.sum(-1, keepdims=True) @ np.nan_to_num(v.astype("f8"))


@pytest.mark.parametrize("name", FORMULAS)
def test_hidden_keys_are_never_read(name, placement):
    hidden = ~np.tri(LENGTH, dtype=bool) | (np.arange(LENGTH) >= 128)
    v = np.random.default_rng(1).standard_normal((1, 2, LENGTH, 16)).astype("f2")
    v[:, :, 128:] = np.nan
    np.testing.assert_allclose(*attended(FORMULAS[name], hidden, v, placement), atol=5e-3)


@pytest.mark.parametrize("name", FORMULAS)
def test_an_early_query_may_see_late_keys_or_be_wholly_masked(name, placement):
    hidden = np.tile(~np.tri(LENGTH, dtype=bool), (2, 1, 1))
    hidden[0, 3, -1], hidden[1, 5] = False, True
    v = np.random.default_rng(1).standard_normal((1, 2, LENGTH, 16)).astype("f2")
    np.testing.assert_allclose(*attended(FORMULAS[name], hidden, v, placement), atol=5e-3)


def test_a_mask_that_is_an_input_costs_no_further_kernel():
    declarations = "; ".join(f"{name}: f16[1, 2, 300, 16]" for name in "qkv") + "; mask: bool[300, 300]"
    assert len(run_kernels(spec_of(declarations, "y = attention(q, k, v, mask)"))) == 1


def test_a_softmax_that_shrinks_the_mask_hides_nothing():
    hidden, v = ~np.tri(LENGTH, dtype=bool), np.zeros((1, 2, LENGTH, 16), "f2")
    v[:, :, -1] = LENGTH
    got, _ = attended(f"softmax({SCORES} + mask, beta=1e-9) @ v", hidden, v, {"device": "cpu"})
    np.testing.assert_allclose(got, 1, atol=5e-3)
