description: Trains seven convolutions with batch norms, on one random batch of CIFAR-10's size.
include: [layers.yaml]
params: {batch: 512, width: 64, classes: 10}
steps: 200
train: {loss: loss, optimizer: adamw, lr: 3e-4}

tensors:
  x: {shape: [$batch, 32, 32, 3], dtype: f32, data: {random: normal}}
  labels: {shape: [$batch], dtype: i64, data: {random: uniform, high: $classes}}
  loss: {record: true}

blocks:
  level:
    inputs: [x]
    params: {channels: $width * 2 ** ($index + 1)}
    operators:
      - wider = conv_bn(x, width=$channels, window=3)
      - smaller = conv_bn(max_pool2d(relu(wider), kernel=2), width=$channels, window=3)
      - y = relu(smaller)
    output: y

operators:
  - stem = conv_bn(x, width=$width, window=3)
  - levels = level(relu(stem), repeat=3)
  - pooled = reshape(max_pool2d(levels, kernel=4), shape=[$batch, 8 * $width])
  - logits = dense(pooled, width_in=8 * $width, width=$classes)
  - loss = mean(cross_entropy(logits, labels))
