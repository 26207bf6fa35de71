description: A residual sum and its layer norm.
params: {rows: 65536, columns: 1024, precision: f16}
tensors:
  x: {shape: [$rows, $columns], dtype: $precision, data: {random: normal}}
  r: {shape: [$rows, $columns], dtype: $precision, data: {random: normal}}
  g: {shape: [$columns], dtype: $precision, constant: true, data: {random: normal}}
  b: {shape: [$columns], dtype: $precision, constant: true, data: {random: normal}}
  y: {memory: core}
operators:
  - y = layer_norm(x + r, g, b)
