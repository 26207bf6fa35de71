description: Mistral is Llama with a sliding window.
include: [llama.yaml]
params:
  windows: null   # for each layer, how many keys a query sees, or null for all

blocks:
  self_attention:
    inputs: [x]
    params: {layer: null, of: '${prefix}layers.${layer}.self_attn'}
    operators:
      - q = rotary_embedding(split_heads(project(x, of="${of}.q_proj")), cosines, sines)
      - k = rotary_embedding(split_heads(project(x, of="${of}.k_proj")), cosines, sines)
      - v = split_heads(project(x, of="${of}.v_proj"))
      - y = project(attend(q, k, v, window=$windows[$layer]), of="${of}.o_proj")
    output: y
