description: The running sum along each row. Its terms have both signs, so that a lost one shows.
params: {rows: 8192, columns: 2500, axis: 1}
tensors:
  x: {shape: [$rows, $columns], dtype: f32, data: {random: normal}}
  y: {memory: core}
operators:
  - y = cumsum(x, axis=$axis)
