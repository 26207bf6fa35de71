description: A stable sort of each row. Among this many f32 values some are equal.
params: {rows: 1024, columns: 2000}
tensors:
  x: {shape: [$rows, $columns], dtype: f32, data: {random: uniform}}
  values: {memory: core}
  positions: {memory: core}
operators:
  - values, positions = sort(x)
