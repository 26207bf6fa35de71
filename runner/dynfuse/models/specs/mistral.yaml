description: Mistral is Llama with a sliding window.
include: [llama.yaml]
params:
  windows: null   # for each layer, how many keys a query sees, or null for all

blocks:
  self_attention:
    inputs: [x]
    params: {layer: null, of: '${prefix}layers.${layer}.self_attn'}
    operators:
      - q, k, v = project_heads(x, of=$of)
      - mixed = attend(rotary_embedding(q, cosines, sines), rotary_embedding(k, cosines, sines), v,
                       window=$windows[$layer])
      - y = project(mixed, of="${of}.o_proj")
    output: y
