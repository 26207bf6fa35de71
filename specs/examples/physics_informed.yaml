description: >
  A physics-informed network learns the motion of a damped spring, u'' + 2 d u' + k u = 0, from the equation alone.
  The loss holds the network's second derivative, so its gradient is a third.
params: {damping: 1, stiffness: 37, points: 64, width: 32, steps: 2000}
steps: $steps
train: {loss: loss, optimizer: adamw, lr: rate, betas: [0.9, 0.99], weight_decay: 0}

tensors:
  step: {shape: [], memory: auxiliary, next: next_step}
  loss: {record: true}

blocks:
  dense:
    inputs: [x]
    params: {width_in: null, width_out: null, std: $width_in ** -0.5}
    tensors:
      w: {shape: [$width_out, $width_in], trainable: true, data: {random: normal, std: $std}}
      b: {shape: [$width_out], trainable: true, data: {random: normal, std: $std}}
    operators:
      - y = linear(x, w, b)
    output: y

operators:
  - t = arange(stop=$points, dtype=f32)[:, None] / ($points - 1)
  - hidden = dense(2 * t - 1, width_in=1, width_out=$width, std=2)
  - network = dense(tanh(hidden), width_in=$width, width_out=1)
  # In this form, u starts at 1 and at rest, whatever the weights are.
  - u = 1 + 10 * t * t * network
  # Each element of u depends on its own t alone, so the gradient of their sum holds their derivatives.
  - velocity = grad(sum(u), t)
  - acceleration = grad(sum(velocity), t)
  - loss = mean((acceleration + 2 * $damping * velocity + $stiffness * u) ** 2)
  - rate = 0.01 * (1 + cos(pi * step / $steps))
  - next_step = step + 1

  - frequency = sqrt($stiffness - $damping ** 2)
  - exact = exp(-$damping * t) * (cos(frequency * t) + $damping / frequency * sin(frequency * t))
  - error = max(abs(u - exact))

expect:
  tensors:
    error: {values: 0, atol: 0.005}
