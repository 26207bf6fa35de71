description: Attention's scale, mask and softmax.
params: {batch: 128, rows: 1024, columns: 1024, spread: 1, precision: f16}
tensors:
  x: {shape: [$batch, $rows, $columns], dtype: $precision, data: {random: normal, std: $spread}}
  m: {shape: [$rows, $columns], dtype: $precision, data: {random: normal}}
  y: {memory: core}
operators:
  - y = softmax(x * 0.125 + m)
