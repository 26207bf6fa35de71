"""8-bit floats, products of 8-bit operands, and the operators that PyTorch's quantisers write."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # It defines quantized_decomposed.
from torch import nn
from torch.nn import functional

import dynfuse
import dynfuse.torch
from tests.support.code_formats import code_formats
from tests.support.torch_models import assert_matches, compiled

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
QUANTIZED = torch.ops.quantized_decomposed


def formats_of(segments):
    """Those of the only segment's products."""
    (segment,) = set(segments)
    (instance,) = segment._instances.values()
    _, spec = next(iter(instance._specs.values()))
    return code_formats(spec.graph)


def assert_same_floats(got, wanted):
    """Their dtypes and their bits, but for those of NaN."""
    for ours, eager in zip(got, wanted, strict=True):
        assert ours.dtype is eager.dtype
        assert_matches(
            *(x.cpu().double().contiguous().nan_to_num(1e9).view(torch.int64) for x in (ours, eager))
        )


def float8(*shape, dtype=E4M3, device="cpu"):
    return (4 * torch.randn(shape)).to(dtype).to(device)


def powers_of_two(*shape, device="cpu"):
    return (2.0 ** torch.randint(-5, 0, shape)).to(device)


def spread(scale, shape):
    """A scale for each element."""
    for axis, size in enumerate(shape):
        repeats = 1 if scale.shape[axis] == size else size if scale.shape[axis] == 1 else 128
        scale = scale.repeat_interleave(repeats, axis).narrow(axis, 0, size)
    return scale


def scaled_product(a, b, a_scale, b_scale):
    """In f64. Eager mode lacks blocks on a CPU, and sums with few bits on a GPU."""
    return torch.mm(*(x.double() * spread(scale, x.shape) for x, scale in ((a, a_scale), (b, b_scale))))


def test_casts_round_and_overflow_as_in_eager_mode(device):
    def casts(x, bits):
        decoded = bits.view(E4M3).float(), bits.view(E5M2).half(), bits.view(E5M2).to(E4M3)
        return x.to(E4M3), x.to(E5M2), (x.bfloat16() * 1.5).to(E4M3), *decoded

    halves = torch.arange(1 << 16).short().view(torch.float16).float()
    x = torch.cat([halves, *(halves.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf))])
    bits = torch.arange(256).byte()
    assert_same_floats(compiled(casts)(x.to(device), bits.to(device)), casts(x, bits))


def test_they_are_moved_and_filled_as_bits(device):
    def moves(x, cache, rows):
        cache[1:3] = x[:2, ::2].float() * 2
        joined = torch.cat([x.t(), torch.full((6, 1), -0.3, dtype=x.dtype, device=x.device)], 1)
        return joined, functional.pad(x, (1, 2), value=2.5), x.index_select(0, rows), cache

    def inputs(device):
        torch.manual_seed(0)
        return (
            float8(4, 12, device=device)[:, ::2],
            float8(5, 3, device=device),
            torch.tensor([3, 0]).to(device),
        )

    assert_same_floats(compiled(moves)(*inputs(device)), moves(*inputs("cpu")))


def test_arithmetic_on_them_is_left_to_pytorch():
    x = float8(8)
    with pytest.warns(UserWarning, match="aten.abs: 8-bit floats can only be moved, cast, and multiplied"):
        got = torch.compile(lambda x: x.abs().float() + 1, backend="dynfuse")(x)
    assert_matches(got, x.float().abs() + 1)


def test_a_product_of_integers_is_exact(device, segments):
    a, w = (torch.randint(-128, 128, (rows, 1056), dtype=torch.int8) for rows in (40, 48))
    a[0], w[0] = -127, 127  # The sum is odd, and over 2**24.
    a[0, 0] = -128
    got = compiled(lambda a, w: torch._int_mm(a, w.t()))(a.to(device), w.to(device))
    assert_matches(got.cpu(), a.int() @ w.int().t())
    assert formats_of(segments) == ["i8 i8"]


@pytest.mark.parametrize(
    ("a_scales", "b_scales", "dtype"),
    [
        ((1, 1), (1, 1), torch.float16),
        ((144, 1), (1, 160), torch.bfloat16),
        ((144, 2), (2, 2), torch.bfloat16),
        pytest.param((144, 2), (2, 160), torch.bfloat16, marks=pytest.mark.long),
    ],
)
def test_scaled_products(a_scales, b_scales, dtype, device, segments):
    def product(a, w, a_scale, b_scale, bias):
        return torch._scaled_mm(a, w.t(), a_scale, b_scale, bias, out_dtype=dtype)

    a, w, bias = float8(144, 256, dtype=E5M2), float8(160, 256), torch.randn(160).to(dtype)
    scales = powers_of_two(*a_scales), powers_of_two(*b_scales)
    got = compiled(product)(*(x.to(device) for x in (a, w, *scales, bias)))
    assert_matches(got.cpu(), (scaled_product(a, w.t(), *scales) + bias).to(dtype))
    assert formats_of(segments) == ["e5m2 e4m3"]


