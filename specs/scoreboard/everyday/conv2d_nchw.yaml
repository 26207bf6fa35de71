description: A 3×3 convolution whose caller has the channels first, in and out.
params: {batch: 32, size: 56, channels: 96, precision: f16}
tensors:
  x: {shape: [$batch, $channels, $size, $size], dtype: $precision, data: {random: normal}}
  w:
    shape: [$channels, $channels, 3, 3]
    dtype: $precision
    constant: true
    data: {random: normal, std: (9 * $channels) ** -0.5}
  b: {shape: [$channels], dtype: $precision, constant: true, data: {random: normal}}
  y: {memory: core}
operators:
  - y = conv2d(x, w, b, padding=1, layout=nchw)
