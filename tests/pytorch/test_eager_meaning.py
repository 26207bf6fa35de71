"""Where a small difference from eager mode would change a result by much: indices, rounding and strides."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from dynfuse.runtime import Workload
from tests.support.torch_models import assert_matches, compiled

REFUSING = {
    "cross_entropy": functional.cross_entropy,
    "multi_margin_loss": functional.multi_margin_loss,
    "one_hot": lambda x, at: functional.one_hot(at, 5),
    "index_select": lambda x, at: x.index_select(1, at),
    "gather": lambda x, at: x.gather(1, at[:, None]),
    "scatter": lambda x, at: x.scatter(1, at[:, None], 1.0),
    "scatter_reduce": lambda x, at: x.scatter_reduce(1, at[:, None], x, "amax"),
    "index_add": lambda x, at: x.index_add(1, at, x[:, :3]),
    "index_copy": lambda x, at: x.index_copy(1, at, x[:, :3]),
    "max_unpool": lambda x, at: functional.max_unpool1d(x[:, :3], at.expand(3, 3), 2, output_size=[5]),
}


@pytest.mark.parametrize("name", REFUSING)
def test_an_index_outside_the_axis_is_refused_at_either_end(name):
    function, x = REFUSING[name], torch.randn(3, 5)
    fast = compiled(lambda x, at: function(x, at))
    assert_matches(fast(x, torch.tensor([1, 4, 2])), function(x, torch.tensor([1, 4, 2])))
    for outside in (-1, 5):
        with pytest.raises(IndexError):
            fast(x, torch.tensor([outside, 1, 2]))


def test_negative_indices_that_pytorch_allows(device):
    def function(x, at):
        ignored = functional.cross_entropy(x, at, ignore_index=-1)
        return ignored, x[:, at], x.take(at), x.index_fill(1, at, 7), x.T.index_put([at], x[:, 0])

    inputs = torch.randn(3, 5, device=device), torch.tensor([1, -1, 2], device=device)
    assert_matches(compiled(function)(*inputs), function(*inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_value_has_its_stored_value_where_results_jump(dtype, device):
    def function(x):
        whole = (x / 3).floor(), (x * 1.7 + 0.3).round(), (x / 7).float().ceil(), (x * 0.3).long()
        ranked = (x / 3 + 2000).argmax(1), (x / 3 + 2000).sort(stable=True).indices
        return whole, ranked, (x / 3 * 3).T == x.T, (x * 1.1) % 2, (x * 300).isinf()

    x = torch.linspace(-250, 250, 4096, device=device).view(64, 64).to(dtype)
    # On a GPU, eager mode divides by a number with its reciprocal.
    wanted = function(x.cpu())
    torch.testing.assert_close(compiled(function)(x), wanted, rtol=0, atol=0, check_device=False)


def test_a_peak_equals_its_element_in_another_graph(device):
    x = torch.randn(64, 33, dtype=torch.bfloat16, device=device)
    peaks = compiled(lambda x: (x * 1.3 + 0.1).amax(1, keepdim=True))(x)
    assert compiled(lambda x, peaks: x * 1.3 + 0.1 == peaks)(x, peaks).any(1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("peak", [lambda y: y.amax(1), lambda y: y.norm(torch.inf), torch.min])
def test_the_gradient_of_a_peak_after_a_checkpoint(peak, dtype, device):
    def function(x, w):
        return peak(checkpoint(lambda x: (x @ w).sin() / 3.3, x, use_reentrant=False)).sum()

    x, w = (torch.randint(-3, 4, (9, 9), device=device).to(dtype) / 4 for _ in range(2))
    x.requires_grad_()
    assert_matches(*(torch.autograd.grad(each(x, w), x) for each in (compiled(function), function)))


def with_gaps(x):
    return torch.empty_strided((4, 3), (8, 2), device=x.device).copy_(x * 2)


def assigned(x):
    y = with_gaps(x)
    y[1], y[:, 1:] = x[0], 5
    y.diagonal().zero_()
    return y


WITH_GAPS = {
    "filled": with_gaps,
    "assigned": assigned,
    "changed": lambda x: x.new_empty_strided((4, 3), (1, 9)).fill_(1).add_(x),
    "viewed": lambda x: with_gaps(x).T[1:],
    "scattered": lambda x: x[::2].select_scatter(x[1] * 2, 0, 1).diagonal_scatter(x[0, :2]),
}


@pytest.mark.parametrize("name", WITH_GAPS)
def test_a_result_keeps_its_gaps(name, device):
    function, x = WITH_GAPS[name], torch.randn(4, 3, device=device)
    assert_matches(compiled(function)(x), function(x))


def test_a_result_whose_size_comes_from_data_has_its_strides():
    def function(x, ends):
        return [each.clone() for each in x.tensor_split(ends, 1)]

    inputs = torch.randn(5, 7, 3), torch.tensor([2, 4])
    assert_matches(compiled(function)(*inputs), function(*inputs))


def test_code_grows_no_faster_than_the_number_of_assignments(monkeypatch):
    def recurrence(x):
        y = x.clone()
        for row in range(1, len(x)):
            y[row, :4] += y[row - 1, 4:]
            y[row] *= y[row - 1].cos()
        return y

    lengths, build = [], Workload.__init__

    def recording(self, device, plan, *rest):
        lengths.append(sum(len(kernel.source) for kernel in plan.kernels))
        build(self, device, plan, *rest)

    monkeypatch.setattr(Workload, "__init__", recording)
    for rows in (12, 24):
        x = torch.randn(rows, 8)
        assert_matches(compiled(recurrence, dynamic=False)(x), recurrence(x))
    assert lengths[1] < 3 * lengths[0]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
@pytest.mark.parametrize("products", [False, True])
def test_convolutions_and_products_each_follow_their_own_tf32_setting(products, monkeypatch):
    def function(x, w):
        return functional.conv2d(x, w[..., None, None]), x.flatten(0, 2) @ w

    # TF32 has no room for the last bit of these.
    x, w = torch.full((4, 64, 64, 64), 1 + 2**-15, device="cuda"), torch.eye(64, device="cuda")
    fast = compiled(function)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", products)
    for convolutions in (False, True, False):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=convolutions):
            assert [bool((each == 1).all()) for each in fast(x, w)] == [convolutions, products]
