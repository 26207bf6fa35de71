description: >
  The optimisers that `train` offers, with PyTorch's formulas and defaults. Copy one into a spec to change it.
  In an optimiser, a state has the shape and the dtype of `w` unless it declares others.

blocks:
  sgd:
    inputs: [w, g]
    params: {lr: 0.001, momentum: 0, nesterov: false, weight_decay: 0}
    operators:
      - decayed = g + $weight_decay * w
      # Without momentum the block is not called, so there is no velocity to store.
      - direction = with_momentum(decayed, momentum=$momentum, nesterov=$nesterov, repeat=where($momentum > 0, 1, 0))
      - new_w = w - $lr * direction
    output: new_w

  with_momentum:
    inputs: [g]
    params: {momentum: null, nesterov: null}
    tensors:
      velocity: {memory: auxiliary, next: new_velocity}
    operators:
      - new_velocity = $momentum * velocity + g
      - direction = where($nesterov, g + $momentum * new_velocity, new_velocity)
    output: direction

  adamw:
    inputs: [w, g]
    params: {lr: 0.001, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01}
    tensors:
      m: {memory: auxiliary, next: new_m}
      v: {memory: auxiliary, next: new_v}
      # The bias corrections, 1 - beta ** step. As moving averages of ones, they lose no digits to cancellation.
      m_bias: {shape: [], memory: auxiliary, next: new_m_bias}
      v_bias: {shape: [], memory: auxiliary, next: new_v_bias}
    operators:
      - new_m = m + (1 - $betas[0]) * (g - m)
      - new_v = $betas[1] * v + (1 - $betas[1]) * g * g
      - new_m_bias = m_bias + (1 - $betas[0]) * (1 - m_bias)
      - new_v_bias = v_bias + (1 - $betas[1]) * (1 - v_bias)
      - denominator = sqrt(new_v) * rsqrt(new_v_bias) + $eps
      - new_w = w * (1 - $lr * $weight_decay) - $lr / new_m_bias * (new_m / denominator)
    output: new_w
