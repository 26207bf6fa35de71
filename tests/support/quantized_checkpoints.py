"""Quantises a checkpoint that transformers saved. Its own weights become what the new ones stand for."""

import json
import re
import shutil
from collections import defaultdict

import gguf
import numpy as np
import transformers
from safetensors.numpy import load_file, save_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.quantized_files import decoded, encoded, quantized_layer, write_gguf

_ARCHITECTURES = {"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_CONFIG_KEYS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_EXPERT = re.compile(r"experts\.([0-9]+)\.")


def save_as_gguf(folder, path, type_of=lambda name: "F32", pre="gpt-2", metadata=None):
    """As llama.cpp's converter does. `type_of` takes a matrix's name in the new file."""
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    code = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, config.num_hidden_layers)
    weights, parts = load_file(folder / "model.safetensors"), defaultdict(dict)
    for key, weight in weights.items():
        name = names.get_name(_EXPERT.sub("experts.", key), try_suffixes=(".weight", ".bias"))
        axes = (1, 0) if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", key) else range(weight.ndim)
        shift = architecture == "gemma3" and key.endswith("norm.weight")
        is_matrix = weight.ndim == 2 and "ffn_gate_inp" not in name
        content, kind = encoded(weight.transpose(axes) + shift, type_of(name) if is_matrix else "F32")
        weights[key] = np.ascontiguousarray(decoded((content, kind)).transpose(axes) - shift)
        if architecture == "llama" and (role := re.search(r"attn_([qk])\.", name)):
            heads = config.num_attention_heads if role[1] == "q" else config.num_key_value_heads
            halves = content.reshape(heads, 2, -1, *content.shape[1:])
            content = halves.swapaxes(1, 2).reshape(content.shape)
        parts[name, kind][int(expert[1]) if (expert := _EXPERT.search(key)) else None] = content
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tensors = {
        name: (each[None] if None in each else np.stack([each[at] for at in sorted(each)]), kind)
        for (name, kind), each in parts.items()
    }
    own = {key: value for key, name in _CONFIG_KEYS.items() if (value := getattr(config, name, None))}
    own.setdefault("feed_forward_length", 4 * config.hidden_size)
    own |= _rotations(config, tensors)
    fields = {f"{architecture}.{key}": value for key, value in own.items()}
    fields |= _tokenizer(folder, config.vocab_size, pre) | (metadata or {})
    return write_gguf(
        path, tensors, architecture, {key: each for key, each in fields.items() if each is not ...}
    )


def _rotations(config, tensors):
    if not (rope := getattr(config, "rope_parameters", None)):
        return {}
    rope = rope.get("full_attention", rope)
    keys = {"rope.freq_base": float(rope["rope_theta"])}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = encoded(
            plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy(), "F32"
        )
    elif rope["rope_type"] != "default":
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return keys


def _tokenizer(folder, size, pre):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = {token: 3 if each.special else 4 for token, each in tokenizer.added_tokens_decoder.items()}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    if not merges:  # A file needs one, and UTF-8 never has this byte.
        tokens, merges = [*tokens, "ÿÿ"], [["ÿ", "ÿ"]]
    fields = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*tokens, *(f"[PAD{each}]" for each in range(len(tokens), size))],
        "token_type": [kinds.get(each, 1 if each < len(tokens) else 5) for each in range(size)],
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": tokenizer.encode("a")[0] == tokenizer.bos_token_id,
    }
    template = {"tokenizer.chat_template": tokenizer.chat_template or ...}
    return {f"tokenizer.ggml.{key}": each for key, each in fields.items()} | template


def save_with_quantized_layers(folder, copy, quantization, shards=1):
    """Entries are dealt out to the shards in turn, so each layer lies in several."""
    weights, entries = load_file(folder / "model.safetensors"), {}
    for key, weight in weights.items():
        if key.endswith("_proj.weight"):
            fields, weights[key] = quantized_layer(weight, quantization)
            entries |= {key.removesuffix("weight") + name: each for name, each in fields.items()}
        else:
            entries[key] = weight
    save_file(
        {key: each.copy() for key, each in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((copy / "config.json").read_text()) | {"quantization_config": quantization}
    (copy / "config.json").write_text(json.dumps(config))
    places = {key: f"model{position % shards or ''}.safetensors" for position, key in enumerate(entries)}
    if shards > 1:
        places = {key: f"part-{name}" for key, name in places.items()}
        (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for name in set(places.values()):
        save_file({key: entries[key] for key in places if places[key] == name}, copy / name)
    return copy
