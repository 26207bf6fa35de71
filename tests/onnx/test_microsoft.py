"""The operators of com.microsoft, one at a time, against ONNX Runtime."""

import numpy as np
import pytest

import dynfuse
from dynfuse.onnx_import.importer import import_model
from tests.support.onnx_models import codes, node_agrees, normal, one_node

X = normal(2, 5, 16)
VECTOR, OTHER = normal(2, 16)
KEYS = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
ANGLES = {"cos": np.cos(normal(12, 8)), "sin": np.sin(normal(12, 8))}


def agrees(operator, *arguments, **keywords):
    return node_agrees(f"com.microsoft.{operator}", *arguments, **keywords)


def scale(value=0.02):
    return np.array(value, np.float32)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("Gelu", {}, {}),
        ("BiasGelu", {"bias": VECTOR}, {}),
        ("FastGelu", {}, {}),
        ("FastGelu", {"bias": VECTOR}, {}),
        ("QuickGelu", {}, {}),
        ("QuickGelu", {}, {"alpha": 1.0}),
        ("FusedMatMul", {"b": normal(2, 3, 16)}, {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", {"b": normal(5, 3)}, {"transA": 1}),
        ("FusedMatMul", {"b": normal(16, 5, 3)}, {"transBatchA": 1, "transBatchB": 1}),
    ],
)
def test_activations_and_products(operator, inputs, attributes):
    agrees(operator, {"x": X, **inputs}, symbolic={"x": "n"}, **attributes)


def test_layers_with_an_activation():
    inputs = {"x": X[0], "w": normal(16, 3), "c": normal(3)}
    agrees("FusedGemm", inputs, constants="wc", activation="LeakyRelu", activation_alpha=0.2)
    inputs = {"x": normal(1, 2, 5, 5), "w": normal(3, 2, 3, 3), "b": normal(3), "z": normal(1, 3, 3, 3)}
    for activation, parameters in (("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])):
        agrees("FusedConv", inputs, activation=activation, activation_params=parameters)


def test_norms():
    inputs = {"x": X, "skip": normal(5, 16), "gamma": VECTOR}
    agrees("SkipLayerNormalization", {**inputs, "beta": None, "bias": OTHER}, "y _ _ sum")
    agrees("SkipLayerNormalization", {**inputs, "beta": OTHER}, epsilon=0.5)
    agrees("SkipSimplifiedLayerNormalization", {**inputs, "bias": OTHER}, "y _ _ sum")
    node_agrees("SimplifiedLayerNormalization", {"x": X, "scale": VECTOR}, epsilon=0.5)
    node_agrees("LayerNormalization", {"x": X, "scale": VECTOR, "bias": OTHER}, version=12)


@pytest.mark.parametrize("is_whole", [False, True])
def test_embeddings(is_whole):
    ids = np.int32([[1, 8, 3, 0, 2], [4, 4, 7, 0, 0]])
    inputs = {"ids": ids, "kinds": KEYS, "words": normal(9, 16), "places": normal(10, 16), "by_kind": X[0]}
    inputs |= {"gamma": VECTOR, "beta": OTHER}
    inputs |= {"mask": KEYS, "positions": ids[:1]} if is_whole else {"kinds": None, "by_kind": None}
    agrees("EmbedLayerNormalization", inputs, "y counts sum", symbolic={"ids": "nt"})


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize(
    "mask",
    [None, KEYS, np.int32([5, 2]), np.int32([5, 4, 0, 0]), np.int32(normal(2, 5, 5) + 9 * np.eye(5) > 0)],
)
def test_attention(mask, unidirectional):
    inputs = {"x": X, "w": normal(16, 40) / 4, "b": normal(40), "mask": mask, "past": None}
    attributes = {"num_heads": 2, "qkv_hidden_sizes": [16, 16, 8], "unidirectional": unidirectional}
    agrees("Attention", {**inputs, "bias": normal(1, 2, 5, 5)}, constants="wb", **attributes)


def test_attention_with_a_past_and_with_left_padding():
    inputs = {"x": X, "w": normal(16, 48) / 4, "b": normal(48), "mask": np.int32([8, 7, 1, 2])}
    agrees("Attention", {**inputs, "past": normal(2, 2, 2, 3, 8)}, "y present", num_heads=2, unidirectional=1)


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ({"k": normal(2, 7, 16), "v": normal(2, 7, 8), "b": normal(40)}, {"scale": 0.1}),
        ({"k": X[::-1], "v": -X, "b": None, "mask": KEYS, "bias": normal(2, 1, 5, 5)}, {"unidirectional": 1}),
        ({"k": X[::-1], "v": -X, "b": None, "mask": np.int32([4, 1])}, {"mask_filter_value": -2.0}),
        ({"k": normal(2, 2, 7, 8), "v": -normal(2, 2, 7, 8), "b": normal(48)}, {}),
    ],
)
def test_multi_head_attention(inputs, attributes):
    agrees("MultiHeadAttention", {"q": X, **inputs}, num_heads=2, **attributes)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention_with_a_past(unidirectional):
    inputs = {"q": X, "k": X[::-1], "v": -X, "b": normal(48), "mask": None, "bias": None}
    inputs |= dict(zip(("past_k", "past_v"), normal(2, 2, 2, 3, 8), strict=True))
    agrees("MultiHeadAttention", inputs, "y k2 v2", num_heads=2, unidirectional=unidirectional)


