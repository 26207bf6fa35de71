description: A product on tensor cores, of a and the transpose of b.
params: {m: 4096, n: 4096, k: 4096, precision: f16}
tensors:
  a: {shape: [$m, $k], dtype: $precision, data: {random: normal}}
  b: {shape: [$n, $k], dtype: $precision, data: {random: normal}}
  y: {memory: core}
operators:
  - y = matmul(a, b, transpose_b=true)
