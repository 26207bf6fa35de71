description: >
  A plane wave meets a wall with two slits: the wave equation, by finite differences. The run folder gets
  picture.png, which --set animate=true makes an animation.
params: {height: 200, width: 320, wavelength: 14, animate: false}
steps: 560

tensors:
  u: {shape: [$height, $width], next: after}
  before: {shape: [$height, $width], memory: auxiliary, next: u}
  time: {shape: [], memory: auxiliary, next: later}
  warm: {constant: true, data: {values: [0, 0.5, 0.85]}}
  cold: {constant: true, data: {values: [0.85, 0.5, 0]}}
  picture: {show: image, record: $animate}

operators:
  - x = arange(stop=$width, dtype=f32)
  - y = abs(arange(stop=$height, dtype=f32)[:, None] - ($height - 1) / 2)
  - wall = (abs(x - 70) < 2) & (abs(y - 24) > 4)
  # Friction near the edges swallows the waves that would come back.
  - margin = minimum(minimum(x, $width - 1 - x), where(x > 70, $height / 2 - y, inf))
  - friction = 0.2 * relu(1 - margin / 25) ** 2

  # A wave moves half a cell in a step.
  - later = time + 0.5
  - source = where(x == 30, 0.25 * sin(time * (6.283185307 / $wavelength)), 0)
  - wide = pad(u, pads=[[1, 1], [1, 1]], mode=edge)
  - curvature = wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:] - 4 * u
  - after = where(wall, 0, u + (1 - friction) * (u - before) + 0.25 * curvature + source)

  - swing = tanh(3 * after)[..., None]
  - picture = cast(where(wall[..., None], 0.15, 1 - relu(swing) * warm - relu(-swing) * cold), to=f16)

expect: {max_kernels: 4}
