description: A 3×3 convolution with the end of a residual block as its epilogue.
params: {batch: 64, size: 28, channels: 128, stride: 1, precision: f16}
tensors:
  x: {shape: [$batch, $size, $size, $channels], dtype: $precision, data: {random: normal}}
  r:
    shape: [$batch, $size // $stride, $size // $stride, $channels]
    dtype: $precision
    data: {random: normal}
  w:
    shape: [$channels, 3, 3, $channels]
    dtype: $precision
    constant: true
    data: {random: normal, std: (9 * $channels) ** -0.5}
  b: {shape: [$channels], dtype: $precision, constant: true, data: {random: normal}}
  y: {memory: core}
operators:
  - y = relu(conv2d(x, w, b, stride=$stride, padding=1) + r)
