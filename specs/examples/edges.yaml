description: Sobel edges of a photo. Try your own with --input photo=FILE.jpg.
params: {gain: 0.5}

tensors:
  # cat.png is scikit-image's "chelsea", by Stefan van der Walt (CC0).
  photo: {dtype: u8, data: {file: cat.png}}
  luminance: {constant: true, data: {values: [0.299, 0.587, 0.114]}}
  sobel:
    shape: [2, 3, 3, 1]
    constant: true
    data: {values: [-1, 0, 1, -2, 0, 2, -1, 0, 1, -1, -2, -1, 0, 0, 0, 1, 2, 1]}
  edges: {memory: core}

operators:
  - grey = sum(cast(photo, to=f32) * luminance, axis=-1, keepdims=true)
  - slopes = conv2d(pad(grey, pads=[[1, 1], [1, 1], [0, 0]], mode=edge)[None], sobel)[0]
  - strength = sqrt(sum(slopes * slopes, axis=-1))
  - edges = cast(round(strength * $gain), to=u8)

# A value at the very middle of two grey levels may round either way.
expect: {reference: {atol: 1}}
