"""Turns a GGUF file's metadata into what the files of its checkpoint said, as llama.cpp understands it."""

from collections.abc import Collection, Mapping
from typing import Any

from dynfuse.errors import SpecError
from dynfuse.models.families import Family, read_config
from dynfuse.spec.language.constant_expressions import show

#: By `general.architecture`.
_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
    "gpt2": "gpt2",
}
#: The key of config.json for each of the architecture's own keys.
_SIZES = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_GPT2_SIZES = {
    "context_length": "n_positions",
    "block_count": "n_layer",
    "embedding_length": "n_embd",
    "attention.head_count": "n_head",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}
_OPTIONS = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_used_count": "num_experts_per_tok",
}
_ROPE_SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
#: Any other value would change the result.
_NEUTRAL = {
    "attention.causal": True,
    **dict.fromkeys(("attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"), 0),
    **dict.fromkeys(
        ("attn_logit_softcapping", "final_logit_softcapping", "rope.scaling.yarn_log_multiplier"), 0
    ),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"), 1),
}
#: Gemma 3 27B, which scales its scores by another size than its heads'. The file does not say so.
_LARGEST_GEMMA_LAYERS = 62
#: A file has room for few stop tokens, so these count too if they are control tokens.
_TURN_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<eos>",
)
_CONTROL_TOKEN = 3


def read_metadata(metadata: Mapping[str, Any], keys: Collection[str]) -> Family:
    """`keys` name the weights."""
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in _MODEL_TYPES:
        raise SpecError(f"the architecture {show(architecture)} is not one of {', '.join(_MODEL_TYPES)}")
    prefix, sizes = f"{architecture}.", _GPT2_SIZES if architecture == "gpt2" else _SIZES
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    for key in [*sizes, *["expert_used_count"] * (architecture == "qwen3moe")]:
        if key not in own:
            raise SpecError(f"'{prefix}{key}' is missing")
        if not (isinstance(own[key], int | float) and own[key] > 0):
            raise SpecError(f"'{prefix}{key}' should be a positive number, not {show(own[key])}")
    if own["block_count"] > len(keys):
        raise SpecError(f"'{prefix}block_count' is {own['block_count']:,}, but there are {len(keys)} tensors")
    heads = own["attention.head_count"]
    head_size = own.get("attention.key_length", own["embedding_length"] // heads)
    neutral = _NEUTRAL | dict.fromkeys(("attention.value_length", "rope.dimension_count"), head_size)
    for key, value in (neutral | ({} if architecture == "qwen3moe" else {"expert_count": 0})).items():
        if own.get(key, value) != value:
            raise SpecError(
                f"'{prefix}{key}' is {show(own[key])}, which is not implemented; it should be {value}"
            )

    is_largest = own["block_count"] == _LARGEST_GEMMA_LAYERS
    config = {
        "model_type": _MODEL_TYPES[architecture],
        "num_key_value_heads": heads,
        "head_dim": head_size,
        "sliding_window": None,
        "tie_word_embeddings": True,
        "norm_topk_prob": True,
        "attention_bias": any(key.endswith("q_proj.bias") for key in keys),
        "mlp_bias": any(key.endswith("up_proj.bias") for key in keys),
        "query_pre_attn_scalar": own["embedding_length"] // heads if is_largest else head_size,
        **_renamed(own, sizes | _OPTIONS),
    }
    scaling = {"rope_type": "linear", **_renamed(own, _ROPE_SCALING)}
    if scaling["rope_type"] != "none" and scaling.get("factor", 0) not in (0, 1):
        config["rope_scaling"] = scaling
    return read_config(config)


def _renamed(own: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {name: own[key] for key, name in names.items() if key in own}


def special_tokens(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Their text, by the names that a chat template knows."""
    names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    tokens = metadata["tokenizer.ggml.tokens"]
    return {names[key]: tokens[token] for key, token in _token_ids(metadata, names).items()}


def stop_tokens(metadata: Mapping[str, Any]) -> list[int]:
    pairs = zip(
        metadata["tokenizer.ggml.tokens"], metadata.get("tokenizer.ggml.token_type", ()), strict=False
    )
    ends = [
        token for token, (text, kind) in enumerate(pairs) if kind == _CONTROL_TOKEN and text in _TURN_ENDS
    ]
    return [*_token_ids(metadata, ("eos", "eot", "eom")).values(), *ends]


def _token_ids(metadata: Mapping[str, Any], names: Collection[str]) -> dict[str, int]:
    """Some files mark a token that they lack by an id that is out of range."""
    ids = {name: metadata.get(f"tokenizer.ggml.{name}_token_id", -1) for name in names}
    return {
        name: token for name, token in ids.items() if token in range(len(metadata["tokenizer.ggml.tokens"]))
    }
