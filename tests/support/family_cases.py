"""A few kernels of each family, on shapes that reach its edges: ragged tiles, odd sizes, long sums."""

import itertools

from tests.support.kernels import spec_of

STENCIL = " + ".join(
    f"u[{i}:{i - 2 or ''}, {j}:{j - 2 or ''}, {k}:{k - 2 or ''}] * {i + 2 * j - k + 3}"
    for i, j, k in itertools.product(range(3), range(3), (0, 2))
)


def _paged_attention(dtype, q, key_heads, page, *arguments):
    """Each row of `q` has ten pages of a pool of nine. Indices from -4 to 4 count from both ends."""
    rows, _, _, dim = q
    pool = f"{dtype}[9, {key_heads}, {page}, {dim}]"
    own = f"reshape(transpose({{}}[t * 4 - 4], perm=[0, 2, 1, 3, 4]), shape=[{rows}, {key_heads}, -1, {dim}])"
    return (
        f"q: {dtype}{q}; k: {pool}; v: {pool}; t: i32[{rows}, 10]; p: i64[{rows}]",
        f"y = attention(q, {own.format('k')}, {own.format('v')}, {', '.join(arguments)})",
    )


def _attention_backward(results, dtype, heads, queries, keys, dims, mask="", causal="false"):
    """`heads` has the batch and the heads of q and of k. The forward pass's results are made up."""
    (batch, own, shared), (dim, value_dim) = heads, dims
    of_queries, of_keys = f"{dtype}[{batch}, {own}, {queries}", f"{dtype}[{batch}, {shared}, {keys}"
    return (
        f"q: {of_queries}, {dim}]; k: {of_keys}, {dim}]; v: {of_keys}, {value_dim}]; "
        f"o: {of_queries}, {value_dim}]; g: {of_queries}, {value_dim}]; "
        f"lse: f32[{batch}, {own}, {queries}]" + (mask and f"; m: {mask}"),
        f"{results} = attention_backward(q / 4, k, v, o, lse / 4 + 5, g, {mask and 'm, '}causal={causal})",
    )


_DQ, _DK, _DV, _DKV = "y, dk, dv", "dq, y, dv", "dq, dk, y", "dq, y, y2"

