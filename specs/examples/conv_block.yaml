name: conv-block
description: A convolution with its batch norm, residual sum and ReLU, as one kernel.
params: {batch: 2, size: 28, channels: 64, precision: f16}

tensors:
  x: {shape: [$batch, $size, $size, $channels], dtype: $precision, data: {random: normal}}
  w: {shape: [$channels, 3, 3, $channels], dtype: $precision, constant: true, data: {random: normal, std: 0.04}}
  # The norm's statistics are constants, so the prepare stage folds them into a factor and an offset.
  scale: &statistic {shape: [$channels], dtype: $precision, constant: true, data: {random: uniform, low: 0.5, high: 1.5}}
  bias: *statistic
  mean: *statistic
  variance: *statistic
  y: {memory: core}

operators:
  # An operator is a mapping or a formula.
  - {op: conv2d, inputs: [x, w], output: c, padding: 1}
  - y = relu(batch_norm(c, scale, bias, mean, variance) + x)

expect: {reference: true, max_kernels: 1}
