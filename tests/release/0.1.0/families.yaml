# Each output is one kernel. Between them they reach every family, and every kind of configuration.
tensors:
  map_a: {shape: [4096, 4096], dtype: f32, data: {fill: 1}}
  map: {}
  transposed_a: {shape: [3, 45, 70], dtype: f16, data: {fill: 1}}
  transposed_b: {shape: [3, 70, 45], dtype: f16, data: {fill: 1}}
  transposed: {}
  row_x: {shape: [3000, 1280], dtype: f16, data: {fill: 1}}
  row: {}
  split_row_x: {shape: [2, 700000], dtype: f32, data: {fill: 1}}
  split_row: {}
  column_x: {shape: [20000, 96], dtype: f32, data: {fill: 1}}
  column: {}
  gathered_table: {shape: [100, 64], dtype: f32, constant: true, data: {fill: 1}}
  gathered_at: {shape: [9], dtype: i32, data: {fill: 1}}
  gathered: {}
  depthwise_x: {shape: [8, 56, 56, 96], dtype: f16, data: {fill: 1}}
  depthwise_w: {shape: [96, 3, 3, 1], dtype: f16, constant: true, data: {fill: 1}}
  depthwise: {}
  pool_x: {shape: [2, 15, 15, 20], dtype: f32, data: {fill: 1}}
  pool: {}
  matrix_vector_a: {shape: [2, 3000], dtype: f32, data: {fill: 1}}
  matrix_vector_w: {shape: [3000, 500], dtype: f32, constant: true, data: {fill: 1}}
  matrix_vector: {}
  f32_product_a: {shape: [300, 2000], dtype: f32, data: {fill: 1}}
  f32_product_b: {shape: [2000, 360], dtype: f32, data: {fill: 1}}
  f32_product: {}
  large_product_a: {shape: [5000, 512], dtype: f16, data: {fill: 1}}
  large_product_b: {shape: [2600, 512], dtype: f16, data: {fill: 1}}
  large_product: {}
  long_product_a: {shape: [49, 4608], dtype: f16, data: {fill: 1}}
  long_product_w: {shape: [512, 4608], dtype: f16, constant: true, data: {fill: 1}}
  long_product: {}
  short_product_a: {shape: [200000, 32], dtype: bf16, data: {fill: 1}}
  short_product_w: {shape: [384, 32], dtype: bf16, constant: true, data: {fill: 1}}
  short_product: {}
  residual_product_a: {shape: [4096, 768], dtype: f16, data: {fill: 1}}
  residual_product_w: {shape: [768, 768], dtype: f16, constant: true, data: {fill: 1}}
  residual_product_r: {shape: [4096, 768], dtype: f16, data: {fill: 1}}
  residual_product: {}
  odd_product_a: {shape: [1500, 333], dtype: f16, data: {fill: 1}}
  odd_product_b: {shape: [333, 1201], dtype: f16, data: {fill: 1}}
  odd_product: {}
  odd_direct_product_a: {shape: [1400, 333], dtype: f16, data: {fill: 1}}
  odd_direct_product_b: {shape: [333, 1101], dtype: f16, data: {fill: 1}}
  odd_direct_product: {}
  convolution_x: {shape: [8, 56, 56, 64], dtype: f16, data: {fill: 1}}
  convolution_w: {shape: [128, 3, 3, 64], dtype: f16, constant: true, data: {fill: 1}}
  convolution: {}
  normalized_x: {shape: [8, 28, 28, 128], dtype: f16, data: {fill: 1}}
  normalized_w: {shape: [256, 3, 3, 128], dtype: f16, constant: true, data: {fill: 1}}
  scale: {shape: [256], dtype: f16, constant: true, data: {fill: 1}}
  shift: {shape: [256], dtype: f16, constant: true, data: {fill: 1}}
  mean: {shape: [256], dtype: f16, constant: true, data: {fill: 1}}
  variance: {shape: [256], dtype: f16, constant: true, data: {fill: 1}}
  normalized: {}
  attention_q: {shape: [2, 8, 1000, 64], dtype: f16, data: {fill: 1}}
  attention_k: {shape: [2, 4, 1000, 64], dtype: f16, data: {fill: 1}}
  attention_v: {shape: [2, 4, 1000, 64], dtype: f16, data: {fill: 1}}
  attention: {}
  composed_attention_q: {shape: [2, 4, 200, 32], dtype: f32, data: {fill: 1}}
  composed_attention_k: {shape: [2, 4, 200, 32], dtype: f32, data: {fill: 1}}
  composed_attention_v: {shape: [2, 4, 200, 32], dtype: f32, data: {fill: 1}}
  composed_attention: {}
operators:
  - map = relu(map_a) + 1
  - transposed = transpose(transposed_a, perm=[0, 2, 1]) + transposed_b
  - row = softmax(row_x)
  - split_row = sum(split_row_x * split_row_x, axis=1)
  - column = max(column_x, axis=0)
  - gathered = gather(gathered_table, gathered_at)
  - depthwise = relu(conv2d(depthwise_x, depthwise_w, padding=1, groups=96))
  - pool = max_pool2d(pool_x, kernel=3, stride=2, padding=1)
  - matrix_vector = matrix_vector_a @ matrix_vector_w
  - f32_product = f32_product_a @ f32_product_b
  - large_product = matmul(large_product_a, large_product_b, transpose_b=true)
  - long_product = gelu(linear(long_product_a, long_product_w))
  - short_product = linear(short_product_a, short_product_w)
  - residual_product = linear(residual_product_a, residual_product_w) + residual_product_r
  - odd_product = odd_product_a @ odd_product_b
  - odd_direct_product = odd_direct_product_a @ odd_direct_product_b
  - convolution = conv2d(convolution_x, convolution_w, padding=1)
  - normalized = relu(batch_norm(conv2d(normalized_x, normalized_w, padding=1), scale, shift, mean, variance))
  - attention = attention(attention_q, attention_k, attention_v, causal=true)
  - composed_attention = softmax(matmul(composed_attention_q, composed_attention_k, transpose_b=true) * 0.25) @ composed_attention_v
