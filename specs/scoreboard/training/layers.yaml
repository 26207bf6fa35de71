description: >
  The layers that the training rows include, with PyTorch's names and initial values. They round where autocast does:
  weights are f32, and a product takes its operands in $precision.
params: {precision: bf16}

blocks:
  dense:
    inputs: [x]
    params: {width_in: null, width: null, bound: $width_in ** -0.5}
    tensors:
      weight: {shape: [$width, $width_in], trainable: true, data: &uniform {random: uniform, low: -$bound, high: $bound}}
      bias: {shape: [$width], trainable: true, data: *uniform}
    operators:
      - y = linear(cast(x, to=$precision), cast(weight, to=$precision), cast(bias, to=$precision))
    output: y

  norm:
    inputs: [x]
    params: {width: null}
    tensors:
      weight: {shape: [$width], trainable: true, data: {fill: 1}}
      bias: {shape: [$width], trainable: true, data: {fill: 0}}
    operators:
      - y = layer_norm(x, weight, bias, eps=1e-5)
    output: y

  convolution:
    inputs: [x]
    params: {width_in: null, width: null, window: 1, stride: 1, bound: ($window ** 2 * $width_in) ** -0.5}
    tensors:
      weight: {shape: [$width, $window, $window, $width_in], trainable: true, data: *uniform}
    operators:
      - y = conv2d(cast(x, to=$precision), cast(weight, to=$precision), stride=$stride, padding=$window // 2)
    output: y

  tracked_batch_norm:
    inputs: [x]
    params: {width: null, momentum: 0.1}
    tensors:
      weight: {shape: [$width], trainable: true, data: {fill: 1}}
      bias: {shape: [$width], trainable: true, data: {fill: 0}}
      running_mean: {shape: [$width], data: {fill: 0}, next: new_mean}
      running_var: {shape: [$width], data: {fill: 1}, next: new_var}
    operators:
      - y, batch_mean, batch_variance = batch_norm_training(x, weight, bias, eps=1e-5)
      - unbiased = batch_variance / (1 - 1 / (x.shape[0] * x.shape[1] * x.shape[2]))
      - new_mean = running_mean + $momentum * (batch_mean - running_mean)
      - new_var = running_var + $momentum * (unbiased - running_var)
    output: y

  conv_bn:
    inputs: [x]
    params: {width: null, window: 1, stride: 1}
    operators:
      - conv = convolution(x, width_in=x.shape[-1], width=$width, window=$window, stride=$stride)
      - bn = tracked_batch_norm(conv, width=$width)
    output: bn
