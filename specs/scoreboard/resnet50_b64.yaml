description: torchvision's ResNet-50, with random weights.
params:
  batch: 64
  size: 224
  precision: f16
  layout: nhwc
  channel_axis: 3
  pixel_axes: [1, 2]

tensors:
  image: {shape: [$batch, $size, $size, 3], dtype: $precision, data: {random: normal}}
  fc_w: {shape: [1000, 2048], dtype: $precision, constant: true, data: {random: normal, std: 2048 ** -0.5}}
  fc_b: {shape: [1000], dtype: $precision, constant: true, data: {random: normal, std: 0.1}}
  logits: {memory: core}

blocks:
  conv_bn:
    inputs: [x]
    # Weights have the variance gain / fan-in. A gain of 2 makes up for a ReLU.
    params: {width_in: null, width: null, window: 1, stride: 1, gain: 2}
    tensors:
      w:
        shape: [$width, $window, $window, $width_in]
        dtype: $precision
        constant: true
        data: {random: normal, std: ($gain / ($window ** 2 * $width_in)) ** 0.5}
      scale: &near_one {shape: [$width], dtype: $precision, constant: true, data: {random: normal, mean: 1, std: 0.1}}
      bias: &near_zero {shape: [$width], dtype: $precision, constant: true, data: {random: normal, std: 0.1}}
      average: *near_zero
      variance: *near_one
    operators:
      - c = conv2d(x, w, stride=$stride, padding=$window // 2, layout=$layout, weight_layout=ohwi)
      - y = batch_norm(c, scale, bias, average, variance, axis=$channel_axis)
    output: y

  branch:
    inputs: [x]
    params: {width_in: null, width: null, stride: 1}
    operators:
      - narrow = conv_bn(x, width_in=$width_in, width=$width)
      - spatial = conv_bn(relu(narrow), width_in=$width, width=$width, window=3, stride=$stride)
      # A small gain keeps sixteen residual sums in range.
      - wide = conv_bn(relu(spatial), width_in=$width, width=4 * $width, gain=0.2)
    output: wide

  bottleneck:
    inputs: [x]
    params: {width: null}
    operators:
      - residual = branch(x, width_in=4 * $width, width=$width)
      - y = relu(residual + x)
    output: y

  layer:
    inputs: [x]
    params: {width_in: null, width: null, depth: null, stride: 2}
    operators:
      - skip = conv_bn(x, width_in=$width_in, width=4 * $width, stride=$stride, gain=1)
      - residual = branch(x, width_in=$width_in, width=$width, stride=$stride)
      - rest = bottleneck(relu(residual + skip), width=$width, repeat=$depth - 1)
    output: rest

operators:
  - stem = conv_bn(image, width_in=3, width=64, window=7, stride=2)
  - pooled = max_pool2d(relu(stem), kernel=3, stride=2, padding=1, layout=$layout)
  - layer1 = layer(pooled, width_in=64, width=64, depth=3, stride=1)
  - layer2 = layer(layer1, width_in=256, width=128, depth=4)
  - layer3 = layer(layer2, width_in=512, width=256, depth=6)
  - layer4 = layer(layer3, width_in=1024, width=512, depth=3)
  - logits = linear(mean(layer4, axis=$pixel_axes), fc_w, fc_b)
