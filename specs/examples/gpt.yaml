description: >
  Trains a small GPT to predict the next byte of a text, and checks it on the text's last tenth. The default is Lewis
  Carroll's "Alice's Adventures in Wonderland" (public domain); for another, add --input text=FILE.txt.
params: {steps: 600, rate: 0.005, length: 64, layers: 3, heads: 4, width: $heads * 32, dropout: 0.1}
steps: $steps
batches: {of: [text], size: 32, shuffle: true, validation: 0.1}
train: {loss: loss, optimizer: adamw, lr: rate, weight_decay: 0.1, clip: 1}

tensors:
  text: {data: {file: alice.txt, tokenizer: bytes, window: $length}}
  table: {shape: [256, $width], trainable: true, data: {random: normal, std: 0.05}}
  step: {shape: [], dtype: i32, memory: auxiliary, next: next_step}
  loss: {metric: min}

blocks:
  dense:
    inputs: [x]
    params: {width_in: $width, width_out: $width}
    tensors:
      w: {shape: [$width_out, $width_in], trainable: true, data: {random: normal, std: 0.5 / sqrt($width_in)}}
    operators: ['y = linear(x, w)']
    output: y
  layer:
    inputs: [x]
    operators:
      - qkv = dense(rms_norm(x, eps=1e-5), width_out=3 * $width)
      - q, k, v = split(transpose(reshape(qkv, shape=x.shape[:2] + [3 * $heads, -1]), perm=[0, 2, 1, 3]), parts=3, axis=1)
      - mixed = attention(rotary_embedding(q, cos(angles), sin(angles)), rotary_embedding(k, cos(angles), sin(angles)), v, causal=true)
      - out = dense(reshape(transpose(mixed, perm=[0, 2, 1, 3]), shape=x.shape))
      - h = x + dropout(out, step, rate=$dropout * $training)
      - up = dense(rms_norm(h, eps=1e-5), width_out=4 * $width)
      - down = dense(gelu(up), width_in=4 * $width)
      - y = h + dropout(down, step, rate=$dropout * $training)
    output: y

operators:
  - angles = arange(stop=text.shape[1], dtype=f32)[:, None] * 1000 ** -arange(stop=1, step=2 * $heads / $width, dtype=f32)
  - hidden = layer(table[text], repeat=$layers)
  - logits = linear(rms_norm(hidden, eps=1e-5), table)
  - loss = mean(cross_entropy(logits[:, :-1], text[:, 1:]))
  # The rate rises for 50 steps, and then falls to 0.
  - next_step = step + 1
  - rate = $rate * minimum(cast(next_step, to=f32) / 50, 1 - cast(step, to=f32) / $steps)
