description: A product in full f32, without tensor cores.
params: {m: 4096, n: 4096, k: 4096, precision: f32}
tensors:
  a: {shape: [$m, $k], dtype: $precision, data: {random: normal}}
  b: {shape: [$k, $n], dtype: $precision, data: {random: normal}}
  y: {memory: core}
operators:
  - y = a @ b
