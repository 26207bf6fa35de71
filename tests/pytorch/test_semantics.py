"""What eager mode does beyond computing values: dtypes, layouts, aliases, mutation and gradients."""

import copy
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.torch_models import assert_matches, compiled


def check(function, *inputs):
    """Also compares the inputs afterwards. Copying them together keeps their aliases."""
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    assert_matches((compiled(function)(*ours), ours), (function(*theirs), theirs))


def test_type_promotion(device):
    def mixed(byte, flag, half, brain, whole, scale):
        arithmetic = byte + 200, byte * -3, flag + flag, flag * 2.5, whole / 2, half + brain, whole * half
        scalars = half * scale, half + scale.double(), byte + whole[0], half / 1e3 * 1e5, 2 ** whole.abs()
        selections = torch.where(flag, byte, 0.5), half.clamp(min=whole), torch.cat([flag, byte, half])
        return arithmetic, scalars, selections, half == 0.1, whole // -2, whole % 3, flag.sum(), whole.sin()

    half = torch.tensor([0.1, -2, 30, 0.5], dtype=torch.float16)
    byte, whole = (
        torch.tensor([0, 100, 200, 255], dtype=torch.uint8),
        torch.tensor([-7, 0, 3, 5], dtype=torch.int32),
    )
    check(mixed, *(x.to(device) for x in (byte, half > 0.3, half, half.bfloat16(), whole, torch.tensor(1e3))))


def test_special_values(device):
    def function(x, y):
        pairs = torch.atan2(x, y), torch.hypot(x, y), torch.fmax(x, y), x / y
        return pairs, x.sign(), x.trunc(), x**0.5, x.log2(), x.cummax(0), x.nanmedian(), x.clamp(-1, 1)

    x = torch.tensor([0.0, -0.0, 8, -2.5, torch.inf, -torch.inf, torch.nan], device=device)
    check(function, x[:, None].clone(), x)


def test_powers_of_the_base_have_whole_logarithms(device):
    twos = torch.tensor([2.0**power for power in range(-60, 60)], device=device)
    tens = torch.tensor([1, 10, 1e3, 1e6, 1e9], device=device)
    got = compiled(lambda: (twos.log2(), tens.log10()))()
    assert (got[0].tolist(), got[1].tolist()) == ([*range(-60, 60)], [0, 1, 3, 6, 9])


def test_logarithms_next_to_1_are_not_0(device):
    x = torch.tensor([1 - 2**-24, 1 + 2**-23], device=device)
    check(lambda x: (x.log2(), x.log10()), x)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1:, ::2, 1:],
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: x.flatten()[1:13].view(2, 2, 3),
        lambda x: x[:, :0],
    ],
)
def test_inputs_of_any_layout(view, device):
    check(lambda x: (x.sin() * 2, x.sum(0)), view(torch.randn(4, 5, 6, device=device)))


def test_channels_last_stays(device):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU()).to(device, memory_format=torch.channels_last)
    with torch.no_grad():
        check(model, torch.randn(2, 4, 6, 6, device=device).to(memory_format=torch.channels_last))


def test_results_alias_what_they_do_in_eager_mode(device):
    def function(x):
        y = x + 1
        return x.t(), y, y[1], y, x.clone(), y.clone()

    x = torch.zeros(2, 3, device=device)
    view, y, row, same, own, other = compiled(function)(x)
    view.add_(5)
    row.add_(1)
    assert (x.unique().tolist(), y[:, 0].tolist(), same is y) == ([5], [1, 2], True)
    assert (own.unique().tolist(), other.unique().tolist()) == ([0], [1])


def test_inputs_that_change_in_place(device):
    def function(x, y):
        before = x * 2
        x[1].add_(y[0])
        y.t()[::2] = 7
        x[x > 1] = 0
        return before + x + y

    check(function, *(torch.randn(3, 4, device=device) for _ in range(2)))


@pytest.mark.parametrize("views", [lambda x: (x, x), lambda x: (x[:5], x[2:7]), lambda x: (x[::2], x[4:])])
def test_aliased_inputs(views, device):
    def function(a, b):
        a.mul_(3)
        return a + b

    check(function, *views(torch.randn(8, device=device)))


def test_buffers_that_change_in_place(device):
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4)).to(device)
    twin = copy.deepcopy(model)
    fast = compiled(model)
    with torch.no_grad():
        for is_training in (True, True, False, True, False):
            x = torch.randn(3, 2, 4, 4, device=device)
            assert_matches(fast.train(is_training)(x), twin.train(is_training)(x))
    assert_matches(model.state_dict(), twin.state_dict())


