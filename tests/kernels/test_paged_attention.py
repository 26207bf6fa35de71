"""Attention reads a cache's pages where they are, and a query's bits depend only on what it sees."""

import numpy as np
import pytest

import dynfuse
from dynfuse.errors import DynfuseError
from dynfuse.target import TargetName
from tests.support.kernels import assert_close, run_kernels
from tests.support.specs import load

PAGE, PAGES, POOL, KEY_HEADS, HEADS, DIM = 32, 16, 80, 2, 6, 32


def paged_spec(length, layers=1, window=None, rows=None):
    """Without `rows`, one plan serves up to five."""
    pool = {"shape": [POOL, PAGE, KEY_HEADS, DIM], "dtype": "f16"}
    tensors = {
        "x0": {"shape": ["$rows", HEADS, length, DIM], "dtype": "f16"},
        "pages": {"shape": ["$rows", PAGES], "dtype": "i32"},
        "starts": {"shape": ["$rows"], "dtype": "i64"},
        f"x{layers}": {"memory": "core"},
    }
    own = f"transpose(reshape({{}}[pages], shape=[$rows, -1, {KEY_HEADS}, {DIM}]), perm=[0, 2, 1, 3])".format
    operators = [
        f"x{i + 1} = attention(x{i}, {own(f'k{i}')}, {own(f'v{i}')}, offset=starts, window={window})"
        for i in range(layers)
    ]
    tensors |= {f"{name}{i}": pool for name in "kv" for i in range(layers)}
    sizes = {"params": {"rows": rows}} if rows else {"params": {"rows": 5}, "invariant": {"rows": 5}}
    return {"tensors": tensors, "operators": operators, **sizes}


def sequence(seed, start, length):
    """Its queries, and all its keys and values."""
    random = np.random.default_rng(seed)
    keys, values = random.standard_normal((2, start + length, KEY_HEADS, DIM)).astype("f2")
    return 4 * random.standard_normal((HEADS, length, DIM)).astype("f2"), keys, values


def batch_of(sequences, unwritten, seed=0):
    """Each sequence gets random pages, and all other slots hold `unwritten`."""
    pages = np.random.default_rng(seed).permutation(POOL).reshape(-1, PAGES)[: len(sequences)].astype("i4")
    pools = np.full((2, POOL * PAGE, KEY_HEADS, DIM), unwritten, "f2")
    for own, (_, keys, values) in zip(pages, sequences, strict=True):
        pools[:, (own[:, None] * PAGE + np.arange(PAGE)).ravel()[: len(keys)]] = keys, values
    k, v = pools.reshape(2, POOL, PAGE, KEY_HEADS, DIM)
    starts = np.array([len(keys) - queries.shape[1] for queries, keys, _ in sequences])
    return {
        "x0": np.stack([each[0] for each in sequences]),
        "k0": k,
        "v0": v,
        "pages": pages,
        "starts": starts,
    }


def attended(queries, keys, values, window=None):
    """One query at a time, so that no other value can reach it."""
    keys, values = (np.repeat(each.astype("f8"), HEADS // KEY_HEADS, 1) for each in (keys, values))
    result = np.empty(queries.shape)
    for query, end in enumerate(range(len(keys) - queries.shape[1] + 1, len(keys) + 1)):
        seen = slice(max(end - (window or end), 0), end)
        weights = np.exp(np.einsum("hd,khd->hk", queries[:, query], keys[seen]) / DIM**0.5)
        result[:, query] = np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), values[seen])
    return result


@pytest.mark.parametrize("target", TargetName)
@pytest.mark.parametrize("length", [1, PAGE])
def test_no_page_is_copied_and_all_layers_share_one_check(length, target):
    kernels = run_kernels(load(paged_spec(length, layers=3, rows=4)), target)
    assert [kernel.schedule.family for kernel in kernels] == ["map", *["attention"] * 3]
    assert kernels[0].bytes_moved == 2 * 4 * PAGES * 4


@pytest.mark.parametrize("length", [1, PAGE])
def test_a_row_has_the_same_bits_in_any_batch_and_any_pages(length, placement):
    pipeline = dynfuse.compile(paged_spec(length), **placement)
    own, *others = (sequence(seed, start, length) for seed, start in enumerate([288, 0, 448, 32, 96]))
    (alone,) = pipeline.run(batch_of([own], 0))["x1"]
    assert_close({"y": alone}, {"y": attended(*own)}, 1e-2)
    for seed, (count, place, unwritten) in enumerate([(4, 3, np.nan), (1, 0, -np.inf), (2, 1, 60000)], 1):
        rows = [*others[:place], own, *others[place:count]]
        assert pipeline.run(batch_of(rows, unwritten, seed))["x1"][place].tobytes() == alone.tobytes()


def test_later_tokens_of_a_row_leave_the_earlier_ones_alone(placement):
    pipeline = dynfuse.compile(paged_spec(PAGE), **placement)
    queries, keys, values = own = sequence(0, 5 * PAGE + 20, PAGE)
    (before,) = pipeline.run(batch_of([own], 0))["x1"]
    values[-11, 0, 3], values[-9, 1, 0], values[-5, 0, 3] = np.inf, np.nan, -np.inf
    queries[:, -11:] *= -0.5
    (after,) = pipeline.run(batch_of([own], 0))["x1"]
    assert after[:, :21].tobytes() == before[:, :21].tobytes()
    assert_close({"y": after}, {"y": attended(queries, keys, values)}, 1e-2)


@pytest.mark.parametrize("length", [1, PAGE])
def test_the_pages_before_a_window_are_not_read(length, placement):
    rows = [sequence(seed, start, length) for seed, start in enumerate([416, 0])]
    wanted = np.stack([attended(*each, window=150) for each in rows])
    rows[0][2][:256] = np.nan
    got = dynfuse.compile(paged_spec(length, window=150, rows=2), **placement).run(batch_of(rows, np.nan))
    assert_close(got, {"x1": wanted}, 1e-2)


def test_a_bad_page_is_an_error_even_if_no_query_sees_it(placement):
    inputs = batch_of([sequence(0, 3, 1)], 0)
    inputs["pages"][0, -1] = POOL
    with pytest.raises(DynfuseError, match=f"out of range for an axis of size {POOL}"):
        dynfuse.compile(paged_spec(1), **placement).run(inputs)
