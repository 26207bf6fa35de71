"""Quantised weights reach the skinny kernels packed, however they are laid out."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from dynfuse.graph.model import Stage
from tests.support.kernels import assert_close, plan_of, reference_values, run, run_kernels, spec_of
from tests.support.quantized_files import BLOCK_TYPES, encoded, quantized_layer, write_gguf

X = "x: f16[1, 256]"
GROUPED = "const q: i8[256, 64]; const s: f16[8, 64]; const z: i8[8, 64]; const o: f16[8, 64]"
COLUMNS = {
    "groups": (GROUPED, "matmul(x, dequantize(q, s, offset=o, axis=0, group=32))"),
    "nibbles": (GROUPED, "linear(x, transpose(dequantize(q, s, z, axis=0, group=32, format=int4)))"),
    "channels": ("const q: i8[256, 64]; const s: f16[64]", "matmul(x, dequantize(q, s))"),
    "reshaped": (
        "const q: i8[4, 64, 64]; const s: f32[4, 1, 64]",
        "matmul(x, cast(reshape(dequantize(q, s, axis=1, group=64, format=int4), shape=[256, 64]), to=f16))",
    ),
}
WEIGHT = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32)


def assert_streams_codes(spec):
    for target in ("cpu", "mma"):
        (kernel,) = run_kernels(spec, target)
        assert "skinny" in str(kernel.schedule)
        assert kernel.bytes_moved < 1.5 * WEIGHT.size


@pytest.mark.parametrize("case", COLUMNS)
def test_codes_in_columns_are_transposed_once(case):
    declarations, formula = COLUMNS[case]
    assert_streams_codes(spec_of(f"{X}; {declarations}", f"y = {formula}"))


def test_transposed_codes_give_the_same_products(placement):
    spec = spec_of(
        f"{X}; {GROUPED}; const batch: i8[2, 256, 64]; const each: f16[2, 2, 64]; many: f16[2, 40, 256]",
        f"y = {COLUMNS['groups'][1]} + {COLUMNS['nibbles'][1]}",
        "u = matmul(many, dequantize(batch, each, axis=1, group=128))",
        outputs="y u",
    )
    assert_close(run(spec, placement)[1], reference_values(spec), 4e-3)


def test_codes_whose_groups_lie_across_the_sum_are_left_alone():
    spec = spec_of(
        f"{X}; const q: i8[256, 64]; const s: f16[256, 2]", "y = matmul(x, dequantize(q, s, group=32))"
    )
    assert [kernel.stage for kernel in plan_of(spec, "mma").kernels] == [Stage.RUN]


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_each_gguf_type(kind, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"w": encoded(WEIGHT, kind)})
    assert_streams_codes(spec_of(X, "y = linear(x, w)", weights={"file": str(path), "dtype": "f16"}))


def test_act_order_permutes_the_input_instead(placement, tmp_path):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True}
    path, entries = tmp_path / "m.safetensors", quantized_layer(WEIGHT, config)[0]
    save_file({f"a.{name}": each for name, each in entries.items()}, path)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    formula = 'y = linear(x, quantized("a.weight", bits=16), b)'
    spec = spec_of(f"{X}; const b: f16[64]", formula, weights=str(path))
    assert_streams_codes(spec)
    assert_close(run(spec, placement)[1], reference_values(spec), 4e-3)
