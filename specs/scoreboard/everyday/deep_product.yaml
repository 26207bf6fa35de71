description: A product with small M and N and a very large K, as in a weight's gradient.
params: {m: 64, n: 48, k: 400000, precision: f16}
tensors:
  a: {shape: [$k, $m], dtype: $precision, data: {random: normal}}
  b: {shape: [$k, $n], dtype: $precision, data: {random: normal}}
  y: {memory: core}
operators:
  - y = transpose(a) @ b
