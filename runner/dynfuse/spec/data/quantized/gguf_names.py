"""Undoes what llama.cpp's converter does to a checkpoint: it renames all the weights, and changes a few."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "model.layers.{}.input_layernorm",
    "attn_q": "model.layers.{}.self_attn.q_proj",
    "attn_k": "model.layers.{}.self_attn.k_proj",
    "attn_v": "model.layers.{}.self_attn.v_proj",
    "attn_output": "model.layers.{}.self_attn.o_proj",
    "attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "attn_k_norm": "model.layers.{}.self_attn.k_norm",
    "ffn_norm": "model.layers.{}.post_attention_layernorm",
    "ffn_gate": "model.layers.{}.mlp.gate_proj",
    "ffn_up": "model.layers.{}.mlp.up_proj",
    "ffn_down": "model.layers.{}.mlp.down_proj",
}
_EXPERTS = {
    "ffn_gate_inp": "model.layers.{}.mlp.gate",
    "ffn_gate_exps": "model.layers.{}.mlp.experts.*.gate_proj",
    "ffn_up_exps": "model.layers.{}.mlp.experts.*.up_proj",
    "ffn_down_exps": "model.layers.{}.mlp.experts.*.down_proj",
}
_GEMMA = {
    "post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
    "post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}
_GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "attn_norm": "transformer.h.{}.ln_1",
    "attn_qkv": "transformer.h.{}.attn.c_attn",
    "attn_output": "transformer.h.{}.attn.c_proj",
    "ffn_norm": "transformer.h.{}.ln_2",
    "ffn_up": "transformer.h.{}.mlp.c_fc",
    "ffn_down": "transformer.h.{}.mlp.c_proj",
}
#: By `general.architecture`.
_MODULES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3moe": _LLAMA | _EXPERTS,
    "gemma3": _LLAMA | _GEMMA,
    "gpt2": _GPT2,
}
_NAME = re.compile(r"(?:blk\.([0-9]+)\.)?(\w+)\.(weight|bias)")


class Converted(NamedTuple):
    """A tensor of the file."""

    name: str
    #: If not 0, the two halves of the rows of each of so many heads were interleaved.
    heads: int = 0
    #: What was added to each element.
    shift: float = 0
    is_transposed: bool = False


def original_key(name: str, metadata: Mapping[str, Any]) -> tuple[str, Converted]:
    """As transformers has it. A tensor that it does not know keeps its name."""
    architecture, parts = str(metadata.get("general.architecture")), _NAME.fullmatch(name)
    if not (parts and (module := _MODULES.get(architecture, {}).get(parts[2]))):
        return name, Converted(name)
    layer, role, kind = parts.groups()
    key, converted = f"{module.format(layer)}.{kind}", Converted(name)
    match architecture, role, kind:
        case "llama", "attn_q" | "attn_k", _:
            heads = metadata["llama.attention.head_count"]
            shared = metadata.get("llama.attention.head_count_kv", heads)
            return key, converted._replace(heads=heads if role == "attn_q" else shared)
        case "gemma3", _, _ if role.endswith("norm"):
            return key, converted._replace(shift=1)
        case "gpt2", "attn_qkv" | "attn_output" | "ffn_up" | "ffn_down", "weight":
            return key, converted._replace(is_transposed=True)
    return key, converted
