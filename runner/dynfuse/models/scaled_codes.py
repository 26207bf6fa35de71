"""Maps the `quantization_config` of a checkpoint in fp8 or int8 to the params of `specs/scaled_codes.yaml`.

As in families.py, a field that is a `Literal` or None would change the result at any other value.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, model_validator

from dynfuse.errors import SpecError
from dynfuse.ir.codes import CodeFormat
from dynfuse.spec.data.files import DataFile
from dynfuse.spec.data.quantized.gptq import QuantizationConfig, validated
from dynfuse.spec.language.constant_expressions import show

_Block = tuple[PositiveInt, PositiveInt]
_LAYER = re.compile(r"(.*layers\.\d+\.(?:self_attn|mlp)\.(?:experts\.\d+\.)?\w+_proj)\.weight")
_WEIGHT_SCALE = re.compile(r"(weight|_proj)_scale(_inv)?$")
#: Layers that share their input, each with the first that reads it.
_SIBLINGS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


class ScaledCodes(BaseModel):
    #: What the keys of a layer's scales end with.
    weight_scale: ClassVar[str]
    input_scale: ClassVar[str]

    @property
    def codes(self) -> CodeFormat:
        return CodeFormat.E4M3

    def _scheme(self) -> dict[str, Any]:
        raise NotImplementedError

    def params(self, weights: DataFile, prefix: str) -> dict[str, Any]:
        """`prefix` starts the keys of the language model's layers."""
        matches = map(_LAYER.fullmatch, weights.keys)
        layers = [each[1] for each in matches if each and each[1].startswith(f"{prefix}layers.")]
        params = {"matrices": "coded_weights", "weight_scale": self.weight_scale, **self._scheme()}
        self._check_layers(weights, layers, prefix, params.get("input_group") or 1)
        if not self.codes.is_float:
            params |= {"format": "int", "codes": "i8", "highest_code": 127.5}
        if params.get("activations") == "static_inputs":
            params |= {"input_scale": self.input_scale, "siblings_agree": self._agree(weights, layers)}
        return params

    def _check_layers(self, weights: DataFile, layers: list[str], prefix: str, group: int) -> None:
        scales = {f"{each}.{self.weight_scale}": f"{each}.weight" for each in layers}
        for key in filter(_WEIGHT_SCALE.search, weights.keys):
            if key not in scales and (key.startswith(prefix) or "lm_head" in key):
                raise SpecError(f"it has '{key}', but only the scales NAME_proj.{self.weight_scale} are read")
        for scale, key in scales.items():
            if scale not in weights.keys:
                raise SpecError(f"it has no '{scale}'; quantising only some layers is not implemented")
            shape, dtype = weights.holder(key).describe(key)
            if dtype is not self.codes.dtype or len(shape) != 2:
                raise SpecError(f"'{key}' should be a matrix of {self.codes}, but is {dtype}{list(shape)}")
            if shape[1] % group:
                raise SpecError(f"the {shape[1]:,} inputs of '{key}' don't fill whole groups of {group}")

    def _agree(self, weights: DataFile, layers: list[str]) -> bool:
        def scale(layer: str) -> float:
            if ".experts." in layer:
                raise SpecError("static scales for the inputs of experts are not implemented")
            key = weights.choose_key(f"{layer}.{self.input_scale}", "")
            values = weights.holder(key).read(key).astype(np.float32)
            if values.size != 1 or not 0 < values.item() < np.inf:
                raise SpecError(f"'{key}' should be one positive number")
            return float(values.item())

        scales = {tuple(each.rsplit(".", 1)): scale(each) for each in layers}
        return all(scales.get((of, _SIBLINGS.get(name, name))) == x for (of, name), x in scales.items())