def grouped(batch, length, past, room=None, is_packed=False):
    q, k, v = np.split(packed := normal(batch, length, 128), [64, 96], 2)
    cache = normal(2, batch, 2, room or past, 16) * (np.arange(room or past)[:, None] < past)
    inputs = {"q": packed, "k": None, "v": None} if is_packed else {"q": q, "k": k, "v": v}
    last, total = np.int32([past + length - 1] * batch), np.array(past + length, np.int32)
    return {**inputs, "past_k": cache[0], "past_v": cache[1], "last": last, "total": total}


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (grouped(2, 5, 0), {}),
        (grouped(2, 1, 6) | {"last": np.int32([6, 6])}, {"scale": 0.1}),
        (grouped(1, 3, 4, is_packed=True) | ANGLES, {"do_rotary": 1}),
        (grouped(2, 1, 4, room=9) | ANGLES, {"do_rotary": 1, "rotary_interleaved": 1}),
        (grouped(2, 6, 0), {"local_window_size": 3}),
        (grouped(1, 2, 5), {"softcap": 1.5}),
        (grouped(1, 2, 5), {"smooth_softmax": 1}),
        (
            grouped(2, 1, 3)
            | ANGLES
            | {"at": np.int64([[7], [2]]), "bias": normal(2, 1, 1, 4), "sinks": normal(4)},
            {"do_rotary": 1},
        ),
    ],
)
def test_group_query_attention(inputs, attributes):
    agrees(
        "GroupQueryAttention",
        inputs,
        "y k2 v2",
        constants=["total"],
        num_heads=4,
        kv_num_heads=2,
        **attributes,
    )


