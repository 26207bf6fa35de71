"""Maps a config.json to a family's spec and its params.

The fields and their defaults are those of transformers, in the spellings of its releases 4 and 5. A field
that is a `Literal` or None would change the result at any other value. Other keys have no bearing on it.
"""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from dynfuse.errors import SpecError
from dynfuse.models import SPECS
from dynfuse.spec.language.constant_expressions import show

_HEAD = "lm_head.weight"

Params = dict[str, Any]
LayerType = Literal["full_attention", "sliding_attention"]


def _spelled(*keys: str, default: Any) -> Any:
    return Field(default, validation_alias=AliasChoices(*keys))


class Rope(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "yarn"] = _spelled(
        "rope_type", "type", default="default"
    )
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    beta_slow: PositiveFloat | None = None
    beta_fast: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    mscale: None = None
    truncate: Literal[True] = True
    partial_rotary_factor: Annotated[float, Field(ge=1, le=1)] | None = None

    def params(self, theta: float, context: int) -> Params:
        params: Params = {"theta": self.rope_theta or theta}
        if self.rope_type == "default":
            return params
        if self.factor is None:
            raise SpecError(f"rotary embeddings of the type '{self.rope_type}' need a 'factor'")
        params |= {"rope": f"{self.rope_type}_rope", "rope_factor": self.factor}
        params["rope_context"] = self.original_max_position_embeddings or context
        if self.rope_type == "llama3":
            params |= {"rope_low": self.low_freq_factor, "rope_high": self.high_freq_factor}
        if self.rope_type == "yarn":
            params |= {"rope_low": self.beta_slow or 1, "rope_high": self.beta_fast or 32}
            params["rope_gain"] = self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))
        return params


class UnscaledRope(Rope):
    rope_type: Literal["default"] = _spelled("rope_type", "type", default="default")


