"""The layers of GPTQ and AWQ checkpoints. A layer's `qweight`, `qzeros` and `scales` make its `weight`.

Both pack codes into i32 words, and store the transpose of the weight: a column for each output.
"""

import json
from collections.abc import Callable, Collection, Container
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType, Shape
from dynfuse.spec.data.formats import Format, Wanted
from dynfuse.spec.data.quantized.bit_fields import bit_fields
from dynfuse.spec.data.quantized.chunks import decoded_in_chunks
from dynfuse.spec.data.quantized.packing import Packing, Part
from dynfuse.spec.language.constant_expressions import show

if TYPE_CHECKING:
    from dynfuse.spec.data.files import DataFile

_Config = TypeVar("_Config", bound=BaseModel)
_FIELDS = ("qweight", "qzeros", "scales", "g_idx")
#: The nibble of an AWQ word that holds each of its eight outputs.
_AWQ_SLOTS = (0, 4, 1, 5, 2, 6, 3, 7)


class QuantizationConfig(BaseModel):
    """The other keys say how the codes were chosen, or what the layers' shapes and `g_idx` say too."""

    quant_method: Literal["gptq", "awq"]
    bits: Literal[4, 8] = 4
    #: -1 is for whole rows.
    group_size: PositiveInt | Literal[-1] = 128
    #: The first version of GPTQ stores each zero point less 1.
    format: Literal["gptq", "gptq_v2", "gemm"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    version: Literal["gemm"] = "gemm"
    is_marlin_format: Literal[False] = False
    zero_point: Literal[True] = True
    rotation: None = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, section: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in section.items() if value is not None}

    @field_validator("version", "format", "quant_method", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value


def validated(model: type[_Config], section: object) -> _Config:
    """`section` is the `quantization_config` of a config.json."""
    if not isinstance(section, dict):
        raise SpecError(f"'quantization_config' should be an object, not {show(section)}")
    try:
        return model.model_validate(section)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(["quantization_config", *(str(each) for each in fault["loc"] if "[" not in str(each))])
        if fault["type"] == "missing":
            raise SpecError(f"'{key}' is missing") from None
        wanted = fault["msg"].replace("Input should be", "it should be").replace("None", "null")
        raise SpecError(f"'{key}' is {show(fault['input'])}, which is not supported; {wanted}") from None


def quantized_layers(keys: Collection[str]) -> dict[str, str]:
    """Each one's prefix, by the key of the weight that it lacks."""
    prefixes = (key.removesuffix("qweight") for key in keys if key.endswith(".qweight"))
    return {f"{each}weight": each for each in prefixes if f"{each}weight" not in keys}


class GptqLayers(Format):
    """Reads only the keys of its `layers`. The config is not fetched until one is needed."""

    def __init__(self, stored: "DataFile", find_config: Callable[[], Path]) -> None:
        super().__init__(stored.path)
        self._stored, self._find_config = stored, find_config
        self.layers = quantized_layers(stored.keys)
        self._packings: dict[str, Packing] = {}

    @cached_property
    def keys(self) -> Collection[str]:
        return dict.fromkeys([*self._stored.keys, *self.layers])

    @cached_property
    def config(self) -> QuantizationConfig:
        path = self._find_config()
        try:
            content: Any = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise SpecError(f"its quantised layers need the model's config.json beside it: {error}") from None
        if not (isinstance(content, dict) and content.get("quantization_config")):
            raise SpecError(
                "it has quantised layers, but the config.json beside it has no 'quantization_config'"
            )
        return validated(QuantizationConfig, content["quantization_config"])

    def describe(self, key: str, wanted: Wanted) -> tuple[Shape, DType]:
        packing = self.packing(key)
        return packing.shape, packing.scale_dtype

    def read(self, key: str, wanted: Wanted) -> Array:
        return self.packing(key).widened(partial(self.read_part, key))

    def packing(self, key: str) -> Packing:
        if key not in self._packings:
            self._packings[key] = self._find_packing(key)
        return self._packings[key]

    def read_part(self, key: str, part: Part) -> Array:
        packing = self.packing(key)
        match part:
            case Part.SCALE:
                return self._read(key, "scales").T
            case Part.ZERO:
                return self._zeros(key, packing.bits)
            case Part.GROUPS:
                return self._read(key, "g_idx")
        words, is_reordered = self._read(key, "qweight"), Part.GROUPS in packing.parts
        order = np.argsort(self._read(key, "g_idx"), kind="stable") if is_reordered else None

        def decode(chunk: slice) -> Array:
            codes = _signed(self._unpacked(words[:, chunk], packing.bits), packing.bits)
            return codes if order is None else codes.take(order, axis=1)

        return decoded_in_chunks(words.shape[1], words[:, 0].nbytes, decode).reshape(packing.shape)

    def used_with(self, used: Container[str]) -> set[str]:
        """What the used weights stand for. Older GPTQ files give a bias of zeros to a layer that has none."""
        layers = [key for key in self.layers if key in used]
        biased = [
            key for key in layers if (bias := self.layers[key] + "bias") in self.keys and bias not in used
        ]
        return {
            *(self.layers[key] + field for key in layers for field in _FIELDS),
            *(self.layers[key] + "bias" for key in biased if not self._read(key, "bias").any()),
            *(key for key, prefix in self.layers.items() if prefix + "qweight" in used),
        }

    def _find_packing(self, key: str) -> Packing:
        config, prefix = self.config, self.layers[key]
        (words, _), (_, scale_dtype) = self._describe(key, "qweight"), self._describe(key, "scales")
        if len(words) != 2 or not scale_dtype.is_float:
            raise SpecError(f"'{prefix}qweight' should be a matrix, and '{prefix}scales' should hold floats")
        if (is_awq := config.quant_method == "awq") and config.bits != 4:
            raise SpecError(f"AWQ with {config.bits} bits is not supported")
        per_word = 32 // config.bits
        outputs, inputs = (words[1] * per_word, words[0]) if is_awq else (words[1], words[0] * per_word)
        group = inputs if config.group_size < 0 else config.group_size
        groups, has_order = -(-inputs // group), prefix + "g_idx" in self.keys
        expected = {
            "qweight": (words, DType.I32),
            "scales": ((groups, outputs), scale_dtype),
            "qzeros": ((groups, outputs // per_word), DType.I32),
            **({"g_idx": ((inputs,), DType.I32)} if has_order else {}),
        }
        for field, (shape, dtype) in expected.items():
            if (found := self._describe(key, field)) != (shape, dtype):
                raise SpecError(
                    f"with {config.bits} bits in groups of {group}, '{prefix}{field}' should be"
                    f" {dtype}{list(shape)}, but is {found[1]}{list(found[0])}"
                )
        in_order = np.arange(inputs) // group
        order = self._read(key, "g_idx") if has_order else in_order
        if not np.array_equal(np.sort(order), in_order):
            raise SpecError(f"'{prefix}g_idx' does not put {group} inputs in each group")
        is_needed = {Part.ZERO: self._zeros(key, config.bits).any(), Part.GROUPS: (order != in_order).any()}
        return Packing(
            (outputs, inputs), config.bits, group, scale_dtype, tuple(filter(is_needed.get, is_needed))
        )

    def _unpacked(self, words: Array, bits: int) -> Array:
        """With a row for each output."""
        columns = np.ascontiguousarray(words.T)
        if self.config.quant_method == "gptq":
            return bit_fields(columns, bits).reshape(len(columns), -1)
        codes = np.empty((len(columns), len(_AWQ_SLOTS), len(words)), np.uint8)
        for output, slot in enumerate(_AWQ_SLOTS):
            codes[:, output] = (columns >> 4 * slot).astype(np.uint8) & 15
        return codes.reshape(-1, len(words))

    def _zeros(self, key: str, bits: int) -> Array:
        """Both methods pack them along the outputs."""
        words = self._read(key, "qzeros")
        if self.config.quant_method == "awq":
            return _signed(self._unpacked(words, bits), bits)
        zeros = bit_fields(words, bits).reshape(len(words), -1).T
        return _signed(zeros if self.config.format == "gptq_v2" else zeros + 1 & 2**bits - 1, bits)

    def _holder(self, key: str, field: str) -> "tuple[DataFile, str]":
        if (name := self.layers[key] + field) not in self.keys:
            raise SpecError(f"it has '{self.layers[key]}qweight', but no '{name}'")
        return self._stored.holder(name), name

    def _describe(self, key: str, field: str) -> tuple[Shape, DType]:
        file, name = self._holder(key, field)
        return file.describe(name)

    def _read(self, key: str, field: str) -> Array:
        file, name = self._holder(key, field)
        return file.read(name)


def _signed(codes: Array, bits: int) -> Array:
    return np.asarray(codes - (1 << bits - 1)).view(np.int8)