@pytest.mark.parametrize(
    ("x", "positions", "attributes"),
    [
        (normal(2, 3, 32), [[4, 0, 9], [1, 2, 3]], {}),
        (normal(2, 2, 3, 16), [5], {"interleaved": 1}),
        (normal(2, 3, 48), [2], {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(x, positions, attributes):
    agrees("RotaryEmbedding", {"x": x, "at": np.int64(positions), **ANGLES}, **attributes)


@pytest.mark.parametrize("zeros", [None, "packed", "floats"])
@pytest.mark.parametrize(("bits", "k"), [(4, 96), (4, 70), (8, 96), (2, 96)])
def test_matmul_of_packed_weights(bits, k, zeros):
    if zeros == "floats" and bits != 4:
        pytest.skip("ONNX Runtime lacks this")
    points = {"packed": codes("uint8", 5 * -(-3 * bits // 8)), "floats": 8 + normal(5, 3)}.get(zeros)
    inputs = {"a": normal(2, 3, k), "w": codes("uint8", 5, 3, 4 * bits), "s": normal(15) / 2**bits}
    inputs |= {"z": points, "g": None, "b": normal(5)}
    agrees("MatMulNBits", inputs, constants="wszb", K=k, N=5, bits=bits, block_size=32)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [("int4", 4), ("uint4", 4), ("uint8", 4), ("uint8", 8)])
def test_gather_of_packed_weights(dtype, bits, has_zeros):
    to_a_byte = 8 // bits if dtype == "uint8" else 1
    zeros = codes(dtype, 7, 4 // to_a_byte) if has_zeros else None
    inputs = {
        "w": codes(dtype, 7, 64 // to_a_byte),
        "i": np.int64([[6, -7], [2, 2]]),
        "s": normal(7, 4),
        "z": zeros,
    }
    agrees("GatherBlockQuantized", inputs, constants="wsz", bits=bits, block_size=16)


@pytest.mark.parametrize("columns", [(), (6,)])
def test_products_of_bytes(columns):
    a, zero = codes("uint8", 2, 5, 16), codes("uint8")
    w = {
        "w": codes("uint8", 16, 6),
        "s": abs(normal(*columns, 1)[..., 0]) / 50,
        "z": codes("uint8", *columns),
    }
    agrees("DynamicQuantizeMatMul", {"a": X, **w, "b": normal(6)}, constants="wszb", tolerance=1e-4)
    inputs = {"a": a, "w": w["w"], "as": scale(), "s": w["s"], "az": zero, "z": w["z"], "b": normal(6)}
    agrees("MatMulIntegerToFloat", inputs, constants="wszb", tolerance=1e-4)
    inputs = {"a": a[0], "as": scale(), "az": zero, **w, "c": np.int32(1000 * normal(6))}
    agrees("QGemm", inputs, constants="wszc", alpha=0.5, tolerance=1e-4)


def triple(name, *shape):
    return {
        name: codes("uint8", *shape),
        f"{name}_scale": scale(0.0213),
        f"{name}_zero": np.array(120, np.uint8),
    }


RESULT = {"y_scale": scale(0.0371), "y_zero": np.array(90, np.uint8)}


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("Add", triple("a", 4, 5) | triple("b", 5) | RESULT, {}),
        ("Mul", triple("a", 4, 5) | triple("b", 4, 1) | RESULT, {}),
        ("Sigmoid", triple("a", 4, 5) | RESULT, {}),
        ("LeakyRelu", triple("a", 4, 5) | RESULT, {"alpha": 0.3}),
        (
            "Softmax",
            triple("a", 2, 2, 3) | {"s": scale(1 / 256), "z": np.array(0, np.uint8)},
            {"axis": 1, "opset": 13},
        ),
        ("GlobalAveragePool", triple("a", 2, 3, 4, 5) | RESULT, {"channels_last": 1}),
        ("AveragePool", triple("a", 2, 3, 4, 5) | RESULT, {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}),
        ("Concat", RESULT | triple("a", 4, 5) | triple("b", 4, 2), {"axis": -1}),
        ("Where", {"c": normal(4, 5) > 0} | triple("a", 4, 5) | triple("b", 5) | RESULT, {}),
    ],
)
def test_operators_on_bytes(operator, inputs, attributes):
    agrees(f"QLinear{operator}", inputs, **attributes)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "cause"),
    [
        ("Attention", {"x": X, "w": normal(16, 48)}, {}, "it lacks the attribute 'num_heads'"),
        ("Attention", {"x": X, "w": normal(16, 48)}, {"num_heads": 5}, "cannot reshape"),
        ("Attention", {"x": X, "w": normal(16, 48)}, {"num_heads": 2, "do_rotary": 1}, "do_rotary"),
        ("Gelu", {"x": X}, {"approximate": 1}, "its attribute 'approximate' is unknown"),
        ("SkipLayerNormalization", {"x": X, "skip": None, "gamma": VECTOR}, {}, "too few or too many inputs"),
        (
            "MatMulNBits",
            {"x": X, "w": codes("uint8", 3), "s": normal(2)},
            {"K": 16, "N": 2, "block_size": 16},
            "16 bytes",
        ),
        ("MoE", {"x": X}, {}, "the operator of com.microsoft is not supported"),
    ],
)
def test_a_faulty_node_is_refused_by_name(operator, inputs, attributes, cause):
    model, _ = one_node(f"com.microsoft.{operator}", inputs, constants="ws", **attributes)
    with pytest.raises(dynfuse.SpecError, match=f"{operator}: .*{cause}.*node 'the_node'"):
        import_model(model)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("queries", "keys", "past"), [(3, 5, 0), (5, 3, 0), (3, 4, 2), (1, 4, 2), (3, 3, 2)])
def test_unidirectional_attention_to_another_number_of_keys(queries, keys, past, has_bias):
    k, v = normal(2, 2, keys, 16)
    inputs = {"q": normal(2, queries, 16), "k": k, "v": v, "b": None, "mask": None}
    inputs["bias"] = normal(1, 2, queries, past + keys) if has_bias else None
    inputs |= dict(zip(("past_k", "past_v"), normal(2, 2, 2, past, 8), strict=True)) if past else {}
    outputs = "y k2 v2" if past else "y"
    for symbolic in (None, {"q": "bq", "k": "bk", "v": "bk"}):
        agrees("MultiHeadAttention", inputs, outputs, symbolic=symbolic, num_heads=2, unidirectional=1)


PADDED_PROMPTS = grouped(2, 5, 0) | {"last": np.int32([4, 1])}


@pytest.mark.parametrize("symbolic", [None, dict.fromkeys("qkv", "bt")])
@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (grouped(2, 3, 0) | ANGLES | {"at": np.int64([[4, 0, 9], [1, 7, 7]])}, {"do_rotary": 1}),
        (grouped(1, 2, 3) | ANGLES | {"at": np.int64([[4, 0, 9]])}, {"do_rotary": 1}),
        (PADDED_PROMPTS, {}),
        (PADDED_PROMPTS | {"cos": None, "sin": None, "at": None, "bias": normal(2, 1, 5, 5)}, {}),
        (PADDED_PROMPTS, {"local_window_size": 2}),
        (PADDED_PROMPTS, {"softcap": 1.5}),
        (grouped(1, 3, 0), {"local_window_size": 0, "softcap": 1.5}),
    ],
)
def test_what_group_query_attention_does_only_in_a_first_prompt(inputs, attributes, symbolic):
    attributes = {"num_heads": 4, "kv_num_heads": 2, **attributes}
    agrees("GroupQueryAttention", inputs, "y k2 v2", constants=["total"], symbolic=symbolic, **attributes)


def test_group_query_attention_cannot_go_on_from_a_past_that_it_lacks():
    inputs = grouped(1, 2, 3) | {"past_k": None, "past_v": None}
    with pytest.raises(dynfuse.SpecError, match="its total length needs a past"):
        agrees("GroupQueryAttention", inputs, constants=["total"], num_heads=4, kv_num_heads=2)


@pytest.mark.parametrize(
    ("b_batch", "a_scales", "b_scales", "b_zeros"),
    [
        ((), (5,), (), ()),
        ((), (5, 1), (5,), (5,)),
        ((), (2, 5, 1), (), ()),
        ((2,), (), (2, 1, 5), (2, 1, 5)),
        ((2,), (), (2, 1, 1), ()),
    ],
)
def test_scales_broadcast_against_a_product_of_bytes(b_batch, a_scales, b_scales, b_zeros):
    """The matrices are square, so a scale would fit their rows as well as their columns."""
    a_scale, b_scale = (scale(abs(normal(*shape)) / 50) for shape in (a_scales, b_scales))
    b, b_zero = codes("uint8", *b_batch, 5, 5), np.asarray(codes("uint8", *b_zeros))
    inputs = {"a": codes("uint8", 2, 5, 5), "b": b, "as": a_scale, "s": b_scale, "az": None, "z": b_zero}
    agrees("MatMulIntegerToFloat", inputs, constants="bsz", tolerance=1e-4)
    inputs = {"a": normal(2, 5, 5), "b": b, "s": b_scale, "z": b_zero}
    agrees("DynamicQuantizeMatMul", inputs, tolerance=1e-4)


def test_one_scale_serves_a_zero_point_for_each_column():
    inputs = {"a": X, "b": codes("uint8", 16, 6), "s": scale(), "z": codes("uint8", 6)}
    agrees("DynamicQuantizeMatMul", inputs, constants="bsz", tolerance=1e-4)


@pytest.mark.parametrize("padding", [{"pads": [1, 1, 1, 1]}, {"auto_pad": "VALID"}])
def test_a_pool_of_bytes_counts_what_its_last_window_overhangs(padding):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1, **padding}
    agrees("QLinearAveragePool", triple("a", 1, 2, 6, 6) | RESULT, **window)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("RotaryEmbedding", {"x": X, "at": np.int64([-1]), **ANGLES}, {}),
        (
            "GroupQueryAttention",
            grouped(1, 1, 3) | ANGLES | {"at": np.int64([[-1]])},
            {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1},
        ),
        (
            "EmbedLayerNormalization",
            {
                "ids": -KEYS,
                "kinds": None,
                "words": X[0],
                "places": X[1],
                "by_kind": None,
                "g": VECTOR,
                "b": OTHER,
            },
            {},
        ),
    ],
)
def test_a_negative_position_or_token_does_not_count_from_the_end(operator, inputs, attributes):
    model, feed = one_node(f"com.microsoft.{operator}", inputs, constants=["total"], **attributes)
    with pytest.raises(dynfuse.SpecError, match="out of range"):
        dynfuse.run_reference(import_model(model).spec(), feed)
