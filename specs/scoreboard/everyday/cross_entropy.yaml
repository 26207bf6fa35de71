description: A language model's loss for each token, in f32.
params: {rows: 4096, columns: 50257, precision: f16}
tensors:
  logits: {shape: [$rows, $columns], dtype: $precision, data: {random: normal}}
  labels: {shape: [$rows], dtype: i64, data: {random: uniform, high: $columns}}
  loss: {memory: core}
operators:
  - log_probabilities = softmax(cast(logits, to=f32), log=true)
  - loss = -gather_elements(log_probabilities, labels[:, None], axis=1)[:, 0]
