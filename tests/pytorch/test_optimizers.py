"""A compiled optimiser's step, and other graphs that change their inputs."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

from tests.support.torch_models import assert_matches, compiled

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adamw": partial(optim.AdamW, lr=0.1),
}


@pytest.fixture
def copied(monkeypatch):
    """The shapes of the tensors that PyTorch copies back."""
    shapes, copy_all = [], torch._foreach_copy_

    def recording(targets, sources):
        shapes.extend(tuple(each.shape) for each in targets)
        copy_all(targets, sources)

    monkeypatch.setattr(torch, "_foreach_copy_", recording)
    return shapes


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_segment_that_works_in_place(name, foreach, device, segments, copied):
    model = nn.Conv2d(32, 64, 3).to(device, memory_format=torch.channels_last)
    twin = copy.deepcopy(model)
    ours, eager = (OPTIMIZERS[name](each.parameters(), foreach=foreach) for each in (model, twin))
    step = torch.compile(ours.step, backend="dynfuse", options={"strict": True})
    for _ in range(4):
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            own.grad = other.grad = torch.randn_like(own)
        segments.clear()
        step(), eager.step()
        assert_matches(list(model.parameters()), list(twin.parameters()))
        assert len(segments) == 1
    assert model.weight.shape not in copied  # Small tensors may be.


def test_clipping_by_the_norm_of_all_gradients(device):
    def clipped(gradients):
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        torch._foreach_mul_(gradients, (1 / norm).clamp(max=1))
        return norm

    ours = [torch.randn(3, 4, device=device), torch.randn(5, device=device)]
    eager = copy.deepcopy(ours)
    assert_matches([compiled(clipped)(ours), ours], [clipped(eager), eager])


def decay(x, y):
    x.mul_(0.5).add_(y)


def flip(x, y):
    x.copy_(x.flip(0) + y)


def swap(x, y):
    old = x.clone()
    x.copy_(y), y.copy_(old)


def read_before(x, y):
    total = x.sum(0)
    return x.add_(y), total


def replace(x, y):
    x.copy_(y * 2)


@pytest.mark.parametrize("view", [lambda x: x[:6], lambda x: x[:6, ::2], lambda x: x[1:].T])
@pytest.mark.parametrize("function", [decay, flip, swap, read_before, replace])
def test_a_changed_input_is_what_eager_mode_leaves(function, view, device):
    fast = compiled(function)
    for _ in range(2):
        ours = [torch.randn(7, 6002, device=device) for _ in range(2)]  # Large enough to be overwritten.
        eager = copy.deepcopy(ours)
        for _ in range(2):
            assert_matches([fast(*map(view, ours)), ours], [function(*map(view, eager)), eager])


@pytest.mark.parametrize("options", [{"dynamic": True}, {"tune": True}])
def test_an_input_is_changed_once_in_a_call(options, device):
    fast = compiled(decay, **options)
    for length in (20_000, 24_000, 20_000) if "dynamic" in options else (20_000,):
        x, y = torch.randn(length, device=device), torch.randn(length, device=device)
        wanted = x / 2 + y
        fast(x, y)
        assert_matches(x, wanted)


def test_autograd_notices_that_a_weight_was_overwritten(device):
    weight = torch.randn(1 << 15, device=device, requires_grad=True)
    loss = weight.square().sum()
    with torch.no_grad():
        compiled(decay)(weight, torch.ones_like(weight))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
