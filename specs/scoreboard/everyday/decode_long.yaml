description: Attention for one query over a long cache.
params: {batch: 1, heads: 16, key_heads: $heads, length: 16384, head_size: 128, precision: f16}
tensors:
  q: {shape: [$batch, $heads, 1, $head_size], dtype: $precision, data: {random: normal}}
  k: &cache {shape: [$batch, $key_heads, $length, $head_size], dtype: $precision, data: {random: normal}}
  v: *cache
  y: {memory: core}
operators:
  - y = attention(q, k, v)
