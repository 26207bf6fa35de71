"""The sizes and integers that Dynamo makes symbolic are run-time sizes."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional

from dynfuse.runtime import Workload
from dynfuse.torch.segments import resolver
from tests.support.torch_models import assert_matches, compiled


@pytest.fixture
def made(monkeypatch):
    """How many traces have begun, and how many plans have been built."""
    counts = Counter()

    def count(label, owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: counts.update([label]) or original(*given))

    count("traces", resolver, "specialise")
    count("plans", Workload, "__init__")
    return counts


def check(function, calls, **options):
    fast = compiled(function, dynamic=True, **options)
    with torch.no_grad():
        for arguments in calls:
            assert_matches(fast(*arguments), function(*arguments))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_range_of_sizes_is_traced_and_planned_once(freeze, made, device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1)).to(device)

    def function(x):
        y = model(x)
        return y[:, -1] + y.var(1), torch.cat([y[:, 1:], x], 1).mT / x.shape[1]

    shapes = [(2 + length % 3, length, 8) for length in (20, 17, 18, 19, 64, 33, 20, 50, 50, 17)]
    check(function, [[torch.randn(shape, device=device)] for shape in shapes], freeze=freeze)
    assert made == {"traces": 1, "plans": 1}


def test_photos_of_any_size_are_resized_by_one_plan(made, device):
    def function(photo):
        pixels = photo.permute(2, 0, 1).contiguous()[None] / 255
        pooled = functional.adaptive_avg_pool2d(pixels, (3, 5))
        return (functional.interpolate(pixels, (8, 8), mode="bilinear") - 0.5) / 0.25, pooled

    sizes = (30, 41), (63, 17), (21, 64)
    check(function, [[torch.randint(256, (*size, 3), dtype=torch.uint8, device=device)] for size in sizes])
    assert made == {"traces": 1, "plans": 1}


def test_integers_of_one_sign_share_a_plan(made, device):
    x = torch.randn(6, device=device)
    check(lambda x, n: x * (n / 3) + n % 7, [(x, n) for n in (2, 1000, 1 << 29, -2, -12345)])
    assert made == {"traces": 2, "plans": 2}


def test_integers_keep_all_their_bits(device):
    def function(x, n):
        return x + n, torch.full([2], n - 1, device=device), x.byte() + n, x.half() == n

    x = torch.tensor([0, 1, 2048], device=device)
    check(function, [(x, n) for n in (2049, 0, 1, -1, 2**24 + 1, 2**40 + 1, -(2**50) - 1, 2**62 + 1)])


def test_an_integer_indexes_from_either_end(device):
    def function(x, n):
        y = x.clone()
        y[n:] = 0
        return x[n] + 1, y

    check(function, [(torch.randn(size, 2, device=device), n) for size, n in [(9, 8), (12, 3), (9, -9)]])


def test_a_derived_size_of_1_is_squeezed(device):
    check(lambda x: x[::8].squeeze() * 2, [[torch.randn(size, device=device)] for size in (12, 7, 16)])


def test_a_result_is_the_same_whichever_sizes_came_before(device):
    inputs, results = [torch.randn(size, device=device) for size in (300, 1000, 70)], []
    for order in (inputs, inputs[::-1]):
        torch.compiler.reset()
        fast = compiled(lambda x: x.exp().sum(), dynamic=True)
        results.append({len(x): fast(x).item() for x in order})
    assert results[0] == results[1]


def test_the_tensors_of_a_cache_share_a_size(made, device):
    def function(query, cache):
        return sum(functional.scaled_dot_product_attention(query, *pair) for pair in cache)

    def draw(length):
        x = torch.randn(1, 2, length, 8, device=device)
        torch._dynamo.mark_dynamic(x, 2)
        return x

    fast, query = compiled(function), torch.randn(1, 2, 1, 8, device=device)
    for length in 20, 21, 50:
        cache = [(draw(length), draw(length)) for _ in range(2)]
        assert_matches(fast(query, cache), function(query, cache))
    assert made == {"traces": 1, "plans": 1}


def test_a_mask_that_hides_nothing_at_any_length_is_left_out(monkeypatch, device):
    def function(x):
        mask = torch.arange(x.shape[2], device=device)[:, None] >= 0
        return functional.scaled_dot_product_attention(x, x, x, mask.expand(-1, x.shape[2]))

    written, specialise = [], resolver.specialise
    monkeypatch.setattr(
        resolver, "specialise", lambda *given: written.append(specialise(*given)) or written[-1]
    )
    check(function, [[torch.randn(2, 3, 20, 8, device=device)]])
    assert "arange" not in "".join(written[0].traced.formulas)


def test_gradients_at_new_lengths_need_no_new_plan(made, device):
    model = nn.Sequential(nn.Linear(6, 8), nn.SiLU(), nn.Linear(8, 3)).to(device)
    fast = compiled(model, dynamic=True)
    for length in 20, 33, 17:
        x = torch.randn(2, length, 6, device=device)
        assert_matches(*(torch.autograd.grad(f(x).square().sum(), model.parameters()) for f in (fast, model)))
    assert made["plans"] == 2
