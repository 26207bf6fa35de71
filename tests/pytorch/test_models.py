"""Whole models, in strict mode and against eager mode."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.support import torch_models
from tests.support.torch_models import MODELS, assert_matches, compiled, prepared


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.long] * (x == "unet")) for x in MODELS])
def test_a_model(name, device):
    model, inputs = prepared(*MODELS[name](), device)
    with torch.no_grad():
        assert_matches(compiled(model)(**inputs), model(**inputs))


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("vit", torch.float16)])
def test_a_model_in_16_bits(name, dtype, device):
    """Beside the same weights in f32, since eager mode's own rounding can take the whole tolerance."""
    model, inputs = prepared(*MODELS[name](), device, dtype)
    wide = {key: x.float() if x.is_floating_point() else x for key, x in inputs.items()}
    with torch.inference_mode():
        wanted = copy.deepcopy(model).float()(**wide)
        assert_matches(compiled(model)(**inputs), tree_map_only(torch.Tensor, lambda x: x.to(dtype), wanted))


@pytest.mark.parametrize(("name", "cache", "count"), [("llama", "static", 12), ("gpt2", "dynamic", 3)])
def test_generate(name, cache, count, device):
    model, inputs = prepared(*getattr(torch_models, name)(use_cache=True), device)
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    settings |= {"cache_implementation": cache, "disable_compile": True}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    wanted = model.generate(inputs["input_ids"][:1], **settings)
    model.forward = compiled(model.forward)
    got = model.generate(inputs["input_ids"][:1], **settings)
    assert_matches((got.sequences, got.logits), (wanted.sequences, wanted.logits))
