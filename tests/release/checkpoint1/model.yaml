description: A run with one of everything that a checkpoint holds.
params: {rate: 0.05}
steps: {epochs: 3}
batches: {of: [x, y], size: 4, shuffle: true, validation: 0.25}
train: {loss: loss, optimizer: adamw, lr: $rate}
tensors:
  x: {data: {file: points.csv, columns: [a, b]}}
  y: {data: {file: points.csv, columns: y}}
  w: {trainable: true, data: {values: [0.5, -0.25]}}
  count: {shape: [], dtype: i64, next: following}
  guess: {collect: true}
  worst: {record: {every: 2}}
  loss: {metric: min}
operators:
  - following = count + 1
  - guess = sum(x * w, axis=1)
  - error = dropout(guess - y, count, rate=0.25)
  - worst = max(error)
  - loss = mean(error * error)
