"""Without gradients, these modules of torch.nn reach a backend as one operator each."""

import pytest
import torch
from torch import nn

from tests.support.torch_models import assert_matches, compiled

PADDING = torch.tensor([[False, False, False, True, True], [False] * 5])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(5)


@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({}, {}),
        ({"norm_first": True}, {"src_key_padding_mask": PADDING}),
        ({"activation": "gelu"}, {"src_mask": CAUSAL}),
        ({}, {"src_mask": CAUSAL.bool(), "src_key_padding_mask": PADDING}),
    ],
)
def test_an_encoder_layer(settings, masks, device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device, **settings).eval()
    x, masks = torch.randn(2, 5, 16, device=device), {name: mask.to(device) for name, mask in masks.items()}
    with torch.no_grad():
        assert_matches(compiled(layer)(x, **masks), layer(x, **masks))


@pytest.mark.parametrize("settings", [{}, {"average_attn_weights": False}, {"need_weights": False}])
def test_multi_head_attention(settings, device):
    layer = nn.MultiheadAttention(16, 2, batch_first=True, device=device).eval()
    x, settings = torch.randn(2, 5, 16, device=device), settings | {"key_padding_mask": PADDING.to(device)}
    with torch.no_grad():
        got, eager = compiled(layer)(x, x, x, **settings), layer(x, x, x, **settings)
        # PyTorch 2.11 traces another path than the one it runs, whose result is transposed in memory.
        traced = torch.compile(layer, backend="aot_eager")(x, x, x, **settings)
    assert_matches(got, (torch.empty_like(traced[0]).copy_(eager[0]), eager[1]))
