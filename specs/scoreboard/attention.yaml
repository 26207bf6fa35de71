description: Scaled dot-product attention over a long sequence.
params: {batch: 8, heads: 16, length: 2048, head_size: 64, causal: false, precision: f16}
tensors:
  q: &heads {shape: [$batch, $heads, $length, $head_size], dtype: $precision, data: {random: normal}}
  k: *heads
  v: *heads
  y: {memory: core}
operators:
  - y = attention(q, k, v, causal=$causal)
