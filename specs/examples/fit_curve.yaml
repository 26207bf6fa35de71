description: Fits a damped oscillation to noisy samples, and recovers the four numbers that made them.
params: {samples: 512, noise: 0.05, steps: 500}
steps: $steps
train: {loss: loss, optimizer: adamw, lr: rate, weight_decay: 0}

tensors:
  t: {shape: [$samples], constant: true, data: {random: uniform, high: 5}}
  errors: {shape: [$samples], constant: true, data: {random: normal, std: $noise}}
  truth: {constant: true, data: {values: [2, 0.5, 3, 1]}}
  # The amplitude, the damping, the angular frequency and the phase.
  guess: {trainable: true, data: {values: [1, 1, 2.5, 0]}}
  step: {shape: [], memory: auxiliary, next: next_step}
  loss: {record: true}

blocks:
  oscillation:
    inputs: [p]
    operators:
      - y = p[0] * exp(-p[1] * t) * cos(p[2] * t + p[3])
    output: y

operators:
  - measured = oscillation(truth) + errors
  - loss = mean((oscillation(guess) - measured) ** 2)
  - rate = 0.05 * (1 - step / $steps)
  - next_step = step + 1

expect:
  tensors:
    guess: {values: [2, 0.5, 3, 1], atol: $noise + 0.001}
