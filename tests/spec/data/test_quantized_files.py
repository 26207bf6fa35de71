import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import DType
from dynfuse.spec.data.quantized import chunks
from dynfuse.spec.data.sources import Held
from tests.support.commands import write
from tests.support.kernels import reference_values
from tests.support.quantized_files import BLOCK_TYPES, decoded, encoded, quantized_layer, write_gguf
from tests.support.specs import load, read, refusal

WEIGHT = np.random.default_rng(0).normal(size=(24, 512)).astype(np.float32)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
METHODS = {
    "symmetric": GPTQ | {"sym": True},
    "version 2": GPTQ | {"checkpoint_format": "gptq_v2"},
    "8 bits in whole rows": GPTQ | {"bits": 8, "group_size": -1},
    "act-order, with a short group": GPTQ | {"desc_act": True, "group_size": 96},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
}


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", 3000)


def giving(file, key="w", tensors=None, **fields):
    weights = {"file": file, "dtype": "f32", "strict": True, **fields}
    tensors = {"y": {"memory": "core"}, **(tensors or {})}
    return {"weights": weights, "tensors": tensors, "operators": [f'y = identity("{key}")']}


def constants_of(spec):
    return {name.partition("#")[2]: spec.graph.tensors[name].dtype for name in spec.graph.constants}


def save_layer(config, written=None, **changes):
    """Returns the weight. A change to None removes an entry."""
    entries, weight = quantized_layer(WEIGHT, config)
    save_file(
        {f"a.{x}": each for x, each in (entries | changes).items() if each is not None}, "m.safetensors"
    )
    Path("config.json").write_text(json.dumps({"quantization_config": config | (written or {})}))
    return weight


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, "F32", "F16", "BF16"])
def test_gguf_tensors_have_the_values_that_its_package_gives(kind):
    tensor = encoded(WEIGHT.reshape(2, 12, 512), kind)
    spec = load(giving(write_gguf("m.gguf", {"w": tensor})))
    assert ("codes" in constants_of(spec)) == (kind in BLOCK_TYPES)
    for values in (reference_values(spec)["y"], read("m.gguf", "f32")):
        np.testing.assert_allclose(values, decoded(tensor), rtol=0, atol=1e-6)


def test_weights_of_16_bits_have_scales_of_16_bits():
    spec = load(giving(write_gguf("m.gguf", {"w": encoded(WEIGHT, "Q4_K")}), dtype="bf16"))
    assert constants_of(spec) == {"codes": DType.I8, "scale": DType.F16, "offset": DType.F16}
    assert spec.graph.tensors["w"].dtype is DType.BF16


@pytest.mark.parametrize("method", METHODS)
def test_gptq_and_awq_layers(method):
    weight, spec = save_layer(METHODS[method]), load(giving("m.safetensors", "a.weight"))
    assert ("zero" in constants_of(spec)) == (method != "symmetric")
    np.testing.assert_array_equal(reference_values(spec)["y"], weight)
    np.testing.assert_array_equal(read("m.safetensors", "f32", key="a.weight"), weight)


def test_words_as_the_formats_describe_them():
    """Against codes that are written out, since the other tests' layers come from our own packing."""
    words, scales = np.full((8, 1), 0x76543210, np.int32), np.ones((1, 8), np.float16)
    zeros = np.array([[0x10]], np.int32)
    save_layer(METHODS["awq"], {"group_size": 8}, qweight=words, qzeros=zeros, scales=scales)
    assert read("m.safetensors", key="a.weight")[:, 0].tolist() == [0, 4, 0, 5, 2, 6, 3, 7]
    save_layer(GPTQ, {"group_size": 8}, qweight=words.T, qzeros=zeros, scales=scales, g_idx=None)
    assert read("m.safetensors", key="a.weight")[:2].tolist() == [[*range(-1, 7)], [*range(-2, 6)]]


def test_the_stored_entries_of_a_layer_need_no_config():
    save_layer(GPTQ)
    Path("config.json").unlink()
    assert load(giving("m.safetensors", "a.qweight", ignore=["*s", "*g_idx"])).load("a.qweight").shape == (
        64,
        24,
    )
    assert "need the model's config.json beside it" in refusal(giving("m.safetensors", "a.weight")).cause


def test_only_a_bias_of_zeros_may_be_left_out():
    save_layer(GPTQ, bias=np.zeros(24, np.float16))
    load(giving("m.safetensors", "a.weight"))
    save_layer(GPTQ, bias=np.ones(24, np.float16))
    assert "does not use 'a.bias'" in refusal(giving("m.safetensors", "a.weight")).cause


