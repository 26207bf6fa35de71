description: The residual block of a diffusion model's U-Net.
params: {batch: 4, size: 32, channels: 640, precision: f16}

tensors:
  x: {shape: [$batch, $channels, $size, $size], dtype: $precision, data: {random: normal}}
  y: {memory: core}

blocks:
  norm_conv:
    inputs: [x]
    tensors:
      scale: {shape: [$channels], dtype: $precision, constant: true, data: {random: normal, mean: 1, std: 0.1}}
      shift: &near_zero {shape: [$channels], dtype: $precision, constant: true, data: {random: normal, std: 0.1}}
      w:
        shape: [$channels, $channels, 3, 3]
        dtype: $precision
        constant: true
        data: {random: normal, std: (9 * $channels) ** -0.5}
      b: *near_zero
    operators:
      - y = conv2d(silu(group_norm(x, scale, shift, axis=1, groups=32)), w, b, padding=1, layout=nchw)
    output: y

operators:
  - first = norm_conv(x)
  - second = norm_conv(first)
  - y = x + second
