"""The sizes of a generation row, and the weights of a model of those sizes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.rows.table import Row

TABLE = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
THETA = 100_000
EPSILON = 1e-5


def layer_weight(index: int, part: str) -> str:
    return f"model.layers.{index}.{part}.weight"


@dataclass(frozen=True)
class Model:
    """A Llama-style decoder whose embeddings are tied."""

    layers: int
    width: int
    heads: int
    key_heads: int
    hidden_width: int
    vocabulary: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def config(self) -> dict[str, object]:
        """It names no token that ends a text."""
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "intermediate_size": self.hidden_width,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 8192,
            "rope_theta": THETA,
            "rms_norm_eps": EPSILON,
            "tie_word_embeddings": True,
            "eos_token_id": None,
        }

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By the names that transformers gives the weights."""
        width, key_width = self.width, self.key_heads * self.head_size
        parts = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (key_width, width),
            "self_attn.v_proj": (key_width, width),
            "self_attn.o_proj": (width, width),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (self.hidden_width, width),
            "mlp.up_proj": (self.hidden_width, width),
            "mlp.down_proj": (width, self.hidden_width),
        }
        layers = {layer_weight(index, part): parts[part] for index in range(self.layers) for part in parts}
        return {TABLE: (self.vocabulary, width), **layers, FINAL_NORM: (width,)}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


@dataclass(frozen=True)
class Sizes:
    model: Model
    bits: int
    #: How many keys a timed step attends to, on average, and how many the cache holds.
    keys: int
    context: int

    @classmethod
    def of(cls, row: Row, params: Mapping[str, Any]) -> "Sizes":
        sizes = {name: params.get(name, size) for name, size in row.sizes.items()}
        bits, keys, context = (sizes.pop(name) for name in ("bits", "keys", "context"))
        return cls(Model(**sizes), bits, keys, context)
