"""Checkpoints in fp8 or int8, written by the formats' own libraries, each with a model that computes it."""

from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.support.checkpoints import edit_json


def _load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def rounded_in_groups(x, group):
    """As DeepSeek-V3's `act_quant`, which transformers has only in Triton."""
    groups = x.unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


def save_in_fp8_blocks(folder, block):
    """Replaces the weights of the checkpoint in `folder`."""
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantizer, path = Fp8Quantize(SimpleNamespace(quantization_config=config)), folder / "model.safetensors"
    weights, entries = load_file(path), {}
    for key, weight in weights.items():
        entries |= quantizer.convert({key: weight}) if key.endswith("_proj.weight") else {key: weight}
        if (scales := entries.get(f"{key}_scale_inv")) is not None:
            weights[key] = entries[key].float() * torch.kron(scales, torch.ones(block))
    save_file(weights, path, {"format": "pt"})
    model = _load(folder)
    for name, module in model.named_modules():
        if name.endswith(("_proj", ".experts")):
            module.register_forward_pre_hook(lambda _, x: (rounded_in_groups(x[0], block[1]), *x[1:]))
        if name.endswith(".experts"):
            model.set_experts_implementation("eager")
            module.forward = _with_rounded_hidden_values(module, block[1])
    save_file(entries, path, {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=config.to_dict())
    return model


def with_narrow_sums(model):
    """Gives each layer's results errors of the size that tensor cores make in sums of 8-bit floats."""
    random = torch.Generator().manual_seed(0)

    def shaken(_module, _inputs, y):
        return y + 2**-13 * y.square().mean().sqrt() * torch.randn(y.shape, generator=random)

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_hook(shaken)
    return model


def _with_rounded_hidden_values(experts, group):
    def forward(x, chosen, shares):
        gates, ups = torch.einsum("tk,tenk->ten", x, experts.gate_up_proj[chosen]).chunk(2, -1)
        hidden = rounded_in_groups(experts.act_fn(gates) * ups, group)
        return torch.einsum("tek,tenk,te->tn", hidden, experts.down_proj[chosen], shares)

    return forward


def save_compressed(folder, preset, input_scale=lambda name: 0.02, **changes):
    """With one of compressed-tensors' presets. `changes` are to its `weights` and `input_activations`."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    for part, fields in changes.items():
        setattr(scheme, part, fields and getattr(scheme, part).model_copy(update=fields))
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    judge, saved = _load(folder), _load(folder)
    for model in (judge, saved):
        quantization.apply_quantization_config(model, config)
        for name, module in model.named_modules():
            if hasattr(module, "weight_scale"):
                rows, columns = torch.atleast_2d(module.weight_scale).shape
                blocks = module.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
                scales, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
                module.weight_scale.data = scales.view_as(module.weight_scale)
            if hasattr(module, "input_scale"):
                module.input_scale.data.fill_(input_scale(name))
    compressor = ModelCompressor.from_pretrained_model(saved)
    compressor.compress_model(saved)
    saved.save_pretrained(folder)
    compressor.update_config(folder)
    return judge
