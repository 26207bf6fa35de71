# Run this file to repeat the run that wrote it.
version: 1
name: families
seed: 0
options: {fuse: true, tf32: false}
tensors:
  map_a:
    shape: [4096, 4096]
    dtype: f32
    data: {fill: 1}
  map: {memory: core}
  transposed_a:
    shape: [3, 45, 70]
    dtype: f16
    data: {fill: 1}
  transposed_b:
    shape: [3, 70, 45]
    dtype: f16
    data: {fill: 1}
  transposed: {memory: core}
  row_x:
    shape: [3000, 1280]
    dtype: f16
    data: {fill: 1}
  row: {memory: core}
  split_row_x:
    shape: [2, 700000]
    dtype: f32
    data: {fill: 1}
  split_row: {memory: core}
  column_x:
    shape: [20000, 96]
    dtype: f32
    data: {fill: 1}
  column: {memory: core}
  gathered_table:
    shape: [100, 64]
    dtype: f32
    constant: true
    data: {fill: 1}
  gathered_at:
    shape: [9]
    dtype: i32
    data: {fill: 1}
  gathered: {memory: core}
  depthwise_x:
    shape: [8, 56, 56, 96]
    dtype: f16
    data: {fill: 1}
  depthwise_w:
    shape: [96, 3, 3, 1]
    dtype: f16
    constant: true
    data: {fill: 1}
  depthwise: {memory: core}
  pool_x:
    shape: [2, 15, 15, 20]
    dtype: f32
    data: {fill: 1}
  pool: {memory: core}
  matrix_vector_a:
    shape: [2, 3000]
    dtype: f32
    data: {fill: 1}
  matrix_vector_w:
    shape: [3000, 500]
    dtype: f32
    constant: true
    data: {fill: 1}
  matrix_vector: {memory: core}
  f32_product_a:
    shape: [300, 2000]
    dtype: f32
    data: {fill: 1}
  f32_product_b:
    shape: [2000, 360]
    dtype: f32
    data: {fill: 1}
  f32_product: {memory: core}
  large_product_a:
    shape: [5000, 512]
    dtype: f16
    data: {fill: 1}
  large_product_b:
    shape: [2600, 512]
    dtype: f16
    data: {fill: 1}
  large_product: {memory: core}
  long_product_a:
    shape: [49, 4608]
    dtype: f16
    data: {fill: 1}
  long_product_w:
    shape: [512, 4608]
    dtype: f16
    constant: true
    data: {fill: 1}
  long_product: {memory: core}
  short_product_a:
    shape: [200000, 32]
    dtype: bf16
    data: {fill: 1}
  short_product_w:
    shape: [384, 32]
    dtype: bf16
    constant: true
    data: {fill: 1}
  short_product: {memory: core}
  residual_product_a:
    shape: [4096, 768]
    dtype: f16
    data: {fill: 1}
  residual_product_w:
    shape: [768, 768]
    dtype: f16
    constant: true
    data: {fill: 1}
  residual_product_r:
    shape: [4096, 768]
    dtype: f16
    data: {fill: 1}
  residual_product: {memory: core}
  odd_product_a:
    shape: [1500, 333]
    dtype: f16
    data: {fill: 1}
  odd_product_b:
    shape: [333, 1201]
    dtype: f16
    data: {fill: 1}
  odd_product: {memory: core}
  odd_direct_product_a:
    shape: [1400, 333]
    dtype: f16
    data: {fill: 1}
  odd_direct_product_b:
    shape: [333, 1101]
    dtype: f16
    data: {fill: 1}
  odd_direct_product: {memory: core}
  convolution_x:
    shape: [8, 56, 56, 64]
    dtype: f16
    data: {fill: 1}
  convolution_w:
    shape: [128, 3, 3, 64]
    dtype: f16
    constant: true
    data: {fill: 1}
  convolution: {memory: core}
  normalized_x:
    shape: [8, 28, 28, 128]
    dtype: f16
    data: {fill: 1}
  normalized_w:
    shape: [256, 3, 3, 128]
    dtype: f16
    constant: true
    data: {fill: 1}
  scale:
    shape: [256]
    dtype: f16
    constant: true
    data: {fill: 1}
  shift:
    shape: [256]
    dtype: f16
    constant: true
    data: {fill: 1}
  mean:
    shape: [256]
    dtype: f16
    constant: true
    data: {fill: 1}
  variance:
    shape: [256]
    dtype: f16
    constant: true
    data: {fill: 1}
  normalized: {memory: core}
  attention_q:
    shape: [2, 8, 1000, 64]
    dtype: f16
    data: {fill: 1}
  attention_k:
    shape: [2, 4, 1000, 64]
    dtype: f16
    data: {fill: 1}
  attention_v:
    shape: [2, 4, 1000, 64]
    dtype: f16
    data: {fill: 1}
  attention: {memory: core}
  composed_attention_q:
    shape: [2, 4, 200, 32]
    dtype: f32
    data: {fill: 1}
  composed_attention_k:
    shape: [2, 4, 200, 32]
    dtype: f32
    data: {fill: 1}
  composed_attention_v:
    shape: [2, 4, 200, 32]
    dtype: f32
    data: {fill: 1}
  composed_attention: {memory: core}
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
lock:
  version: 1
  release: 0.1.0
  inputs:
    attention_k: dbea7ce4fc4387b665433c647471ef6cbf19c2ca3d51aa32a1a86ab51603730a
    attention_q: 65d924ee7915d7df221bc9eb8ce6875b776771002f9efd069cef0aa2dc111911
    attention_v: dbea7ce4fc4387b665433c647471ef6cbf19c2ca3d51aa32a1a86ab51603730a
    column_x: 063f687756af0778eae4c0d45353dfeef4fa0fb3dedaa7e03ad29f0e0cfd1189
    composed_attention_k: e8a9cf64882d98781344cc31b4bf3d8750f53c664ecd86fe5d4d2550dd24d163
    composed_attention_q: e8a9cf64882d98781344cc31b4bf3d8750f53c664ecd86fe5d4d2550dd24d163
    composed_attention_v: e8a9cf64882d98781344cc31b4bf3d8750f53c664ecd86fe5d4d2550dd24d163
    convolution_w: 7139d05a6f5e056b67dd294b9851a42de538533d833792ff507e5c47e71205a6
    convolution_x: 96f8b5fad73b6ba998be1a04dafb077e59565ebf240cf778b7fc4f697039588b
    depthwise_w: bdbb9557461ab5065bfc63b1e5913934e77e070f8c1514f0782807fab4357085
    depthwise_x: 6004ecc1fe15306b85cfb0b385a1f8a981275bd16d580391d382c67740d33345
    f32_product_a: 31900cd094eeb1ee6dd7c875f640e0a428a9a30a982354387d79ad7fbdd87f11
    f32_product_b: a8feb9c90d12de96881fb6a3b6ad2d5f048bddb69cf067bdfc128d312c017d7e
    gathered_at: dba3401b79ddba7dd7ae51264a01a80157347acdbdf2efb2f18600dd476cc9a9
    gathered_table: 727a324a13a81b850a7a8589257ec9ab5798f6a0428a0255dd5d9366f4accb2b
    large_product_a: b9c26226358277b629d25f3e7c2d1f154cde5c950886e5a43c108cd3af5b49d4
    large_product_b: 2b2809177e253de85d35408798eee78f34652e30f91ee9143a2ce3d76eba422e
    long_product_a: decebd5acfa78da2474a4737a1ada456a4fd7e2f3672617148e3acfa563e1158
    long_product_w: 824818fc7b31c210138e0f4455ed4f5652501aa2618a055920048c4ebb37e601
    map_a: 17270ffba329a90f158af707bc812e60abbe019cf99957e8a6786bd86aff51ae
    matrix_vector_a: 12dfd3e51963d33c9fd4068548acd6fc7c4b32cfe4985ead99ca8cc8eb327d83
    matrix_vector_w: a3475d434cf31402ba6d0f7d34494b0b566af3f96a49acfa29b8fea51fcb4db9
    mean: b52f1a391580ca061d258dac1af97a7a9c494c68059238948fc2f98f3d4e5028
    normalized_w: ceb275ccce51e15128dca1d2f8226a58bbb4130a473f93a68d912b5b77a56ad1
    normalized_x: 196214f81792e7c69211c16013afc49e2f907af5ae66a9e7d7b13c847943c7bb
    odd_direct_product_a: b7809be8ce8f85100e7acc76873bd5f7e3584ad2f9b1b0ba248173ba39e83231
    odd_direct_product_b: 66075a6fc1e6882964e18814a4938bd66225a3fd9275fadce9420f1eb9ef08c2
    odd_product_a: 6b84864a9d217ca01f9d36de98e84b3873b666858816580bc528a51f52ab96c7
    odd_product_b: 100026160c9b5b122c2d1cf4b5cb72b5c6d16b88178b377b2c1c2ca0e586851d
    pool_x: 77c2a7d3683470eba2d65f90dac0b850594a19666da3ce24f67184a53d9dd6b2
    residual_product_a: ef58d423d8192b1dac5038643219ed0afb2b5a805a7f8aafbf7459e1af26de9d
    residual_product_r: ef58d423d8192b1dac5038643219ed0afb2b5a805a7f8aafbf7459e1af26de9d
    residual_product_w: 8e55537014b9ee43b38945e4c08eff6c88a145fc18a7bae0fb41b7d36c8db2f4
    row_x: ebfba0c8cf3633a49cd03994d8dbb793cda2dc1a5d6b91ccdc7da8924f3a42e9
    scale: b52f1a391580ca061d258dac1af97a7a9c494c68059238948fc2f98f3d4e5028
    shift: b52f1a391580ca061d258dac1af97a7a9c494c68059238948fc2f98f3d4e5028
    short_product_a: 6015e2ba9390cf7754bc906ffd8e082e3deece6506cba2e4a21ca919db23c1ea
    short_product_w: 98c4b447a6d151a553ac83e5140e21e68927df95a8ec25f720d6b1cd02a96f99
    split_row_x: ff75547337610ae18322e80f11afa6ce661611a6d261e5a7da932a4d70151664
    transposed_a: b13b4150395f87bbe8c573196673323e4290d9e9d8d4bfc432cab76149da4a9a
    transposed_b: b13b4150395f87bbe8c573196673323e4290d9e9d8d4bfc432cab76149da4a9a
    variance: b52f1a391580ca061d258dac1af97a7a9c494c68059238948fc2f98f3d4e5028
  revisions: {}
  device: a typical wgmma device
  driver: none 0
  target: wgmma
  kernels:
    121f721be2b5b0d6: {width: 8, threads: 128, vectors: 1}
    c6087e28a4654eef: {width: 8, threads: 128, vectors: 1}
    30683a8b5833a9a6: {tile: 32, threads: 128}
    da2096ba7d1c8dfd: {width: 4, threads: 128, vectors: 4}
    554c646cd2e7b762: {tile: 32, threads: 256}
    80889ff6a6e961c7: {parts: 256, slots: 1, splits: 1}
    d67045d31a01058b: {parts: 256, slots: 1, splits: 85}
    ff0a77c9ec6ff7b1: {parts: 16, slots: 32, splits: 156}
    f34880f965611d10: {width: 4, threads: 128, vectors: 2}
    4ed4fb1bd35a392d: {width: 8, tall: 4, wide: 2, threads: 128}
    0998ba5a95db7898: {width: 2, tall: 2, wide: 4, threads: 128}
    e3d0476d80583888: {parts: 16, slots: 32, splits: 23}
    fd57382ba20e43d3: {rows: 32, columns: 32, depth: 16, block_rows: 4, block_columns: 4, splits: 2}
    4094bd6ab0faeecb:
      rows: 128
      columns: 96
      row_warps: 8
      column_warps: 1
      chunks: 8
      stages: 3
      splits: 1
      resident: 2
      in_flight: 0
      persistent: 0
      cached: 0
      teams: 0
      staged: 0
    6c171e2e3b969c6a:
      rows: 128
      columns: 256
      row_warps: 8
      column_warps: 1
      chunks: 8
      stages: 4
      splits: 1
      resident: 1
      in_flight: 1
      persistent: 1
      cached: 0
      teams: 1
      staged: 0
    26eabad63d26f42e:
      rows: 64
      columns: 96
      row_warps: 4
      column_warps: 1
      chunks: 4
      stages: 1
      splits: 1
      resident: 4
      in_flight: 0
      persistent: 1
      cached: 0
      teams: 0
      staged: 0
    75fb99109628fa37:
      rows: 128
      columns: 128
      row_warps: 4
      column_warps: 1
      chunks: 8
      stages: 7
      splits: 1
      resident: 1
      in_flight: 1
      persistent: 1
      cached: 0
      teams: 2
      staged: 0
    bda3fa9800d20a7d:
      rows: 128
      columns: 64
      row_warps: 8
      column_warps: 1
      chunks: 8
      stages: 4
      splits: 1
      resident: 2
      in_flight: 1
      persistent: 0
      cached: 0
      teams: 0
      staged: 0
    16a1033b70a92514:
      rows: 128
      columns: 192
      row_warps: 8
      column_warps: 1
      chunks: 8
      stages: 5
      splits: 1
      resident: 1
      in_flight: 1
      persistent: 1
      cached: 0
      teams: 1
      staged: 1
    b3a4529b9f0e03e9:
      rows: 128
      columns: 96
      row_warps: 8
      column_warps: 1
      chunks: 8
      stages: 3
      splits: 1
      resident: 2
      in_flight: 0
      persistent: 0
      cached: 1
      teams: 0
      staged: 0
    56b55988159d2b3a:
      rows: 128
      columns: 192
      row_warps: 8
      column_warps: 1
      chunks: 8
      stages: 5
      splits: 1
      resident: 1
      in_flight: 1
      persistent: 0
      cached: 1
      teams: 0
      staged: 0
    1240d33222fc1f85: {queries: 64, keys: 32, warps: 4}
    b7d6a84d131887ae: {queries: 8, keys: 8, rows: 1}
