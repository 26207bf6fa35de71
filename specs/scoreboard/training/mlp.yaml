description: Trains a perceptron with two hidden layers, on one random batch.
include: [layers.yaml]
params: {batch: 256, features: 784, width: 512, classes: 10}
steps: 200
train: {loss: loss, optimizer: adamw, lr: 3e-4}

tensors:
  x: {shape: [$batch, $features], dtype: f32, data: {random: normal}}
  labels: {shape: [$batch], dtype: i64, data: {random: uniform, high: $classes}}
  loss: {record: true}

operators:
  - first = dense(x, width_in=$features, width=$width)
  - second = dense(gelu(first), width_in=$width, width=$width)
  - logits = dense(gelu(second), width_in=$width, width=$classes)
  - loss = mean(cross_entropy(logits, labels))
