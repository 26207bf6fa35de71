description: Rotary position embeddings, and the ways in which they are stretched over a longer context.
params:
  theta: 10000
  rope: default_rope  # the block that stretches the frequencies
  rope_factor: 1      # how many times slower the low frequencies turn
  rope_context: 8192  # the context before it was stretched
  # A pair that turns fewer times than `rope_low` in that context is slowed fully, and one above `rope_high` is not.
  rope_low: 1
  rope_high: 4
  rope_gain: 1        # multiplies queries and keys
  rope_divisors: 1    # how many times slower each pair turns

blocks:
  rotations:
    inputs: [positions]
    params: {theta: $theta, rope: $rope, gain: $rope_gain}
    operators:
      - frequencies = $rope($theta ** (arange(stop=$head_size, step=2, dtype=f32) / -$head_size))
      - angles = cast(positions, to=f32)[:, :, None, None] * frequencies
      - cosines = cast(cos(angles) * $gain, to=$precision)
      - sines = cast(sin(angles) * $gain, to=$precision)
    output: [cosines, sines]

  default_rope:
    inputs: [frequencies]
    output: frequencies
  linear_rope:
    inputs: [frequencies]
    operators: ['y = frequencies / $rope_factor']
    output: y
  listed_rope:
    inputs: [frequencies]
    tensors:
      divisors: {dtype: f32, constant: true, data: {values: $rope_divisors}}
    operators: ['y = frequencies / divisors']
    output: y
  llama3_rope:
    inputs: [frequencies]
    operators:
      - turns = frequencies * ($rope_context / (2 * pi))
      - kept = clamp((turns - $rope_low) / ($rope_high - $rope_low), min=0, max=1)
      - y = frequencies * (kept + (1 - kept) / $rope_factor)
    output: y
  # YaRN blends by the number of the pair, between the pairs that turn `rope_high` and `rope_low` times.
  yarn_rope:
    inputs: [frequencies]
    params:
      pairs_per_e: $head_size / (2 * log($theta))
      first: maximum(floor($pairs_per_e * log($rope_context / (2 * pi * $rope_high))), 0)
      final: minimum(ceil($pairs_per_e * log($rope_context / (2 * pi * $rope_low))), $head_size - 1)
    operators:
      - pair = arange(stop=$head_size // 2, dtype=f32)
      - slowed = clamp((pair - $first) / maximum($final - $first, 0.001), min=0, max=1)
      - y = frequencies * (1 - slowed + slowed / $rope_factor)
    output: y
