description: An eighth of the softmax, in f32.
include: [../softmax.yaml]
params: {batch: 16, precision: f32}
