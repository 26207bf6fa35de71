"""The forward and the backward graph are one segment each, and little is saved between them."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from dynfuse.torch.passes import pools
from tests.support.torch_models import assert_matches, compiled

aten = torch.ops.aten


def with_gradients(function, *inputs):
    result = function(*inputs)
    weights = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result)
    return result, torch.autograd.grad(result, [x for x in inputs if x.requires_grad], weights)


def assert_same_gradients(function, *inputs, eager=None, dynamic=None):
    """Whatever their strides, which differ among PyTorch's own kernels."""
    got, wanted = (with_gradients(each, *inputs) for each in (compiled(function, dynamic), eager or function))
    assert_matches(*([x.contiguous() for x in (y, *gradients)] for y, gradients in (got, wanted)))


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(function)(*inputs)
    return saved


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.qkv = nn.Embedding(40, 32), nn.LayerNorm(32), nn.Linear(32, 96)

    def forward(self, tokens):
        x = self.table(tokens) / 8
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return functional.linear(functional.gelu(x, approximate="tanh"), self.table.weight).flatten(0, 1)


def transformer():
    return Transformer(), torch.randint(40, (2, 12)), torch.randint(40, (24,))


def convolutional():
    layers = nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x, last = torch.randn(4, 3, 12, 12), torch.channels_last
    return model.to(memory_format=last), x.to(memory_format=last), torch.randint(8, (4,))


@pytest.mark.parametrize("make", [transformer, convolutional])
def test_a_step_under_autocast_is_two_segments(make, device, segments):
    model, x, labels = (each.to(device) for each in make())
    twin, seen = copy.deepcopy(model), []

    def loss(model):
        return functional.cross_entropy(model(x).float(), labels)

    for function, own in (compiled(loss), model), (loss, twin):
        with torch.autocast(device.type, torch.bfloat16):
            value = function(own)
        gradients = torch.autograd.grad(value, list(own.parameters()))
        seen.append([each.bfloat16() for each in (value, *gradients, *own.buffers())])
    assert_matches(*seen)
    assert len(segments) == 2


def flash(q, k, v, mask, is_causal):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=0.5)[0]


def efficient(q, k, v, mask, is_causal):
    return aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, 0.0, is_causal, scale=0.5)[0]


def cudnn(q, k, v, mask, is_causal):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, mask, True, 0.0, is_causal, scale=0.5)[0]


@pytest.mark.parametrize(
    ("kernel", "has_mask", "is_causal"),
    [(flash, False, True), (efficient, True, False), (efficient, False, True), (cudnn, True, False)],
)
def test_the_gradients_of_cuda_s_attention_operators(kernel, has_mask, is_causal, device, segments):
    """They are only traced, so a CPU can stand in. Flash attention's diagonal ends at the last key."""
    q, k, v = (torch.randn(2, 2, length, 16, device=device).half().requires_grad_() for length in (5, 8, 8))
    masks = [torch.randn(2, 2, 5, 8, device=device).half().requires_grad_(kernel is efficient)] * has_mask

    def written_out(q, k, v, mask=0):
        is_seen = torch.ones(5, 8, dtype=torch.bool, device=device).tril(3 if kernel is flash else 0)
        scores = (q.float() @ k.float().mT / 2 + mask).masked_fill(~is_seen & is_causal, -math.inf)
        return (scores.softmax(-1) @ v.float()).half()

    def function(q, k, v, mask=None):
        return kernel(q, k, v, mask, is_causal)

    assert_same_gradients(function, q, k, v, *masks, eager=written_out)
    assert len(segments) == 2


def test_a_row_that_a_finite_mask_hides_has_the_gradient_of_the_math_path(device):
    """PyTorch's fused kernels weigh each of its keys with 1."""
    q, k, v = (torch.randn(1, 2, 8, 8, device=device, requires_grad=True) for _ in range(3))
    mask = torch.randn(8, 8, device=device)
    mask[0], mask[1] = -1e9, torch.finfo(mask.dtype).min

    def written_out(q, k, v, mask):
        return (q @ k.mT / 8**0.5 + mask).softmax(-1) @ v

    def function(q, k, v, mask):
        return functional.scaled_dot_product_attention(q, k, v, mask)

    assert_same_gradients(function, q, k, v, mask, eager=written_out)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_trains_whichever_kernel_pytorch_would_choose(kernel, dynamic, segments):
    def function(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    inputs = [torch.randn(2, 3, 136, 64, device="cuda").bfloat16().requires_grad_() for _ in range(3)]
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        assert_same_gradients(function, *inputs, dynamic=dynamic)
    assert len(segments) == 2


def test_cuda_s_attention_at_lengths_that_change(device):
    def function(q):
        return flash(q, q, q, None, True) + efficient(q, q, q, None, True)

    def eager(q):
        return 2 * functional.scaled_dot_product_attention(q, q, q, is_causal=True, scale=0.5)

    for length in 20, 40:
        q = (torch.randn(1, 1, length, 8, device=device) / 2).half().requires_grad_()
        assert_same_gradients(function, q, eager=eager, dynamic=True)


def test_cudnn_s_batch_norm(device):
    x, *affine = (torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 3, 5, 5), 3, 3))
    ours, eager = ([torch.zeros(3, device=device), torch.ones(3, device=device)] for _ in range(2))
    assert_same_gradients(
        lambda *inputs: torch.cudnn_batch_norm(*inputs, *ours, True, 0.1, 1e-5)[0],
        *(x, *affine),
        eager=lambda x, *affine: functional.batch_norm(x, *eager, *affine, True),
    )
    assert_matches(ours, eager)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cross_entropy_saves_its_logits_as_they_were_computed(dtype, device):
    def loss(x, w, labels):
        logs = (x @ w).to(dtype).flatten(0, 1).log_softmax(1)
        return functional.nll_loss(logs.float(), labels, ignore_index=3)

    x, w = (torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in ((2, 3, 4), (4, 50)))
    labels = torch.arange(6, device=device)
    assert_matches(
        [each for each in saved_by(loss, x, w, labels) if each.numel() == 300], [(x @ w).flatten(0, 1)]
    )
    with pytest.raises(IndexError, match="label is out of range"):
        torch.compiler.reset()
        compiled(loss)(x, w, labels - 1)


