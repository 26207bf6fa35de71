"""Random GGUF, GPTQ and AWQ tensors, with the floats that they stand for."""

import gguf
import numpy as np

BLOCK_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
#: The package can't make these. For each: where a block's f16 factors are, and a size that suits them.
_K_FACTORS = {"Q4_K": (slice(0, 4), 5e-3), "Q5_K": (slice(0, 4), 2e-3), "Q6_K": (slice(208, 210), 7e-4)}


def encoded(values, kind):
    """A tensor for `write_gguf`. A K format gets random blocks of about the size of `values`."""
    kind = gguf.GGMLQuantizationType[kind]
    if kind.name not in _K_FACTORS:
        return gguf.quantize(np.array(values, np.float32, order="C"), kind), kind
    random, (place, size) = np.random.default_rng(list(values.flat[:2].view(np.uint8))), _K_FACTORS[kind.name]
    length, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (values.size // length, block_bytes), np.uint8)
    factors = blocks[:, place].view(np.float16)
    # The minimums' factor centres the codes.
    centred = np.array([1, 7.5 if kind.name == "Q4_K" else 15.5])[: factors.shape[1]]
    factors[:] = random.uniform(0.5, 1, (len(blocks), 1)) * size * values.std() * centred
    return blocks.reshape(*values.shape[:-1], -1), kind


def decoded(tensor):
    return gguf.dequantize(*tensor)


def write_gguf(path, tensors, architecture="other", metadata=None, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (metadata or {}).items():
        kind = gguf.GGUFValueType.get_type(value)
        is_count = kind == gguf.GGUFValueType.INT32 and value >= 0
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    for name, (content, kind) in tensors.items():
        writer.add_tensor(name, content, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _words(codes, bits, order=None):
    """Along the last axis, with the first in the lowest bits."""
    per_word = 32 // bits
    codes = codes.reshape(len(codes), -1, per_word)[..., order or slice(None)].astype(np.uint32)
    return np.bitwise_or.reduce(codes << np.arange(0, 32, bits, dtype=np.uint32), axis=-1).view(np.int32)


def quantized_layer(weight, config):
    """The entries that a `quantization_config` makes of a weight, and the weight that they give back."""
    (outputs, inputs), bits = weight.shape, config["bits"]
    group = inputs if config["group_size"] < 0 else config["group_size"]
    random, groups = np.random.default_rng(inputs + outputs), np.arange(inputs, dtype=np.int32) // group
    groups = random.permutation(groups) if config.get("desc_act") else groups
    shape, middle = (groups.max() + 1, outputs), 2 ** (bits - 1)
    scales = (random.uniform(2, 3, shape) * weight.std() / middle).astype(np.float16)
    zeros = np.full(shape, middle) + (0 if config.get("sym") else random.integers(-3, 4, shape))
    codes = np.clip(np.round(weight.T / scales[groups]) + zeros[groups], 0, 2 * middle - 1).astype(int)
    if config["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        entries = {"qweight": _words(codes, bits, order), "qzeros": _words(zeros, bits, order)}
    else:
        stored = zeros if config.get("checkpoint_format") == "gptq_v2" else zeros - 1
        entries = {"qweight": _words(codes.T, bits).T, "qzeros": _words(stored, bits), "g_idx": groups}
    entries = {name: np.ascontiguousarray(each) for name, each in (entries | {"scales": scales}).items()}
    return entries, ((codes - zeros[groups]) * scales[groups].astype(np.float32)).T.astype(np.float32)
