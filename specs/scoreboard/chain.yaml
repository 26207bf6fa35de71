description: Four elementwise operators and a broadcast, bound by memory.
params: {rows: 16384, columns: 4096, precision: f32}
tensors:
  a: {shape: [$rows, $columns], dtype: $precision, data: {random: normal}}
  b: {shape: [$rows, $columns], dtype: $precision, data: {random: normal}}
  c: {shape: [$columns], dtype: $precision, data: {random: normal}}
  y: {memory: core}
operators:
  - y = floor((a + b) / c) * a
