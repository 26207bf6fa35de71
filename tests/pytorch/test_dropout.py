"""PyTorch draws random numbers ahead of a segment, and a seed gives what it gives in eager mode."""

import pytest
import torch
from torch.nn import functional

from tests.support.torch_models import assert_matches, compiled


def seeded(function, x):
    """The result, its gradient, and a later draw."""
    torch.manual_seed(1)
    y = function(x)
    gradient = torch.autograd.grad(y.square().sum(), x) if x.requires_grad else None
    return y, gradient, torch.rand(4, device=x.device)


def layers(x):
    x = functional.dropout(x.sin(), 0.25)
    x = functional.dropout2d(x * 3, 0.5)
    return functional.dropout(x.abs()[1:, :, :, 1:], 0.1) * 2


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("dtype", "order"), [(torch.float32, torch.contiguous_format), (torch.bfloat16, torch.channels_last)]
)
def test_dropout_leaves_the_graph_whole(dtype, order, needs_gradient, device, segments):
    x = torch.randn(3, 6, 5, 4, device=device).to(dtype, memory_format=order).requires_grad_(needs_gradient)
    assert_matches(seeded(compiled(layers), x), seeded(layers, x))
    assert len(segments) == 1 + needs_gradient


def test_dropout_of_sizes_that_change(device, segments):
    def function(x):
        return functional.dropout(torch.cat([x.sin(), x]).flatten(), 0.3).exp()

    fast = compiled(function, dynamic=True)
    for rows in (6, 7):
        x = torch.randn(rows, 9, device=device, requires_grad=True)
        assert_matches(seeded(fast, x), seeded(function, x))
    assert len(segments) == 4 and len(set(segments)) == 2


def test_other_draws_are_a_fallback_and_two_alike_stay_two(device, segments):
    def function(x):
        return (x := x.sin()) * torch.randn_like(x) + x.exp() * torch.randn_like(x)

    x = torch.randn(40, device=device, requires_grad=True)
    with pytest.warns(UserWarning, match="dynfuse cannot run aten.randn_like"):
        assert_matches(seeded(compiled(function, strict=False), x), seeded(function, x))
    assert len(segments) == 2
