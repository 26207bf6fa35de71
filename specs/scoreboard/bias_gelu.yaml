description: A bias and an exact GELU, where arithmetic competes with memory.
params: {rows: 32768, columns: 4096, precision: f16}
tensors:
  x: {shape: [$rows, $columns], dtype: $precision, data: {random: normal}}
  b: {shape: [$columns], dtype: $precision, constant: true, data: {random: normal}}
  y: {memory: core}
operators:
  - y = gelu(x + b)
