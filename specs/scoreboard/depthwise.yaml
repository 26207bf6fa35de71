description: One of MobileNetV2's depthwise convolutions, with its bias and clamp.
params: {batch: 128, size: 56, channels: 144, window: 3, stride: 1, precision: f16}
tensors:
  x: {shape: [$batch, $size, $size, $channels], dtype: $precision, data: {random: normal}}
  w:
    shape: [$channels, $window, $window, 1]
    dtype: $precision
    constant: true
    data: {random: normal, std: 1 / $window}
  b: {shape: [$channels], dtype: $precision, constant: true, data: {random: normal}}
  y: {memory: core}
operators:
  - c = conv2d(x, w, b, stride=$stride, padding=$window // 2, groups=$channels)
  - y = clamp(c, min=0, max=6)
