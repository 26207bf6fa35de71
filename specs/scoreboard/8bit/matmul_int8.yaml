description: An exact product of 8-bit integers, of a and the transpose of b.
params: {m: 4096, n: 4096, k: 4096}
tensors:
  a: {shape: [$m, $k], dtype: i8, data: {random: uniform, low: -128, high: 128}}
  b: {shape: [$n, $k], dtype: i8, data: {random: uniform, low: -128, high: 128}}
  y: {memory: core}
operators:
  - y = matmul(cast(a, to=i32), cast(b, to=i32), transpose_b=true)