#: By name: tensor declarations, then formulas.
CASES = {
    "map-tail": ("a: f32[67, 131]; b: f16[131]", "y = floor(a * 4) + cast(b, to=f32)"),
    "map-transposed": ("a: f16[3, 45, 70]; b: f16[3, 70, 45]", "y = transpose(a, perm=[0, 2, 1]) + b"),
    "map-transposed-wide": (
        "a: bf16[2, 136, 72]; b: f32[2, 136, 72]; c: bf16[2, 72, 136]",
        "y = transpose(a, perm=[0, 2, 1]) * c + cast(transpose(b, perm=[0, 2, 1]), to=bf16)",
    ),
    "map-transposed-flags": ("a: bool[84, 37]; b: i64[37, 84]", "y = where(transpose(a), b, 7)"),
    "map-gathered-transposed": ("table: f16[30, 200]; at: i32[50]", "y = transpose(gather(table, at))"),
    "map-few-channels": ("x: f16[2, 3, 1400]", "y = transpose(x, perm=[0, 2, 1])"),
    "map-transposed-joined": ("a: f16[70, 24]; b: f16[70, 12]", "y = transpose(concat(a, b, axis=1)) * 2"),
    "map-upsampled": ("x: f16[2, 3, 5, 14]", "y = resize(x, size=[10, 28], layout=nchw)"),
    "map-upsampled-transposed": (
        "x: f16[2, 7, 9, 24]",
        "y = transpose(resize(x, size=[14, 18]), perm=[0, 3, 1, 2])",
    ),
    "stencil": ("u: f32[7, 21, 35]", f"y = {STENCIL}"),
    "row-short": ("x: f16[300, 77]", "y = softmax(x * 0.5)"),
    "row-kept": ("x: bf16[70, 1280]; const g: bf16[1280]", "y = layer_norm(x + x, g)"),
    "row-long": ("x: f32[9, 9001]", "y = softmax(x, log=true)"),
    "row-split": ("x: f32[2, 70000]", "y = softmax(x)"),
    "row-split-sum": ("x: f32[131075]", "y = max(x) + sum(x * x)"),
    "row-integers": ("x: i64[5, 3000]", "y = sum(x, axis=1) + argmax(x, axis=1)"),
    "row-staged": ("x: f16[2, 77, 40]", "y = transpose(softmax(x), perm=[0, 2, 1])"),
    "row-staged-long": ("x: f32[2, 36, 1100]", "y = transpose(softmax(x), perm=[0, 2, 1])"),
    "column-staged": ("x: bf16[3, 204, 24]", "y = transpose(instance_norm(x), perm=[0, 2, 1])"),
    "column-interleaved": ("x: f16[3, 45, 48]; const g: f16[48]", "y = group_norm(x, g, groups=4)"),
    "column-interleaved-split": (
        "x: f32[1, 9001, 6]",
        "y = transpose(group_norm(x, groups=2), perm=[0, 2, 1])",
    ),
    "column-interleaved-totals": ("x: i16[5, 70, 3, 16]", "y = max(x, axis=[1, 3])"),
    "column": ("x: f16[3, 130, 24]", "y = x - mean(x, axis=1, keepdims=true)"),
    "column-odd": ("x: f16[3, 20, 37]", "y = softmax(x, axis=1) + max(x, axis=1, keepdims=true)"),
    "column-split": ("x: f32[20000, 12]", "y = max(x, axis=0)"),
    "column-flags": ("x: bool[3, 37, 8]", "y = max(x, axis=1) & ~min(x, axis=1)"),
    "depthwise": (
        "x: f16[2, 13, 11, 24]; const w: f16[24, 3, 3, 1]; const b: f16[24]",
        "y = clamp(conv2d(x, w, b, padding=1, groups=24), min=0, max=6)",
    ),
    "pool": ("x: f32[2, 15, 15, 20]", "y = max_pool2d(x, kernel=3, stride=2, padding=1)"),
    "depthwise-rows": (
        "x: bf16[2, 3, 19, 24]; const w: bf16[3, 1, 5, 3]",
        "y = conv2d(x, w, padding=[2, 1], groups=3, layout=nchw)",
    ),
    "depthwise-volume": (
        "x: f32[1, 2, 7, 9, 11]; w: f32[2, 1, 3, 5, 3]",
        "y = conv3d(x, w, padding=2, dilation=[2, 1, 1], groups=2, layout=ncdhw)",
    ),
    "pool-rows": ("x: i8[2, 3, 13, 20]", "y = max_pool2d(-x, kernel=3, stride=2, padding=1, layout=nchw)"),
    "pool-transposed": (
        "x: f16[2, 7, 9, 10, 32]",
        "y = avg_pool3d(transpose(x, perm=[0, 4, 1, 2, 3]), kernel=3, stride=2, padding=1, layout=ncdhw)",
    ),
    "direct": ("x: f32[1, 9, 9, 40]; const w: f32[6, 3, 3, 40]", "y = conv2d(x, w, method=direct)"),
    "scan-short": ("x: f32[70, 3, 5]", "y = cumprod(x, exclusive=true) + x"),
    "scan": ("x: f16[5, 1208]", "y = relu(cumsum(x * x, reverse=true) - 9)"),
    "scan-split": ("x: i64[70001]", "y = cumsum(x, exclusive=true)"),
    "scan-columns": ("x: i8[2, 75, 44]", "y = transpose(cumsum(x * 50, axis=1), perm=[2, 0, 1])"),
    "scan-columns-split": ("x: f32[17001, 6]", "y = cumsum(x, axis=0, reverse=true, exclusive=true)"),
    "sort-short": ("x: f16[50, 13, 6]", "y, at = sort(x * 2, axis=1, descending=true)"),
    "top-k-few": ("x: f32[3, 70]", "best, at = top_k(round(x), k=8)", "y = best + cast(at, to=f32)"),
    "sort-few-wide": ("x: i64[33, 2]", "sorted, at = sort(x - 1, axis=0)", "y = sorted * at"),
    "sort": ("x: f32[3, 700]", "sorted, at = sort(abs(x))", "y = sorted + cast(at, to=f32)"),
    "sort-long": ("x: i16[2, 17500]", "sorted, y = sort(x * 16383)"),
    "top-k": ("x: f32[2, 9001]", "best, y = top_k(x, k=40)"),
    "top-k-wide": ("x: i64[5000, 3]", "best, at = top_k(x - 1, k=9, axis=0)", "y = best * at"),
    "matmul": ("a: f16[150, 200]; b: f16[136, 200]", "y = matmul(a, b, transpose_b=true)"),
    "matmul-transposed": ("a: bf16[2, 72, 64]; b: bf16[2, 72, 128]", "y = matmul(a, b, transpose_a=true)"),
    "matmul-8-byte-rows": ("a: bf16[70, 148]; b: bf16[148, 92]", "y = a @ b"),
    "matmul-4-byte-rows": ("a: f16[2, 70, 38]; b: f16[2, 70, 90]", "y = matmul(a, b, transpose_a=true)"),
    "matmul-odd": ("a: f16[37, 45]; b: f16[45, 51]", "y = relu(a) @ b"),
    "matmul-long-k": ("a: f16[33, 1100]; const w: f16[40, 1100]; r: f16[33, 40]", "y = linear(a, w) + r"),
    "matmul-columns": (
        "a: f16[2, 20, 32]; b: f16[2, 32, 45]; scale: f32[2, 1, 45]; table: i8[3]; at: i32[45]",
        "y = cast(a @ b, to=f32) * scale + cast(gather(table, at), to=f32)",
    ),
    "matmul-deep": ("a: f16[2, 30001, 8]; b: f16[2, 30001, 12]", "y = relu(matmul(a, b, transpose_a=true))"),
    "matmul-deep-f32": ("a: f32[9, 9000]; b: f32[9000, 7]", "y = a @ b + 1"),
    "matmul-short-k": ("a: f16[2100, 16]; const w: f16[96, 16]", "y = linear(a, w)"),
    "matmul-repacked": ("a: f16[3, 131]; b: f16[131, 1027]", "y = a @ b"),
    "matmul-f32": ("a: f32[2, 70, 600]; b: f32[600, 36]", "y = a @ b"),
    "matmul-packed-f32": ("a: f32[103, 1300]; const w: f32[300, 1300]", "y = linear(a, w)"),
    "stem-f32": ("x: f32[1, 19, 21, 3]; const w: f32[20, 7, 7, 3]", "y = conv2d(x, w, stride=2, padding=3)"),
    "convolution-f32": ("x: f32[2, 7, 9, 32]; const w: f32[48, 3, 3, 32]", "y = conv2d(x, w, padding=1)"),
    "matmul-tf32": ("a: f32[70, 100]; b: f32[100, 66]", "y = a @ b"),
    "matmul-integers": ("a: i8[20, 600]; b: i8[600, 9]", "y = a @ b"),
    "matmul-byte-words": (
        "a: u8[21, 1203]; b: i8[19, 1203]",
        "y = linear(cast(a * 127, to=i32), cast(b * 64, to=i32))",
    ),
    "conv-byte-words": (
        "x: i8[1, 9, 7, 68]; const w: u8[40, 3, 3, 68]",
        "y = conv2d(cast(x, to=i32), cast(w * 127, to=i32), padding=1)",
    ),
    "matrix-vector": ("a: f32[2, 300]; const w: f32[300, 50]", "y = relu(a @ w)"),
    "skinny": ("a: f16[3, 272]; const w: f16[77, 272]; r: f16[3, 77]", "y = linear(a, w) + r"),
    "skinny-inputs": ("a: bf16[70, 96]; b: bf16[96]", "y = a @ relu(b)"),
    "skinny-widened": ("a: f32[1, 80]; const w: f16[24, 80]", "y = linear(softmax(a), cast(w, to=f32))"),
    "skinny-gate-4": (
        "x: bf16[1, 352]; const g: bf16[352]; const u: bf16[43, 352]; const v: bf16[43, 352]",
        "a = rms_norm(x, g)",
        "y = silu(linear(a, quantized(u, bits=4))) * linear(a, quantized(v, bits=4))",
    ),
    "skinny-rotary-8": (
        "x: f16[4, 1, 128]; const w: f16[48, 128]; c: f16[8]; s: f16[8]",
        "heads = reshape(linear(layer_norm(x), quantized(w, group=64)), shape=[4, 3, 16])",
        "y = rotary_embedding(heads, c, s)",
    ),
    "skinny-4-f16": ("a: f16[2, 96]; const w: f16[9, 96]", "y = linear(a, quantized(w, bits=4, group=96))"),
    "skinny-4-f32": ("a: f32[1, 64]; const w: f32[30, 64]", "y = linear(a, quantized(w, bits=4))"),
    "skinny-4-offsets": (
        "a: f32[7, 352]; const w: f32[18, 352]",
        "y = linear(rms_norm(a), quantized(w, bits=4, offsets=true))",
    ),
    "skinny-8-bf16": (
        "a: bf16[1, 48]; const q: i8[30, 48]; const s: bf16[30]",
        "y = linear(a, dequantize(q * 127, s, axis=0))",
    ),
    "skinny-8-f32": ("a: f32[2, 64]; const w: f32[30, 64]", "y = linear(a, quantized(w))"),
    "skinny-zeros-4": (
        "a: f16[2, 256]; const q: i8[30, 256]; const s: f16[30, 2]; const z: u8[30, 2]",
        "y = linear(a, dequantize(q * 3, s, z, group=128, format=int4))",
    ),
    "skinny-offsets-8": (
        "a: bf16[1, 80]; const q: i8[30, 80]; s: f32[30, 5]; const z: i8[]; const o: f32[30, 5]",
        "y = linear(a, dequantize(q * 63, s, z, o * 60, group=16, to=bf16))",
    ),
    "skinny-batch": ("a: f16[13, 272]; const w: f16[77, 272]; r: f16[13, 77]", "y = linear(a, w) + r"),
    "skinny-chosen-gate-4": (
        "x: f16[3, 1, 96]; const w: f16[6, 22, 96]; i: i32[3, 2]",
        "q = quantized(w, bits=4)",
        "y = tanh(gather_linear(x, q, i) / 8) * gather_linear(x, q, i - 3)",
    ),
    "chosen-tiles": (
        "x: f16[70, 40]; const w: f16[3, 24, 40]; i: i32[70]",
        "y = gather_linear(x, w, i * i % 3)",
    ),
    "skinny-batch-fp8-channels": (
        "a: f16[12, 272]; const w: f16[40, 272]; const s: f32[40]",
        "x = dequantize(quantize(a, 0.25, to=e4m3), 0.25, format=e4m3, to=f16)",
        "y = linear(x, dequantize(quantize(w, 0.01, to=e4m3), s, axis=0, format=e4m3, to=f16))",
    ),
    "skinny-batch-fp8-blocks": (
        "a: bf16[9, 384]; t: f32[9, 3]; const w: bf16[24, 384]; const s: f32[24, 3]",
        "x = dequantize(quantize(a, 0.25, to=e4m3), t, group=128, format=e4m3, to=bf16)",
        "y = linear(x, dequantize(quantize(w, 0.5, to=e5m2), s, group=128, format=e5m2, to=bf16))",
    ),
    "skinny-batch-packed": ("a: bf16[10, 100]; const w: bf16[100, 40]", "y = relu(a @ w)"),
    "skinny-batch-gate-4": (
        "x: bf16[6, 352]; const g: bf16[352]; const u: bf16[20, 352]; const v: bf16[20, 352]",
        "a = rms_norm(x, g)",
        "y = silu(linear(a, quantized(u, bits=4))) * linear(a, quantized(v, bits=4))",
    ),
    "skinny-batch-rotary-8": (
        "x: f16[9, 1, 128]; const w: f16[48, 128]; c: f16[8]; s: f16[8]",
        "heads = reshape(linear(layer_norm(x), quantized(w, group=64)), shape=[9, 3, 16])",
        "y = rotary_embedding(heads, c, s)",
    ),
    "skinny-batch-zeros-4": (
        "a: f16[5, 768]; const q: i8[16, 768]; const s: f16[16, 6]; const z: u8[16, 6]",
        "y = linear(a, dequantize(q * 3, s, z, group=128, format=int4))",
    ),
    "skinny-batch-offsets-8": (
        "a: bf16[5, 80]; const q: i8[30, 80]; const s: f32[30, 5]; const z: i8[]; const o: f32[30, 5]",
        "y = linear(a, dequantize(q * 63, s, z, o * 60, group=16, to=bf16))",
    ),
    "matmul-4-bit": ("a: f16[23, 608]; const w: f16[19, 608]", "y = linear(a, quantized(w, bits=4))"),
    "matmul-8-bit-odd": ("a: f32[7, 45]; const w: f32[19, 45]", "y = linear(a, quantized(w, group=16))"),
    "convolution": (
        "x: f16[2, 9, 9, 16]; const w: f16[40, 3, 3, 16]; r: f16[2, 5, 5, 40]",
        "y = relu(conv2d(x, w, stride=2, padding=1) + r)",
    ),
    "convolution-missing-taps": (
        "g: f16[2, 5, 4, 64]; w: f16[64, 3, 3, 24]",
        "y = conv_transpose2d(g, w, stride=2, padding=1, output_padding=1)",
    ),
    "convolution-weight-gradient": (
        "x: f16[4, 15, 16, 8]; g: f16[4, 8, 8, 24]",
        "y = conv_weight_gradient(x, g, kernel=3, stride=2, padding=1)",
    ),
    "convolution-nchw": (
        "x: f16[1, 6, 9, 10]; const w: f16[12, 3, 3, 3]",
        "y = conv2d(x, w, padding=1, groups=2, layout=nchw)",
    ),
    "matmul-norm": (
        "a: f16[70, 40]; const w: f16[56, 40]; const g: f16[56]; r: f16[70, 56]",
        "h = linear(a, w) + r",
        "y = layer_norm(h, g) + h",
    ),
    "matmul-softmax-odd": ("a: bf16[2, 20, 16]; b: bf16[2, 16, 45]", "y = softmax(a @ b / 4)"),
    "matmul-softmax-along-m": (
        "a: f16[2, 38, 300]; b: f16[2, 300, 64]",
        "y = transpose(softmax(a @ b / 16), perm=[0, 2, 1])",
    ),
    "matmul-softmax-tf32": ("a: f32[70, 24]; const w: f32[44, 24]", "y = softmax(linear(a, w) / 8)[1:, :43]"),
    "matmul-f32-result": ("a: f16[70, 24]; b: f16[24, 44]", "y = cast(a @ b, to=f32)"),
    "matmul-head-norm": (
        "a: f16[40, 24]; const w: f16[288, 24]; const g: f16[32]",
        "y = rms_norm(reshape(linear(a, w), shape=[40, 9, 32]), g)",
    ),
    "matmul-long-sum": ("a: f16[2, 70, 24]; b: f16[24, 320]", "y = mean(relu(a @ b), axis=[1, 2])"),
    "matmul-row-integers": (
        "a: i8[33, 16]; b: i8[16, 37]",
        "h = cast(a, to=f16) @ cast(b, to=f16)",
        "y = argmin(h, axis=1) + sum(cast(h, to=i64), axis=1) * cast(max(h > 25, axis=1), to=i64)",
    ),
    "matmul-along-m": (
        "a: f16[2, 148, 24]; b: f16[2, 24, 64]; r: f16[2, 64, 148]",
        "y = transpose(a @ b, perm=[0, 2, 1]) + r",
    ),
    "convolution-repacked-vectors": (
        "x: bf16[2, 72, 14, 20]; const w: bf16[72, 72, 3, 3]",
        "y = conv2d(x, w, stride=[2, 1], padding=1, layout=nchw)",
    ),
    "convolution-repacked": (
        "x: f16[2, 40, 19, 21]; const w: f16[72, 40, 3, 3]",
        "y = conv2d(x, w, padding=1, layout=nchw)",
    ),
    "convolution-direct": (
        "x: f16[2, 24, 17, 20]; const w: f16[20, 12, 3, 3]",
        "y = conv2d(x, w, padding=1, groups=2, layout=nchw)",
    ),
    "attention-decode": (
        "q: f16[2, 4, 1, 32]; k: f16[2, 1, 900, 32]; v: f16[2, 1, 900, 20]; m: bool[2, 4, 1, 900]",
        "y = attention(q, k, v, m) * 2",
    ),
    "attention-few-queries": (
        "q: bf16[1, 3, 5, 16]; k: bf16[1, 1, 801, 16]; v: bf16[1, 1, 801, 16]",
        "y = attention(q, k, v, causal=end)",
    ),
    "attention-ragged-decode": (
        "q: f32[2, 3, 7, 24]; k: f32[2, 3, 37, 24]; v: f32[2, 3, 37, 5]; m: f32[7, 37]",
        "y = attention(q, k, v, m, causal=end)",
    ),
    "attention-cache": (
        "q: bf16[2, 4, 1, 64]; k: bf16[2, 2, 1000, 64]; v: bf16[2, 2, 1000, 64]; p: i64[2]",
        "y = attention(q, k, v, offset=p * 333 + 7)",
    ),
    "attention-cache-prompt": (
        "q: f16[1, 2, 70, 32]; k: f16[1, 1, 200, 32]; v: f16[1, 1, 200, 32]; p: i32[]",
        "y = attention(q, k, v, offset=p + 50)",
    ),
    "attention-window": (
        "q: f16[1, 1, 150, 16]; k: f16[1, 1, 230, 16]; v: f16[1, 1, 230, 16]",
        "y = attention(q, k, v, causal=end, window=37)",
    ),
    "attention-window-cache": (
        "q: bf16[2, 2, 3, 32]; k: bf16[2, 1, 500, 32]; v: bf16[2, 1, 500, 32]; p: i64[2]",
        "y = attention(q, k, v, offset=p * 90 + 200, window=130)",
    ),
    "attention-paged-decode": _paged_attention("bf16", [3, 6, 1, 64], 2, 32, "offset=p * 130 + 33"),
    "attention-paged-window": _paged_attention(
        "f16", [2, 7, 1, 72], 1, 12, "offset=p * 30 + 50", "window=41"
    ),
    "attention-paged-prompt": _paged_attention("f16", [2, 3, 16, 32], 1, 16, "offset=p * 48 + 16"),
    "attention-empty-splits": (
        "q: f16[1, 2, 9, 16]; k: f16[1, 2, 800, 16]; v: f16[1, 2, 800, 16]",
        "y = attention(q, k, v, causal=start)",
    ),
    "attention": (
        "q: f16[1, 2, 70, 64]; k: f16[1, 1, 150, 64]; v: f16[1, 1, 150, 64]",
        "y = attention(q, k, v)",
    ),
    "attention-causal": (
        "q: bf16[1, 1, 70, 128]; k: bf16[1, 1, 40, 128]; v: bf16[1, 1, 40, 128]",
        "y = attention(q, k, v, causal=end)",
    ),
    "attention-masked": (
        "q: f16[2, 1, 33, 20]; k: f16[2, 1, 47, 20]; v: f16[2, 1, 47, 10]; m: bool[2, 1, 1, 47]",
        "y = attention(q, k, v, m)",
    ),
    "attention-biased": (
        "q: f16[1, 2, 20, 32]; k: f16[1, 2, 38, 32]; v: f16[1, 2, 38, 32]; m: f16[20, 38]",
        "y = attention(q, k, v, m)",
    ),
    # The first 30 queries see no key.
    "attention-logsumexp": (
        "q: f16[1, 2, 70, 32]; k: f16[1, 1, 40, 32]; v: f16[1, 1, 40, 32]",
        "y, lse = attention(q, k, v, causal=end, logsumexp=true)",
    ),
    "attention-logsumexp-decode": (
        "q: bf16[2, 3, 1, 16]; k: bf16[2, 1, 801, 16]; v: bf16[2, 1, 801, 12]; m: bool[2, 3, 1, 1]",
        "y, lse = attention(q, k, v, m, logsumexp=true)",
    ),
    "attention-dq": _attention_backward(_DQ, "f16", (1, 2, 1), 70, 45, (20, 10), causal="end"),
    "attention-dq-masked": _attention_backward(_DQ, "f32", (2, 1, 1), 9, 67, (8, 72), "bool[2, 1, 1, 67]"),
    "attention-dkv": _attention_backward(_DKV, "bf16", (1, 2, 1), 45, 70, (64, 7), causal="start"),
    "attention-dv": _attention_backward(_DV, "f16", (1, 1, 1), 5, 33, (16, 136), causal="end"),
    "attention-f32": (
        "q: f32[1, 1, 40, 256]; k: f32[1, 1, 40, 256]; v: f32[1, 1, 40, 256]",
        "y = attention(q, k, v)",
    ),
}

