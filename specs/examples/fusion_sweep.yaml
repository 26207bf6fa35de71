name: fusion-sweep
description: What fusion is worth for a residual sum, a layer norm and a GELU, at two sizes.
params: {rows: 256, fuse: true}
sweep: {rows: [256, 4096], fuse: [true, false]}
options: {fuse: $fuse}

tensors:
  x: {shape: [$rows, 1024], data: {random: normal}}
  residual: {shape: [$rows, 1024], data: {random: normal}}
  scale: {shape: [1024], constant: true, data: {random: normal, mean: 1, std: 0.1}}
  y: {memory: core}

operators:
  - y = gelu(layer_norm(x + residual) * scale)

expect: {reference: true, max_kernels: 1}
