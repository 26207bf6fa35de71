description: A dense layer and a softmax.

# Change a param with --set batch=64, or try several with --sweep batch=1,8,64.
params: {batch: 8, precision: f32}

tensors:
  # An input. Bind your own with --input x=FILE.npy, and batch follows its shape.
  x: {shape: [$batch, 256], dtype: $precision, data: {random: normal}}
  # Constants are bound once, and work on them alone is done once.
  w: {shape: [128, 256], dtype: $precision, constant: true, data: {random: normal, std: 0.06}}
  b: {shape: [128], dtype: $precision, constant: true, data: {fill: 0.1}}
  # An output, since an operator writes it. Undeclared tensors may be fused away.
  y: {memory: core}

operators:
  - hidden = gelu(linear(x, w, b))
  - y = softmax(hidden, axis=-1)

expect:
  reference: true  # Compare with NumPy.
  max_kernels: 2