#: Too slow for emulation or a checker. They fill a GPU several times over, which exposes a missing wait.
LARGE_CASES = {
    "matmul-large": ("a: f16[5000, 520]; b: f16[2600, 520]", "y = matmul(a, b, transpose_b=true)"),
    "matmul-large-transposed": (
        "a: f16[1024, 2048]; b: f16[1024, 2304]",
        "y = matmul(a, b, transpose_a=true)",
    ),
    "matmul-large-8-byte-rows": ("a: bf16[20000, 500]; b: bf16[500, 300]", "y = a @ b"),
    "matmul-large-4-byte-rows": (
        "a: f16[20000, 250]; b: f16[298, 250]",
        "y = matmul(a, b, transpose_b=true)",
    ),
    "matmul-large-gram": ("x: f16[300, 197, 96]", "y = matmul(x, x, transpose_a=true)"),
    "matmul-large-k": ("a: f16[49, 4608]; const w: f16[512, 4608]", "y = gelu(linear(a, w))"),
    "skinny-batch-large": ("a: bf16[30, 8200]; const w: bf16[2056, 8200]", "y = linear(a, w)"),
    "skinny-batch-large-gate": (
        "x: f16[100, 1024]; const u: f16[4096, 1024]; const v: f16[4096, 1024]",
        "y = tanh(linear(x, u) / 32) * linear(x, v)",
    ),
    "skinny-batch-large-offsets-4": (
        "a: bf16[64, 4096]; const q: i8[1024, 4096]; const s: bf16[1024, 128]; const o: bf16[1024, 128]",
        "y = linear(a, dequantize(q * 5 - 3, s, offset=o, group=32, format=int4))",
    ),
    "matmul-long-k-tiles": ("a: bf16[24, 1416]; b: bf16[1416, 4160]", "y = a @ b"),
    "matmul-long-k-tiles-tf32": ("a: f32[24, 708]; const w: f32[200, 708]", "y = linear(a, w)"),
    "matmul-large-norm": (
        "a: f16[40000, 72]; const w: f16[120, 72]; const g: f16[120]",
        "y = rms_norm(gelu(linear(a, w)), g)",
    ),
    "matmul-large-softmax": ("a: f16[40000, 200]; b: f16[200, 250]", "y = softmax(a @ b / 16)"),
    "matmul-large-odd": ("a: f16[1500, 333]; b: f16[333, 1201]", "y = relu(a) @ b"),
    "matmul-large-tf32": ("a: f32[1100, 300]; b: f32[300, 1202]", "y = a @ b"),
    "convolution-large-nchw": (
        "x: f16[90, 16, 28, 28]; const w: f16[136, 16, 3, 3]; const b: f16[136]",
        "y = conv2d(x, w, b, padding=1, layout=nchw)",
    ),
    "stem": ("x: f16[4, 224, 224, 3]; const w: f16[64, 7, 7, 3]", "y = conv2d(x, w, stride=2, padding=3)"),
    "stem-weight-gradient": (
        "x: f16[4, 224, 224, 3]; g: f16[4, 112, 112, 64]",
        "y = conv_weight_gradient(x, g, kernel=7, stride=2, padding=3)",
    ),
    "convolution-large-weight-gradient": (
        "x: bf16[21, 27, 27, 72]; g: bf16[21, 27, 27, 136]",
        "y = conv_weight_gradient(x, g, kernel=3, padding=1)",
    ),
    "convolution-large-missing-taps": (
        "g: bf16[24, 27, 27, 128]; w: bf16[128, 3, 3, 136]",
        "y = conv_transpose2d(g, w, stride=2, padding=1, output_padding=1)",
    ),
    "convolution-large-direct": (
        "x: bf16[9, 75, 75, 96]; const w: bf16[48, 5, 5, 96]",
        "y = conv2d(x, w, padding=2, dilation=2)",
    ),
    "attention-large": (
        "q: f16[2, 8, 1000, 64]; k: f16[2, 4, 1000, 64]; v: f16[2, 4, 1000, 64]",
        "y = attention(q, k, v, causal=true)",
    ),
    "attention-large-logsumexp": (
        "q: bf16[2, 8, 1000, 128]; k: bf16[2, 4, 1000, 128]; v: bf16[2, 4, 1000, 128]",
        "y, lse = attention(q, k, v, causal=true, logsumexp=true)",
    ),
    "attention-wide": (
        "q: f16[1, 4, 500, 256]; k: f16[1, 2, 500, 256]; v: f16[1, 2, 500, 256]",
        "y = attention(q, k, v, causal=true)",
    ),
    "attention-large-decode": (
        "q: f16[1, 8, 1, 128]; k: f16[1, 2, 20000, 128]; v: f16[1, 2, 20000, 128]",
        "y = attention(q, k, v)",
    ),
    "attention-paged-large-batch": _paged_attention("f16", [24, 8, 1, 64], 2, 32, "offset=p * 131 + 40"),
    "ragged-residual-large": (
        "a: f16[2000, 256]; const w: f16[1000, 256]; r: f16[2000, 1000]",
        "y = linear(a, w) * r",
    ),
    "attention-large-dq": _attention_backward(_DQ, "f16", (2, 4, 2), 1000, 1100, (128, 128), causal="end"),
    "attention-large-dkv": _attention_backward(_DKV, "f16", (2, 8, 4), 500, 700, (128, 128), causal="end"),
    "attention-large-dkv-full": _attention_backward(_DKV, "f16", (2, 4, 1), 1024, 640, (64, 64)),
    "attention-dkv-biased": _attention_backward(_DKV, "f16", (2, 4, 2), 370, 90, (7, 24), "f16[370, 90]"),
    "attention-wide-dq": _attention_backward(_DQ, "f16", (1, 2, 2), 300, 300, (256, 256), causal="true"),
    "attention-wide-dk": _attention_backward(_DK, "f16", (1, 2, 2), 300, 300, (256, 256), causal="true"),
    "attention-large-f32": (
        "q: f32[2, 12, 900, 64]; k: f32[2, 12, 900, 64]; v: f32[2, 12, 900, 64]",
        "y = attention(q, k, v, causal=true)",
    ),
    "stencil-large": ("u: f32[101, 103, 130]", f"y = {STENCIL}"),
    "scan-large": ("x: i32[3, 5000004]", "y = cumsum(x)"),
    "scan-large-columns": ("x: f32[3000, 2500]", "y = cumsum(x, axis=0)"),
    "sort-large": ("x: f32[2, 3000001]", "sorted, y = sort(x)"),
    "sort-large-wide": ("x: f64[300000, 3]", "best, y = top_k(x, k=100000, axis=0)"),
    "sort-large-rows": ("x: bf16[500, 9000]", "sorted, y = sort(x)"),
    "top-k-large": ("x: f16[3, 2000000]", "best, y = top_k(x, k=300)"),
    "row-large": ("x: f32[4, 3000000]", "y = x - mean(x, axis=1, keepdims=true)"),
}


def family_case(name):
    """The spec, and the relative tolerance that its narrowest type has by default."""
    declarations, *formulas = (CASES | LARGE_CASES)[name]
    tf32 = name.endswith("tf32")
    is_exact = name == "map-tail" or not (tf32 or "f16" in declarations)
    rtol = 1e-4 if is_exact else 5e-2 if "bf16" in declarations else 1e-2
    outputs = "y lse" if "logsumexp" in name else "y y2" if "dkv" in name else "y"
    return spec_of(declarations, *formulas, outputs=outputs, options={"tf32": tf32}), rtol
