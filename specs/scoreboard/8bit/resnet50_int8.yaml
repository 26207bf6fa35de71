description: >-
  torchvision's ResNet-50 as post-training quantisation leaves it, with random weights. The batch norms are folded away.
  Weights are i8 with a scale for each output channel, and each activation is 8-bit codes with one scale.
# The scales are bf16, so their products with codes are exact in f32. Every code then equals the reference's. With longer
# scales a few would round the other way, and 50 layers would spread that until no tight check could pass.
params:
  batch: 64
  size: 224

tensors:
  image: {shape: [$batch, $size, $size, 3], dtype: f16, data: {random: normal}}
  fc_w: {shape: [1000, 2048], dtype: i8, constant: true, data: {random: uniform, low: -127, high: 128}}
  fc_scale: {shape: [1000], dtype: bf16, constant: true, data: {random: uniform, low: 0.0002, high: 0.0004}}
  fc_b: {shape: [1000], dtype: f32, constant: true, data: {random: normal, std: 0.1}}
  logits: {memory: core}

blocks:
  # Only the codes reach memory. Whatever reads the result reads those.
  in_8_bits:
    inputs: [x]
    # Calibration would find the range. After a ReLU, the codes are unsigned.
    params: {range: 8, to: u8}
    tensors:
      scale: {shape: [], dtype: bf16, constant: true, data: {random: uniform, low: $range / 255, high: $range / 200}}
    operators:
      - y = dequantize(quantize(x, scale, to=$to), scale, to=f32)
    output: y

  conv:
    inputs: [x]
    # The weights' values have about the variance gain / fan-in, since their codes have 5400. A gain of 2 makes up for a ReLU.
    params: {width_in: null, width: null, window: 1, stride: 1, gain: 2}
    tensors:
      w:
        shape: [$width, $window, $window, $width_in]
        dtype: i8
        constant: true
        data: {random: uniform, low: -127, high: 128}
      scale:
        shape: [$width]
        dtype: bf16
        constant: true
        data:
          random: uniform
          low: 0.8 * ($gain / (5400 * $window ** 2 * $width_in)) ** 0.5
          high: 1.2 * ($gain / (5400 * $window ** 2 * $width_in)) ** 0.5
      bias: {shape: [$width], dtype: f32, constant: true, data: {random: normal, std: 0.1}}
    operators:
      - y = conv2d(x, dequantize(w, scale, axis=0, to=f32), bias, stride=$stride, padding=$window // 2)
    output: y

  bottleneck:
    inputs: [x, skip]
    params: {width_in: null, width: null, stride: 1}
    operators:
      - narrow = conv(x, width_in=$width_in, width=$width)
      - first = in_8_bits(relu(narrow), range=16)
      - spatial = conv(first, width_in=$width, width=$width, window=3, stride=$stride)
      - second = in_8_bits(relu(spatial), range=16)
      # A small gain keeps sixteen residual sums in range.
      - wide = conv(second, width_in=$width, width=4 * $width, gain=0.2)
      - y = in_8_bits(relu(wide + skip), range=16)
    output: y

  identity_block:
    inputs: [x]
    params: {width: null}
    operators:
      - y = bottleneck(x, x, width_in=4 * $width, width=$width)
    output: y

  layer:
    inputs: [x]
    params: {width_in: null, width: null, depth: null, stride: 2}
    operators:
      - projected = conv(x, width_in=$width_in, width=4 * $width, stride=$stride, gain=1)
      - skip = in_8_bits(projected, range=24, to=i8)
      - head = bottleneck(x, skip, width_in=$width_in, width=$width, stride=$stride)
      - rest = identity_block(head, width=$width, repeat=$depth - 1)
    output: rest

operators:
  - pixels = in_8_bits(image, to=i8)
  - stem = conv(pixels, width_in=3, width=64, window=7, stride=2)
  - active = in_8_bits(relu(stem))
  - pooled = max_pool2d(active, kernel=3, stride=2, padding=1)
  - layer1 = layer(pooled, width_in=64, width=64, depth=3, stride=1)
  - layer2 = layer(layer1, width_in=256, width=128, depth=4)
  - layer3 = layer(layer2, width_in=512, width=256, depth=6)
  - layer4 = layer(layer3, width_in=1024, width=512, depth=3)
  - features = in_8_bits(mean(layer4, axis=[1, 2]), range=16)
  - logits = linear(features, dequantize(fc_w, fc_scale, axis=0, to=f32), fc_b)
