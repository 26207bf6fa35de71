description: The likeliest tokens of a vocabulary.
params: {rows: 16, columns: 50257, top: 40}
tensors:
  x: {shape: [$rows, $columns], dtype: f32, data: {random: normal}}
  values: {memory: core}
  positions: {memory: core}
operators:
  - values, positions = top_k(x, k=$top)
