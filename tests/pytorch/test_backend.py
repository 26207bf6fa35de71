"""Options, fallbacks, and the specs that the backend writes."""

import gc
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import dynfuse
from dynfuse.ir.ranges import Ranges
from dynfuse.torch.arrays import to_numpy
from dynfuse.torch.segments import resolver
from dynfuse.torch.segments.specs import specialise
from tests.support.torch_models import assert_matches, compiled

aten = torch.ops.aten


@pytest.fixture
def specs(monkeypatch):
    """The formulas of each spec that is written."""
    written = []

    def recording(*arguments):
        specialised = specialise(*arguments)
        written.append("\n".join(specialised.traced.formulas))
        return specialised

    monkeypatch.setattr(resolver, "specialise", recording)
    return written


def inverses(x):
    return torch.linalg.inv(torch.linalg.inv(x.exp() + 9 * torch.eye(3, device=x.device)) * 2).t() + x


def test_importing_dynfuse_leaves_pytorch_alone():
    script = "import sys, dynfuse, dynfuse.cli.app; dynfuse.compile; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_operator_that_dynfuse_lacks_runs_in_pytorch_with_one_warning(specs, device):
    x, fast = torch.rand(3, 3, device=device), compiled(inverses, strict=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_matches([fast(x), fast(-x)], [inverses(x), inverses(-x)])
    messages = [str(each.message) for each in caught if "dynfuse" in str(each.message)]
    assert messages == ["dynfuse cannot run aten.linalg_inv_ex: it has no such operator; it runs in PyTorch"]
    assert len(specs) == 3


def test_strict_names_the_operator():
    with pytest.raises(BackendCompilerFailed, match=r"dynfuse cannot run aten\.linalg_inv_ex"):
        compiled(inverses)(torch.rand(3, 3))


def test_complex_numbers_and_custom_operators_run_in_pytorch():
    @torch.library.custom_op("dynfuse_tests::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        x.mul_(2)

    def function(x):
        double_(y := x + 1)
        return torch.fft.irfft(torch.fft.rfft(y) * 1j).relu()

    with pytest.warns(UserWarning) as caught:
        assert_matches(compiled(function, strict=False)(x := torch.randn(16)), function(x))
    messages = "\n".join(str(each.message) for each in caught)
    assert "aten._fft_r2c: dynfuse has no dtype for torch.complex64" in messages
    assert "dynfuse_tests.double_" in messages


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"options": {"stirct": True}}, "unknown option 'stirct'; did you mean 'strict'"),
        ({"options": {"strict": "no"}}, "'strict' must be"),
        ({"mode": "fastest"}, "unknown mode 'fastest'"),
    ],
)
def test_bad_options_are_named(settings, cause):
    with pytest.raises(BackendCompilerFailed, match=cause):
        torch.compile(torch.sin, backend="dynfuse", **settings)(torch.ones(2))


def test_the_device_is_chosen_by_an_option():
    x = torch.randn(5)
    assert_matches(compiled(torch.sin, device="cpu")(x), x.sin())
    with pytest.raises(dynfuse.DeviceError, match="no OpenCL device matches 'abacus'"):
        compiled(torch.cos, device="abacus")(x)


@pytest.mark.parametrize("settings", [{"options": {"tune": True}}, {"mode": "reduce-overhead"}])
def test_tuning_and_modes(settings, device):
    model, x = nn.Linear(8, 8).requires_grad_(False).to(device), torch.randn(2, 8, device=device)
    assert_matches(torch.compile(model, backend="dynfuse", **settings)(x), model(x))


def test_attention_norms_and_convolutions_stay_whole(specs, device):
    images = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.GroupNorm(2, 16))
    layers = nn.ModuleList([images, nn.LayerNorm(16), nn.Linear(16, 16)]).eval().to(device)

    def function(x):
        tokens = layers[2](layers[1](images(x).flatten(2).mT))
        heads = tokens.unflatten(2, (2, 8)).transpose(1, 2)
        return functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    with torch.no_grad():
        assert_matches(compiled(function)(x := torch.randn(2, 3, 5, 5, device=device)), function(x))
    (spec,) = specs
    for operator in ("conv2d", "batch_norm", "group_norm", "layer_norm", "linear", "attention"):
        assert spec.count(f"{operator}(") == 1


def test_attention_gives_its_gradient_the_log_sum_exp_without_storing_scores(specs):
    is_visible = torch.ones(9, 9, dtype=torch.bool).tril(-1)  # The first query sees no key.

    def function(q, k):
        return functional.scaled_dot_product_attention(q, k, k, is_visible, enable_gqa=True).square().sum()

    inputs = [torch.randn(2, heads, 9, 8, requires_grad=True) for heads in (4, 2)]
    got = torch.autograd.grad(compiled(function)(*inputs), inputs)
    assert_matches(got, torch.autograd.grad(function(*inputs), inputs))
    assert "logsumexp=true" in specs[0]
    assert "matmul(" not in specs[0]


