"""Real architectures at small sizes, with random weights, and their comparison with eager mode."""

import torch
from torch.utils._pytree import tree_leaves

#: Of an element's size plus the root mean square, as for any spec.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def compiled(model, dynamic=None, **options):
    return torch.compile(
        model, backend="dynfuse", fullgraph=True, dynamic=dynamic, options={"strict": True, **options}
    )


def assert_matches(got, wanted):
    """Values, dtypes, devices and strides."""
    pairs = list(zip(tree_leaves(got), tree_leaves(wanted), strict=True))
    assert pairs
    for ours, eager in pairs:
        if not isinstance(eager, torch.Tensor):
            assert ours == eager
            continue
        rtol = TOLERANCES.get(eager.dtype, 0)
        finite = eager.detach()[eager.isfinite()].double()
        atol = rtol * finite.square().mean().sqrt().item() if finite.numel() else 0
        torch.testing.assert_close(ours, eager, rtol=rtol, atol=atol, equal_nan=True)
        assert _strides(ours) == _strides(eager)


def _strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def _transformers(name, config, **settings):
    import transformers

    return getattr(transformers, name)(getattr(transformers, f"{config}Config")(**settings))


def _images(size):
    return {"pixel_values": torch.randn(2, 3, size, size)}


def _tokens():
    mask = torch.ones(2, 9, dtype=torch.int64)
    mask[1, 6:] = 0
    return {"input_ids": torch.randint(3, 90, (2, 9)), "attention_mask": mask}


_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1], "layer_type": "bottleneck"}
    return _transformers("ResNetForImageClassification", "ResNet", num_labels=10, **sizes), _images(32)


def efficientnet():
    blocks = {
        "in_channels": [32, 16, 24],
        "out_channels": [16, 24, 40],
        "kernel_sizes": [3, 3, 5],
        "strides": [1, 2, 2],
        "num_block_repeats": [1, 2, 1],
        "expand_ratios": [1, 6, 6],
    }
    scale = {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320, "initializer_range": 0.5}
    return _transformers("EfficientNetModel", "EfficientNet", **blocks, **scale), _images(40)


def convnext():
    sizes = {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 2], "layer_scale_init_value": 1.0}
    return _transformers("ConvNextModel", "ConvNext", **sizes), _images(32)


def vit():
    return _transformers("ViTModel", "ViT", image_size=32, patch_size=8, **_LAYERS), _images(32)


def swin():
    sizes = {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4}
    return _transformers("SwinModel", "Swin", image_size=32, **sizes), _images(32)


def bert():
    return _transformers("BertModel", "Bert", vocab_size=99, **_LAYERS), _tokens()


def gpt2(use_cache=False):
    sizes = {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
    return _transformers("GPT2LMHeadModel", "GPT2", use_cache=use_cache, **sizes), _tokens()


def llama(use_cache=False):
    sizes = {"vocab_size": 99, "num_key_value_heads": 2, "initializer_range": 0.3, **_LAYERS}
    return _transformers("LlamaForCausalLM", "Llama", use_cache=use_cache, **sizes), _tokens()


def t5():
    sizes = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    model = _transformers("T5ForConditionalGeneration", "T5", use_cache=False, **sizes)
    return model, {**_tokens(), "decoder_input_ids": torch.randint(3, 90, (2, 5))}


def whisper_encoder():
    sizes = {"d_model": 32, "num_mel_bins": 10, "max_source_positions": 12, "encoder_ffn_dim": 48}
    layers = {
        "encoder_layers": 2,
        "decoder_layers": 1,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
    }
    model = _transformers("WhisperModel", "Whisper", **sizes, **layers)
    return model.encoder, {"input_features": torch.randn(2, 10, 24)}


def unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=12,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    text = torch.randn(2, 5, 12)
    return model, {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor(7),
        "encoder_hidden_states": text,
    }


_BUILDERS = (resnet, efficientnet, convnext, vit, swin, bert, gpt2, llama, t5, whisper_encoder, unet)
MODELS = {build.__name__: build for build in _BUILDERS}


def prepared(model, inputs, device="cpu", dtype=torch.float32):
    """In evaluation mode, with batch norms that hold a real batch's statistics."""
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1
    with torch.no_grad():
        model.train()(**inputs)
    moved = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    return model.eval().to(device=device, dtype=dtype), moved
