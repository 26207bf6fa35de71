description: The running sum of one long vector.
include: [scan_rows.yaml]
params: {length: 50000000, axis: 0}
tensors:
  x: {shape: [$length], dtype: f32, data: {random: normal}}