class Fp8(ScaledCodes):
    """transformers' own method, which came from DeepSeek-V3."""

    weight_scale = "weight_scale_inv"
    input_scale = "activation_scale"

    fmt: Literal["e4m3"] = "e4m3"
    scale_fmt: Literal["float"] | None = None
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: _Block | None = (128, 128)

    def _scheme(self) -> dict[str, Any]:
        block = list(self.weight_block_size or (0, 0))
        activations = f"{self.activation_scheme}_inputs"
        return {"scale_block": block, "activations": activations, "input_group": block[1]}


class _Arguments(BaseModel):
    num_bits: Literal[8] = 8
    type: Literal["float", "int"] = "int"
    symmetric: Literal[True] = True
    group_size: PositiveInt | Literal[-1] | None = None
    scale_dtype: Literal["torch.float32"] | None = None


class _Weights(_Arguments):
    strategy: Literal["tensor", "channel", "block"]
    block_structure: _Block | None = None
    dynamic: Literal[False] = False

    @property
    def block(self) -> list[int]:
        if self.strategy == "block" and not self.block_structure:
            raise SpecError("weights with the strategy 'block' need a 'block_structure'")
        return {"tensor": [0, 0], "channel": [1, 0]}.get(self.strategy) or list(self.block_structure or ())


class _Inputs(_Arguments):
    strategy: Literal["tensor", "token", "group"]
    dynamic: bool = False

    @model_validator(mode="after")
    def _is_implemented(self) -> Self:
        # A computed scale for the whole tensor would make each completion depend on its batch.
        if self.dynamic == (self.strategy == "tensor"):
            kind = "dynamic" if self.dynamic else "static"
            raise SpecError(f"{kind} activations with the strategy '{self.strategy}' are not implemented")
        if self.strategy == "group" and (self.group_size or -1) < 0:
            raise SpecError("activations with the strategy 'group' need a 'group_size'")
        return self


class _Group(BaseModel):
    weights: _Weights
    input_activations: _Inputs | None = None
    output_activations: None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensors(ScaledCodes):
    weight_scale = "weight_scale"
    input_scale = "input_scale"

    format: Literal["float-quantized", "int-quantized", "naive-quantized"]
    config_groups: Annotated[dict[str, _Group], Field(min_length=1)]
    kv_cache_scheme: None = None
    sparsity_config: _Sparsity | None = None
    transform_config: Annotated[dict[str, Any], Field(max_length=0)] | None = None

    @model_validator(mode="after")
    def _has_one_scheme(self) -> Self:
        if any(each != self._group for each in self.config_groups.values()):
            raise SpecError("'config_groups' with different schemes are not implemented")
        if (inputs := self._group.input_activations) and inputs.type != self._group.weights.type:
            raise SpecError("activations and weights whose 'type' differs are not implemented")
        return self

    @property
    def _group(self) -> _Group:
        return next(iter(self.config_groups.values()))

    @property
    def codes(self) -> CodeFormat:
        return CodeFormat.E4M3 if self._group.weights.type == "float" else CodeFormat.I8

    def _scheme(self) -> dict[str, Any]:
        params: dict[str, Any] = {"scale_block": self._group.weights.block}
        if inputs := self._group.input_activations:
            params["activations"] = "dynamic_inputs" if inputs.dynamic else "static_inputs"
            params["input_group"] = inputs.group_size if inputs.strategy == "group" else 0
        return params


_METHODS: Mapping[str, type[ScaledCodes]] = {"fp8": Fp8, "compressed-tensors": CompressedTensors}


def read_scheme(section: object) -> ScaledCodes | None:
    """None if the weights are not quantised, or if the reader of their file widens them."""
    method = str(section.get("quant_method") or "").lower() if isinstance(section, dict) else ""
    if method in _METHODS:
        return validated(_METHODS[method], section)
    if method not in ("gptq", "awq", ""):
        known = ", ".join(["gptq", "awq", *_METHODS])
        raise SpecError(f"'quantization_config.quant_method' is {show(method)}, which is not one of {known}")
    if section:
        validated(QuantizationConfig, section)
    return None