class Family(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    spec_name: ClassVar[str]
    #: How the key of the tokens' embeddings ends. What comes before it starts most other keys too.
    embeddings: ClassVar[str] = "embed_tokens.weight"

    max_position_embeddings: PositiveInt
    tie_word_embeddings: bool = False
    dtype: str | None = _spelled("dtype", "torch_dtype", default=None)
    eos_token_id: int | list[int] | None = None
    is_causal: Literal[True] = True
    per_layer_config: None = None

    @property
    def spec(self) -> Path:
        return SPECS / f"{self.spec_name}.yaml"

    @property
    def context(self) -> int:
        return self.max_position_embeddings

    @property
    def precision(self) -> str:
        """f16 has more digits, but only a model that was saved in it is known to stay within its range."""
        return "f16" if self.dtype == "float16" else "bf16"

    def params(self, keys: Collection[str]) -> Params:
        """`keys` name the weights."""
        table = next((key for key in keys if key.endswith(self.embeddings)), None)
        if table is None:
            raise SpecError(f"the weights have no '{self.embeddings}'")
        prefix = table.removesuffix(self.embeddings)
        # As in transformers, a head that is stored counts even if it is said to be tied.
        head = next((key for key in keys if key.endswith(_HEAD)), self.tie_word_embeddings and table)
        if not head:
            raise SpecError(f"the weights have no '{_HEAD}', and 'tie_word_embeddings' is false")
        return {"precision": self.precision, "prefix": prefix, "head": head, **self._params(keys)}

    def _params(self, keys: Collection[str]) -> Params:
        raise NotImplementedError


class Rotary(Family):
    """What Llama's descendants share."""

    num_hidden_layers: PositiveInt
    hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: float = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_theta: PositiveFloat = 10_000
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    original_max_position_embeddings: PositiveInt | None = None
    rope_interleaved: Literal[False] = False
    partial_rotary_factor: Annotated[float, Field(ge=1, le=1)] | None = None

    @property
    def rope(self) -> Rope:
        rope = self.rope_scaling or self.rope_parameters or Rope()
        return rope.model_copy(
            update=self.model_dump(include={"original_max_position_embeddings"}, exclude_none=True)
        )

    @property
    def context(self) -> int:
        """Qwen's instructions for a longer context add YaRN, and leave `max_position_embeddings` as it is."""
        rope, longest = self.rope, self.max_position_embeddings
        if rope.rope_type == "yarn" and rope.factor:
            return max(longest, int(rope.factor * (rope.original_max_position_embeddings or longest)))
        return longest

    def _params(self, keys: Collection[str]) -> Params:
        return {
            "layers": self.num_hidden_layers,
            "key_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_size": self.head_dim or self.hidden_size // self.num_attention_heads,
            "eps": self.rms_norm_eps,
            **self.rope.params(self.rope_theta, self.max_position_embeddings),
        }


class Llama(Rotary):
    spec_name = "llama"

    max_position_embeddings: PositiveInt = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def _params(self, keys: Collection[str]) -> Params:
        return super()._params(keys) | {"attention_bias": self.attention_bias, "mlp_bias": self.mlp_bias}


class Windowed(Rotary):
    """Some of its layers may see only their last keys."""

    sliding_window: PositiveInt | None = 4096
    layer_types: list[LayerType] | None = None

    def _slides_by_default(self, layer: int) -> bool:
        return True

    def _windows(self) -> list[int | None]:
        types, layers = self.layer_types, range(self.num_hidden_layers)
        if types and len(types) != len(layers):
            raise SpecError(f"'layer_types' has {len(types)} entries, but there are {len(layers)} layers")
        slides = (
            [each == "sliding_attention" for each in types] if types else map(self._slides_by_default, layers)
        )
        return [self.sliding_window if each else None for each in slides]


class Mistral(Windowed):
    spec_name = "mistral"

    max_position_embeddings: PositiveInt = 131_072
    num_key_value_heads: PositiveInt | None = 8

    def _params(self, keys: Collection[str]) -> Params:
        return super()._params(keys) | {"windows": self._windows()}


class Qwen2(Windowed):
    spec_name = "qwen2"

    max_position_embeddings: PositiveInt = 32_768
    num_key_value_heads: PositiveInt | None = 32
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def _slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def _params(self, keys: Collection[str]) -> Params:
        windows = [each if self.use_sliding_window else None for each in self._windows()]
        return super()._params(keys) | {"windows": windows}


class Qwen3(Qwen2):
    spec_name = "qwen3"

    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def _params(self, keys: Collection[str]) -> Params:
        return super()._params(keys) | {"attention_bias": self.attention_bias}


class Qwen3Moe(Qwen3):
    spec_name = "qwen3_moe"

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: Annotated[list[int], Field(max_length=0)] | None = None

    def _slides_by_default(self, layer: int) -> bool:
        return True

    def _params(self, keys: Collection[str]) -> Params:
        is_stacked = any(key.endswith(".experts.gate_up_proj") for key in keys)
        return super()._params(keys) | {
            "active_experts": self.num_experts_per_tok,
            "renormalize": self.norm_topk_prob,
            "experts": "stacked_experts" if is_stacked else "separate_experts",
        }


class _Gemma3Ropes(BaseModel):
    model_config = ConfigDict(extra="forbid")

    full_attention: Rope | None = None
    sliding_attention: UnscaledRope | None = None


class Gemma3(Windowed):
    spec_name = "gemma3"

    max_position_embeddings: PositiveInt = 131_072
    tie_word_embeddings: bool = True
    num_hidden_layers: PositiveInt = 26
    hidden_size: PositiveInt = 2304
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    query_pre_attn_scalar: PositiveFloat = 256
    attention_bias: bool = False
    sliding_window_pattern: PositiveInt = 6
    rope_theta: PositiveFloat = 1_000_000
    rope_local_base_freq: PositiveFloat = 10_000
    rope_parameters: _Gemma3Ropes | None = None  # type: ignore[assignment]
    hidden_act: Literal["gelu_pytorch_tanh"] = _spelled("hidden_activation", default="gelu_pytorch_tanh")  # type: ignore[assignment]
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = None

    @model_validator(mode="before")
    @classmethod
    def _text_part(cls, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """A checkpoint that also reads images keeps the language model's keys one level down."""
        text = config.get("text_config")
        return {**text, **config} if isinstance(text, dict) else config

    @property
    def precision(self) -> str:
        """Its activations overflow f16."""
        return "bf16"

    @property
    def rope(self) -> Rope:
        full = (self.rope_parameters or _Gemma3Ropes()).full_attention or Rope()
        return full.model_copy(update=(self.rope_scaling or Rope()).model_dump(exclude_unset=True))

    def _slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def _params(self, keys: Collection[str]) -> Params:
        local = (self.rope_parameters or _Gemma3Ropes()).sliding_attention or Rope()
        return super()._params(keys) | {
            "layer_types": ["sliding_attention" if each else "full_attention" for each in self._windows()],
            "window": self.sliding_window,
            "local_theta": local.rope_theta or self.rope_local_base_freq,
            "scale": self.query_pre_attn_scalar**-0.5,
            "attention_bias": self.attention_bias,
        }


class Gpt2(Family):
    spec_name = "gpt2"
    embeddings = "wte.weight"

    max_position_embeddings: PositiveInt = _spelled("n_positions", "max_position_embeddings", default=1024)
    tie_word_embeddings: bool = True
    n_layer: PositiveInt = 12
    n_head: PositiveInt = 12
    n_embd: PositiveInt = 768
    layer_norm_epsilon: float = 1e-5
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast"] = "gelu_new"
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    add_cross_attention: Literal[False] = False
    quantization_config: None = None

    @property
    def precision(self) -> str:
        """It was trained in f32, fits f16, and loses much in bf16."""
        return "bf16" if self.dtype == "bfloat16" else "f16"

    def _params(self, keys: Collection[str]) -> Params:
        return {
            "layers": self.n_layer,
            "key_heads": self.n_head,
            "head_size": self.n_embd // self.n_head,
            "eps": self.layer_norm_epsilon,
        }


#: By `model_type`.
FAMILIES: Mapping[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
}


def read_config(config: Mapping[str, Any]) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise SpecError(f"the model_type {show(model_type)} is not one of {', '.join(FAMILIES)}")
    if "AutoModelForCausalLM" in str(config.get("auto_map")):
        raise SpecError("its 'auto_map' asks for the checkpoint's own Python code, which is never run")
    try:
        return FAMILIES[model_type].model_validate(config)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "missing":
            raise SpecError(f"'{key}' is missing") from None
        wanted = fault["msg"].replace("Input should be", "it should be").replace("None", "null")
        raise SpecError(f"'{key}' is {show(fault['input'])}, which is not implemented; {wanted}") from None
