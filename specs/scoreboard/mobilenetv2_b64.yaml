description: torchvision's MobileNetV2, with random weights.
params: {batch: 64, size: 224, precision: f16}

tensors:
  image: {shape: [$batch, $size, $size, 3], dtype: $precision, data: {random: normal}}
  fc_w: {shape: [1000, 1280], dtype: $precision, constant: true, data: {random: normal, std: 1280 ** -0.5}}
  fc_b: {shape: [1000], dtype: $precision, constant: true, data: {random: normal, std: 0.1}}
  logits: {memory: core}

blocks:
  conv_bn:
    inputs: [x]
    # Weights have the variance gain / fan-in. A gain of 2 makes up for a ReLU.
    params: {width: null, window: 1, stride: 1, groups: 1, gain: 2, width_in: null}
    tensors:
      w:
        shape: [$width, $window, $window, $width_in // $groups]
        dtype: $precision
        constant: true
        data: {random: normal, std: ($gain * $groups / ($window ** 2 * $width_in)) ** 0.5}
      scale: &near_one {shape: [$width], dtype: $precision, constant: true, data: {random: normal, mean: 1, std: 0.1}}
      bias: &near_zero {shape: [$width], dtype: $precision, constant: true, data: {random: normal, std: 0.1}}
      average: *near_zero
      variance: *near_one
    operators:
      - c = conv2d(x, w, stride=$stride, padding=$window // 2, groups=$groups)
      - y = batch_norm(c, scale, bias, average, variance)
    output: y

  relu6:
    inputs: [x]
    operators:
      - y = clamp(x, min=0, max=6)
    output: y

  separable:
    inputs: [x]
    params: {width_in: null, width: null, stride: 1, gain: 1}
    operators:
      - spatial = conv_bn(relu6(x), width_in=$width_in, width=$width_in, window=3, stride=$stride, groups=$width_in)
      - narrow = conv_bn(relu6(spatial), width_in=$width_in, width=$width, gain=$gain)
    output: narrow

  inverted:
    inputs: [x]
    params: {width_in: null, width: null, stride: 1, gain: 1}
    operators:
      - wide = conv_bn(x, width_in=$width_in, width=6 * $width_in)
      - mixed = separable(wide, width_in=6 * $width_in, width=$width, stride=$stride, gain=$gain)
    output: mixed

  inverted_residual:
    inputs: [x]
    params: {width: null}
    operators:
      # A small gain keeps the residual sums in range.
      - residual = inverted(x, width_in=$width, width=$width, gain=0.2)
      - y = x + residual
    output: y

  layer:
    inputs: [x]
    params: {width_in: null, width: null, depth: null, stride: 2}
    operators:
      - first = inverted(x, width_in=$width_in, width=$width, stride=$stride)
      - rest = inverted_residual(first, width=$width, repeat=$depth - 1)
    output: rest

operators:
  - stem = conv_bn(image, width_in=3, width=32, window=3, stride=2)
  - layer1 = separable(stem, width_in=32, width=16)
  - layer2 = layer(layer1, width_in=16, width=24, depth=2)
  - layer3 = layer(layer2, width_in=24, width=32, depth=3)
  - layer4 = layer(layer3, width_in=32, width=64, depth=4)
  - layer5 = layer(layer4, width_in=64, width=96, depth=3, stride=1)
  - layer6 = layer(layer5, width_in=96, width=160, depth=3)
  - layer7 = inverted(layer6, width_in=160, width=320)
  - head = conv_bn(layer7, width_in=320, width=1280)
  - logits = linear(mean(relu6(head), axis=[1, 2]), fc_w, fc_b)
