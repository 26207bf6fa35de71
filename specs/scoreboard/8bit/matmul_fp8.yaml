description: A product of 8-bit floats, of a and the transpose of b, each with one scale.
params: {m: 4096, n: 4096, k: 4096}
tensors:
  # These bytes are the finite, positive codes. The benchmark draws the codes of normal values instead.
  a: {shape: [$m, $k], dtype: u8, data: {random: uniform, high: 127}}
  b: {shape: [$n, $k], dtype: u8, data: {random: uniform, high: 127}}
  a_scale: {shape: [], dtype: f32, data: {random: uniform, low: 0.5, high: 1}}
  b_scale: {shape: [], dtype: f32, data: {random: uniform, low: 0.5, high: 1}}
  y: {memory: core}
operators:
  - a_values = dequantize(a, a_scale, format=e4m3, to=bf16)
  - b_values = dequantize(b, b_scale, format=e4m3, to=bf16)
  - y = matmul(a_values, b_values, transpose_b=true)
