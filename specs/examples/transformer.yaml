description: Decoder layers with RMS norm, causal attention and a gated feed-forward, built from blocks.
params: {batch: 2, length: 64, heads: 4, width: $heads * 64, layers: 2, precision: f32}

tensors:
  x: {shape: [$batch, $length, $width], dtype: $precision, data: {random: normal}}
  y: {memory: core}

blocks:
  # Each call has a w of its own.
  dense:
    inputs: [x]
    params: {width_in: $width, width_out: $width}
    tensors:
      w:
        shape: [$width_out, $width_in]
        dtype: $precision
        constant: true
        data: {random: normal, std: $width_in ** -0.5}
    operators:
      - y = linear(x, w)
    output: y

  split_heads:
    inputs: [x]
    operators:
      - y = transpose(reshape(x, shape=[$batch, $length, $heads, 64]), perm=[0, 2, 1, 3])
    output: y

  layer:
    inputs: [x]
    operators:
      - n = rms_norm(x)
      - a = attention(split_heads(dense(n)), split_heads(dense(n)), split_heads(dense(n)), causal=true)
      - h = x + dense(reshape(transpose(a, perm=[0, 2, 1, 3]), shape=x.shape))
      - gate, up = split(dense(rms_norm(h), width_out=4 * $width), parts=2)
      - y = h + dense(silu(gate) * up, width_in=2 * $width)
    output: y

operators:
  - y = layer(x, repeat=$layers)

expect: {reference: true}