def test_new_shapes_outnumber_dynamo_s_recompilations(device):
    model = nn.Linear(6, 3).to(device)
    fast = compiled(lambda x: (model(x).view(-1)[1:] / x.shape[0], x.shape[0] * 2))
    with torch.no_grad():
        for rows in (*range(1, 11), 3):
            x = torch.randn(rows, 6, device=device)
            assert_matches(fast(x), (model(x).view(-1)[1:] / rows, rows * 2))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_images_of_new_sizes_are_resized(mode, device):
    resize = nn.Upsample(scale_factor=1.7, mode=mode)
    fast = compiled(resize)
    for size in (5, 7), (6, 9):
        assert_matches(fast(x := torch.randn(1, 2, *size, device=device)), resize(x))


def test_numbers_that_change(device):
    x, fast = torch.randn(5, device=device), compiled(lambda x, count, scale: x[:count] * scale + count)
    for count, scale in [(2, 0.5), (3, -1.5), (4, 0.25), (3, 8.0)]:
        assert_matches(fast(x, count, scale), x[:count] * scale + count)


def test_results_outlive_later_calls(device):
    fast, inputs = compiled(lambda x: x * 2), [torch.full([64], float(n), device=device) for n in range(5)]
    kept = [fast(x) for x in inputs]
    assert_matches(kept, [x * 2 for x in inputs])


def test_threads_share_a_function(device):
    fast, results = compiled(lambda x: x.cumsum(0)), {}
    fast(torch.ones(999, device=device))

    def work(number):
        results[number] = {fast(torch.full([999], number, device=device))[-1].item() for _ in range(30)}

    threads = [threading.Thread(target=work, args=[float(number)]) for number in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert results == {number: {999 * number} for number in range(4)}


def test_autocast(device):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(device), torch.randn(3, 8, device=device)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        got, wanted = compiled(model)(x), model(x)
    assert got.dtype is wanted.dtype
    assert_matches(got.bfloat16(), wanted.bfloat16())


def test_a_shape_that_comes_from_data(device):
    def function(x):
        return (x[(x * 2 > 0).nonzero()[:, 0]] + 1).cumsum(0)

    with pytest.warns(UserWarning, match="aten.nonzero"):
        fast = compiled(function, strict=False)
        for _ in range(3):
            x = torch.randn(20, device=device)
            assert_matches(fast(x), function(x))


def test_a_branch_on_data(device):
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x * 2]) + 1

    with pytest.warns(UserWarning, match="cond"):
        fast = compiled(function, strict=False)
        for x in (torch.ones(3, device=device), -torch.ones(3, device=device)):
            assert_matches(fast(x), function(x))


def test_random_numbers_are_pytorch_s(device):
    def function(x):
        return (
            functional.dropout(x + torch.randn_like(x), 0.5) * torch.bernoulli(x / 2) + torch.rand(64).sum()
        )

    x = torch.ones(64, device=device)
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(1)
        got = compiled(function, strict=False)(x)
    torch.manual_seed(1)
    assert_matches(got, function(x))


def test_an_index_out_of_range_is_an_error():
    table = nn.Embedding(5, 3).requires_grad_(False)
    fast = compiled(table)
    for index in (5, -1):
        with pytest.raises(IndexError, match="out of range"):
            fast(torch.tensor([0, index]))
        assert_matches(fast(torch.tensor([0, 4])), table(torch.tensor([0, 4])))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.MaxPool2d(2)
        )
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)

    def forward(self, x, labels):
        return functional.cross_entropy(self.layer(self.images(x).flatten(2).mT).mean(1), labels)


def test_training(device):
    twins = [Mixed().to(device)]
    twins.append(copy.deepcopy(twins[0]))
    steps = [(compiled(twins[0]), twins[0]), (twins[1], twins[1])]
    for _ in range(2):
        images, labels, seen = torch.randn(2, 3, 8, 8, device=device), torch.tensor([1, 5], device=device), []
        for forward, model in steps:
            loss = forward(x := images.clone().requires_grad_(), labels)
            loss.backward()
            seen.append((loss, x.grad, torch.cat([each.grad.flatten() for each in model.parameters()])))
            torch.optim.SGD(model.parameters(), 0.1).step()
        assert_matches(*seen)


def test_gradients_need_no_fallback_for_dense_layers(device):
    model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.SiLU(), nn.Linear(7, 2)).to(device)
    x = torch.randn(4, 5, device=device)
    got, wanted = (
        torch.autograd.grad(f(x).square().sum(), model.parameters()) for f in (compiled(model), model)
    )
    assert_matches(got, wanted)
