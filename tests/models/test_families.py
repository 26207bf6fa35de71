"""Each family's spec gives transformers' log-probabilities."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import dynfuse
from dynfuse.models.checkpoint import open_checkpoint
from tests.support.checkpoints import (
    CONFIGS,
    VOCABULARY,
    edit_json,
    log_probabilities,
    randomized,
    save_checkpoint,
    save_tokenizer,
)

PAGE = 32
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 2 * PAGE))


def normalized(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def step(tokens, starts, pages, last):
    inputs = {"tokens": tokens, "starts": starts, "last": last}
    return {name: np.array(each) for name, each in inputs.items()} | {"pages": np.array(pages, np.int32)}


@pytest.mark.parametrize("precision", ["f32", "default"])
@pytest.mark.parametrize("family", CONFIGS)
def test_two_prompts_and_their_next_tokens(family, precision, placement, tmp_path):
    if placement["device"] != "gpu" and (placement["target"] != "cpu" or precision != "f32"):
        pytest.skip("the kernels' own tests cover these on a CPU")
    checkpoint = open_checkpoint(save_checkpoint(tmp_path, family))
    first, second = (log_probabilities(tmp_path, each) for each in TOKENS)
    params = {**checkpoint.params, "context": 2 * PAGE, "pool": 5}
    params |= {"precision": "f32"} if precision == "f32" else {}
    loop = dynfuse.compile(checkpoint.spec, params=params, **placement).loop()

    # The prompts have 45 and 30 tokens. Their last pages are padded, and decoding overwrites the padding.
    pages = [[3, 1], [0, 4]]
    prompts = np.where(np.arange(2 * PAGE) < [[45], [30]], TOKENS, 0).reshape(4, PAGE)[:3]
    got = [loop.run(step(prompts, [0, PAGE, 0], [pages[0], *pages], [31, 12, 29]))["logits"]]
    want = [first[31], first[44], second[29]]
    for one, other in zip(range(45, 49), range(30, 34), strict=True):
        got.append(
            loop.run(step([[TOKENS[0, one]], [TOKENS[1, other]]], [one, other], pages, [0, 0]))["logits"]
        )
        want += [first[one], second[other]]

    errors = np.abs(normalized(np.concatenate(got)) - want)
    if precision == "f32":
        assert errors.max() < 1e-4
    else:  # Rounding may send a token to another expert, which changes all of its row.
        assert np.median(errors.max(axis=1)) < (0.15 if params["precision"] == "bf16" else 0.02)


def assert_reference_matches(folder, original=None):
    checkpoint = open_checkpoint(folder)
    params = {**checkpoint.params, "precision": "f32", "context": 2 * PAGE}
    inputs = step(TOKENS[0].reshape(2, PAGE), [0, PAGE], [[1, 0], [1, 0]], [7, 31])
    logits = dynfuse.run_reference(checkpoint.spec, inputs, params=params)["logits"]
    want = log_probabilities(original or folder, TOKENS[0])[[7, 63]]
    np.testing.assert_allclose(normalized(logits), want, rtol=0, atol=1e-4)


LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
ROPES = {
    "plain": None,
    "linear": {"type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", **LLAMA3},
    "yarn": {"type": "yarn", **YARN},
    "tuned yarn": {"rope_type": "yarn", **YARN, "beta_fast": 8, "beta_slow": 2, "attention_factor": 1.3},
}


@pytest.mark.parametrize("release", [4, 5])
@pytest.mark.parametrize("rope", ROPES)
def test_stretched_rotations_in_both_spellings(rope, release, tmp_path):
    save_checkpoint(tmp_path)
    old = {"rope_parameters": ..., "rope_theta": 500, "rope_scaling": ROPES[rope]}
    new = {"rope_parameters": {"rope_theta": 500, **(ROPES[rope] or {})}}
    edit_json(tmp_path / "config.json", **(old if release == 4 else new))
    assert_reference_matches(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 8, "rms_norm_eps": 0.1}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": None, "dtype": torch.bfloat16}),
        ("mistral", {"sliding_window": None, "shard_size": "100KB"}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 9}),
        ("qwen3_moe", {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 9}),
        ("qwen3_moe", {"shard_size": "20KB"}),
        ("gemma3_text", {"attention_bias": True, "tie_word_embeddings": False}),
        ("gpt2", {"n_inner": 80, "layer_norm_epsilon": 0.1, "tie_word_embeddings": False}),
    ],
)
def test_other_settings(family, settings, tmp_path):
    assert_reference_matches(save_checkpoint(tmp_path, family, **settings))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"layer_types": ..., "sliding_window": 9, "max_window_layers": 0}),
        (
            "qwen2",
            {"layer_types": ..., "sliding_window": 9, "max_window_layers": 1, "use_sliding_window": True},
        ),
        (
            "gemma3_text",
            {"layer_types": ..., "sliding_window_pattern": 2, "rope_parameters": ..., "rope_theta": 900}
            | {"rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
    ],
)
def test_configs_of_transformers_4(family, changes, tmp_path):
    edit_json(save_checkpoint(tmp_path, family) / "config.json", **changes)
    assert_reference_matches(tmp_path)


def test_experts_that_are_stored_in_one_array(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_checkpoint(tmp_path, "qwen3_moe"))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_reference_matches(tmp_path)


def test_the_language_model_of_a_gemma_that_reads_images(tmp_path):
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50},
    }
    config = transformers.Gemma3Config(
        text_config=CONFIGS["gemma3_text"] | {"vocab_size": VOCABULARY, "rope_parameters": ropes},
        vision_config={
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        }
        | {"image_size": 32},
        mm_tokens_per_image=4,
    )
    randomized(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    assert_reference_matches(tmp_path)


def test_gpt2_as_it_was_first_published(tmp_path):
    original, old = save_checkpoint(tmp_path / "original", "gpt2"), save_checkpoint(tmp_path / "old", "gpt2")
    weights = {
        key.removeprefix("transformer."): each for key, each in load_file(old / "model.safetensors").items()
    }
    save_file(weights | {"h.0.attn.bias": np.ones((1, 1, 4, 4), np.float32)}, old / "model.safetensors")
    edit_json(old / "config.json", tie_word_embeddings=..., dtype=...)
    assert_reference_matches(old, original)


def test_a_stored_head_counts_though_it_is_said_to_be_tied(tmp_path):
    edit_json(save_checkpoint(tmp_path) / "config.json", tie_word_embeddings=True)
    assert_reference_matches(tmp_path)
