description: >
  How a square membrane sags under an even load: Poisson's equation on an n by n grid, solved by conjugate
  gradients. The loop ends as soon as the residual is small enough.
params: {n: 127, tolerance: 1e-5}
steps: {count: 10 * $n, until: converged}

tensors:
  x: {shape: [$n, $n], next: next_x}
  # With x at 0, the residual is the load.
  residual: {shape: [$n, $n], data: {fill: 1}, memory: auxiliary, next: next_residual}
  direction: {shape: [$n, $n], memory: auxiliary, next: p}
  last_square: {data: {values: 1}, memory: auxiliary, next: square}
  error: {record: true}

operators:
  - square = sum_square(residual)
  - p = residual + square / last_square * direction
  - wide = pad(p, pads=[[1, 1], [1, 1]])
  - q = (4 * p - wide[:-2, 1:-1] - wide[2:, 1:-1] - wide[1:-1, :-2] - wide[1:-1, 2:]) * ($n + 1) ** 2
  - step = square / sum(p * q)
  - next_x = x + step * p
  - next_residual = residual - step * q
  - error = l2_norm(next_residual) / $n
  - converged = error < $tolerance
  - deepest = max(next_x)

expect:
  tensors:
    # From the equation's Fourier series. A finer grid comes closer.
    deepest: {values: 0.0736714, atol: 0.1 / $n ** 2}
