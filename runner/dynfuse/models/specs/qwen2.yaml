description: Qwen2 and Qwen2.5 are Llama with biases on queries, keys and values.
include: [llama.yaml]
params:
  windows: null   # for each layer, how many keys a query sees, or null for all

blocks:
  self_attention:
    inputs: [x]
    params: {layer: null, of: '${prefix}layers.${layer}.self_attn'}
    operators:
      - q = rotary_embedding(split_heads(project(x, of="${of}.q_proj", biased=true)), cosines, sines)
      - k = rotary_embedding(split_heads(project(x, of="${of}.k_proj", biased=true)), cosines, sines)
      - v = split_heads(project(x, of="${of}.v_proj", biased=true))
      - y = project(attend(q, k, v, window=$windows[$layer]), of="${of}.o_proj")
    output: y
