description: The variance of a whole tensor.
params: {rows: 8192, columns: 8192}
tensors:
  x: {shape: [$rows, $columns], dtype: f32, data: {random: normal, mean: 3}}
  y: {memory: core}
operators:
  - y = mean((x - mean(x)) ** 2)
