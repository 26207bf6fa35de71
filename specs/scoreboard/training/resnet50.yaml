description: Trains torchvision's ResNet-50, on one random batch.
include: [layers.yaml]
params: {batch: 64, size: 224, width: 64, depths: [3, 4, 6, 3], classes: 1000}
steps: 200
train: {loss: loss, optimizer: adamw, lr: 3e-4}

tensors:
  x: {shape: [$batch, $size, $size, 3], dtype: f32, data: {random: normal}}
  labels: {shape: [$batch], dtype: i64, data: {random: uniform, high: $classes}}
  loss: {record: true}

blocks:
  branch:
    inputs: [x]
    params: {channels: null, stride: 1}
    operators:
      - narrow = conv_bn(x, width=$channels)
      - spatial = conv_bn(relu(narrow), width=$channels, window=3, stride=$stride)
      - wide = conv_bn(relu(spatial), width=4 * $channels)
    output: wide

  bottleneck:
    inputs: [x]
    params: {channels: null}
    operators:
      - residual = branch(x, channels=$channels)
      - y = relu(residual + x)
    output: y

  level:
    inputs: [x]
    params: {channels: $width * 2 ** $index, stride: 'where($index == 0, 1, 2)'}
    operators:
      - skip = conv_bn(x, width=4 * $channels, stride=$stride)
      - residual = branch(x, channels=$channels, stride=$stride)
      - rest = bottleneck(relu(residual + skip), channels=$channels, repeat=$depths[$index] - 1)
    output: rest

operators:
  - stem = conv_bn(x, width=$width, window=7, stride=2)
  - levels = level(max_pool2d(relu(stem), kernel=3, stride=2, padding=1), repeat=4)
  - logits = dense(mean(levels, axis=[1, 2]), width_in=32 * $width, width=$classes)
  - loss = mean(cross_entropy(logits, labels))
