description: The first half of BERT's feed-forward layer.
params: {rows: 16384, width_in: 768, width: 3072, precision: f16}
tensors:
  x: {shape: [$rows, $width_in], dtype: $precision, data: {random: normal}}
  w:
    shape: [$width, $width_in]
    dtype: $precision
    constant: true
    data: {random: normal, std: $width_in ** -0.5}
  b: {shape: [$width], dtype: $precision, constant: true, data: {random: normal}}
  y: {memory: core}
operators:
  - y = gelu(linear(x, w, b))
