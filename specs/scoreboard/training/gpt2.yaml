description: Trains GPT-2 with 124M weights, on one random batch. The residual stream and the norms are f32.
include: [layers.yaml]
params: {batch: 8, length: 1024, layers: 12, heads: 12, head_size: 64, width: $heads * $head_size, vocabulary: 50304}
steps: 200
train: {loss: loss, optimizer: adamw, lr: 3e-4}

tensors:
  x: {shape: [$batch, $length], dtype: i64, data: {random: uniform, high: $vocabulary}}
  labels: {shape: [$batch, $length], dtype: i64, data: {random: uniform, high: $vocabulary}}
  table: {shape: [$vocabulary, $width], trainable: true, data: {random: normal, std: 0.02}}
  places: {shape: [$length, $width], trainable: true, data: {fill: 0}}
  loss: {record: true}

blocks:
  decoder:
    inputs: [x]
    operators:
      - norm1 = norm(x, width=$width)
      - qkv = dense(norm1, width_in=$width, width=3 * $width)
      - by_head = transpose(reshape(qkv, shape=[$batch, $length, 3 * $heads, $head_size]), perm=[0, 2, 1, 3])
      - q, k, v = split(by_head, parts=3, axis=1)
      - mixed = transpose(attention(q, k, v, causal=true), perm=[0, 2, 1, 3])
      - out = dense(reshape(mixed, shape=[$batch, $length, $width]), width_in=$width, width=$width)
      - attended = x + cast(out, to=f32)
      - norm2 = norm(attended, width=$width)
      - up = dense(norm2, width_in=$width, width=4 * $width)
      - down = dense(gelu(up, approximate=tanh), width_in=4 * $width, width=$width)
      - y = attended + cast(down, to=f32)
    output: y

operators:
  - stack = decoder(table[x] + places, repeat=$layers)
  - last_norm = norm(stack, width=$width)
  - logits = linear(cast(last_norm, to=$precision), cast(table, to=$precision))
  - loss = mean(cross_entropy(logits, labels))
