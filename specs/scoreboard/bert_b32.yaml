description: BERT-base's encoder, with random weights.
params: {batch: 32, length: 128, layers: 12, heads: 12, head_size: 64, precision: f16}

tensors:
  embeddings: {shape: [$batch, $length, $heads * $head_size], dtype: $precision, data: {random: normal}}
  encoded: {memory: core}

blocks:
  dense:
    inputs: [x]
    params: {width_in: null, width: null}
    tensors:
      w:
        shape: [$width, $width_in]
        dtype: $precision
        constant: true
        data: {random: normal, std: $width_in ** -0.5}
      b: {shape: [$width], dtype: $precision, constant: true, data: {random: normal, std: 0.1}}
    operators:
      - y = linear(x, w, b)
    output: y

  norm:
    inputs: [x]
    params: {width: null}
    tensors:
      scale: {shape: [$width], dtype: $precision, constant: true, data: {random: normal, mean: 1, std: 0.1}}
      bias: {shape: [$width], dtype: $precision, constant: true, data: {random: normal, std: 0.1}}
    operators:
      - y = layer_norm(x, scale, bias, eps=1e-12)
    output: y

  split_heads:
    inputs: [x]
    operators:
      - y = transpose(reshape(x, shape=[$batch, $length, $heads, $head_size]), perm=[0, 2, 1, 3])
    output: y

  encoder:
    inputs: [x]
    params: {width: null}
    operators:
      - query = dense(x, width_in=$width, width=$width)
      - key = dense(x, width_in=$width, width=$width)
      - value = dense(x, width_in=$width, width=$width)
      - context = attention(split_heads(query), split_heads(key), split_heads(value))
      - merged = reshape(transpose(context, perm=[0, 2, 1, 3]), shape=[$batch, $length, $width])
      - projected = dense(merged, width_in=$width, width=$width)
      - attended = norm(x + projected, width=$width)
      - wide = dense(attended, width_in=$width, width=4 * $width)
      - narrow = dense(gelu(wide), width_in=4 * $width, width=$width)
      - result = norm(attended + narrow, width=$width)
    output: result

operators:
  - encoded = encoder(embeddings, width=$heads * $head_size, repeat=$layers)
