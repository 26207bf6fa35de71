description: An eighth of the layer norm, in f32.
include: [../add_layernorm.yaml]
params: {rows: 8192, precision: f32}