def test_a_max_pool_saves_a_byte_for_each_window(device):
    def function(x):
        return functional.max_pool2d(x, 3, 2, 1)

    x = torch.randn(2, 3, 8, 8, device=device).round().requires_grad_()
    assert [(each.dtype, each.shape) for each in saved_by(function, x)] == [(torch.uint8, (2, 3, 4, 4))]
    assert_same_gradients(function, x)


def test_a_max_pool_s_taps_are_the_same_if_it_falls_back(device):
    x, window = torch.randn(2, 3, 9, 8, device=device), [[3, 2], [2, 1], [1, 0], [1, 2], True]
    y, (wanted,) = with_gradients(lambda x: functional.max_pool2d(x, *window), x.requires_grad_())
    pooled, taps = pools.max_pool_with_taps(x, window)
    g = torch.linspace(-1, 2, y.numel()).view(y.shape).to(y)
    assert_matches([pooled, pools.unpool(g, taps, x.shape, [0, 1, 2, 3], window)], [y, wanted])
    assert_matches(saved_by(lambda x: functional.max_pool2d(x, *window), x), [taps])


def test_a_network_with_its_channels_first_saves_them_last(device):
    first, second = (nn.Conv2d(4, 4, 3).to(device) for _ in range(2))

    def function(x):
        return second(first(x).relu())

    def with_a_fallback(x):
        return second((y := first(x) + 5).lgamma().view(-1).view(y.shape))

    x = torch.randn(2, 4, 7, 7, device=device, requires_grad=True)
    (image,) = (each for each in saved_by(function, x) if each.shape == (2, 4, 5, 5))
    assert image.is_contiguous(memory_format=torch.channels_last)
    assert_same_gradients(function, x)
    with pytest.warns(UserWarning, match="it runs in PyTorch"):
        got = with_gradients(compiled(with_a_fallback, strict=False), x)
    assert_matches(got, with_gradients(with_a_fallback, x))


def test_parts_of_a_tensor_are_saved_as_the_whole(device):
    def function(x, w):
        q, k = (x @ w).split(4, -1)
        return q.transpose(0, 1) @ k

    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 3), (3, 8)))
    assert all(each.is_contiguous() for each in saved_by(function, x, w))


@pytest.mark.parametrize("second", [slice(3, 6), slice(2, 5), slice(1, None, 2)])
def test_the_gradients_of_parts_are_added_where_they_overlap(second, device):
    x = torch.randn(6, 4, device=device, requires_grad=True)
    assert_same_gradients(lambda x: x[:3].sin() * x[second] + x[-1], x)


def test_what_was_computed_from_a_changed_buffer_is_not_computed_again(device):
    def function(x, buffer):
        y = (x * (buffer + 1)).sin()
        buffer.mul_(3)
        return y

    x = torch.randn(5, device=device, requires_grad=True)
    assert_matches(*(with_gradients(f, x, torch.ones_like(x)) for f in (compiled(function), function)))


def test_a_checkpoint_of_a_pool_and_a_loss(device):
    def loss(x, labels):
        return functional.cross_entropy(functional.max_pool2d(x.sin(), 2).flatten(1), labels)

    def function(*inputs):
        return checkpoint(loss, *inputs, use_reentrant=False)

    x, labels = torch.randn(3, 2, 4, 4, device=device, requires_grad=True), torch.arange(3, device=device)
    assert_same_gradients(function, x, labels)


def test_a_convolutional_step_at_sizes_that_change(device, segments):
    model = convolutional()[0].to(device)
    for batch, side in (5, 20), (6, 22):
        x = torch.randn(batch, 3, side, side, device=device, requires_grad=True)
        assert_same_gradients(model, x, dynamic=True)
    assert len(segments) == 4
