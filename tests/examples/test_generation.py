"""llama.yaml and sampling.yaml, against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import dynfuse
from dynfuse.experiments.diagnose.tolerances import compare_arrays
from dynfuse.experiments.jobs import Overrides, jobs_of
from dynfuse.ir.dtypes import DType
from dynfuse.spec import read_document
from dynfuse.spec.language.sections import Tolerance
from tests.support.hub import passing_outcome
from tests.support.specs import SPECS

LLAMA, SAMPLING = SPECS / "examples" / "llama.yaml", SPECS / "examples" / "sampling.yaml"
#: SmolLM2's greedy continuations, by prompt.
TOKENS = json.loads(Path(__file__).with_name("llama_tokens.json").read_text())
VOCABULARY = 301
PROMPT = np.random.RandomState(0).randint(0, VOCABULARY, (1, 21))


@pytest.mark.networks
@pytest.mark.parametrize("prompt", TOKENS, ids=["plain", "chat"])
def test_smollm2_gives_the_known_tokens(prompt, placement):
    (job,) = jobs_of(LLAMA, Overrides(params={"prompt": prompt, "precision": "f32"}))
    assert passing_outcome(job, placement).run.outputs["token"].ravel().tolist() == TOKENS[prompt]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A small random Llama, and the params that describe it. It has no tokenizer and no end token."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=192,
        intermediate_size=320,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=64,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        initializer_range=0.06,
    )
    model, folder = (
        transformers.LlamaForCausalLM(config).eval().requires_grad_(False),
        tmp_path_factory.mktemp("llama"),
    )
    for name, weight in model.named_parameters():
        if "norm" in name:
            # Without mixed signs, tied embeddings make each token choose itself.
            weight.uniform_(0.5, 1.5).mul_(torch.randn_like(weight).sign())
        weight.copy_(weight.half())  # So that both precisions load the same model.
    model.save_pretrained(folder)
    params = {"model": str(folder), "layers": 2, "heads": 6, "key_heads": 2, "theta": 10000}
    params |= {"context": 160, "end_token": -1}
    return lambda ids: model(torch.from_numpy(ids)).logits[0].numpy(), params


def logits_after(checkpoint, tokens):
    """For each token, those from which transformers would have chosen it."""
    return checkpoint[0](np.concatenate([PROMPT, tokens.reshape(1, -1)[:, :-1]], axis=1))[PROMPT.size - 1 :]


def with_recorded_logits():
    spec = read_document(LLAMA).root.plain()
    spec["tensors"]["logits"] = {"record": True}
    return spec


def reference_logits_after(params, tokens):
    """It is fed the device's tokens, since two logits that are nearly equal may lead to different texts."""
    spec = with_recorded_logits()
    spec["tensors"]["tokens"]["next"] = "forced"
    spec["tensors"]["script"] = {"dtype": "i64", "data": {"values": tokens.reshape(-1, 1, 1).tolist()}}
    spec["operators"].append(f"forced = script[next_position - {PROMPT.size}]")
    return dynfuse.run_reference(spec, {"tokens": PROMPT}, params)["logits"][:, 0]


@pytest.mark.parametrize(("precision", "bits"), [("f32", 16), ("f16", 16), ("f16", 8), ("f16", 4)])
def test_logits_match_over_a_prompt_and_a_hundred_steps(checkpoint, placement, precision, bits):
    if placement["device"] != "gpu" and placement["target"] != "cpu":
        pytest.skip("tests/kernels has the GPU schedules on a CPU, where a whole model takes them long")
    params = {**checkpoint[1], "new_tokens": 101, "precision": precision, "bits": bits}
    outputs = dynfuse.compile(with_recorded_logits(), params, **placement).run({"tokens": PROMPT})
    logits, tokens = outputs["logits"][:, 0], outputs["token"]
    assert logits.shape == (101, VOCABULARY)
    assert np.unique(tokens).size > 10, "a text that only repeats itself would hide a fault in the cache"

    def against(wanted):
        return compare_arrays(logits, wanted, Tolerance(), DType(precision).tolerance)

    assert (agreement := against(reference_logits_after(params, tokens))).passed, agreement.detail
    agreement = against(logits_after(checkpoint, tokens))
    assert agreement.passed == (bits == 16), agreement.detail


@pytest.mark.parametrize("spec", [LLAMA, SAMPLING], ids=["llama", "sampling"])
@pytest.mark.parametrize(
    "entry",
    ["model.layers.2.input_layernorm.weight", "model.layers.0.self_attn.q_proj.bias", "lm_head.weight"],
)
def test_a_checkpoint_of_another_architecture_is_refused(checkpoint, tmp_path, spec, entry):
    weights = load_file(Path(checkpoint[1]["model"], "model.safetensors"))
    save_file(weights | {entry: np.ones(1, np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(dynfuse.SpecError, match=f"does not use '{entry}'"):
        dynfuse.run_reference(spec, {"tokens": PROMPT}, checkpoint[1] | {"model": str(tmp_path)})


def drawn(checkpoint, **params):
    params = {**checkpoint[1], "precision": "f32", "new_tokens": 130, **params}
    return dynfuse.compile(SAMPLING, params, "cpu").run({"tokens": PROMPT})["drawn"].ravel()


def test_each_token_is_drawn_in_proportion_from_the_nucleus(checkpoint):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokens = drawn(checkpoint, temperature=0.4, top_p=0.7)
    scores = torch.from_numpy(logits_after(checkpoint, tokens))
    for warper in (transformers.TemperatureLogitsWarper(0.4), transformers.TopPLogitsWarper(0.7)):
        scores = warper(None, scores)
    chances = scores.softmax(-1).numpy()
    own = chances[np.arange(tokens.size), tokens]
    assert own.min() > 0
    # Each draw's place among the running totals is uniform. 1.63 is Kolmogorov's bound at the level of 1%.
    likelier = np.where(chances > own[:, None], chances, 0).sum(axis=1)
    places = np.sort(likelier + own * np.random.RandomState(0).rand(tokens.size))
    assert np.abs(places - np.linspace(0, 1, tokens.size)).max() < 1.63 / np.sqrt(tokens.size)
    assert tokens.tolist() != drawn(checkpoint, temperature=0.4, top_p=0.7, seed=1).tolist()


@pytest.mark.parametrize("param", ["temperature", "top_p"])
def test_at_zero_the_likeliest_token_is_drawn(checkpoint, param):
    tokens = drawn(checkpoint, new_tokens=20, **{param: 0})
    assert tokens.tolist() == logits_after(checkpoint, tokens).argmax(axis=1).tolist()
