description: torchvision's ResNet-18, with random weights.
params: {batch: 1, size: 224}

tensors:
  image: {shape: [$batch, $size, $size, 3], data: {random: normal}}
  fc_w: {shape: [1000, 512], constant: true, data: {random: normal, std: 512 ** -0.5}}
  fc_b: {shape: [1000], constant: true, data: {random: normal, std: 0.1}}
  logits: {memory: core}

blocks:
  conv_bn:
    inputs: [x]
    params: {width_in: null, width: null, window: 3, stride: 1}
    tensors:
      w:
        shape: [$width, $window, $window, $width_in]
        constant: true
        data: {random: normal, std: ($window ** 2 * $width_in) ** -0.5}
      scale: &near_one {shape: [$width], constant: true, data: {random: normal, mean: 1, std: 0.1}}
      bias: &near_zero {shape: [$width], constant: true, data: {random: normal, std: 0.1}}
      average: *near_zero
      variance: *near_one
    operators:
      - y = batch_norm(conv2d(x, w, stride=$stride, padding=$window // 2), scale, bias, average, variance)
    output: y

  basic:
    inputs: [x, skip]
    params: {width_in: null, width: null, stride: 1}
    operators:
      - first = conv_bn(x, width_in=$width_in, width=$width, stride=$stride)
      - second = conv_bn(relu(first), width_in=$width, width=$width)
      - y = relu(second + skip)
    output: y

  halving_layer:
    inputs: [x]
    params: {width: null}
    operators:
      - skip = conv_bn(x, width_in=$width // 2, width=$width, window=1, stride=2)
      - halved = basic(x, skip, width_in=$width // 2, width=$width, stride=2)
      - rest = basic(halved, halved, width_in=$width, width=$width)
    output: rest

operators:
  - stem = conv_bn(image, width_in=3, width=64, window=7, stride=2)
  - pooled = max_pool2d(relu(stem), kernel=3, stride=2, padding=1)
  - half = basic(pooled, pooled, width_in=64, width=64)
  - layer1 = basic(half, half, width_in=64, width=64)
  - layer2 = halving_layer(layer1, width=128)
  - layer3 = halving_layer(layer2, width=256)
  - layer4 = halving_layer(layer3, width=512)
  - logits = linear(mean(layer4, axis=[1, 2]), fc_w, fc_b)