@pytest.mark.parametrize(
    ("written", "changes", "cause"),
    [
        ({"bits": 3}, {}, "'quantization_config.bits' is 3, which is not supported"),
        ({"checkpoint_format": "marlin"}, {}, "'quantization_config.checkpoint_format' is 'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, {}, "'quantization_config.version' is 'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, {}, "'a.scales' should be"),
        ({"group_size": 64}, {}, "'a.scales' should be f16[8, 24], but is f16[4, 24]"),
        ({}, {"qzeros": None}, "it has 'a.qweight', but no 'a.qzeros'"),
        ({}, {"g_idx": np.zeros(512, np.int32)}, "'a.g_idx' does not put 128 inputs in each group"),
        ({}, {"scales": np.full((4, 24), np.nan, np.float16)}, "a scale or an offset is not finite"),
    ],
)
def test_layers_that_cannot_be_read(written, changes, cause):
    save_layer(GPTQ, written, **changes)
    assert cause in refusal(giving("m.safetensors", "a.weight")).cause


def test_another_gguf_type_is_refused_only_if_it_is_used():
    other = np.zeros((2, 110), np.uint8), gguf.GGMLQuantizationType.Q3_K
    write_gguf("m.gguf", {"w": encoded(WEIGHT, "Q8_0"), "other": other})
    load(giving("m.gguf", strict=False))
    assert "'other' has the type Q3_K, which is not supported" in refusal(giving("m.gguf", "other")).cause


def test_gguf_files_of_other_kinds():
    write_gguf("m.gguf", {}, metadata={"split.count": 3})
    assert "one of 3 parts of a model" in refusal(giving("m.gguf")).cause
    write_gguf("big.gguf", {"w": encoded(WEIGHT, "F32")}, endianess=gguf.GGUFEndian.BIG)
    assert "big-endian" in refusal(giving("big.gguf")).cause
    write("page.gguf", "<html>Not found</html>")
    assert "not a .gguf file" in refusal(giving("page.gguf")).cause


def test_a_gguf_file_that_is_cut_off_or_damaged():
    metadata = {"words": ["one", "two"], "numbers": [1, 2, 3]}
    content = write_gguf(
        Path("whole.gguf"), {"w": encoded(WEIGHT[:1], "Q8_0")}, metadata=metadata
    ).read_bytes()
    for length in [*range(0, 240, 7), len(content) - 1]:
        Path(name := f"{length}.gguf").write_bytes(content[:length])
        assert f"cannot read '{name}': it is cut off" in refusal(giving(name)).cause
    for key in metadata:
        count = content.index(key.encode()) + len(key) + 8
        Path(name := f"{key}.gguf").write_bytes(content[:count] + b"\xff" * 7 + content[count + 7 :])
        assert f"cannot read '{name}': it is cut off or damaged" in refusal(giving(name)).cause


def test_a_gguf_file_that_changes_after_it_is_opened():
    spec = load(giving(write_gguf("m.gguf", {"w": encoded(WEIGHT, "Q8_0")})))
    write_gguf("m.gguf", {"w": encoded(WEIGHT, "Q4_0")})
    with pytest.raises(SpecError, match="has changed"):
        reference_values(spec)


def test_an_entry_is_widened_if_it_is_no_constant_and_replaced_if_it_is_bound():
    tensor = encoded(WEIGHT, "Q4_0")
    spec = load(giving(write_gguf("m.gguf", {"w": tensor}), tensors={"w": {"constant": False}}))
    assert spec.graph.inputs == ("w",)
    np.testing.assert_array_equal(spec.load("w"), decoded(tensor))
    np.testing.assert_array_equal(
        reference_values(load(giving("m.gguf"), bound={"w": Held(WEIGHT)}))["y"], WEIGHT
    )


@pytest.mark.parametrize("is_included", [False, True])
@pytest.mark.parametrize(("file", "key"), [("m.gguf", "w"), ("m.safetensors", "a.weight")])
def test_a_lock_keeps_the_weights_packed_and_sees_them_change(file, key, is_included, cli):
    write_gguf("m.gguf", {"w": encoded(WEIGHT, "Q4_K")})
    save_layer(GPTQ)
    write("own.yaml", json.dumps(giving(file, key)))
    write("outer.yaml", "include: own.yaml")
    assert cli("run --out first", "outer.yaml" if is_included else "own.yaml").status == 0
    (lock,) = Path("first").glob("*lock*.yaml")
    assert "codes" in constants_of(load(lock))
    assert "differs" not in cli("run --out second", lock).err
    shutil.copy(write_gguf("other.gguf", {"w": encoded(-WEIGHT, "Q4_K")}), "m.gguf")
    save_layer(GPTQ, {"checkpoint_format": "gptq_v2"})
    finished = cli("run --out third", lock)
    assert "SHA-256 has changed" in " ".join((finished.out + finished.err).split())
