description: The Lennard-Jones force on each point from all the others.
params: {rows: 16384}
tensors:
  points: {shape: [$rows, 3], dtype: f32, data: {random: uniform, high: $rows ** (1 / 3)}}
  force: {memory: core}
operators:
  - offsets = points[:, None] - points[None]
  # A soft core, or the closest pair's force would dwarf all the others.
  - inverse2 = 1 / (sum(offsets * offsets, axis=-1, keepdims=true) + 0.5)
  - inverse6 = inverse2 * inverse2 * inverse2
  - force = sum(24 * inverse2 * inverse6 * (2 * inverse6 - 1) * offsets, axis=1)
