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
)

from dynfuse.errors import SpecError
from dynfuse.spec.language.constant_expressions import show

SPECS = Path(__file__).parent / "specs"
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


class Family(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    spec_name: ClassVar[str]
    #: How the key of the tokens' embeddings ends. What comes before it starts most other keys too.
    embeddings: ClassVar[str] = "embed_tokens.weight"

    max_position_embeddings: PositiveInt
    tie_word_embeddings: bool = False
    dtype: str | None = _spelled("dtype", "torch_dtype", default=None)
    eos_token_id: int | list[int] | None = None
    quantization_config: None = None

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
    rope_interleaved: Literal[False] = False
    partial_rotary_factor: Annotated[float, Field(ge=1, le=1)] | None = None

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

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


#: By `model_type`.
FAMILIES: Mapping[str, type[Family]] = {"llama": Llama}


def read_config(config: Mapping[str, Any]) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise SpecError(f"the model_type {show(model_type)} is not one of {', '.join(FAMILIES)}")
    try:
        return FAMILIES[model_type].model_validate(config)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "missing":
            raise SpecError(f"'{key}' is missing") from None
        wanted = fault["msg"].replace("Input should be", "it should be").replace("None", "null")
        raise SpecError(f"'{key}' is {show(fault['input'])}, which is not implemented; {wanted}") from None
