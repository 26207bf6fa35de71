description: Layer norm as a large language model has it.
include: [../add_layernorm.yaml]
params: {rows: 16384, columns: 5120, precision: bf16}