def test_a_scaled_product_in_8_bits():
    a, w = (torch.randint(-3, 4, (32, 32)).to(E4M3) for _ in range(2))
    inputs = a, w.t(), torch.tensor(0.25), torch.tensor(2.0)
    assert_same_floats([compiled(torch._scaled_mm)(*inputs)], [torch._scaled_mm(*inputs)])


def test_the_recipes_of_scaled_mm():
    """By its operator, since PyTorch 2.11 doesn't capture the function."""
    kinds = "RowWise", "BlockWise1x128", "BlockWise128x128"
    by_row, by_block, by_square = (getattr(functional.ScalingType, kind).value for kind in kinds)

    def products(a, w, rows, columns, blocks, squares):
        def product(a_scale, a_recipe, b_scale, b_recipe):
            scales = [a_scale], [a_recipe], [], [b_scale], [b_recipe], []
            return torch.ops.aten._scaled_mm_v2(a, w.t(), *scales, None, torch.float32)

        return product(rows, by_row, columns, by_row), product(blocks.t(), by_block, squares.t(), by_square)

    a, w = float8(16, 256), float8(384, 256)
    rows, columns, blocks, squares = (powers_of_two(*shape) for shape in ((16, 1), (1, 384), (2, 16), (3, 4)))
    wanted = scaled_product(a, w.t(), rows, columns), scaled_product(a, w.t(), blocks.t(), squares.t()[:2])
    assert_matches(compiled(products)(a, w, rows, columns, blocks, squares), [x.float() for x in wanted])


class DynamicLinear(nn.Module):
    """Its scales are powers of two, so that no device's division can move a tie."""

    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Buffer(float8(48, 64)), nn.Buffer(powers_of_two(1, 48))

    def quantized(self, x):
        scale = torch.where(x.abs().amax(-1, keepdim=True) > 4, 2.0**-5, 2.0**-7)
        return (x / scale).clamp(-448, 448).to(E4M3), scale

    def forward(self, x):
        codes, scale = self.quantized(x.flatten(0, -2))
        y = torch._scaled_mm(codes, self.weight.t(), scale, self.scale, out_dtype=torch.bfloat16)
        return y.unflatten(0, x.shape[:-1]).relu()

    def expected(self, x):
        codes, scale = self.quantized(x.flatten(0, -2))
        y = scaled_product(codes, self.weight.t(), scale, self.scale)
        return y.unflatten(0, x.shape[:-1]).relu().bfloat16()


@pytest.mark.parametrize("freeze", [False, True])
def test_a_dynamically_quantised_layer_is_one_graph_at_any_size(freeze, device, segments):
    layer = DynamicLinear().to(device)
    fast = compiled(layer, dynamic=True, freeze=freeze)
    for length in (21, 30):
        x = 2 * torch.randn(2, length, 64, device=device)
        assert_matches(fast(x), layer.expected(x))
    assert formats_of(segments) == ["e4m3 e4m3"]


def test_an_exported_spec_holds_the_bits(tmp_path):
    class Narrowing(nn.Module):
        def forward(self, x):
            return (x.float() / 3).to(E5M2)

    x = float8(3, 8)
    dynfuse.torch.export(Narrowing(), (x,), tmp_path / "model.yaml")
    got = dynfuse.run_reference(tmp_path / "model.yaml")["output"]
    assert_matches(torch.tensor(got), Narrowing()(x).view(torch.uint8))


def test_the_operators_of_pytorchs_quantisers(segments):
    def layer(x, w, scales, zeros):
        activations, weights = (0.013, 117, 0, 255, torch.uint8), (scales, zeros, 0, -127, 127, torch.int8)
        codes, rows = (
            QUANTIZED.quantize_per_tensor(x, *activations),
            QUANTIZED.quantize_per_channel(w, *weights),
        )
        y = functional.linear(
            QUANTIZED.dequantize_per_tensor(codes, *activations),
            QUANTIZED.dequantize_per_channel(rows, *weights),
        )
        return codes, rows, y, QUANTIZED.quantize_per_tensor.tensor(x, scales[0], zeros[0], -8, 7, torch.int8)

    inputs = torch.randn(40, 64), torch.randn(48, 64), torch.rand(48) / 50 + 0.01, torch.randint(-5, 5, (48,))
    fast = compiled(layer)
    assert_matches(fast(*inputs), layer(*inputs))
    assert formats_of(segments) == ["u8 i8"]
    with pytest.raises(IndexError):
        fast(*inputs[:3], inputs[3] - 200)
