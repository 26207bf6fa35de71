"""A call passes through AOTAutograd's wrappers only if they have work to do."""

import sys

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from tests.support.torch_models import compiled


def call_watched(fast, *inputs):
    """Its result, and whether a wrapper ran."""
    files = []
    sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
    try:
        result = fast(*inputs)
    finally:
        sys.setprofile(None)
    return result, any(each.endswith("runtime_wrappers.py") for each in files)


def in_place(x):
    return x.add_(1) * 2


def under_no_grad(x):
    with torch.no_grad():
        return torch.linalg.inv(x) * 2


def without_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return torch.linalg.inv(x) @ x


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_plain_call_has_no_wrappers(mode, device):
    layer = torch.nn.Linear(8, 4, device=device).requires_grad_(mode is not torch.enable_grad)
    fast = compiled(layer)
    with mode():
        fast(torch.randn(2, 3, 8, device=device))
        x = torch.randn(2, 3, 8, device=device)
        result, is_wrapped = call_watched(fast, x)
        torch.testing.assert_close(result, layer(x))
    assert not is_wrapped
    assert (result.requires_grad, result.is_inference()) == (False, mode is torch.inference_mode)


def test_a_products_result_is_made_in_its_shape_unless_it_is_shared():
    def shared(x, w):
        product = x @ w
        return product, product.view(2, 3, 4)

    x, w = torch.randn(6, 8), torch.randn(8, 4)
    alone = compiled(lambda x, w: (x @ w).view(2, 3, 4))(x, w)
    product, view = compiled(shared)(x, w)
    torch.testing.assert_close((alone, view), ((x @ w).view(2, 3, 4),) * 2)
    assert (alone._base, view.data_ptr()) == (None, product.data_ptr())


def test_a_mutated_input_gets_a_new_version():
    fast, x = compiled(in_place), torch.zeros(4)
    for calls in (1, 2):
        assert fast(x).tolist() == [2 * calls] * 4
        assert x._version >= calls


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_a_fallback_records_no_gradient_under_no_grad():
    assert not compiled(under_no_grad, strict=False)(torch.eye(3, requires_grad=True)).requires_grad


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_a_graph_runs_without_the_callers_autocast():
    fast, x = compiled(without_autocast, strict=False), 3 * torch.eye(3)
    with torch.autocast("cpu"):
        fast(x)
        result, is_wrapped = call_watched(fast, x)
    assert is_wrapped
    torch.testing.assert_close(result, torch.eye(3))


def test_a_subclass_is_unpacked_and_made_again():
    result = compiled(lambda x: x * 2)(TwoTensor(torch.ones(3), torch.zeros(3)))
    assert (result.a.tolist(), result.b.tolist()) == ([2] * 3, [0] * 3)


def test_a_change_of_the_grad_mode_outlasts_the_call():
    def function(x):
        torch.set_grad_enabled(False)
        return x * 2

    fast = compiled(function)
    for _ in range(2):
        with torch.enable_grad():
            fast(torch.ones(3))
            assert not torch.is_grad_enabled()