MASKS = {
    "all true": (lambda at, _: (at[:, None] >= 0).expand(2, 1, 70, 70), False),
    "all zero": (lambda at, _: torch.zeros(70, 70, device=at.device), False),
    "padded zeros": (lambda at, _: functional.pad(at[None, 1:] * 0.0, (0, 1)), False),
    "padded with a bias": (lambda at, _: functional.pad(at[None, 1:] * 0.0, (0, 1), value=3), True),
    "all but one": (lambda at, _: (at[:, None] + at).expand(2, 1, 70, 70) < 138, True),
    "all false": (lambda at, _: (at[:, None] < 0).expand(70, 70), True),
    "true for this input": (lambda _, x: (x @ x.mT).isfinite(), True),
}


@pytest.mark.parametrize(("mask", "stays"), MASKS.values(), ids=MASKS)
def test_a_mask_that_can_hide_nothing_is_left_out(mask, stays, specs, device):
    def function(x):
        return functional.scaled_dot_product_attention(x, x, x, mask(torch.arange(70, device=device), x))

    assert_matches(compiled(function)(x := torch.randn(2, 3, 70, 8, device=device)), function(x))
    assert ("attention(input_0, input_0, input_0)" not in specs[0]) == stays


@pytest.mark.parametrize("is_transposed", [False, True])
def test_attention_stays_whole_with_a_mask_that_is_broadcast_along_the_keys(is_transposed, specs, device):
    def function(x, bias):
        heads = x.transpose(1, 2) if is_transposed else x
        return functional.scaled_dot_product_attention(heads, heads, heads, attn_mask=bias.expand(8, 8))

    inputs = torch.randn(2, 8, 8, 16, device=device), torch.randn(8, 1, device=device)
    assert_matches(compiled(function)(*inputs), function(*inputs))
    assert "attention(" in specs[0]


@pytest.mark.parametrize(
    ("call", "has_bias"),
    [
        (lambda q, k, v, _: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.3), False),
        (
            lambda q, k, v, b: aten._scaled_dot_product_efficient_attention(
                q, k, v, b, False, 0.0, True, scale=0.3
            ),
            True,
        ),
        (
            lambda q, k, v, b: aten._scaled_dot_product_cudnn_attention(
                q, k, v, b, False, 0.0, True, scale=0.3
            ),
            True,
        ),
    ],
)
def test_the_attention_operators_of_cuda(call, has_bias):
    """They have no CPU kernels, so they are traced without data."""
    inputs = [*(torch.randn(2, 3, 5, 8) for _ in range(3)), torch.randn(2, 3, 5, 5)]
    graph = make_fx(lambda *inputs: call(*inputs)[:1], tracing_mode="fake")(*inputs).graph
    graph.eliminate_dead_code()
    arrays = {f"input_{position}": to_numpy(x) for position, x in enumerate(inputs)}
    specialised = specialise(graph, inputs, {}, Ranges())
    (got,) = dynfuse.run_reference(specialised.traced.spec(), arrays).values()
    mask = inputs[3] * has_bias + torch.full((5, 5), -torch.inf).triu(1)
    wanted = functional.scaled_dot_product_attention(*inputs[:3], mask, scale=0.3)
    torch.testing.assert_close(torch.from_numpy(got).permute(specialised.outputs["output_0"].places), wanted)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_calls_are_in_order_with_the_current_stream():
    fast, x = compiled(lambda x: x * 2 + 1), torch.zeros(1 << 20, device="cuda")
    fast(x)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(10):
            torch.cuda._sleep(1_000_000)
            x = fast(x + 1) - 2
        assert x.unique().tolist() == [1023]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
@pytest.mark.parametrize("freeze", [False, True])
def test_a_cuda_graph_captures_a_call_and_outlives_the_compiled_function(freeze, monkeypatch):
    monkeypatch.setenv("DYNFUSE_LAUNCHER", "cuda")  # The other refuses a capture.
    layers = nn.Embedding(50, 64), nn.Conv1d(16, 32, 3), nn.LayerNorm(62), nn.Linear(62, 8)
    model, tokens = nn.Sequential(*layers).cuda(), torch.randint(50, (2, 4, 16), device="cuda")
    fast, graph, x = compiled(model, freeze=freeze), torch.cuda.CUDAGraph(), tokens[0].clone()
    with torch.no_grad():
        wanted = [fast(each) for each in tokens]
        with torch.cuda.graph(graph):
            result = fast(x) + 1
        assert torch.equal(fast(tokens[1]), wanted[1])
    del fast
    torch.compiler.reset()
    gc.collect()
    for each, unchanged in zip(tokens, wanted, strict=True):
        x.copy_(each)
        graph.replay()
        assert torch.equal(result, unchanged + 1)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="there are no huge pages"
)
def test_a_large_result_on_the_host_asks_for_huge_pages():
    result = compiled(torch.neg)(x := torch.randn(10 << 20))
    assert torch.equal(result, -x)
    middle = result.data_ptr() + result.nbytes // 2
    regions = re.findall(r"^(\w+)-(\w+) .*?VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    [flags] = [flags for start, end, flags in regions if int(start, 16) <= middle < int(end, 16)]
    assert "hg" in flags.split()
