"""lora.yaml and lora_write.yaml, against transformers with adapters that PyTorch trains."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import dynfuse
from tests.support.byte_tokenizer import END, save_byte_tokenizer
from tests.support.specs import SPECS, load

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

LORA, WRITE = SPECS / "examples" / "lora.yaml", SPECS / "examples" / "lora_write.yaml"
#: The tensor of llama.yaml's layer that each product is part of.
PRODUCTS = {name: f"self_attn.{name}_proj" for name in "qkv"} | {
    "h": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "y": "mlp.down_proj",
}


def on_the_cpu(spec, inputs, params):
    return dynfuse.compile(spec, params, "cpu").run(inputs)


def small_llama(folder):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=END + 1,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    save_byte_tokenizer(folder / "tokenizer.json")
    sizes = {"layers": 2, "heads": 4, "key_heads": 2, "head_size": 16, "theta": 10000}
    return model, {"model": str(folder), "precision": "f32", "rank": 4, "alpha": 8, **sizes}


def add_adapters(model, spec):
    """They start as the spec's do."""
    adapters = {name: torch.tensor(spec.load(name), requires_grad=True) for name in spec.trained}
    for name in (name for name in adapters if name.endswith("/a")):
        _, layer, product, *_ = name.split("/")
        a, b = adapters[name], adapters[name[:-1] + "b"]
        model.get_submodule(f"model.layers.{layer}.{PRODUCTS[product]}").register_forward_hook(
            lambda _, inputs, y, a=a, b=b: y + 2 * inputs[0] @ a.T @ b.T
        )
    return adapters


@pytest.mark.parametrize("run", [dynfuse.run_reference, pytest.param(on_the_cpu, marks=pytest.mark.networks)])
def test_it_trains_as_pytorch_does_and_writes_with_the_adapters(run, tmp_path):
    model, params = small_llama(tmp_path)
    windows = np.random.default_rng(0).integers(0, END, (11, 12))
    # The last window is for validation, and the others make one batch, whose order doesn't matter.
    training = params | {"steps": 4, "batch": 10, "length": 12, "rate": 0.01}
    results = run(LORA, {"tokens": windows}, training)

    ids, prompt = torch.from_numpy(windows), torch.from_numpy(windows[:1, :5])
    untrained = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, 5:]
    adapters = add_adapters(model, load(LORA, training))
    assert len(adapters) == 2 * 2 * len(PRODUCTS)
    optimizer = torch.optim.AdamW(adapters.values(), lr=0.01, weight_decay=0)
    for _ in range(4):
        optimizer.zero_grad()
        (loss := model(ids[:10], labels=ids[:10]).loss).backward()
        optimizer.step()
    assert results["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert results["validation/loss"] == pytest.approx(model(ids[10:], labels=ids[10:]).loss.item(), rel=1e-4)
    for name, adapter in adapters.items():
        np.testing.assert_allclose(results[name], adapter.detach(), atol=1e-4, err_msg=name)

    save_file({name: results[name] for name in adapters}, tmp_path / "weights.safetensors")
    writing = params | {"trained": str(tmp_path), "new_tokens": 8, "context": 32}
    written = run(WRITE, {"tokens": prompt.numpy()}, writing)["token"].ravel().tolist()
    assert written == model.generate(prompt, max_new_tokens=8, do_sample=False)[0, 5:].tolist()
    assert written != untrained.tolist()
